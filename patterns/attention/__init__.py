"""Attention. For each query, over the tokens `t`:

    score       = hole(Σ_d query[d] · key[t, d])            scales, soft caps, biases and masks
    max         = max_t score
    denominator = Σ_t exp(score - max)
    accumulator = Σ_t exp(score - max) · value[t]
    result      = hole(max, denominator, accumulator)       usually accumulator / denominator; sinks go here

Keys that are a `cat` make one segment of tokens for each piece. Where `key` or `value` is a hole over 8-bit
codes, the pattern is called `quantized_attention`.

| module | its job |
|---|---|
| `quantised`, `unquantised` | find the values of the graph that belong to one attention |
| `softmax` | rewrites the user's sums over tokens into the three above |
| `block` | sorts the axes, and makes the op |
| `library` | says when PyTorch's own kernel is the better choice |
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.patterns.attention import library, quantised, unquantised
from fusion_backend.patterns.attention.block import Block, longest_block
from fusion_backend.patterns.attention.region import NotAttention
from fusion_backend.registry import register_search


@register_search("quantized_attention", priority=20)
def find_quantised_attention(graph: Graph) -> Iterator[Match | Miss]:
    if quantised.may_attend_to_codes(graph):
        yield from _blocks(graph, quantised.candidates(graph.assuming_static(but=())))


# Last, so that a user's own pattern gets the first look at the same code.
@register_search("attention", priority=-1000, replaceable=True)
def find_attention(graph: Graph) -> Iterator[Match | Miss]:
    yield from _blocks(graph, unquantised.candidates(graph.assuming_static(but=())))


def _blocks(graph: Graph, candidates: Iterator[Any]) -> Iterator[Match | Miss]:
    generalise = Generaliser[Block](graph)
    taken: set[Any] = set()
    summaries: dict[Any, Any] = {}
    for candidate in candidates:
        if isinstance(candidate, Miss):
            yield candidate
        elif candidate.mix.node not in taken:
            try:
                library.check_call(candidate.mix)
                block = longest_block(candidate, taken)
                library.check_block(block)
            except NotAttention:
                continue
            except Unfusable as reason:
                if candidate.reports_misses:
                    yield Miss(candidate.mix, str(reason))
                continue
            taken |= block.nodes
            block = generalise(block, block.again)
            yield Match(block.region.at, functools.partial(block.build, summaries=summaries))
