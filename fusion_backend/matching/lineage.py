"""What follows from what: the descendants of a value, and the marks that values pass on to theirs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from torch import fx

from fusion_backend._torch import dynamo
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value

Marks = TypeVar("Marks", bound=enum.Flag)


class Lineage(Generic[Marks]):
    """Each value's marks are `mark(value, kept, summed)`.

    `summed` joins the marks of all that it sums over, and `kept` those of what it reads elsewhere, but for
    maxima. `own(term)` gives the marks of an operation. A value without a body keeps the marks of the
    inputs that are no larger than it.
    """

    def __init__(
        self,
        graph: Graph,
        none: Marks,
        own: Callable[[Term], Marks],
        mark: Callable[[Value, Marks, Marks], Marks],
    ) -> None:
        self._none, self._own = none, own
        self._marks: dict[fx.Node, Marks] = {}
        self._summed: dict[fx.Node, Marks] = {}
        for value in graph:
            kept = summed = none
            if value.body is None:
                for node in value.node.all_input_nodes:
                    if node in self._marks and graph.value(node).count <= value.count:
                        kept |= self._marks[node]
            else:
                for term in tm.walk([value.body], lambda t: () if t.op in tm.REDUCTIONS else t.args):
                    kept |= self._of(term)
                    summed |= self.within(term) if term.op == "sum" else none
            self._marks[value.node], self._summed[value.node] = mark(value, kept, summed), summed

    def __getitem__(self, value: Value) -> Marks:
        return self._marks.get(value.node, self._none)

    def summed(self, value: Value) -> Marks:
        return self._summed.get(value.node, self._none)

    def inputs(self, value: Value) -> list[Marks]:
        return [self._marks.get(node, self._none) for node in value.node.all_input_nodes]

    def within(self, root: Term) -> Marks:
        """The marks of everything in a term."""
        marks = self._none
        for term in tm.walk([root]):
            marks |= self._of(term)
        return marks

    def _of(self, term: Term) -> Marks:
        return self[term.tensor] if isinstance(term.tensor, Value) else self._own(term)


def descendants(values: Iterable[Value], until: Value) -> set[fx.Node]:
    """The nodes of `values`, and all that is computed from them up to `until`."""
    graph, position = until.graph, until.graph.trace.position
    found = {value.node for value in values}
    pending = list(found)

    def reads_data(user: fx.Node) -> bool:
        is_tensor = dynamo.is_fake(dynamo.example(user))
        return not (dynamo.is_shape_query(user) or (is_tensor and prefilter.fills(graph.value(user))))

    while pending:
        users = [
            user for user in pending.pop().users if user not in found and position[user] <= until.position
        ]
        found.update(users := list(filter(reads_data, users)))
        pending += users
    return found
