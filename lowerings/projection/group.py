"""What one launch computes: products that share an input, and the code on their results."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

PLACE = "place"  # the name of the axis that numbers the rows of a weight within a run


@dataclass(frozen=True)
class WeightRows:
    """`total[token, run, place] = Σ_k weight · operand`, in float32.

    A run has one place, unless a hole sums over several, as a norm does within a head. An adapter's first weight has
    the same rows in every run.
    """

    total: Buffer
    weight: Term  # over the run, the place and `k`
    dtype: torch.dtype  # of the user's product

    @property
    def width(self) -> int:
        return int(self.total.shape[2])

    @property
    def place(self) -> Axis:
        return Axis(PLACE, self.width)

    @property
    def is_shared(self) -> bool:
        return self.total.shape[1] == 1

    @property
    def is_quantised(self) -> bool:
        return bool(codes.stored(self.weight))


@dataclass(frozen=True)
class Branch:
    """Results that need the same rows of the weights. Programs share out its runs.

    The two halves of a rotary are one branch, and so are a gate and what it multiplies.
    """

    run: Axis
    products: tuple[WeightRows, ...]
    results: tuple[tuple[Term, Term], ...]  # elements of an output, and their value
    # A norm's branch has no products. It stores steps of the norm, and each run is one element of a row.
    is_norm: bool = False


@dataclass(frozen=True)
class SharedInput:
    token: Axis
    k: Axis
    operand: Term  # over those two. It may hold sums along the row.
    branches: tuple[Branch, ...]
    tf32: bool = False
    # Whether the launch loads its weights, and lets the next one start, before it waits for the one before it.
    starts_early: bool = False
    gains: tuple[Buffer, ...] = ()  # the inputs of `operand` that may be loaded with the weights

    @property
    def products(self) -> list[WeightRows]:
        return [own for branch in self.branches for own in branch.products]

    def bytes_in_a_row(self, product: WeightRows) -> dict[Term, int]:
        """For each tensor that a weight is read from: how much of it one row takes."""

        def length(read: Term) -> Expr:
            fixed = dict.fromkeys(read.free - {self.k}, ix.ZERO)
            spans = (ix.bounds(ix.substitute(i, fixed)) for i in read.indices)
            return ix.least(ix.numel(high - low + 1 for low, high in spans), self.k.size)

        stored = (read for read in tm.reads(product.weight) if not read.args and read.free - {self.k})
        return {read: int(length(read)) * read.dtype.itemsize for read in stored}
