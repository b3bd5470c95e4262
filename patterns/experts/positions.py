"""Settles the integer arithmetic on positions and ids, in whichever integer type the user did it."""

from __future__ import annotations

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import intervals, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term

INDEX_DTYPES = (torch.int32, torch.int64)
_ARITHMETIC = frozenset({"add", "sub", "maximum", "minimum", "floor_divide", "remainder"})


def settled(term: Term) -> Term:
    """`term` without each `where` and clamp that its axes' ranges decide, and with plain indices where possible."""
    while (simpler := pieces.decided(tm.rewrite([term], _simpler)[0])) is not term:
        term = simpler
    return term


def position_of(term: Term) -> Expr | None:
    """The index expression that `term` is, if it is one."""
    is_position = term.op in ("index", "const") and term.dtype in INDEX_DTYPES
    return sympy.sympify(term.detail) if is_position else None


def _simpler(term: Term) -> Term | None:
    if term.op == "detach" and not term.dtype.is_floating_point:
        return term.args[0]
    if term.op.startswith("logical_") and (known := [arg for arg in term.args if arg.op == "const"]):
        if term.op == "logical_not":
            return tm.const(not known[0].detail, torch.bool)
        decides = bool(known[0].detail) == (term.op == "logical_or")
        return known[0] if decides else term.args[term.args[0] is known[0]]
    if term.op not in (*tm.COMPARISONS, *_ARITHMETIC, "cast") or all(arg.op != "index" for arg in term.args):
        return None
    positions: list[Expr] = [*map(position_of, term.args)]
    if None in positions:
        return None
    if term.op in tm.COMPARISONS:
        return _compared(term.op, positions[0] - positions[1])
    if term.dtype not in INDEX_DTYPES or not all(_may_fit(own, term.dtype) for own in positions):
        return None
    if term.op == "cast":
        return term.args[0]
    wide = pieces.decided(tm.apply(term.op, *map(tm.index, positions), detail=term.detail))
    position = position_of(wide)
    return wide if position is not None and _may_fit(position, term.dtype) else None


def _may_fit(position: Expr, dtype: torch.dtype) -> bool:
    """A position among symbolically many pairs fits int32, since the kernels take no more pairs than that."""
    return not ix.is_static(*ix.bounds(position)) or intervals.of_dtype(dtype).holds(
        intervals.of_index(position)
    )


def _compared(op: str, difference: Expr) -> Term | None:
    low, high = ix.bounds(sympy.expand(difference))
    signs = [-1] * (not low.is_nonnegative) + [1] * (not high.is_nonpositive)
    signs += [0] * (not (low.is_positive or high.is_negative))
    answers = {getattr(sign, f"__{op}__")(0) for sign in signs}
    return tm.const(answers.pop(), torch.bool) if len(answers) == 1 else None
