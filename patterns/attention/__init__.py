"""Attention.

Keys that are a `cat` make one segment of tokens for each piece. Where `key` or `value` is a hole over quantised
codes, the pattern is called `quantized_attention`.

| module | its job |
|---|---|
| `quantised`, `unquantised` | find the values of the graph that belong to one attention |
| `segments` | rewrites the user's maxima and sums over tokens into the skeleton's two sums, less a running maximum |
| `block` | sorts the axes, and makes the op |
| `written_out` | reports quantised caches that no kernel can read as they are stored |
| `library`, `cost` | say when PyTorch's own kernel, or Inductor, is the better choice |
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.patterns.attention import library, quantised, unquantised, written_out
from fusion_backend.patterns.attention.block import Block, longest_block
from fusion_backend.patterns.attention.region import NotAttention
from fusion_backend.registry import register_search
from fusion_backend.skeleton import Exp, Group, Hole, Sum, skeleton

b, m, t, d, c = map(Group, ("cache", "row", "token", "depth", "channel"))


@skeleton
def attention(query: Hole, key: Hole, value: Hole, score: Hole, result: Hole) -> Term:
    """`score` has the scales, soft caps, biases and masks. `result` usually divides its sums, and has the sinks."""
    weight = Exp(score(Sum(d, query[b, m, d] * key[b, t, d]))[b, m, t])
    return result(Sum(t, weight * value[b, t, c]), Sum(t, weight))[b, m, c]


@register_search("quantized_attention", priority=20)
def find_quantised_attention(graph: Graph) -> Iterator[Match | Miss]:
    misses, taken = {miss.at.node: miss for miss in written_out.misses(graph)}, set[Any]()
    if quantised.may_attend_to_codes(graph) and attention.may_be_in(graph):
        for found in online_softmax_pass(graph, quantised.candidates(graph.assuming_static(but=())), taken):
            if isinstance(found, Match) or found.at.node not in misses:
                yield found
    yield from (miss for node, miss in misses.items() if node not in taken)


# Last, so that a user's own pattern is tried on the same code first.
@register_search("attention", priority=-1000, replaceable=True)
def find_attention(graph: Graph) -> Iterator[Match | Miss]:
    if attention.may_be_in(graph):
        yield from online_softmax_pass(
            graph, unquantised.candidates(graph.assuming_static(but=())), taken=set()
        )


def online_softmax_pass(graph: Graph, candidates: Iterator[Any], taken: set[Any]) -> Iterator[Match | Miss]:
    """Binds the skeleton in place of the matcher: users' sums have it only once `softmax` has rewritten them.

    It adds the nodes of each match to `taken`.
    """
    generalise = Generaliser[Block](graph)
    summaries: dict[Any, Any] = {}
    for candidate in candidates:
        if isinstance(candidate, Miss):
            yield candidate
        elif candidate.mix.node not in taken:
            try:
                library.check_call(candidate.mix)
                block = longest_block(candidate, taken)
                library.check_block(block)
                general = generalise(block, block.again)
                library.check_cost(general)
            except NotAttention:
                continue
            except Unfusable as reason:
                if candidate.reports_misses:
                    yield Miss(candidate.mix, str(reason))
                continue
            taken |= block.nodes
            yield Match(general.region.at, functools.partial(general.build, summaries=summaries))
