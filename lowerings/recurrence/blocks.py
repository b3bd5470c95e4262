"""Loads and stores for the templates, which index by their own variables: `load("v", "batch tokens head columns")`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fusion_backend.codegen import printer
from fusion_backend.codegen.plan import Buffer, Descriptor, Planner
from fusion_backend.codegen.products.blocks import Matrices
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term


@dataclass(frozen=True)
class Lanes:
    """A template's variable that holds `start + tl.arange(0, count)`."""

    start: Expr
    count: int

    @property
    def code(self) -> str:
        return f"{printer.expression(self.start)} + " * (self.start != 0) + f"tl.arange(0, {self.count})"


class Blocks:
    """The memory of one kernel. A block has a dimension for each of its indices that is in `lanes`, in their order."""

    def __init__(
        self,
        planner: Planner,
        buffers: Mapping[str, Buffer],
        lanes: Mapping[str, Lanes],
        movable: frozenset[str],
    ) -> None:
        """`movable` names the buffers that TMA may move, if their strides allow it."""
        self._planner, self._buffers, self._lanes, self._movable = planner, buffers, lanes, movable
        self.descriptors: dict[str, Descriptor] = {}  # filled as the template is rendered

    def define(self, *names: str) -> str:
        """The statement that gives these lanes their values."""
        values = (self._lanes[name].code for name in names)
        return f"{', '.join(names)} = {', '.join(values)}"

    def load(self, name: str, indices: str) -> str:
        """Lanes past the buffer's end are 0."""
        element, lanes = self._element(name, indices)
        if matrices := self._matrices(element, lanes):
            return matrices.load(self._describe(matrices, lanes), *self._place(lanes), {})
        return self._tile(lanes).load(element)

    def store(self, name: str, indices: str, value: str) -> str:
        element, lanes = self._element(name, indices)
        if matrices := self._matrices(element, lanes):
            value = f"({value})" if " " in value else value
            return matrices.store(self._describe(matrices, lanes), *self._place(lanes), {}, value)
        return self._tile(lanes).write(element, value)

    def _element(self, name: str, indices: str) -> tuple[Term, dict[Axis, Lanes]]:
        buffer, words = self._buffers[name], indices.split()
        spread = [word for word in words if word in self._lanes]
        subscripts = dict(zip(spread, ("[:, None]", "[None, :]"), strict=True)) if len(spread) == 2 else {}
        axes = [Axis(word + subscripts.get(word, ""), n) for word, n in zip(words, buffer.shape, strict=True)]
        lanes = {axis: self._lanes[word] for axis, word in zip(axes, words, strict=True) if word in spread}
        return buffer[tuple(axes)], lanes

    def _tile(self, lanes: Mapping[Axis, Lanes]) -> Tile:
        return Tile(self._planner, {axis: own.count for axis, own in lanes.items()})

    def _place(self, lanes: Mapping[Axis, Lanes]) -> tuple[list[int], list[Expr]]:
        return [own.count for own in lanes.values()], [own.start for own in lanes.values()]

    def _matrices(self, element: Term, lanes: Mapping[Axis, Lanes]) -> Matrices | None:
        if len(lanes) != 2 or element.tensor.name not in self._movable:
            return None
        down, across = lanes
        matrices = Matrices.of(self._planner, element, [down], [across])
        if matrices is None:
            return None
        if any(ix.is_static(step) and step * element.dtype.itemsize % 16 for step in matrices.strides[:-1]):
            return None
        return matrices

    def _describe(self, matrices: Matrices, lanes: Mapping[Axis, Lanes]) -> str:
        """Adds a descriptor to the kernel's arguments, and returns its name."""
        height, width = self._place(lanes)[0]
        name = f"{matrices.element.tensor.name}_{height}x{width}"
        self.descriptors[name] = matrices.descriptor((height, width))
        return name
