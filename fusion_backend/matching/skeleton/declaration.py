"""Makes a search of the function that states a skeleton."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.skeleton import derived_prefilter
from fusion_backend.matching.skeleton.bound import Bound
from fusion_backend.matching.skeleton.generated import Generator
from fusion_backend.matching.skeleton.language import Hole, Operand
from fusion_backend.matching.skeleton.outline import Outline
from fusion_backend.matching.skeleton.search import Search, When
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.registry import register_search

Lower: TypeAlias = Callable[[Bound], Iterable[Match | Miss]]


class Skeleton(Outline):
    """The costly part of a block in index notation, with holes for the user's code around it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        try:
            if untyped := [own.name for own in parameters if own.annotation not in (Operand, Hole)]:
                raise ValueError(f"annotate {untyped[0]} as an Operand or a Hole")
            super().__init__(function(*(own.annotation(own.name) for own in parameters)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"the skeleton {function.__name__} is malformed: {error}") from error

    def may_be_in(self, graph: Graph) -> bool:
        """A prefilter for the whole graph."""
        return all(derived_prefilter.may_have(part, graph) for part in reversed(self.parts))

    def search(
        self, graph: Graph, lower: Lower, when: When = bool, may_start: When = bool, grows: bool = True
    ) -> Iterator[Match | Miss]:
        """What `lower` yields for each block that has the skeleton and passes `when`, and the near misses.

        `may_start` is a further prefilter. It gets the value where a search starts, or a hole's `RowScope`.
        A `lower` that picks its own epilogue with `Bound.factored` saves time with `grows=False`.
        """
        for m in Search(self, graph, grows).blocks(when, may_start):
            try:
                yield from [m] if isinstance(m, Miss) else lower(m)
            except Unfusable as reason:
                yield Miss(m.at, str(reason))

    def lower(self, name: str, *, priority: int = 0, when: When = bool) -> Callable[[Lower], Lower]:
        """Registers `search` with the decorated function as the pattern `name`."""

        def register(lower: Lower) -> Lower:
            register_search(name, priority=priority)(functools.partial(self.search, lower=lower, when=when))
            return lower

        return register

    def register(self, name: str, priority: int = 0, when: When = bool) -> None:
        """Registers the skeleton as the pattern `name`, with a generated kernel."""
        register_search(name, priority=priority)(
            lambda graph: self.search(graph, Generator(graph).lower, when)
        )
