"""Proposes where a formula might lie in a graph: a region, and the values that would be its arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.matching import limits, prefilter
from fusion_backend.matching.by_example import fingerprint
from fusion_backend.matching.by_example.formula import Anchor
from fusion_backend.matching.graph import Value

Region = frozenset[Value]

_SURPLUS = 3  # values at a growing region's edge beyond the formula's arguments. They may turn out to share a source.


class TooMany(Exception):
    """The search reached a limit in `region`."""

    def __init__(self, region: Region) -> None:
        self.region = region


def in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: (value.position, value.version))


class Cuts:
    """The search in one graph for the arguments that one result of a formula reads.

    A region first grows by whole operations, each with all the views and casts before it, and stops once it reads
    tensors more often than the formula does. Only one with the formula's fingerprint is then cut among its views.
    """

    def __init__(self, anchor: Anchor) -> None:
        self.anchor = anchor
        self._functions = functools.cache(lambda value: fingerprint.functions(value.body))
        self._occurrences = functools.cache(lambda value: fingerprint.occurrences(value.body))
        self._with_views = functools.cache(_with_views)
        self.identity = functools.cache(lambda v: (algebra.peel(v[v.axes], lambda cast: False), v.shape))

    def ending_in(self, root: Value) -> Iterator[tuple[list[Value], Region]]:
        """Tensors for the formula, each time with the region between them and `root`. The largest come first."""
        for region in self._regions(root) if self._may_end_in(root) else ():
            seen = set()
            for inside in self._with_fewer_views(region, root):
                edge = frozenset(map(self.identity, _edge(inside)))
                if edge not in seen:  # A copy changes nothing.
                    seen.add(edge)
                    yield from ((values, inside) for values in self._arguments(inside, root))

    def _may_end_in(self, root: Value) -> bool:
        """Whether the formula's functions are all applied on the way to `root`, with no other in between."""
        if not self._fits(root) or root.body is None or (root.body.op == "read" and not root.is_slice):
            return False
        if fingerprint.is_total(root.body) and not self.anchor.is_total:
            return False
        most = 2 * self.anchor.size + 8  # A spelling may have several values for each operation.
        before = prefilter.nearby([root], lambda value: filter(self._fits, value.sources), most)
        return self._has_all_operations(before)

    def _fits(self, value: Value) -> bool:
        return value.body is not None and self._functions(value) <= self.anchor.functions

    def _has_all_operations(self, values: Iterable[Value]) -> bool:
        sums = not self.anchor.has_sum or any(value.operations & prefilter.SUMS for value in values)
        return sums and set().union(*map(self._functions, values)) == self.anchor.functions

    def _regions(self, root: Value) -> list[Region]:
        anchor, queue = self.anchor, [self._with_views(root)]
        seen, complete = set(queue), []
        for inside in queue:
            edge = _edge(inside)
            # A constant may yet join the region.
            varying = [value for value in edge if not value.is_constant]
            if (
                len(varying) > len(anchor.tensors) + _SURPLUS
                or self._reads(inside, root, varying) > anchor.occurrences
            ):
                continue
            if len(edge) <= len(anchor.tensors) and self._has_all_operations(inside):
                complete.append((inside, edge))
            for larger in (inside | self._with_views(value) for value in edge if self._fits(value)):
                if larger not in seen and len(seen) < limits.MOST_CUTS:
                    seen.add(larger)
                    queue.append(larger)
        if len(seen) == limits.MOST_CUTS and not complete:
            raise TooMany(queue[-1])
        return [
            inside
            for inside, edge in reversed(complete)
            if self._reads(inside, root, edge) == anchor.occurrences and self._arguments(inside, root)
        ]

    def _reads(self, inside: Region, root: Value, counted: Iterable[Value]) -> int:
        """How often the `counted` values appear when the region is written out as one formula."""
        counts = dict.fromkeys(counted, 1)
        for value in in_order(inside):
            counts[value] = sum(n * counts.get(source, 0) for source, n in self._occurrences(value).items())
        return counts[root]

    def _with_fewer_views(self, region: Region, root: Value) -> Iterator[Region]:
        """`region`, then ever less of it, without the views at its edge."""
        queue, seen = [region], {region}
        for inside in queue:
            yield inside
            for value in in_order(inside - {root}):
                is_outermost, smaller = _is_view(value) and value.sources[0] not in inside, inside - {value}
                if is_outermost and smaller not in seen and len(seen) < limits.MOST_CUTS:
                    seen.add(smaller)
                    queue.append(smaller)

    def _arguments(self, inside: Region, root: Value) -> list[list[Value]]:
        """The orders of the values at the region's edge in which the formula has the region's fingerprint."""
        distinct = {self.identity(value): value for value in _edge(inside)}
        if not 0 < len(distinct) <= len(self.anchor.tensors):
            return []
        places, values = list(distinct), list(distinct.values())
        prints = {value: fingerprint.argument(places.index(self.identity(value))) for value in _edge(inside)}
        sums: dict[Value, int] = {}
        for value in in_order(inside):
            assert value.body is not None
            prints[value] = fingerprint.fingerprint(value.body, prints)
            sums[value] = fingerprint.summed_addends(value.body, sums)
        if sums[root] > self.anchor.most_sums:
            return []
        return [[values[at] for at in own] for own in self.anchor.assignments(len(values), prints[root])]


def _is_view(value: Value) -> bool:
    """Or a copy, or a cast."""
    parts = tm.walk([value.body] if value.body else [])
    return len(value.sources) == 1 and all(part.op in ("read", "cast", "detach") for part in parts)


def _with_views(value: Value) -> Region:
    return frozenset(prefilter.nearby([value], lambda other: filter(_is_view, other.sources)))


def _edge(inside: Region) -> list[Value]:
    """The values outside the region that it reads."""
    sources = dict.fromkeys(source for value in in_order(inside) for source in value.sources)
    return [source for source in sources if source not in inside]
