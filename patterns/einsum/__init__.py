"""Contractions, with any number of axes in each group.

cuBLAS takes matrices, so PyTorch copies whatever is not one. Saving those copies is the gain; a
product that has none to save stays with Inductor, but for the per-head ones that we stream faster.
A quantised weight that is written out in floats is such a copy too.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter, quantisation
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.patterns.einsum import exclusions, fusing, quantised
from fusion_backend.patterns.experts import calls_of_experts
from fusion_backend.patterns.indexer import products_of_indexers
from fusion_backend.patterns.projection import quantised_projections
from fusion_backend.patterns.recurrence.steps import products_of_steps
from fusion_backend.registry import register_search
from fusion_backend.skeleton import Bound, Group, Hole, Match, Miss, Sum, skeleton

b, m, n, k = Group("batch"), Group("rows"), Group("columns"), Group("summed")


@skeleton
def contraction(left: Hole, right: Hole, epilogue: Hole) -> Term:
    """The operands are read where they lie, through the views, copies, upcasts and scales before the product."""
    return epilogue(Sum(k, left[b, m, k] * right[b, n, k]))[b, m, n]


@register_search("einsum", priority=0)
def find_contractions(graph: Graph) -> Iterator[Match | Miss]:
    attention = functools.cache(lambda: exclusions.around_softmaxes(graph))  # Inductor makes SDPA of these.
    later = functools.cache(
        lambda: (
            products_of_steps(graph)
            | products_of_indexers(graph)
            | calls_of_experts(graph)
            | quantised_projections(graph)
        )
    )
    decoded = functools.cache(lambda: quantisation.decoded_values(graph))

    def is_ours(value: Value) -> bool:
        is_quantised = any(operand.node in decoded() for operand in value.operands)
        is_plain = not is_quantised and exclusions.is_linear_layer(value)
        return not (
            is_plain or prefilter.SDPA in value.operations or value in attention() or value.node in later()
        )

    def lower(m: Bound) -> Iterator[Match | Miss]:
        fusion = None if exclusions.is_linear_layer(m.at) else fusing.widest(m)
        is_all_float8 = fusion and fusion.reads_float8 and all(v.node in decoded() for v in m.at.operands)
        decoding = None if is_all_float8 else quantised.fusion(m, decoded())
        if decoding and (fusion is None or fusion.is_plain() or decoding.objection() is None):
            fusion = decoding
        return fusing.lower(m, fusion)

    return contraction.search(graph, lower, may_start=is_ours, grows=False)
