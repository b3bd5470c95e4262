"""A wide product that is used through its log-softmax: log-probabilities, entropies and cross-entropy losses.

| module | its job |
|---|---|
| `skeleton` | states the head, and binds it to the product and to the sums over words |
| `uses` | finds the product, and follows its logits through the graph |
| `logit` | takes the code between the product and the softmax as a term |
| `adapter` | joins a low-rank update of the logits to their product |
| `readers` | rewrites the code that reads the logits in terms of each token's statistics |
| `guards` | takes out of an entropy the tests that keep -inf from it |
| `ranking` | finds each `argmax` of the logits |
| `loss` | finds the one scalar that is trained, and each token's part in its gradient |
| `labels` | gathers the chosen words into one table |
| `fusing` | makes the op of one softmax |
| `cost` | says when Inductor is the better choice |
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusion_backend.matching.graph import Graph
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.patterns.linear_log_softmax import fusing, uses
from fusion_backend.registry import register_search
from fusion_backend.skeleton import Match, Miss


# Last, so that a user's own pattern is tried on the same code first.
@register_search("linear_log_softmax", priority=-1001, replaceable=True)
def find_heads(graph: Graph) -> Iterator[Match | Miss]:
    static, generalise = graph.assuming_static(but=()), Generaliser[list[fusing.FusedHead]](graph)
    searched = {product: fusing.fusions(static.value(product.node)) for product in uses.candidates(graph)}
    adapters = [head.logit.adapter for found, _ in searched.values() for head in found]
    absorbed = {node for adapter in adapters if adapter for node in adapter.products}
    for product, (found, reasons) in searched.items():
        if product.node in absorbed:
            continue
        yield from (Miss(product, reason) for reason in reasons[:1])
        for fusion in found and generalise(found, functools.partial(fusing.again, found)):
            yield Match(fusion.at, fusion.build)
