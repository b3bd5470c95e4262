"""The head's skeleton, which is bound to a product, and to each sum over words once `readers` has normalised it."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.softmax import Summand
from fusion_backend.ir.term import Term
from fusion_backend.matching.skeleton.binding import Axes, Binder, Scope
from fusion_backend.matching.skeleton.scopes import SoftmaxScope
from fusion_backend.skeleton import Exp, Group, Hole, Operand, Sum, skeleton

t, v, h = map(Group, ("token", "word", "depth"))


@skeleton
def linear_log_softmax(hidden: Operand, weight: Operand, logit: Hole, share: Hole, result: Hole) -> Term:
    """`logit` has the bias, casts, temperature and soft cap. `result` has the labels and the loss.

    The last two sums are those of an entropy and of label smoothing, and may be absent.
    """
    z = logit(Sum(h, hidden[t, h] * weight[v, h]))[t, v]
    return result(Sum(v, Exp(z)), Sum(v, Exp(z) * z), Sum(v, share[v] * z))[t]


def bind_product(summed: Sequence[Axis], factors: Sequence[Term], word: Axis) -> tuple[Term, Term] | None:
    """The hidden state and the weight, if these are the factors of a head's product with its words along `word`."""
    form, total = linear_log_softmax.sums[0], algebra.Contraction(tuple(summed), tuple(factors), ())
    bindings = Binder(_axes(factors, word, *summed), Scope()).bind_contraction(form, total) or {}
    parts = {part.tensor.name: term for part, term in bindings.items()}
    return (parts["hidden"], parts["weight"]) if parts and word in parts["weight"].free else None


def has_sum(summand: Summand, logit: Term, word: Axis) -> bool:
    """Whether the skeleton has the sum of `summand` over `word`. A sum of shares alone counts as one with `logit`."""
    factors = [*summand.inner, *filter(None, [summand.scored])]
    if summand.exponent:
        factors.insert(0, tm.apply("exp", summand.exponent.score))
    elif not summand.scored:
        factors.append(logit)
    return bool(SoftmaxScope(logit).bind(linear_log_softmax.forms[0], _axes(factors, word), word, factors))


def _axes(factors: Sequence[Term], word: Axis, *summed: Axis) -> Axes:
    return {t: ix.by_name(tm.free_axes(*factors) - {word, *summed}), v: (word,)}
