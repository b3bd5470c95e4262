"""How a hole grows: forward through the code that uses a value, and backward through the code that feeds it."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import fx

from fusion_backend._torch import dynamo
from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits, prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.surgery import memory_order


def forward(
    start: Value, users: Callable[[Value], Iterable[Value]], joins: Callable[[Value], bool]
) -> Iterator[Value]:
    """In the graph's order, each value that uses `start`, or one yielded before, and for which `joins` holds."""
    queue, seen = [(start.position, start)], {start}
    while queue:
        _, value = heapq.heappop(queue)
        if value is not start:
            if not joins(value):
                continue
            yield value
        for user in users(value):
            if user not in seen:
                seen.add(user)
                heapq.heappush(queue, (user.position, user))


def backward(root: Term, opens: Callable[[Term], bool]) -> Term:
    """`root` with each read that `opens` replaced by how it is computed, and each such `detach` dropped."""

    def expand(term: Term) -> Term | None:
        if not (term.op == "detach" or isinstance(term.tensor, Value)) or not opens(term):
            return None
        return term.args[0] if term.op == "detach" else algebra.opened(term)

    return algebra.inline([root], expand)[0]


def consumers(value: Value) -> list[Value]:
    """The values that need the data of `value`, past any views of it."""
    return [
        value.graph.value(node) for node in value.outside_uses([]) if dynamo.is_fake(dynamo.example(node))
    ]


def descendants(values: Iterable[Value], until: Value) -> set[fx.Node]:
    """The nodes of `values`, and all that is computed from their data up to `until`."""
    graph = until.graph

    def follows(user: fx.Node) -> bool:
        if graph.trace.position[user] > until.position or dynamo.is_shape_query(user):
            return False
        return not (dynamo.is_fake(dynamo.example(user)) and prefilter.fills(graph.value(user)))

    return set(prefilter.nearby((v.node for v in values), lambda node: filter(follows, node.users), math.inf))


@dataclass(frozen=True)
class Epilogue:
    """A value and code after it. Nothing outside uses any of `values` but the last."""

    values: tuple[Value, ...]

    @property
    def end(self) -> Value:
        return self.values[-1]

    @property
    def order(self) -> list[int]:
        return memory_order(self.end.fake)

    @property
    def axes(self) -> list[Axis]:
        """The end's axes, outermost in memory first."""
        return [axis for dim in self.order if isinstance(axis := self.end.axes[dim], Axis)]

    @property
    def sums(self) -> bool:
        """Whether the code after the first value reduces."""
        return any(algebra.reductions(value.body) for value in self.values[1:])

    def element(self) -> Term | None:
        """An element of the end in terms of values outside the epilogue; None past a view with no rule."""
        inside = {dynamo.storage(value.fake) for value in self.values}

        def is_ours(term: Term) -> bool:
            """What lay in this memory before, and an in-place op overwrote, is outside."""
            value = term.tensor
            later = isinstance(value, Value) and value.position >= self.values[0].position
            return later and dynamo.storage(value.fake) in inside

        element = backward(self.end.body, is_ours) if self.end.body else None
        return None if element is None or any(map(is_ours, tm.reads(element))) else element


def epilogues(start: Value, joins: Callable[[Value], bool]) -> Iterator[Epilogue]:
    """The epilogues of `start`, shortest first, through values for which `joins` holds."""
    values, modes = [start], start.graph.trace.modes
    yield Epilogue((start,))
    for value in itertools.islice(forward(start, consumers, lambda _: True), limits.LONGEST_EPILOGUE - 1):
        if value.body is None or modes[value.node] != modes[start.node] or value.is_view or not joins(value):
            return
        values.append(value)
        if not any(earlier.outside_uses(values) for earlier in values[:-1]):
            yield Epilogue(tuple(values))


def sole_use(value: Value) -> bool:
    return len(set(value.outside_uses([]))) == 1
