"""A causal depthwise convolution of a few taps, as before a recurrence.

| module | its job |
|---|---|
| `call` | reads the arguments of a depthwise convolution |
| `source` | looks through the padding or the state that is joined to its input |
| `result` | follows its result through slices and the activation |
| `fusing` | decides that it is causal, and makes the op |
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.patterns.short_convolution import fusing
from fusion_backend.registry import register_search


# After users' patterns. Before the recurrence, which then reads the result where the kernel has written it.
@register_search("short_convolution", priority=-1, replaceable=True)
def find_convolutions(graph: Graph) -> Iterator[Match | Miss]:
    static, generalise = graph.assuming_static(but=()), Generaliser[fusing.Fusion](graph)
    for value in graph:
        if "convolution" in value.operations and (found := fusing.find(static.value(value.node))):
            if reason := found.objection():
                yield Miss(value, reason)
            else:
                fusion = generalise(found, functools.partial(fusing.again, found))
                yield Match(fusion.at, fusion.build)
