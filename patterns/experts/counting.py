"""Proves that the ends of a grouped product's groups are those of the sorted ids, however they were counted."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Value
from fusion_backend.matching.lifting.array import Array, Call
from fusion_backend.patterns.experts.calls import last_call, scatter_of
from fusion_backend.patterns.experts.positions import position_of
from fusion_backend.patterns.experts.sorting import Sort, is_zero

INVALID = -1
_MOST_BINS = 2048  # With more, `histc` may round an id into the next bin.
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


@dataclass(frozen=True)
class Groups:
    """An id in `range(experts)` has its own group. The other fields give the group of any other id.

    Group `experts` is past the last, so that no product computes it. An id is `INVALID` if eager fails on it, or
    if it would shift the groups of other ids.
    """

    experts: int
    of_negative: int
    of_first_past: int  # of the id `experts`
    of_further: int


def groups_of(ends: Array, sort: Sort) -> Groups | None:
    """None unless `ends[e]` is certain to be the number of pairs with an id up to `e`."""
    if ends.rank != 1 or not ix.is_static(ends.shape[0]) or ends.shape[0] < 2:
        return None
    [expert], experts = ix.axes_for(ends.shape, "expert"), int(ends.shape[0])
    end = _bare(ends([expert]))
    call = last_call(end.tensor) if isinstance(end.tensor, Value) else None
    if call and call.name == "cumsum":
        is_running_total = end.indices == (expert,) and _holds_counts(end.dtype)
        return _counted(_bare(call.x([expert])), expert, sort) if is_running_total else None
    limit = _searched(call, end, sort) or _compared(end, sort) if call else None
    is_end = limit in (("lt", expert + 1), ("le", expert))
    return Groups(experts, 0, experts, experts) if is_end else None


def _counted(count: Term, expert: Expr, sort: Sort) -> Groups | None:
    """For ends that add up `count`, if that is the number of pairs with the id `expert`."""
    experts, value = int(expert.size), count.tensor
    if _compared(count, sort) == ("eq", expert):
        return Groups(experts, INVALID, experts, experts)
    if not isinstance(value, Value) or count.indices != (expert,) or not _holds_counts(count.dtype):
        return None
    call, bins = last_call(value), value.shape[0]
    if call and call.name == "bincount" and call.weights is None and _are_keys(call.x, sort):
        past = INVALID if bins == experts else experts  # A further bin is an error, unless it is cut off.
        return Groups(experts, INVALID, past, past)
    if not ix.is_static(bins):
        return None
    if call and call.name == "histc":
        has_bins = call.min == 0 and call.max in (bins - 1, bins) and bins <= _MOST_BINS
        first_past = experts - 1 if call.max == bins == experts else experts  # The last bin includes `max`.
        return Groups(experts, INVALID, first_past, experts) if has_bins and _are_keys(call.x, sort) else None
    if (scatter := scatter_of(value)) and scatter.adds and bins <= experts + 1:
        one = _bare(scatter.source([sort.pair]))
        one = _bare(algebra.opened(one) or one)
        adds_ones = one.op == "const" and one.detail == 1 and is_zero(scatter.base([expert]))
        if adds_ones and _are_keys(Array((scatter.count,), torch.int64, scatter.position), sort):
            return Groups(experts, INVALID, experts if bins > experts else INVALID, INVALID)
    return None


def _searched(call: Call, end: Term, sort: Sort) -> tuple[str, Expr] | None:
    """As `_compared`, for a binary search of the sorted keys."""
    keys = call.get("sorted_sequence", call.get("boundaries"))
    if call.name not in ("searchsorted", "bucketize") or call.get("sorter") or not isinstance(call.x, Array):
        return None
    if keys.shape != (sort.count,) or not sort.is_key(keys([sort.place(sort.pair)])):
        return None
    return "le" if call.right or call.get("side") == "right" else "lt", _limit(call.x(end.indices), sort)


def _compared(count: Term, sort: Sort) -> tuple[str, Expr] | None:
    """The comparison and the limit, if `count` is the number of keys that compare so with a limit."""
    axes: list[ix.Axis] = []
    while (total := algebra.opened(count)) and total.op == "sum" and _holds_counts(total.dtype):
        own = ix.axes_for([axis.size for axis in total.detail], f"summed{len(axes)}_")
        axes[:0] = own
        count = _bare(tm.substitute(total.args[0], dict(zip(total.detail, own, strict=True))))
    if ix.extent(axes) != sort.count:
        return None
    for pair in (sort.pair, sort.place(sort.pair)):
        for order in (axes, axes[::-1]):
            test = _bare(sort.simplify(tm.substitute(count, ix.flattened(order, pair))))
            for op, args in ((test.op, test.args), (_MIRRORED.get(test.op), test.args[::-1])):
                if op in _MIRRORED and sort.is_key(args[0]):
                    return op, _limit(args[1], sort)
    return None


def _limit(term: Term, sort: Sort) -> Expr | None:
    return position_of(sort.simplify(term))


def _are_keys(ids: Array, sort: Sort) -> bool:
    """Whether `ids` are the sort's keys, before it or after."""
    if ix.numel(ids.shape) != sort.count:
        return False
    return any(sort.is_key(ids(ix.unflatten(at, ids.shape))) for at in (sort.pair, sort.place(sort.pair)))


def _bare(count: Term) -> Term:
    return algebra.peel(count, lambda cast: _holds_counts(cast.dtype))


def _holds_counts(dtype: torch.dtype) -> bool:
    return dtype.itemsize >= 4
