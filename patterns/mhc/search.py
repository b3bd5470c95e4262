"""Runs the pre step's skeletons in turn, and picks the one miss that says most about each block that is left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, NearMiss
from fusion_backend.matching.skeleton.declaration import Skeleton
from fusion_backend.matching.skeleton.row_scope import RowScope
from fusion_backend.matching.skeleton.search import Search
from fusion_backend.patterns.mhc import misses, pre, static
from fusion_backend.skeleton import Bound


def pre_steps(graph: Graph, skeletons: Sequence[Skeleton]) -> Iterator[Match | Miss]:
    reported: set[Any] = set()  # the nodes of the steps' gates
    taken: set[Any] = set()  # the nodes of the steps' residuals
    tried: list[RowScope] = []
    opened: list[RowScope] = []

    def is_open(scope: RowScope) -> bool:
        tried.append(scope)
        is_free = scope.rows.parts == 1 or scope.rows.source.node not in taken
        if may_be := is_free and pre.may_be_step(scope):
            opened.append(scope)
        return may_be

    def lower(m: Bound) -> Iterator[Match | Miss]:
        for step in pre.steps(m):
            reported.update(misses.gates_of(step.scope))
            taken.add(step.scope.rows.source.node)
            yield from pre.lower(step)

    def all_grown() -> list[RowScope]:
        return [scope.grown() for own in skeletons for scope in Search(own, graph).row_scopes()]

    found = [own for skeleton in skeletons for own in skeleton.search(graph, lower, may_start=is_open)]
    yield from (own for own in found if not isinstance(own, NearMiss))
    yield from static.mixes(graph, taken)
    strays = list(misses.stray_sinkhorns(graph, reported, all_grown))
    # With no Sinkhorn and no mix, a product of a normalised tensor is something else.
    before_a_mix = {value.node for own in opened if misses.may_mix(own) for value in own.refused}
    near = [own for own in found if isinstance(own, NearMiss) and own.at.node in before_a_mix]
    # Where an axis is taken for tokens by mistake, what varies with it seems to vary with the token.
    near.sort(key=lambda own: "with token" not in own.reason)
    blocked = filter(None, (misses.obstacle_to_mix(s) for s in tried if s.rows.source.node not in taken))
    by_node = {own.at.node: own for own in (*near, *blocked) if own.at.node not in reported}
    yield from strays or by_node.values()
