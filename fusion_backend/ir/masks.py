"""Reads masks: where a term is -inf, and which range of an axis a condition leaves."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_WIDE_INTEGERS = (torch.int32, torch.int64)


def unmasked(term: Term, data: frozenset[Term]) -> tuple[list[Term], Term]:
    """Conditions that `term` is -inf without, none of which reads `data`, and its value where all hold.

    What is added to -inf is taken to be finite.
    """
    op, args = term.op, term.args
    if op == "where" and data.isdisjoint(tm.walk(args[:1])):
        for kept, dropped, holds in ((args[1], args[2], True), (args[2], args[1], False)):
            if _is_minus_infinity(dropped):
                conditions, rest = unmasked(kept, data)
                return conjuncts(args[0], holds) + conditions, rest
    if op == "add":
        (left, a), (right, b) = (unmasked(arg, data) for arg in args)
        return left + right, a if _is_zero(b) else b if _is_zero(a) else a + b
    if op == "mul" and args[0].op == "const":
        args = args[::-1]
    scales = op in ("mul", "div") and args[1].op == "const" and 0 < args[1].detail < math.inf
    if (
        scales
        or op in ("sub", "detach")
        or (op == "cast" and _is_wide_float(term) and _is_wide_float(args[0]))
    ):
        conditions, rest = unmasked(args[0], data)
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
    """Conditions that are all true just where `condition` equals `holds`."""
    op, args = condition.op, condition.args
    if op == "const" and condition.detail == holds:
        return []
    if op == "logical_not":
        return conjuncts(args[0], not holds)
    if op == ("logical_and" if holds else "logical_or"):
        return conjuncts(args[0], holds) + conjuncts(args[1], holds)
    if op == "where" and args[2].op == "const" and args[2].detail != holds:  # as `tril` leaves it
        return conjuncts(args[0]) + conjuncts(args[1], holds)
    if op == "where" and args[1].op == "const" and args[1].detail != holds:
        return conjuncts(args[0], False) + conjuncts(args[2], holds)
    if (
        op in ("eq", "ne")
        and _is_zero(args[1])
        and args[0].op == "cast"
        and args[0].args[0].dtype == torch.bool
    ):
        return conjuncts(args[0].args[0], holds == (op == "ne"))
    if holds:
        return [condition]
    if op in _NEGATED and not args[0].dtype.is_floating_point:
        return [tm.apply(_NEGATED[op], *args)]
    return [tm.apply("logical_not", condition)]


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
    small, large = condition.args if condition.op in ("lt", "le") else condition.args[::-1]
    if (linear := _linear(large - small, axis)) is None or abs(linear[0]) != 1:
        return None
    slope, addends = linear  # slope * axis + addends > 0, or >= 0
    upper = slope < 0
    signed = [(sign if upper else -sign, term) for sign, term in addends]
    shift = int(upper == (condition.op in ("le", "ge")))
    shift += sum(sign * term.detail for sign, term in signed if term.op == "const")
    at: Term | None = None
    for sign, term in sorted((pair for pair in signed if pair[1].op != "const"), key=lambda pair: -pair[0]):
        at = (term if sign > 0 else -term) if at is None else at + term if sign > 0 else at - term
    return Limit(upper, tm.const(shift, torch.int64) if at is None else at + shift if shift else at)


def _linear(term: Term, axis: Axis) -> tuple[int, list[tuple[int, Term]]] | None:
    """An integer term as a multiple of `axis` plus signed terms that do not depend on it."""
    if term.dtype not in _WIDE_INTEGERS:
        return None
    if axis not in term.free:
        return 0, [(1, term if term.op == "const" else tm.cast(term, torch.int64))]
    if term.op == "index":
        slope = ix.addends(term.detail).get(axis, ix.ZERO)
        rest = tm.index(ix.simplify(term.detail - slope * axis))
        return (int(slope), [(1, rest)]) if slope.is_Integer and axis not in rest.free else None
    signs = {"cast": [1], "add": [1, 1], "sub": [1, -1], "neg": [-1]}.get(term.op)
    parts = [part for arg in term.args if (part := _linear(arg, axis))] if signs else []
    if signs is None or len(parts) != len(signs):
        return None
    return (
        sum(sign * slope for sign, (slope, _) in zip(signs, parts, strict=True)),
        [(sign * s, t) for sign, (_, addends) in zip(signs, parts, strict=True) for s, t in addends],
    )
