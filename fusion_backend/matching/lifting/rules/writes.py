"""Ops that write to a part of a tensor: each element is then a choice between the new and the old."""

from __future__ import annotations

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term, apply, where
from fusion_backend.matching.lifting.array import Array, Call, Element, Indices, NoRule, Rule, replaced, rule
from fusion_backend.matching.lifting.rules.views import clamped, from_start, joined, lookup

_MOST_POSITIONS = 4  # that are written by index. Each is one more choice.


@rule("copy", "alias_scatter")
def _copy(call: Call) -> Element:
    return lambda at: tm.cast(call.src(at), call.result_dtype)


@rule("fill")
def _fill(call: Call) -> Element:
    return lambda at: call.operand(call.value, at)


@rule("select_scatter")
def _select_scatter(call: Call) -> Element:
    dim = call.x.dim(call.dim)
    position = tm.index(from_start(call.index, call.shape[dim]))
    return lambda at: where(
        apply("eq", tm.index(at[dim]), position),
        tm.cast(call.src(replaced(at, dim)), call.result_dtype),
        call.x(at),
    )


@rule("slice_scatter")
def _slice_scatter(call: Call) -> Element:
    dim = call.x.dim(call.dim)
    size, count = call.shape[dim], call.src.shape[dim]
    start = ix.ZERO if count == size else from_start(call.get("start", 0), size)
    if not (ix.within(start, 0, size) or ix.within(start + count - 1, count - 1, size)):
        raise NoRule
    new = Array(call.src.shape, call.result_dtype, lambda at: tm.cast(call.src(at), call.result_dtype))
    if call.step != 1:
        if count * call.step != size:
            raise NoRule
        return lambda at: where(
            apply("eq", tm.index(ix.mod(at[dim], call.step)), tm.index(start)),
            new(replaced(at, dim, ix.floordiv(at[dim], call.step))),
            call.x(at),
        )

    def old(first: ix.Expr, length: ix.Expr) -> Array:
        shape = tuple(replaced(call.shape, dim, length))
        return Array(shape, call.result_dtype, lambda at: call.x(replaced(at, dim, first + at[dim])))

    parts = [old(ix.ZERO, start), new, old(start + count, ix.simplify(size - start - count))]
    if not all(part.shape[dim] == 0 or part.shape[dim].is_positive for part in parts):
        raise NoRule
    return joined([part for part in parts if part.shape[dim] != 0], dim, call.result_dtype)


def _written_at(call: Call, dim: int, positions: Array, new: Array, wraps: bool) -> Element:
    count = ix.numel(positions.shape)
    is_short = positions.rank == 1 and ix.is_static(count) and count <= _MOST_POSITIONS
    if not is_short or not call.shape or positions.dtype not in (torch.int32, torch.int64):
        raise NoRule

    def element(at: Indices) -> Term:
        term = call.x(at)
        for which in map(ix.simplify, range(count)):
            position = tm.index(lookup(tm.cast(positions([which]), torch.int64), call.shape[dim], wraps))
            value = tm.cast(new(replaced(at, dim, which)), call.result_dtype)
            term = where(apply("eq", tm.index(at[dim]), position), value, term)
        return term

    return element


@rule("index_copy")
def _index_copy(call: Call) -> Element:
    return _written_at(call, call.x.dim(call.dim), call.index, call.source, wraps=False)


@rule("index_put")
def _index_put(call: Call) -> Element:
    dims = [dim for dim, positions in enumerate(call.indices) if positions is not None]
    if call.accumulate or len(dims) != 1 or call.values.rank > call.x.rank:
        raise NoRule
    [dim], chosen = dims, call.indices[dims[0]]
    if chosen.dtype == torch.bool and not call.values.rank:  # `x[mask] = number`
        value = tm.cast(call.values([]), call.result_dtype)
        return lambda at: where(chosen(at[dim : dim + chosen.rank]), value, call.x(at))
    return _written_at(call, dim, chosen, call.values, wraps=True)


def _assigned(call: Call) -> Element:
    """A slice or an item as one choice at any size: its element if the position is in it, else the old one."""
    dim, step = call.x.dim(call.dim), call.get("step", 1)
    size, is_item = call.shape[dim], call.src.rank < call.x.rank
    count = 1 if is_item else call.src.shape[dim]
    start = ix.ZERO if count == size else from_start(call.index if is_item else call.get("start", 0), size)
    if not ix.within(start, 0, size) or (step != 1 and count * step != size):
        raise NoRule

    def element(at: Indices) -> Term:
        if step == 1:
            position, end, source = at[dim], start + count, clamped(ix.simplify(at[dim] - start), count)
        else:
            position, end, source = ix.mod(at[dim], step), start + 1, ix.floordiv(at[dim], step)
        new = call.src(replaced(at, dim) if is_item else replaced(at, dim, source))
        after, before = (
            apply("lt", *map(tm.index, pair)) for pair in ((start - 1, position), (position, end))
        )
        return where(apply("bitwise_and", after, before), tm.cast(new, call.result_dtype), call.x(at))

    return element


def _unset(call: Call) -> Element:
    """Equal to no number, so that elements which a pattern leaves unset do not pass for a model's zeros."""
    return lambda at: Term("unset", (), call.result_dtype)


# The rules that replace the usual ones in the search for users' patterns; None keeps the op as a call. The usual forms
# of these writes follow the sizes, so a pattern would match only at its example's.
FOR_PATTERNS: dict[str, Rule | None] = {
    "slice_scatter": _assigned,
    "select_scatter": _assigned,
    "index_copy": None,
    "index_put": None,
    **dict.fromkeys(("empty", "empty_like", "new_empty"), _unset),
}
