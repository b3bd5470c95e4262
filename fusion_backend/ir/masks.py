"""Reads masks: where a term is -inf, and which range of an axis a condition leaves."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import intervals
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.intervals import Interval
from fusion_backend.ir.term import Term

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_WIDE_INTEGERS = (torch.int32, torch.int64)
_SIGNS = {"cast": [1], "add": [1, 1], "sub": [1, -1], "neg": [-1]}  # of the arguments of a linear op
_INT64 = intervals.of_dtype(torch.int64)
_FAR = 2**60  # Limits this far from 0 all say the same about an axis.


def unmasked(term: Term, data: frozenset[Term]) -> tuple[list[Term], Term]:
    """Conditions that `term` is -inf without, none of which reads `data`, and its value where all hold.

    What is added to -inf is taken to be finite.
    """

    @functools.cache  # A term may have many users.
    def of(part: Term) -> tuple[list[Term], Term]:
        conditions, rest = _unmasked(part, data, of)
        return list(dict.fromkeys(conditions)), rest

    return of(term)


def _unmasked(
    term: Term, data: frozenset[Term], of: Callable[[Term], tuple[list[Term], Term]]
) -> tuple[list[Term], Term]:
    op, args = term.op, term.args
    if op == "where" and data.isdisjoint(tm.walk(args[:1])):
        for kept, dropped, holds in ((args[1], args[2], True), (args[2], args[1], False)):
            if _is_minus_infinity(dropped):
                conditions, rest = of(kept)
                return conjuncts(args[0], holds) + conditions, rest
    if op == "add":
        (left, a), (right, b) = map(of, args)
        return left + right, a if _is_zero(b) else b if _is_zero(a) else a + b
    if op == "mul" and args[0].op == "const":
        args = args[::-1]
    scales = op in ("mul", "div") and args[1].op == "const" and 0 < args[1].detail < math.inf
    if (
        scales
        or op in ("sub", "detach")
        or (op == "cast" and _is_wide_float(term) and _is_wide_float(args[0]))
    ):
        conditions, rest = of(args[0])
        return conditions, rest if op == "cast" and _is_zero(rest) else tm.rebuild(term, [rest, *args[1:]])
    if op in ("read", "log", "where") and _is_wide_float(term) and data.isdisjoint(tm.walk([term])):
        finite = op == "where" and all(a.op == "const" and math.isfinite(a.detail) for a in args[1:])
        return [] if finite else [tm.apply("ne", term, -math.inf)], term
    return [], term


def _is_wide_float(term: Term) -> bool:
    return term.dtype.is_floating_point and term.dtype.itemsize > 1


def _is_zero(term: Term) -> bool:
    return term.op == "const" and term.detail == 0


def _is_minus_infinity(term: Term) -> bool:
    while term.op == "cast" and _is_wide_float(term):
        term = term.args[0]
    return term.op == "const" and term.detail == -math.inf


def conjuncts(condition: Term, holds: bool = True) -> list[Term]:
    """Conditions that are all true just where `condition` equals `holds`. Each is listed once."""
    found: dict[Term, None] = {}
    pending, seen = [(condition, holds)], set()
    while pending:
        if (claim := pending.pop()) not in seen:
            seen.add(claim)
            if (parts := _parts(*claim)) is None:
                found[_stated(*claim)] = None
            pending += reversed(parts or [])
    return list(found)


def _parts(condition: Term, holds: bool) -> list[tuple[Term, bool]] | None:
    """The conditions, each with its value, that together make `condition` equal `holds`. None if it has no parts."""
    op, args = condition.op, condition.args
    if op == "const" and condition.detail == holds:
        return []
    if op == "logical_not":
        return [(args[0], not holds)]
    if op == ("logical_and" if holds else "logical_or"):
        return [(args[0], holds), (args[1], holds)]
    if op == "where" and args[2].op == "const" and args[2].detail != holds:  # as `tril` leaves it
        return [(args[0], True), (args[1], holds)]
    if op == "where" and args[1].op == "const" and args[1].detail != holds:
        return [(args[0], False), (args[2], holds)]
    if (
        op in ("eq", "ne")
        and _is_zero(args[1])
        and args[0].op == "cast"
        and args[0].args[0].dtype == torch.bool
    ):
        return [(args[0].args[0], holds == (op == "ne"))]
    return None


def _stated(condition: Term, holds: bool) -> Term:
    if holds:
        return condition
    if condition.op in _NEGATED and not condition.args[0].dtype.is_floating_point:
        return tm.apply(_NEGATED[condition.op], *condition.args)
    return tm.apply("logical_not", condition)


def zeroed(term: Term) -> tuple[Term, Term] | None:
    """If `term` chooses between a value and 0: the condition for the value, and the value."""
    if term.op != "where" or not any(map(_is_zero, term.args[1:])):
        return None
    condition, first, second = term.args
    return (condition, first) if _is_zero(second) else (tm.apply("logical_not", condition), second)


def all_of(conditions: Sequence[Term]) -> Term:
    return functools.reduce(functools.partial(tm.apply, "logical_and"), conditions)


@dataclass(frozen=True)
class Limit:
    """`axis < at` if `upper`, else `axis >= at`."""

    upper: bool
    at: Term


def limit(condition: Term, axis: Axis) -> Limit | None:
    """`condition` as a limit on `axis`, if it is one."""
    if condition.op not in _NEGATED:
        return None
    dimensions = {symbol for own in condition.free for symbol in own.size.free_symbols}
    sides = [_linear(side, axis, dimensions) for side in condition.args]
    small, large = sides if condition.op in ("lt", "le") else sides[::-1]
    if small is None or large is None:
        return None
    difference = _Linear.sum([(1, large), (-1, small)])  # It is > 0, or >= 0.
    if abs(difference.slope) != 1:
        return None
    upper = difference.slope < 0
    addends = {term: times if upper else -times for term, times in difference.addends.items() if times}
    shift = int(upper == (condition.op in ("le", "ge")))
    shift += sum(addends.pop(term) * term.detail for term in list(addends) if term.op == "const")
    return Limit(upper, _saturating_sum(addends, shift, dimensions))


@dataclass(frozen=True)
class _Linear:
    """`slope * axis` plus each of `addends` so many times. They are int64, and do not depend on the axis."""

    slope: int
    addends: dict[Term, int]

    @staticmethod
    def sum(signed: Sequence[tuple[int, _Linear]]) -> _Linear:
        addends = collections.Counter[Term]()
        for sign, part in signed:
            addends.update({term: sign * times for term, times in part.addends.items()})
        return _Linear(sum(sign * part.slope for sign, part in signed), addends)


def _linear(root: Term, axis: Axis, dimensions: Collection[Expr]) -> _Linear | None:
    """None also if the user's arithmetic may wrap around at some positions, as `j + sys.maxsize` does."""

    def combine(term: Term, parts: list[_Linear | None]) -> _Linear | None:
        if term.dtype not in _WIDE_INTEGERS:
            return None
        if axis not in term.free:
            return _Linear(0, {term if term.op == "const" else tm.cast(term, torch.int64): 1})
        if term.op == "index":
            slope = ix.addends(term.detail).get(axis, ix.ZERO)
            rest = tm.index(ix.simplify(term.detail - slope * axis))
            found = _Linear(int(slope), {rest: 1}) if slope.is_Integer and axis not in rest.free else None
        elif term.op in _SIGNS and all(parts):
            found = _Linear.sum([*zip(_SIGNS[term.op], filter(None, parts), strict=True)])
        else:
            return None
        return None if found is None or may_wrap(found, term.dtype) else found

    def may_wrap(linear: _Linear, dtype: torch.dtype) -> bool:
        spans = [*_spans({tm.index(axis): linear.slope, **linear.addends}, dimensions).values()]
        if dtype == torch.int64:  # Positions that are known only at run time are taken to be far from 2⁶³.
            spans = [span for span in spans if span.high - span.low < _FAR]
        return not intervals.of_dtype(dtype).holds(intervals.total(*spans))

    return tm.fold([root], combine, lambda t: t.args if axis in t.free and t.op in _SIGNS else ())[0]


def _spans(addends: dict[Term, int], dimensions: Collection[Expr]) -> dict[Term, Interval]:
    return {t: intervals.scaled(intervals.of_term(t, dimensions), times) for t, times in addends.items()}


def _saturating_sum(addends: dict[Term, int], shift: int, dimensions: Collection[Expr]) -> Term:
    """`shift` plus the addends. Where that is past `_FAR`, it is any number as far out on the same side."""
    spans = _spans(addends, dimensions)
    whole = intervals.total(Interval(shift, shift), *spans.values())
    if whole.low > _FAR or whole.high < -_FAR:
        return tm.const(_FAR if whole.low > 0 else -_FAR, torch.int64)
    if _INT64.holds(whole):
        return _sum(addends, shift)
    large = max(spans, key=lambda term: spans[term].high - spans[term].low)
    others = intervals.total(Interval(shift, shift), *(span for t, span in spans.items() if t is not large))
    if Interval(-_FAR, _FAR).holds(others) and abs(addends[large]) == 1:
        clamped = tm.apply("minimum", tm.apply("maximum", large, -2 * _FAR), 2 * _FAR)
        return _sum({clamped if term is large else term: times for term, times in addends.items()}, shift)
    # The sum of the high bits cannot wrap, and tells whether the true sum does.
    high = _sum({tm.apply("shift_right", term, 32): times for term, times in addends.items()}, shift >> 32)
    far = tm.where(tm.apply("gt", high, 0), tm.const(_FAR, torch.int64), -_FAR)
    return tm.where(tm.apply("gt", tm.apply("abs", high), _FAR >> 31), far, _sum(addends, shift))


def _sum(addends: dict[Term, int], shift: int) -> Term:
    at: Term | None = None
    for term, times in sorted(addends.items(), key=lambda pair: pair[1] < 0):
        term = term if abs(times) == 1 else term * abs(times)
        at = (term if times > 0 else -term) if at is None else at + term if times > 0 else at - term
    return tm.const(shift, torch.int64) if at is None else at + shift if shift else at
