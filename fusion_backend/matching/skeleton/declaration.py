"""Makes a search of the function that states a skeleton."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.skeleton import derived_prefilter, language
from fusion_backend.matching.skeleton.bound_contraction import ContractionSkeleton
from fusion_backend.matching.skeleton.bound_expression import ExpressionSkeleton
from fusion_backend.matching.skeleton.bound_rows import RowSkeleton
from fusion_backend.matching.skeleton.language import Either, Hole, Operand
from fusion_backend.registry import register_search

Lower = TypeVar("Lower", bound=Callable[[Any], Iterable[Match | Miss]])


class Skeleton:
    """The costly part of a block in index notation, with holes for the user's code around it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        try:
            if untyped := [own.name for own in parameters if own.annotation not in (Operand, Hole)]:
                raise ValueError(f"annotate {untyped[0]} as an Operand or a Hole")
            stated = function(*(own.annotation(own.name) for own in parameters))
            first, *further = stated if isinstance(stated, tuple) and stated else [stated]
            forms = first.forms if isinstance(first, Either) else [first]
            self._parts = language.parts(*forms)
            self.kind = _kind(forms, further, self._parts)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the skeleton {function.__name__} is malformed: {error}") from error

    def may_be_in(self, graph: Graph) -> bool:
        """A prefilter for a pass that binds the skeleton itself."""
        return all(derived_prefilter.may_have(part, graph) for part in reversed(self._parts))

    def search(
        self, graph: Graph, lower: Callable[[Any], Iterable[Match | Miss]], when: Callable[[Any], bool] = bool
    ) -> Iterator[Match | Miss]:
        """What `lower` yields for each block that has the skeleton and passes `when`, and the near misses."""
        if self.kind is None:
            raise ValueError(
                "the matcher does not bind a skeleton with an Exp. Write a pass for it, as attention does"
            )
        return _lowered(self.kind.search(graph, when), lower)

    def lower(
        self, name: str, *, priority: int = 0, when: Callable[[Any], bool] = bool
    ) -> Callable[[Lower], Lower]:
        """Registers `search` with the decorated function as the pattern `name`."""

        def register(lower: Lower) -> Lower:
            register_search(name, priority=priority)(functools.partial(self.search, lower=lower, when=when))
            return lower

        return register


def _lowered(found: Iterable[Any], lower: Callable[[Any], Iterable[Match | Miss]]) -> Iterator[Match | Miss]:
    for m in found:
        try:
            yield from [m] if isinstance(m, Miss) else lower(m)
        except Unfusable as reason:
            yield Miss(m.at, str(reason))


def _kind(forms: Sequence[Term], further: Sequence[Any], parts: Sequence[Term]) -> Any:
    """The called hole, if there is one, says how a search starts and how that hole grows."""
    indices = {index for part in parts for index in part.indices}
    if len({index.name for index in indices}) < len(indices):
        raise ValueError("two of its indices have the same name")
    hole = forms[0].tensor if len(forms) == 1 else None
    if len(further) > bool(hole and hole.is_row):
        raise ValueError("it may return a second result only after a hole over rows, and no third")
    if any(part.tensor.is_exponential for part in parts):
        return None
    if hole and hole.is_row:
        return RowSkeleton(forms[0], *further)
    return ContractionSkeleton(forms[0]) if hole and hole.sums else ExpressionSkeleton(*forms)
