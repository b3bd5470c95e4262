"""Fits the experts' operands to the generator's main loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from fusion_backend.codegen import printer
from fusion_backend.codegen.plan import Descriptor, Planner
from fusion_backend.codegen.products.blocks import Matrices
from fusion_backend.codegen.products.product import Product, undetached
from fusion_backend.ir import codes
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.layer import Matmul

COUNT = ix.size_symbol("count")  # a kernel's variable: how many pairs its tile or its expert has
_TMA_ALIGNMENT = 16  # bytes


def gathered_product(left: Term, right: Term, axes: Sequence[Axis], summed: Axis, **fields: Any) -> Product:
    """`axes` are the rows and the columns. An operand need not mention them: it is read at the kernel's `pair`."""
    return Product(left, right, tuple(axes), (summed,), sides=((axes[0],), (axes[1],)), **fields)


def row_bytes(planner: Planner, read: Term, axis: Axis) -> int:
    """The bytes that `read` takes for all of `axis`, if they lie together. Else 0."""
    if read.args or axis not in read.free:
        return 0
    offset = sum(i * step for i, step in zip(read.indices, planner.strides(read.tensor), strict=True))
    first, last = (ix.substitute(offset, {axis: at}) for at in (ix.ZERO, axis.size - 1))
    span = ix.simplify(last - first) + 1
    return int(span) * read.dtype.itemsize if ix.is_static(span) and 1 < span <= axis.size else 0


def has_rows_of_codes(planner: Planner, matmul: Matmul) -> bool:
    """Whether its weight is quantised, with the codes of each sum side by side."""
    return any(row_bytes(planner, read, matmul.summed) for read in codes.stored(matmul.weight))


@dataclass(frozen=True)
class ShiftedMatrices(Matrices):
    """Matrices whose blocks are counted from `origin`."""

    origin: tuple[Expr, ...]

    def load(self, name: str, size: Sequence[int], corner: Sequence[Expr], at: Mapping[Axis, Expr]) -> str:
        return super().load(name, size, [a + b for a, b in zip(corner, self.origin, strict=True)], at)


@dataclass(frozen=True)
class SideBySide(ShiftedMatrices):
    """Transposed matrices whose block has some columns of the first half, then the same ones of the second."""

    def descriptor(self, size: Sequence[int]) -> Descriptor:
        (*stack, columns, depth), (*steps, step, last) = self.shape, self.strides
        shape, strides = (
            (*stack, sympy.Integer(2), columns // 2, depth),
            (*steps, columns // 2 * step, step, last),
        )
        return Descriptor(self.element.tensor, shape, strides, (*[1] * len(stack), 2, size[1] // 2, size[0]))

    def load(self, name: str, size: Sequence[int], corner: Sequence[Expr], at: Mapping[Axis, Expr]) -> str:
        position = map(printer.expression, (*self.stacked, 0, ix.floordiv(corner[1], 2), corner[0]))
        return f"{name}.load([{', '.join(position)}]).reshape({size[1]}, {size[0]}).T"


def for_tma(
    planner: Planner,
    term: Term,
    axes: Sequence[Axis],
    origin: Sequence[Expr] = (0, 0),
    is_own: bool = False,
) -> Matrices | None:
    """`term` as blocks down and across `axes`, from `origin` on, if TMA can move them.

    A buffer that `is_own` is one that the op allocates.
    """
    term = undetached(term)
    if term.op != "read" or (found := Matrices.of(planner, term, axes[:1], axes[1:])) is None:
        return None
    starts = [origin[0 if found.transposed else 1], *(found.strides[:-1] if is_own else ())]
    if any(ix.exact_quotient(n * term.dtype.itemsize, _TMA_ALIGNMENT) is None for n in starts):
        return None
    return (
        ShiftedMatrices(**vars(found), origin=tuple(origin))
        if is_own or term.tensor in planner.aligned
        else None
    )
