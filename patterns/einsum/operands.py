"""Where a product's operands lie in memory, and which of them PyTorch would copy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from fusion_backend._torch import aten_calls, eager, fake_tensors
from fusion_backend._torch.fx_nodes import example
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.size_hints import traced
from fusion_backend.matching.trace import run

_FARTHEST = 32  # calls between an operand and the tensor that it is a copy of


def unscaled(factor: Term) -> Term:
    """The stored element that `factor` scales, if it does; else `factor`."""
    if factor.op not in ("mul", "div", "cast", "detach") or stored(factor):
        return factor
    return unscaled(max(factor.args, key=lambda arg: len(arg.free)))


def stored(factor: Term) -> Term | None:
    """The read that `factor` is, detached or not."""
    return stored(factor.args[0]) if factor.op == "detach" else factor if factor.op == "read" else None


@dataclass(frozen=True)
class StoredOperand:
    """An element of a tensor in memory, and how far each axis moves it."""

    term: Term
    strides: dict[Axis, int]
    value: Value | None = None  # None for the result of an earlier product

    @staticmethod
    def of(factor: Term) -> StoredOperand | None:
        read = stored(factor)
        if read is None or (steps := strides(read)) is None:
            return None
        return StoredOperand(factor, steps, read.tensor)

    @property
    def is_input(self) -> bool:
        """Whether it is an argument or a parameter of the graph."""
        return self.value is not None and self.value.is_input

    def by_stride(self, axes: Sequence[Axis]) -> list[Axis]:
        return sorted(axes, key=lambda axis: -self.strides[axis])

    def runs_together(self, axes: Sequence[Axis], size: Callable[[Axis], int]) -> bool:
        """Whether `axes`, outermost first, step through memory as one axis would."""
        return all(self.strides[a] == self.strides[b] * size(b) for a, b in itertools.pairwise(axes))


def strides(read: Term) -> dict[Axis, int] | None:
    """How far each axis moved `read` in memory when it was traced. None unless a view could do the same."""
    value = read.tensor
    steps = [eager.typical(step) for step in value.fake.stride()]
    offset = ix.simplify(sum(traced(value.graph, i) * s for i, s in zip(read.indices, steps, strict=True)))
    found = {part: step for part, step in ix.addends(offset).items() if part != 1}
    if read.args or not all(isinstance(a, Axis) and s.is_Integer and s > 0 for a, s in found.items()):
        return None
    return {axis: int(found.get(axis, 0)) for axis in read.free}


def _hidden_copies(value: Value) -> set[int]:
    """The storages that PyTorch copies from inside the op that computes `value`."""
    node, trace = value.node, value.graph.trace
    if trace.is_element(node) or trace.writes(node):
        return set()
    with fake_tensors.without_guards(value.fake):
        recording = aten_calls.record(lambda: run(node), [value.fake], trace.modes[node], whole=())
    copies = [call for call in recording.calls if call.name in ("clone", "_to_copy")]
    return {fake_tensors.storage(call.arguments["self"]) for call in copies}


def staged(value: Value, sources: Collection[Value]) -> set[Value]:
    """The `sources` that reach the op of `value` through a copy: the user's, or one inside the op."""
    nodes, hidden = {source.node: source for source in sources}, _hidden_copies(value)
    found = set()
    for argument in (node for node in value.node.all_input_nodes if fake_tensors.is_fake(example(node))):
        memory = fake_tensors.storage(example(argument))
        before = prefilter.nearby([argument], lambda n: () if n in nodes else n.all_input_nodes, _FARTHEST)
        for node in before:
            if node in nodes and (memory != fake_tensors.storage(example(node)) or memory in hidden):
                found.add(nodes[node])
    return found
