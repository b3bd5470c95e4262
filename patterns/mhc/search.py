"""Runs the pre step's skeletons in turn, and picks the one miss that says most about each block that is left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, NearMiss
from fusion_backend.matching.skeleton.declaration import Skeleton
from fusion_backend.patterns.mhc import misses, pre, static
from fusion_backend.skeleton import BoundRows


def pre_steps(graph: Graph, skeletons: Sequence[Skeleton]) -> Iterator[Match | Miss]:
    reported: set[Any] = set()  # the nodes of the steps' gates
    taken: set[Any] = set()  # those of their residuals
    tried: list[BoundRows] = []
    opened: list[BoundRows] = []

    def is_open(m: BoundRows) -> bool:
        tried.append(m)
        if may_be := (m.rows.parts == 1 or m.rows.source.node not in taken) and pre.may_be_step(m):
            opened.append(m)
        return may_be

    def lower(m: BoundRows) -> Iterator[Match | Miss]:
        for step in pre.steps(m):
            reported.update(misses.gates_of(step.hole))
            taken.add(step.rows.source.node)
            yield from pre.lower(step)

    found = [own for skeleton in skeletons for own in skeleton.search(graph, lower, when=is_open)]
    yield from (own for own in found if not isinstance(own, NearMiss))
    yield from static.mixes(graph, taken)
    strays = list(
        misses.stray_sinkhorns(
            graph, reported, lambda: [m.hole for own in skeletons for m in own.kind.all_rows(graph)]
        )
    )
    # With no Sinkhorn and no mix, a product of a normalised tensor is something else.
    before_a_mix = {value.node for m in opened if misses.may_mix(m) for value in m.hole.refused}
    near = [own for own in found if isinstance(own, NearMiss) and own.at.node in before_a_mix]
    # Where an axis is taken for tokens by mistake, what varies with it seems to vary with the token.
    near.sort(key=lambda own: "with token" not in own.reason)
    blocked = filter(None, (misses.obstacle_to_mix(m) for m in tried if m.rows.source.node not in taken))
    yield from (
        strays or {own.at.node: own for own in (*near, *blocked) if own.at.node not in reported}.values()
    )
