"""The experts' skeleton, which is bound to each sum of a block once `pairs` and `routing` have normalised it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching.skeleton import language
from fusion_backend.matching.skeleton.binding import Binder, Scope
from fusion_backend.patterns.experts.pairs import PairTerms, PendingProduct
from fusion_backend.skeleton import Group, Hole, Index, Operand, Sum, skeleton

t, j = Group("token"), Group("choice")
k, i, n = Index("width"), Index("inner"), Index("column")


@skeleton
def experts(
    x: Operand, chosen: Operand, gate: Hole, up: Hole, down: Hole, activation: Hole, weighted: Hole
) -> Term:
    """`activation` has the first biases and the clamps, and `weighted` the last bias and the routing weights.

    The weights are holes, since they may be decoded. There may be no `up`, or `gate` may hold both side by side.
    """
    expert = chosen[t, j]
    firsts = (Sum(k, x[t, j, k] * weight[expert, i, k]) for weight in (gate, up))
    return Sum(j, weighted(Sum(i, activation(*firsts)[t, j, i] * down[expert, n, i]))[t, j, n])


@dataclass(frozen=True)
class BoundProduct:
    """`rows` times each expert's `weight`, which is a term over `expert`, the product's column and `summed`."""

    product: PendingProduct
    rows: Term
    weight: Term
    expert: Axis
    summed: Axis


def bind(terms: PairTerms, expert: tm.Lookup) -> tuple[list[BoundProduct], BoundProduct] | None:
    """The first products and the second, if they have the skeleton with their weights gathered by `expert`."""
    [weighted] = language.factors(language.summand(experts.forms[0]))
    [form] = weighted.tensor.sums
    first_forms = [total for part in language.factors(form.args[0]) for total in part.tensor.sums]
    *firsts, second = terms.products
    if len(firsts) > len(first_forms):
        return None
    scope = _ProductScope([own.total for own in firsts])
    binder = Binder({t: terms.token_axes, j: terms.choice_axes, n: (second.column,)}, scope)
    found = [_bind_product(binder, form, second, expert)]
    for own, first in zip(first_forms, firsts, strict=False):
        binder.axes[i] = (first.column,)
        found.append(_bind_product(binder, own, first, expert))
    bound = [*filter(None, found)]
    return (bound[1:], bound[0]) if len(bound) == len(found) else None


def _bind_product(
    binder: Binder, form: Term, product: PendingProduct, expert: tm.Lookup
) -> BoundProduct | None:
    if binder.bind(form, product.term) is None:
        return None
    rows, weight = sorted(language.factors(form.args[0]), key=lambda part: bool(part.args))
    if not weight.args or binder.terms[weight.args[0]] is not expert.term:
        return None
    [over_experts], [summed] = (binder.axes[own] for own in (*tm.lookups(weight.indices), *form.detail))
    return BoundProduct(product, binder.terms[rows], binder.terms[weight], over_experts, summed)


@dataclass
class _ProductScope(Scope):
    """Takes each product's two operands as they are, so that no scale moves across it."""

    first_totals: Sequence[object]

    def factors(self, term: Term) -> algebra.Contraction:
        return algebra.Contraction(term.detail, term.args[0].args, ())

    def follows_sum(self, factor: Term) -> bool:
        return any(read.tensor in self.first_totals for read in tm.reads(factor))
