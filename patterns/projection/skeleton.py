"""The two skeletons of a projection. A group binds `linear` once for each weight, and all to one `x`."""

from __future__ import annotations

from fusion_backend.ir.term import Term
from fusion_backend.skeleton import Group, Hole, Operand, Sum, skeleton

t, n, k = Group("token"), Group("column"), Group("depth")


@skeleton
def linear(x: Operand, weight: Hole, biased: Hole) -> Term:
    return biased(Sum(k, x[t, k] * weight[n, k]))[t, n]


@skeleton
def norm(summand: Hole, scaled: Hole) -> Term:
    """How `x` may be computed. The `Sum` stands for each of its sums: a LayerNorm has two."""
    return scaled(Sum(k, summand[t, k]))[t, k]
