"""A form in which two spellings of one formula are the same term.

Sums and products are flattened and sorted, numbers are gathered, and factors leave the sums that
they do not depend on. Nothing cancels: `x / x` and `x - x` are NaN for some `x`, and `(x + c) - c` rounds `x`.
Equal forms may still differ in where they overflow, which `ranges.py` checks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import torch

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term

_REAL = torch.float32  # Arithmetic carries no dtype here: only casts that round are part of the meaning.
_POWERS = {"square": 2, "sqrt": 0.5, "norm_root": 0.5, "rsqrt": -0.5}
SYNONYMS = {"max": "amax", "min": "amin", "peak": "amax"}


def canonical(root: Term, gradients: bool) -> Term:
    """With `gradients`, spellings whose gradients differ at a tie or at zero stay apart."""
    done: dict[Term, Term] = {}
    root = _without_last_roundings(root, root.dtype) if root.dtype.itemsize == 2 else root
    for term in tm.walk([root]):
        done[term] = _normal(term, [done[arg] for arg in term.args])
        if gradients and (mark := _gradient_mark(term)):
            done[term] = Term(mark, (done[term],), _REAL)
    return _rounded(done[root], 14 if root.dtype == torch.float64 else 8)


def _without_last_roundings(term: Term, dtype: torch.dtype) -> Term:
    """A factor of the result that is rounded to the result's own dtype changes it by no more than a rounding."""
    if term.op == "cast" and term.dtype == dtype and algebra.is_skippable(term):
        return _without_last_roundings(term.args[0], dtype)
    if term.op in ("mul", "div", "neg"):
        return tm.rebuild(term, [_without_last_roundings(arg, dtype) for arg in term.args])
    return term


def _gradient_mark(term: Term) -> str | None:
    if term.op in ("maximum", "minimum") and term.detail != 0.5:
        return f"tie_{term.detail}"
    return f"as_{term.op}" if term.op in ("norm_root", "max", "min") else None


def _normal(term: Term, args: list[Term]) -> Term:
    op = term.op
    if op == "cast" and algebra.is_exact(term):
        return args[0]
    if op in ("read", "index"):
        return tm.rebuild(term, args)
    if not term.dtype.is_floating_point or op in ("cast", "bitcast", "call", "whole"):
        return Term(op, tuple(args), term.dtype, term.detail)
    if op == "const":
        return _product(term.detail, [])
    if op in ("mul", "div", "neg"):
        return _product(-1.0 if op == "neg" else 1.0, zip(args, [1, -1 if op == "div" else 1], strict=False))
    if op in _POWERS:
        return _product(1.0, [(args[0], Fraction(_POWERS[op]))])
    if op == "product":
        return _product(term.detail[0], zip(args, term.detail[1], strict=True))
    if op in ("add", "sub", "total"):
        return _total([args[0], _product(-1.0, [(args[1], 1)])] if op == "sub" else args)
    if op == "sigmoid":
        exponential = Term("exp", (_product(-1.0, [(args[0], 1)]),), _REAL)
        return _product(1.0, [(_total([_product(1.0, []), exponential]), -1)])
    if op == "sum":
        return _sum(term.detail, args[0])
    if op in tm.REDUCTIONS:
        return _named(SYNONYMS.get(op, op), term.detail, args[0])
    return Term(op, tuple(sorted(args, key=_key) if op in ("maximum", "minimum") else args), _REAL)


def _parts(term: Term) -> tuple[float, list[tuple[Term, Fraction]]]:
    if term.op == "product":
        return term.detail[0], list(zip(term.args, term.detail[1], strict=True))
    return 1.0, [(term, Fraction(1))]


def _product(number: float, factors: Iterable[tuple[Term, Fraction | int]]) -> Term:
    powers: dict[tuple[Term, bool], Fraction] = {}
    others = []
    for factor, power in factors:
        scale, parts = _parts(factor)
        whole = Fraction(power).denominator == 1
        if math.isfinite(scale) and (scale > 0 or (whole and (scale or power > 0))):
            number *= scale ** float(power)
            parts = (
                [(b, p * power) for b, p in parts]
                if whole or not parts
                else [(_product(1.0, parts), Fraction(power))]
            )
        else:
            parts = [(factor, Fraction(power))]
        for base, exponent in parts:
            if exponent.denominator == 1:
                powers[base, exponent > 0] = powers.get((base, exponent > 0), Fraction(0)) + exponent
            else:
                others.append((base, exponent))
    found = sorted(
        [*((base, p) for (base, _), p in powers.items()), *others], key=lambda pair: (_key(pair[0]), pair[1])
    )
    if number == 1 and len(found) == 1 and found[0][1] == 1:
        return found[0][0]
    return Term("product", tuple(base for base, _ in found), _REAL, (number, tuple(p for _, p in found)))


def _total(addends: Sequence[Term], flattens: bool = True) -> Term:
    """A sum as a number times a sum whose first coefficient is 1. One whose constants cancel keeps its grouping."""
    coefficients: dict[tuple[Term, bool], float] = {}
    pending = [(1.0, addend) for addend in addends]
    while pending:
        weight, addend = pending.pop()
        scale, parts = _parts(addend)
        rest, scale = _product(1.0, parts), scale * weight
        if flattens and rest.op == "total" and scale and math.isfinite(scale):
            pending += [(scale, arg) for arg in rest.args]
        elif parts or scale:
            coefficients[rest, scale > 0] = coefficients.get((rest, scale > 0), 0.0) + scale
    if flattens and sum(not _parts(rest)[1] for rest, _ in coefficients) > 1:
        return _total(addends, flattens=False)
    if not coefficients:
        return _product(0.0, [])
    found = sorted(coefficients.items(), key=lambda item: (_key(item[0][0]), item[1]))
    lead = next((scale for _, scale in found if scale and math.isfinite(scale)), 1.0)
    args = tuple(_product(scale / lead, [(rest, 1)]) for (rest, _), scale in found)
    return _product(lead, [(Term("total", args, _REAL) if len(args) > 1 else args[0], 1)])


def _sum(axes: Sequence[ix.Axis], body: Term) -> Term:
    scale, parts = _parts(body)
    outer = [(base, power) for base, power in parts if base.free.isdisjoint(axes)]
    inner = [(base, power) for base, power in parts if not base.free.isdisjoint(axes)]
    for at, (base, power) in enumerate(inner):
        if base.op == "sum" and power == 1:
            own = ix.fresh_axes([axis.size for axis in base.detail], {*body.free, *axes})
            nested = _renamed(base.args[0], dict(zip(base.detail, own, strict=True)))
            return _sum([*axes, *own], _product(scale, [*outer, *inner[:at], (nested, 1), *inner[at + 1 :]]))
    return _product(scale, [*outer, (_named("sum", axes, _product(1.0, inner)), 1)])


def _named(op: str, axes: Sequence[ix.Axis], body: Term) -> Term:
    """The reduction, with its axes named in whichever order sorts first."""
    options = []
    for order in itertools.islice(itertools.permutations(axes), 24):
        own = ix.fresh_axes([axis.size for axis in order], body.free - set(axes))
        options.append(Term(op, (_renamed(body, dict(zip(order, own, strict=True))),), _REAL, own))
    return min(options, key=_key)


def _renamed(term: Term, names: dict[ix.Axis, ix.Expr]) -> Term:
    moved = tm.substitute(term, names)
    return term if moved is term else tm.fold([moved], _normal)[0]


def _rounded(root: Term, digits: int = 8) -> Term:
    """With its numbers rounded, so that `x / 3` is `x * (1 / 3)`."""

    def shorter(term: Term, args: list[Term]) -> Term:
        if term.op != "product":
            return (
                term if term.op in ("read", "index") else Term(term.op, tuple(args), term.dtype, term.detail)
            )
        detail = float(f"{term.detail[0]:.{digits}g}"), term.detail[1]
        return args[0] if detail == (1, (1,)) else Term("product", tuple(args), _REAL, detail)

    return tm.fold([root], shorter)[0]


def _key(term: Term) -> str:
    return _rounded(term).digest
