"""Hyper-connections. A token's residual is `n` streams, which each sublayer reads a mix of and writes back to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fusion_backend.lowerings.mhc.operands import MOST_STREAMS
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import NearMiss
from fusion_backend.patterns.mhc import misses, post, post_pre, pre
from fusion_backend.registry import register_search
from fusion_backend.skeleton import (
    BoundRows,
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


@skeleton
def pre_step(residual: Operand, weight: Hole, gates: Hole, mix: Hole) -> Any:
    """The holes have the rest of the norm, the scales, biases and sigmoids, and Sinkhorn's rounds."""
    x = residual[t, i, h]
    sums = Sum((i, h), x * x), Sum((i, h), weight[r, i, h] * x)
    return gates(*sums)[t, ...], Optional(Sum(i, mix(*sums)[t, i] * x))


@skeleton
def post_step(streams: Operand, layer: Operand, post: Hole, comb: Hole) -> Either:
    spread = post[t, j] * layer[t, h]
    return Either(spread + Sum(i, comb[t, i, j] * streams[t, i, h]), spread + streams[t, j, h])


@register_search("mhc_pre", priority=20)
def find_pre_steps(graph: Graph) -> Iterator[Match | Miss]:
    """A Sinkhorn that no step took gets a miss too, which says more than a near miss would."""
    reported: set[Any] = set()

    def lower(m: BoundRows) -> Iterator[Match | Miss]:
        for step in pre.steps(m):
            reported.update(misses.gates_of(step.hole))
            yield pre.lower(step)

    found = list(pre_step.search(graph, lower, when=pre.may_be_step))
    strays = list(
        misses.stray_sinkhorns(graph, reported, lambda: [m.hole for m in pre_step.kind.all_rows(graph)])
    )
    yield from [own for own in found if not (strays and isinstance(own, NearMiss))] + strays


post_step.lower("mhc_post", priority=21, when=post.is_step)(post.lower)
register_search("mhc_post_pre", priority=19)(post_pre.find_post_then_pre)
