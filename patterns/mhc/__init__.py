"""Hyper-connections. A token's residual is `n` streams, which each sublayer reads a mix of and writes back to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fusion_backend.lowerings.mhc.operands import MOST_NORMALISED_APART, MOST_STREAMS
from fusion_backend.matching.graph import Graph
from fusion_backend.patterns.mhc import post, post_pre, search
from fusion_backend.registry import register_search
from fusion_backend.skeleton import (
    Either,
    Group,
    Hole,
    Index,
    Match,
    Miss,
    Operand,
    Optional,
    Sum,
    skeleton,
)

t, h, r = Group("token"), Index("column"), Group("row", max=128)
i, j = Index("i", size="n", max=MOST_STREAMS), Index("j", size="n", max=MOST_STREAMS)
s = Index("stream", max=MOST_NORMALISED_APART)


@skeleton
def pre_step(residual: Operand, weight: Hole, gates: Hole, mix: Hole) -> Any:
    """The holes have the rest of the norm, the scales, biases and sigmoids, and Sinkhorn's rounds."""
    x = residual[t, i, h]
    sums = Sum((i, h), x * x), Sum((i, h), weight[r, i, h] * x)
    return gates(*sums)[t, ...], Optional(Sum(i, mix(*sums)[t, i] * x))


@skeleton
def pre_step_per_stream(residual: Operand, weight: Hole, gates: Hole, mix: Hole) -> Any:
    """As in the first hyper-connections and in attention residuals: one norm and one weight serve each stream."""
    x = residual[t, s, h]
    sums = Sum(h, x * x), Sum(h, weight[r, h] * x)
    return gates(*sums)[t, ...], Sum(s, mix(*sums)[t, s] * x)


@skeleton
def post_step(streams: Operand, layer: Operand, bias: Operand, post: Hole, comb: Hole) -> Either:
    spread, carried = post[t, j] * layer[t, h], Sum(i, comb[t, i, j] * streams[t, i, h])
    return Either(spread + carried, spread + streams[t, j, h], spread + post[t, j] * bias[h] + carried)


@register_search("mhc_pre", priority=20)
def find_pre_steps(graph: Graph) -> Iterator[Match | Miss]:
    return search.pre_steps(graph, [pre_step, pre_step_per_stream])


post_step.lower("mhc_post", priority=21, when=post.is_step)(post.lower)
register_search("mhc_post_pre", priority=19)(post_pre.find_post_then_pre)
