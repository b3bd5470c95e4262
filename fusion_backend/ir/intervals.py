"""The values that an integer term can take: whether it can wrap, and whether an index can be out of range."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

LONGEST_AXIS = 2**28  # The most that a symbolic dimension may be where a kernel computes with its positions.


class Interval(NamedTuple):
    """From `low` to `high`, both included. The ends are ints, or infinite."""

    low: float
    high: float

    def holds(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high


_ANY = Interval(-math.inf, math.inf)


def of_dtype(dtype: torch.dtype) -> Interval:
    if dtype.is_floating_point:
        return _ANY
    return Interval(0, 1) if dtype == torch.bool else Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def of_term(term: Term, dimensions: Collection[Expr] = ()) -> Interval:
    """The symbols in `dimensions` are at most `LONGEST_AXIS`. Any other may be any int64 of its sign."""
    return _of_parts(term, dimensions)[term]


def of_index(index: Expr, dimensions: Collection[Expr] = ()) -> Interval:
    """The same for an index expression, whose arithmetic never wraps."""
    low, high = ix.bounds(index := sympy.sympify(index))
    if low.has(sympy.oo, -sympy.oo) or high.has(sympy.oo, -sympy.oo):
        return _of_expression(index, dimensions)
    return Interval(_of_expression(low, dimensions).low, _of_expression(high, dimensions).high)


def is_inside(position: Term, size: Expr) -> bool:
    """Whether `0 <= position < size` is certain."""
    size, known = sympy.sympify(size), _of_parts(position, ())
    least_size = of_index(size).low

    @functools.cache
    def is_below(term: Term) -> bool:
        """With symbolic sizes numbers do not tell, so this compares expressions."""
        if known[term].high < least_size:
            return True
        if term.op == "index":
            return ix.within(term.detail, ix.bounds(term.detail)[0], size)
        if term.op == "abs" and term.args[0].op == "index":
            return ix.within(term.args[0].detail, 1 - size, size)
        if term.op == "where" and (condition := known[term.args[0]]).low == condition.high:
            return is_below(term.args[1 if condition.low else 2])
        if term.op == "minimum":
            return any(map(is_below, term.args))
        return term.op in ("maximum", "where") and all(map(is_below, term.args[-2:]))

    return known[position].low >= 0 and is_below(position)


def total(*addends: Interval) -> Interval:
    return Interval(sum(addend.low for addend in addends), sum(addend.high for addend in addends))


def product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Interval(min(corners), max(corners))


def scaled(a: Interval, factor: int) -> Interval:
    return product(a, Interval(factor, factor))


def _of_parts(root: Term, dimensions: Collection[Expr]) -> dict[Term, Interval]:
    known: dict[Term, Interval] = {}
    for term in tm.walk([root], lambda t: () if t.op in ("read", "index") else t.args):
        if term.dtype.is_floating_point:
            found = _ANY
        elif term.op == "const":
            found = Interval(int(term.detail), int(term.detail))
        elif term.op == "index":
            found = of_index(term.detail, dimensions)
        elif term.op == "where":
            found = _of_choice(term, known)
        else:
            found = _of_operation(term, known)
        known[term] = _wrapped(found, term.dtype)
    return known


def _wrapped(exact: Interval, dtype: torch.dtype) -> Interval:
    return exact if of_dtype(dtype).holds(exact) else of_dtype(dtype)


def _of_operation(term: Term, known: Mapping[Term, Interval]) -> Interval:
    if term.op == "cast" and term.dtype == torch.bool:
        return _ANY
    return _RULES[term.op](*(known[arg] for arg in term.args)) if term.op in _RULES else _ANY


def _of_choice(term: Term, known: Mapping[Term, Interval]) -> Interval:
    """Each branch of `where(x < y, ...)` knows its side of `y`, as the wrapping of a negative index needs."""
    condition, *branches = term.args
    if known[condition].low == known[condition].high:
        return known[branches[0 if known[condition].low else 1]]
    found = [known[branch] for branch in branches]
    if condition.op == "lt" and not any(arg.dtype.is_floating_point for arg in condition.args):
        x, y = (known[arg] for arg in condition.args)
        sides = Interval(x.low, min(x.high, y.high - 1)), Interval(max(x.low, y.low), x.high)
        for at, (branch, side) in enumerate(zip(branches, sides, strict=True)):
            if branch is condition.args[0]:
                found[at] = side
            elif branch.op == "add":
                addends = (side if arg is condition.args[0] else known[arg] for arg in branch.args)
                found[at] = _wrapped(total(*addends), branch.dtype)
    return Interval(min(own.low for own in found), max(own.high for own in found))


def _of_expression(expr: Expr, dimensions: Collection[Expr]) -> Interval:
    if expr.is_Integer:
        return Interval(int(expr), int(expr))
    if isinstance(expr, Axis):
        return Interval(0, _of_expression(expr.size, dimensions).high - 1)
    if expr.is_Symbol:
        low = 1 if expr.is_positive else 0 if expr.is_nonnegative or expr in dimensions else -(2**63)
        return Interval(low, LONGEST_AXIS if expr in dimensions else 2**63 - 1)
    args = [_of_expression(arg, dimensions) for arg in expr.args]
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return functools.reduce(product, args[:1] * int(expr.exp))
    op = _FUNCTIONS.get(type(expr).__name__)
    return functools.reduce(_RULES[op], args) if op else _ANY


def _quotient(a: Interval, b: Interval) -> Interval:
    if b.low < 1 or not all(map(math.isfinite, (*a, *b))):
        return _ANY
    return Interval(min(a.low // n for n in b), max(a.high // n for n in b))


def _shifted_right(a: Interval, b: Interval) -> Interval:
    counts = Interval(0, 63)  # Lifting chooses another value where the count is outside these.
    low, high = b if counts.holds(b) else counts
    return _quotient(a, Interval(2**low, 2**high))


def _bits_of_either(a: Interval, b: Interval) -> Interval:
    return Interval(0, 2 ** int(max(a.high, b.high)).bit_length() - 1) if min(a.low, b.low) >= 0 else _ANY


def _bits_of_both(a: Interval, b: Interval) -> Interval:
    masks = [own.high for own in (a, b) if own.low >= 0]
    return Interval(0, min(masks)) if masks else _ANY


_RULES: dict[str, Callable[..., Interval]] = {
    "cast": lambda a: a,
    "detach": lambda a: a,
    "add": total,
    "sub": lambda a, b: total(a, scaled(b, -1)),
    "neg": lambda a: scaled(a, -1),
    "mul": product,
    "square": lambda a: product(a, a),
    "abs": lambda a: Interval(max(a.low, -a.high, 0), max(-a.low, a.high)),
    "maximum": lambda a, b: Interval(*map(max, a, b)),
    "minimum": lambda a, b: Interval(*map(min, a, b)),
    "floor_divide": _quotient,
    "remainder": lambda a, b: Interval(0, b.high - 1) if b.low > 0 else _ANY,
    "bitwise_and": _bits_of_both,
    "bitwise_or": _bits_of_either,
    "bitwise_xor": _bits_of_either,
    "shift_left": lambda a, b: (
        product(a, Interval(2**b.low, 2**b.high)) if Interval(0, 63).holds(b) else _ANY
    ),
    "shift_right": _shifted_right,
    "lt": lambda a, b: Interval(int(a.high < b.low), int(a.low < b.high)),
}

# The functions of index expressions, ours and PyTorch's.
_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "Least": "minimum", "Min": "minimum", "Greatest": "maximum", "Max": "maximum",
    **dict.fromkeys(("Quotient", "FloorDiv", "CleanDiv"), "floor_divide"),
    **dict.fromkeys(("Remainder", "Mod", "PythonMod"), "remainder"),
}  # fmt: skip
