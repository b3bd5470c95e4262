"""Prefilters: whether a form may bind, judged by the names and sizes of calls before anything is lifted.

Each follows from the form that it is given, and may rule out only what the binder would refuse.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.lifting.array import RULES
from fusion_backend.matching.skeleton import language
from fusion_backend.matching.skeleton.language import Index

_ADD = frozenset({"add", "addcmul", "baddbmm", "addmm"})
_MULTIPLY = prefilter.PRODUCTS | {"mul", "div", "addcmul"}
_LINEAR = _ADD | prefilter.TOTALS | {"mul", "div", "neg"}
_SQUARING = prefilter.SCALINGS - {"div"} | prefilter.PRODUCTS | prefilter.NORMS
_DROPOUTS = frozenset({"native_dropout", "bernoulli"})
_IN_HOLES = RULES.keys() - {prefilter.SDPA}
_NEAREST = 24  # values looked at for the addends of one


def may_be(form: Term, value: Value) -> bool:
    """Whether `value` may be `form`, or for a `Sum`, have it in its body."""
    if form.op == "sum":
        if form.args[0].op == "read":
            return bool(value.operations & prefilter.TOTALS)
        return may_sum_squares(value) if language.is_squares(form) else prefilter.may_multiply_and_sum(value)
    if not value.dtype.is_floating_point or not value.operations:
        return False
    if value.operations <= {"stack", "cat"}:  # A loop may have written it, one value of an index at a time.
        is_short = 2 <= len(value.operands) <= max(index.max or 0 for index in form.free)
        pieces = (prefilter.origins(piece) for piece in value.operands)
        return is_short and all(any(source.operations & _ADD for source in piece) for piece in pieces)
    products = [addend for addend in language.addends(form) if addend.op in ("mul", "square")]
    return bool(value.operations & _ADD) and all(
        any(_may_multiply(product, form, addend) for addend in addends(value)) for product in products
    )


def may_have(part: Term, graph: Graph) -> bool:
    """Whether `graph` may have what a called hole needs: its products, and an exponential if it is under `Exp`."""
    exponentials = prefilter.EXPONENTIALS | {prefilter.SDPA}
    if part.tensor.is_exponential and not any(value.operations & exponentials for value in graph):
        return False
    products = (total for total in part.tensor.sums if total.args[0].op != "read")
    return all(any(may_be(total, value) for value in graph) for total in products)


def addends(total: Value) -> list[Value]:
    """`total`, and the nearest values of the same size that it adds up or scales."""

    def before(value: Value) -> list[Value]:
        is_random = value.operations & _DROPOUTS  # For a near miss.
        passes = is_random or prefilter.only(value, _LINEAR)
        return [v for v in value.operands if v.count == total.count] if passes else []

    return prefilter.nearby([total], before, _NEAREST)


def _may_multiply(product: Term, form: Term, value: Value) -> bool:
    """Whether `value` may be `product`. If each factor lacks an index of `form`, two operands must be broadcast."""
    indices = {index for index in form.free if type(index) is Index}
    broadcast = all(not indices <= part.free for part in language.factors(product))
    if not broadcast:
        return bool(value.operations & (_MULTIPLY | prefilter.SCALINGS))
    multiplies = value.operations & (_MULTIPLY - {"linear", prefilter.SDPA})
    return bool(multiplies) and sum(_may_repeat(factor, value.count) for factor in value.operands) >= 2


def _may_repeat(value: Value, count: int, steps: int = 8) -> bool:
    """Whether `value` may have fewer than `count` elements of its own, and be broadcast to that many."""
    if value.count < count or not steps:
        return True
    repeats = (_may_repeat(operand, count, steps - 1) for operand in value.operands)
    if prefilter.only(value) and not prefilter.joins_several(value):
        return any(repeats)  # The others may only lend a shape or a dtype, as in `expand_as`.
    return bool(value.operations & prefilter.SCALINGS) and all(repeats)


def may_sum_squares(value: Value) -> bool:
    if value.operations & prefilter.PRODUCTS and not value.operations & prefilter.NORMS:
        counts = [operand.count for operand in value.operands]
        return prefilter.SDPA not in value.operations and len(set(counts)) < max(len(counts), 2)
    if not value.operations & prefilter.TOTALS:
        return bool(value.operations & prefilter.NORMS)
    before = prefilter.origins(value, prefilter.TOTALS | {"div"})
    return any(other.operations & _SQUARING for other in before)


@dataclass(frozen=True)
class Reach:
    """The values that a hole over rows may grow through, judged by names and sizes."""

    multiples: set[Value]  # of the operand
    values: list[Value]  # the products, and what follows from them

    @staticmethod
    def of(operand: Value, most: int, is_norm: Callable[[Value], object]) -> Reach:
        """The reach of a hole on the products of `operand`, whose values have at most `most` elements."""
        multiples = set(prefilter.nearby([operand], lambda value: filter(_may_scale, value.users)))

        def fits(value: Value) -> bool:
            return value.count <= most or prefilter.only(value) or prefilter.is_summed(value)

        def may_join(value: Value) -> bool:
            adds_operand = "add" in value.operations and not multiples.isdisjoint(value.operands)
            return value.operations <= _IN_HOLES and not adds_operand and fits(value)

        users = (user for value in multiples for user in value.users)
        products = (u for u in users if prefilter.may_multiply_and_sum(u) and not is_norm(u) and fits(u))
        return Reach(multiples, prefilter.nearby(products, lambda value: filter(may_join, value.users)))

    @property
    def is_cut_short(self) -> bool:
        return max(len(self.values), len(self.multiples)) >= prefilter.FARTHEST

    def may_weigh_operand(self) -> bool:
        """Whether a value of the hole may multiply the operand."""
        users = (user for value in self.values for user in value.users if user.operations & _MULTIPLY)
        return self.is_cut_short or any(not self.multiples.isdisjoint(user.operands) for user in users)


def _may_scale(value: Value) -> bool:
    """Whether `value` may be a multiple of an operand."""
    if value.operations & prefilter.PRODUCTS:
        return not prefilter.contracts(value)
    scales = value.operations & (prefilter.SCALINGS | {"rms_norm"})
    return bool(scales and not value.operations & prefilter.TOTALS) or prefilter.only(value)
