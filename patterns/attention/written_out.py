"""Quantised caches that are decoded into memory before the attention, so that no kernel can read their codes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import fx

from fusion_backend.ir.codes import CODES, WORDS
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss
from fusion_backend.patterns.attention.candidates import Candidate

_PROJECTED = (
    "the decoded cache is multiplied by a matrix before the attention, so all of it is written out. Apply "
    "the keys' matrix to the query, and the values' to the result, to fuse."
)
_FLEX = (
    "the decoded cache is passed to `flex_attention`, so all of it is written out. Use "
    "`scaled_dot_product_attention` with a mask, or write the attention out, to fuse."
)


def flex_misses(graph: Graph, decoded: Collection[fx.Node]) -> Iterator[Miss]:
    for node in graph.trace.position:
        if node.op == "call_function" and node.target is torch.ops.higher_order.flex_attention:
            caches = [graph.value(own) for own in node.args[1:3] if isinstance(own, fx.Node)]
            results = graph.values(node.users)
            if results and any(_is_cache(value, decoded) for value in caches):
                yield Miss(results[0], _FLEX)


def projection_misses(candidate: Candidate) -> list[Miss]:
    """A miss if a matrix multiplies the decoded keys or values before the attention does."""
    mix, ours = candidate.mix, [candidate.mix.node, *candidate.products]

    def is_earlier_product(value: Value) -> bool:
        return value.node not in ours and prefilter.contracts(value)

    if len(candidate.decoded_operands(*ours)) > 1:
        return []
    for value in prefilter.nearby([mix], lambda own: () if is_earlier_product(own) else own.operands, 64):
        has_matrix = is_earlier_product(value) and any(len(own.traced_shape) == 2 for own in value.operands)
        # Quantised activations are projected too, but are about as large as the result.
        large = [own for own in value.operands if has_matrix and own.count > 2 * mix.count]
        if any(_is_cache(own, candidate.decoded) for own in large):
            return [Miss(mix, _PROJECTED)]
    return []


def _is_cache(value: Value, decoded: Collection[fx.Node]) -> bool:
    """Whether `value` decodes an input with a batch and tokens. A weight is a matrix."""
    sources = prefilter.nearby([value], lambda own: own.operands if own.node in decoded else ())
    stored = (own for own in sources if own.is_input and own.dtype in CODES + WORDS)
    return value.node in decoded and len(value.traced_shape) > 2 and any(own.fake.dim() > 2 for own in stored)
