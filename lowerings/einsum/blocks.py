"""The two ways in which a contraction kernel moves a block: by pointers, or through a tensor descriptor."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusion_backend.codegen import printer
from fusion_backend.codegen.plan import Descriptor, Planner
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.einsum.product import LONGEST_AXIS, extent, shape_of

_MOST_DIMENSIONS = 5  # of a descriptor


class Block:
    """Loads and stores that span all of a tile's axes, also those that an address ignores."""

    def __init__(self, beside: Tile, blocks: dict[Axis, int], ragged: Sequence[Axis] = ()) -> None:
        self.tile, self.blocks = beside.sibling(blocks), blocks
        self.tile.ragged.update(ragged)
        self.mask = self.tile.mask(blocks)

    def _pointer(self, element: Term) -> str:
        pointer = self.tile.pointer(element)
        return pointer + "".join(f" + 0 * {a}" for a in self.blocks if not re.search(rf"\b{a}\b", pointer))

    def load(self, element: Term) -> str:
        return f"tl.load({self._pointer(element)}" + (f", mask={self.mask}, other=0.0)" if self.mask else ")")

    def store(self, element: Term, value: str) -> str:
        return f"tl.store({self._pointer(element)}, {value}" + (f", mask={self.mask})" if self.mask else ")")


@dataclass(frozen=True)
class Matrices:
    """A buffer as a stack of matrices that the copy engine can walk."""

    element: Term
    stacked: tuple[Axis, ...]  # pick a matrix
    shape: tuple[Expr, ...]  # of the stack, then of a matrix as it lies in memory
    strides: tuple[Expr, ...]
    transposed: bool  # whether its columns are contiguous

    @staticmethod
    def of(planner: Planner, element: Term, down: Sequence[Axis], across: Sequence[Axis]) -> Matrices | None:
        """None unless `down` and `across` each run together, and just one of them is contiguous."""
        steps: dict[Axis, Expr] = {}
        for axis, stride in zip(element.indices, planner.strides(element.tensor), strict=True):
            if isinstance(axis, Axis) and stride != 0:
                steps[axis] = steps.get(axis, 0) + stride
        for group in (down, across):
            if not group or not steps.keys() >= set(group):
                return None
            if [steps[a] for a in group] != [steps[group[-1]] * n for n in ix.dense_strides(shape_of(group))]:
                return None
        transposed = steps[down[-1]] == 1
        stacked = tuple(axis for axis in steps if axis not in (*down, *across))
        groups = [*([axis] for axis in stacked), *((across, down) if transposed else (down, across))]
        shape, strides = tuple(map(extent, groups)), tuple(steps[group[-1]] for group in groups)
        fits = len(shape) <= _MOST_DIMENSIONS and all(0 < n < LONGEST_AXIS for n in shape if ix.is_static(n))
        if not fits or strides[-1] != 1 or 1 in strides[:-1]:
            return None
        return Matrices(element, stacked, shape, strides, transposed)

    def descriptor(self, size: Sequence[int]) -> Descriptor:
        """For blocks of `size` elements down and across."""
        return Descriptor(self.element.tensor, self.shape, self.strides, self._block(size))

    def load(self, name: str, size: Sequence[int], corner: Sequence[Expr], at: Mapping[Axis, Expr]) -> str:
        flat = f".reshape{self._block(size)[-2:]}" if self.stacked else ""
        return f"{name}.load({self._position(corner, at)}){flat}{'.T' * self.transposed}"

    def store(
        self, name: str, size: Sequence[int], corner: Sequence[Expr], at: Mapping[Axis, Expr], value: str
    ) -> str:
        value += f".to({printer.TRITON_TYPES[self.element.dtype]}){'.T' * self.transposed}"
        stack = f".reshape{self._block(size)}" if self.stacked else ""
        return f"{name}.store({self._position(corner, at)}, {value}{stack})"

    def _block(self, size: Sequence[int]) -> tuple[int, ...]:
        return (1,) * len(self.stacked) + tuple(size[:: -1 if self.transposed else 1])

    def _position(self, corner: Sequence[Expr], at: Mapping[Axis, Expr]) -> str:
        position = [*(at[axis] for axis in self.stacked), *corner[:: -1 if self.transposed else 1]]
        return f"[{', '.join(map(printer.expression, position))}]"
