"""Marks that values pass on to what is computed from them: a cheap first look at a whole graph."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Generic, TypeVar

from torch import fx

from fusion_backend._torch import dynamo, eager
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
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
                    if node in self._marks and count(node) <= count(value.node):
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


def calls(value: Value, op: str) -> bool:
    """Whether `value` comes from the ATen op of this name, with or without a body."""
    recording = value.graph.trace.recordings.get(value.node)
    return recording is not None and any(call.name == op for call in recording.calls)


def has_size_from_data(value: Value) -> bool:
    """Whether a size of one of `value`'s inputs comes from a tensor's data, as after `x[: int(n)]`."""
    inputs = [dynamo.example(node) for node in value.node.all_input_nodes]
    return any(dynamo.is_fake(tensor) and eager.hint(tensor.numel()) is None for tensor in inputs)


def count(node: fx.Node) -> int:
    """The elements that a tensor had when it was traced."""
    return eager.hint(dynamo.example(node).numel()) or 0
