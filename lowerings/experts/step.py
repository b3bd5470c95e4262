"""One pass over the pairs, as the kernels and the plain PyTorch code both take it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.layer import Matmul

SHARE = ix.size_symbol("share")  # stands for a block of features' number among all those of a pair


@dataclass(frozen=True)
class RoutedStep:
    """Products over each pair, and what is stored for each `feature`. Terms may also use `Routes.place`."""

    name: str
    formula: str
    products: tuple[tuple[Term, Matmul], ...]  # each with the pairs' operand
    feature: Axis
    stores: Mapping[Term, Term]  # the value of each element
    shares: Mapping[Term, Term] = field(default_factory=dict)  # the same, summed over a block of features
    workspaces: tuple[Buffer, ...] = ()  # those that the operands read, if an earlier step has written them

    @property
    def values(self) -> list[Term]:
        return [*self.stores.values(), *self.shares.values()]

    @property
    def parts(self) -> list[tuple[Term, Matmul, Expr]]:
        """The sums that one feature needs: each as its product and its column."""
        return [
            (rows, matmul, column)
            for rows, matmul in self.products
            for column in matmul.parts(self.feature, *self.values) or ()
        ]
