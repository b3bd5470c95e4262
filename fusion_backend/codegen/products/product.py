"""A sum of products in index notation, and how its indices and dtypes map to a matrix product."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend._torch.marks import mark_constant
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.schedule import Sizes
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
LONGEST_AXIS = 2**31 - 2**16  # that a 32-bit index can pad to whole tiles
ALIGNMENT = 16  # elements; Triton vectorises along sizes that it knows to be multiples of this


@dataclass(frozen=True)
class Product:
    """`total[axes] = alpha · Σ over summed of left · right`, in float32."""

    left: Term
    right: Term
    axes: tuple[Expr, ...]  # outermost in memory first; 0 for a dimension of size 1
    summed: tuple[Axis, ...]  # outermost first
    dtype: torch.dtype  # the user's product has it: operands may be rounded to it, and no further
    alpha: float = 1.0  # as in `addmm`: it multiplies after the sum, in the backward pass too
    tf32: bool = False
    invariant: bool = False
    aligned: tuple[Expr, ...] = ()  # symbolic sizes that are multiples of 16
    decodes: bool = False  # `left` is a quantised weight, and the one summed axis has a static size

    @property
    def total(self) -> Term:
        return Buffer("total", shape_of(self.axes), torch.float32)[self.axes]

    @property
    def factors(self) -> list[Term]:
        return [self.left, self.right]

    @property
    def batch(self) -> tuple[Axis, ...]:
        return tuple(a for a in self._kept if (a in self.left.free) == (a in self.right.free))

    @property
    def rows(self) -> tuple[Axis, ...]:
        return tuple(a for a in self._kept if a in self.left.free - self.right.free)

    @property
    def columns(self) -> tuple[Axis, ...]:
        return tuple(a for a in self._kept if a in self.right.free - self.left.free)

    @property
    def _kept(self) -> list[Axis]:
        return [axis for axis in self.axes if isinstance(axis, Axis)]

    @property
    def sizes(self) -> Sizes:
        return Sizes(*map(extent, (self.batch, self.rows, self.columns, self.summed)))

    @property
    def is_direct(self) -> bool:
        """Whether the factors are multiplied as they lie in memory."""
        return all(is_stored(term) and term.dtype == self.operand_dtype for term in self.factors)

    @property
    def operand_dtype(self) -> torch.dtype:
        """What the operands are multiplied in: 16 bits if that loses nothing, so that tensor cores can."""
        if self.dtype == torch.float32:
            for dtype in (torch.float16, torch.bfloat16):
                if all(is_stored(term) and holds(dtype, term.dtype) for term in (self.left, self.right)):
                    return dtype
        return self.dtype


def holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether the float `dtype` has every value of `other`."""
    return dtype == other or other.itemsize == 1 or (dtype == torch.float32 and other.itemsize == 2)


def undetached(term: Term) -> Term:
    return undetached(term.args[0]) if term.op == "detach" else term


def is_stored(term: Term) -> bool:
    """Whether `term` is an element in memory, not something computed from one."""
    return undetached(term).op == "read"


def shape_of(axes: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(axis.size if isinstance(axis, Axis) else 1 for axis in axes)


def extent(axes: Iterable[Axis]) -> Expr:
    return ix.numel(axis.size for axis in axes)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


mark_constant(allows_tf32)  # Dynamo guards the setting itself.
