"""Attention.

Keys that are a `cat` make one segment of tokens for each piece. Where `key` or `value` is a hole over quantised
codes, the pattern is called `quantized_attention`.

| module | its job |
|---|---|
| `candidates` | the prefilter |
| `holes` | grows the holes over the graph, and writes the results out as terms |
| `segments` | cuts the tokens into segments, and normalises the maxima and sums over each |
| `skeleton` | states attention, and binds it to those sums |
| `block` | sorts the axes, and makes the op |
| `written_out` | reports quantised caches that no kernel can read as they are stored |
| `library`, `cost` | say when PyTorch's own kernel, or Inductor, is the better choice |
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any

from torch import fx

from fusion_backend.ir import term as tm
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.attention import library, written_out
from fusion_backend.patterns.attention.block import FusedAttention, longest_block
from fusion_backend.patterns.attention.candidates import (
    Candidate,
    NotAttention,
    candidates,
    decoded_nodes,
    is_projection,
)
from fusion_backend.registry import register_search

_CHAINED = (
    "its weights depend on the scores of other blocks, as in a loop over blocks of keys or in layers that "
    "add up their scores. Give each softmax its own scores, over all its keys at once, to fuse."
)


@register_search("quantized_attention", priority=20)
def find_quantised_attention(graph: Graph) -> Iterator[Match | Miss]:
    if decoded := decoded_nodes(graph):
        yield from written_out.flex_misses(graph, decoded)
        yield from _search(graph, decoded)


# Last, so that a user's own pattern is tried on the same code first.
@register_search("attention", priority=-1000, replaceable=True)
def find_attention(graph: Graph) -> Iterator[Match | Miss]:
    """A block that `quantized_attention` has refused gets no second miss."""
    explained = functools.cache(lambda: {found.at.node for found in find_quantised_attention(graph)})
    for found in _search(graph, decoded=()):
        if isinstance(found, Match) or found.at.node not in explained():
            yield found


def _search(graph: Graph, decoded: Collection[fx.Node]) -> Iterator[Match | Miss]:
    """With `decoded`, attention that reads no codes is skipped."""
    generalise, taken = Generaliser[FusedAttention](graph), set[fx.Node]()
    summaries: dict[Any, Any] = {}
    for candidate in candidates(graph.assuming_static(but=()), decoded):
        mix = candidate.mix
        if decoded and (misses := written_out.projection_misses(candidate)):
            yield from misses
            continue
        reads_codes = not candidate.is_routed and candidate.decoded_operands(mix.node, *candidate.products)
        if mix.node in taken or (decoded and not reads_codes):
            continue
        try:
            _check_mix(candidate)
            library.check_call(mix)
            block = longest_block(candidate, taken)
            library.check_block(block)
            general = generalise(block, block.again)
            library.check_cost(general)
        except NotAttention:
            continue
        except Unfusable as reason:
            # Codes only before the softmax, or in a linear layer after it, may be a router's or an expert's weights.
            if not decoded or (candidate.decoded_operands(mix.node) and not is_projection(mix)):
                yield Miss(mix, str(reason))
            continue
        taken |= block.nodes
        yield Match(general.at, functools.partial(general.build, summaries=summaries))


def _check_mix(candidate: Candidate) -> None:
    """Raises for a candidate that cannot be written out as terms."""
    mix, is_sdpa = candidate.mix, prefilter.SDPA in candidate.mix.operations
    if candidate.is_chained:  # Each link of the chain would take in all the links before it.
        raise NotAttention if is_projection(mix) else Unfusable(_CHAINED)
    if any(operand.has_size_from_data for operand in mix.operands):
        raise Unfusable(
            "its length is read from a tensor by the host. Pass the length as an int, or mask with it, to fuse."
        )
    if mix.body is None:
        recording = mix.graph.trace.recording(mix.node)
        has_dropout = is_sdpa and recording and not recording.repeatable
        raise Unfusable("it has dropout. Set dropout_p=0 to fuse.") if has_dropout else NotAttention
    if is_sdpa and not any(term.op == "peak" for term in tm.walk([mix.body])):
        raise Unfusable("it has a single key, whose value is the result. Nothing needs to change.")
