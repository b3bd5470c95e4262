"""Grows a region of the graph: forward through the code that uses a value, backward through the code that feeds it."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import fx

from fusion_backend._torch import fake_tensors, fx_nodes
from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits, prefilter
from fusion_backend.matching.graph import Value


def forward(
    start: Value, users: Callable[[Value], Iterable[Value]], joins: Callable[[Value], bool]
) -> Iterator[Value]:
    """Walks from `start` to its `users`, in the graph's order, through the values that `joins` accepts."""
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
    """`root` with the body in place of each read that `opens` accepts. A `detach` that it accepts is dropped."""

    def expand(term: Term) -> Term | None:
        if not (term.op == "detach" or isinstance(term.tensor, Value)) or not opens(term):
            return None
        return term.args[0] if term.op == "detach" else algebra.opened(term)

    return algebra.inline([root], expand)[0]


def consumers(value: Value) -> list[Value]:
    """The values that need the data of `value`, past any views of it."""
    return value.graph.values(value.outside_uses([]))


def descendants(values: Iterable[Value], until: Value) -> set[fx.Node]:
    """The nodes of `values`, and every node up to `until` that is computed from their data."""
    graph = until.graph

    def follows(user: fx.Node) -> bool:
        if graph.trace.position[user] > until.position or fx_nodes.is_shape_query(user):
            return False
        return not any(map(prefilter.fills, graph.values([user])))

    return set(prefilter.nearby((v.node for v in values), lambda node: filter(follows, node.users), math.inf))


def escaping(values: Iterable[Value], region: Collection[Value]) -> list[Value]:
    """The `values` that code outside `region` needs. A view counts as a use of the value that owns its memory."""
    return [value for value in values if not value.is_view and value.outside_uses(region)]


def sole_use(value: Value) -> bool:
    return len(set(value.outside_uses([]))) == 1


def may_be_one_sample(value: Value) -> bool:
    """Under batch invariance, whether `value` might differ from row to row in a larger batch.

    In a batch of one it looks the same for all rows, and must not be fused as if it were.
    """
    return value.graph.options.batch_invariant and 1 in value.traced_shape


@dataclass(frozen=True)
class Epilogue:
    """A value and the code after it. Only the last of `values` is used outside the epilogue."""

    values: tuple[Value, ...]

    @property
    def end(self) -> Value:
        return self.values[-1]

    @property
    def sums(self) -> bool:
        """Whether the code after the first value reduces."""
        return any(algebra.reductions(value.body) for value in self.values[1:])

    def opened(self, term: Term, but: Value | None = None) -> Term | None:
        """`term` with the epilogue's values, except `but`, written out. None if a view of one has no body."""
        inside = {fake_tensors.storage(value.fake) for value in self.values}

        def is_ours(term: Term) -> bool:
            """A value that an in-place op of the epilogue overwrote shares its memory, but is an input."""
            value = term.tensor
            later = isinstance(value, Value) and value.position >= self.values[0].position
            return later and value is not but and fake_tensors.storage(value.fake) in inside

        term = backward(term, is_ours)
        return None if any(map(is_ours, tm.reads(term))) else term


def epilogues(start: Value, joins: Callable[[Value], bool], any_mode: bool = False) -> Iterator[Epilogue]:
    """The epilogues of `start`, shortest first, through values for which `joins` holds.

    They end where grad mode or autocast changes, unless `any_mode`.
    """
    values, modes = [start], start.graph.trace.modes
    yield Epilogue((start,))
    for value in itertools.islice(forward(start, consumers, lambda _: True), limits.LONGEST_EPILOGUE - 1):
        is_alike = any_mode or modes[value.node] == modes[start.node]
        if value.body is None or value.is_view or not (is_alike and joins(value)):
            return
        values.append(value)
        if not any(earlier.outside_uses(values) for earlier in values[:-1]):
            yield Epilogue(tuple(values))
