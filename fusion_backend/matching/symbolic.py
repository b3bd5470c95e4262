"""Finds which of a graph's symbolic sizes a match can leave symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from fusion_backend.ir.index import Expr
from fusion_backend.matching.graph import Graph

Found = TypeVar("Found")


class Generaliser(Generic[Found]):
    """Repeats a search that succeeded on the static graph with as many symbolic sizes as it bears.

    The others get guards, so another value of theirs compiles again. Layers are alike, so the sizes that
    suited the last search are tried first.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._last: list[Expr] = []

    def __call__(self, static: Found, search: Callable[[Graph], Found | None]) -> Found:
        best, kept = static, list[Expr]()

        def admit(symbols: Sequence[Expr]) -> bool:
            nonlocal best
            if symbols and (found := search(self._graph.assuming_static(but=[*kept, *symbols]))) is not None:
                best = found
                kept.extend(symbols)
                return True
            return False

        pending = [] if admit(self._last) else [list(self._graph.trace.size_sources)]
        while pending:
            symbols = pending.pop()
            if not admit(symbols) and len(symbols) > 1:
                pending += [symbols[len(symbols) // 2 :], symbols[: len(symbols) // 2]]
        self._last = kept
        return best
