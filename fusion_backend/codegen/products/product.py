"""A sum of products in index notation, and how its indices and dtypes map to a matrix product."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend._torch.marks import mark_constant
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.schedule import Sizes
from fusion_backend.codegen.tile import block_for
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
    name: str = "total"  # of its placeholder, and of its accumulator in a kernel
    # The rows and the columns, for operands that need not mention an axis of size 1.
    sides: tuple[tuple[Axis, ...], tuple[Axis, ...]] | None = None

    @property
    def total(self) -> Term:
        return Buffer(self.name, shape_of(self.axes), torch.float32)[self.axes]

    @property
    def factors(self) -> list[Term]:
        return [self.left, self.right]

    @property
    def batch(self) -> tuple[Axis, ...]:
        return tuple(a for a in self._kept if a not in (*self.rows, *self.columns))

    @property
    def rows(self) -> tuple[Axis, ...]:
        return (
            self.sides[0]
            if self.sides
            else tuple(a for a in self._kept if a in self.left.free - self.right.free)
        )

    @property
    def columns(self) -> tuple[Axis, ...]:
        return (
            self.sides[1]
            if self.sides
            else tuple(a for a in self._kept if a in self.right.free - self.left.free)
        )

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


@dataclass(frozen=True)
class VectorSum:
    """A sum beside a product that varies with only its rows or only its columns, such as a sum of squares."""

    total: Term  # its placeholder, at those of the product's axes that it varies with
    factors: tuple[Term, ...]
    of_rows: bool


@dataclass(frozen=True)
class Sums:
    """All that one main loop accumulates. The products differ in nothing but their operands and names."""

    products: tuple[Product, ...]
    vectors: tuple[VectorSum, ...] = ()
    small: Axis | None = None  # the last axis of the columns, if each tile must hold all of it

    @property
    def first(self) -> Product:
        return self.products[0]

    @property
    def totals(self) -> list[Term]:
        return [own.total for own in self.products] + [own.total for own in self.vectors]

    @property
    def lefts(self) -> list[Term]:
        """The distinct left operands. Each is loaded once."""
        return list(dict.fromkeys(product.left for product in self.products))

    @property
    def rights(self) -> list[Term]:
        return list(dict.fromkeys(product.right for product in self.products))

    @property
    def is_one_product(self) -> bool:
        return len(self.totals) == 1 and self.small is None

    @property
    def operand_dtype(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, (product.operand_dtype for product in self.products))

    @property
    def outer_columns(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.first.columns if axis != self.small)

    @property
    def small_block(self) -> int:
        """The columns of a tile that one run of the small index takes: a power of two."""
        return 1 if self.small is None else block_for(self.small.size)

    @property
    def pads_small(self) -> bool:
        """Whether a tile has padding between two runs of the small index."""
        return self.small is not None and self.small.size != self.small_block and bool(self.outer_columns)

    @property
    def sizes(self) -> Sizes:
        """With that padding."""
        padded = extent(self.outer_columns) * self.small_block
        return dataclasses.replace(self.first.sizes, columns=padded) if self.pads_small else self.first.sizes

    def at_column(self, column: Axis) -> dict[Axis, Expr]:
        """The axes that a column of the tiles stands for. Padding repeats the start of its run."""
        if self.small is None or not self.pads_small:
            return ix.flattened(self.first.columns, column)
        outer, within = ix.unflatten(column, [extent(self.outer_columns), self.small_block])
        return ix.flattened(self.outer_columns, outer) | {self.small: ix.mod(within, self.small.size)}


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
