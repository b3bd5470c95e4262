"""Which expert a pair's id gives, and what an id outside the experts does.

The block is written out again for each range of ids. For an expert's own id, that takes away the user's clamps and
masks. For the others, it shows whether eager fails, or what the pair adds.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusion_backend.ir import algebra, intervals
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Value
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.experts.calls import last_call
from fusion_backend.patterns.experts.counting import INVALID, Groups
from fusion_backend.patterns.experts.pairs import PairTerms, group_axis
from fusion_backend.patterns.experts.positions import INDEX_DTYPES, position_of, settled

_PAST_THE_LAST = (
    "an id past the last expert would {}. Mask such a pair's result after its bias, or take the ids from `topk` "
    "in this graph, to fuse."
)
# The ops that give positions along a dimension, and which of their results has those.
_POSITIONS = {"topk": 1, "sort": 1, "max": 1, "argmax": 0}


@dataclass(frozen=True)
class Routing:
    terms: PairTerms  # for a pair that has an expert. They read that as `expert`.
    expert: tm.Lookup
    chosen: Term  # the expert's number, or one past the last for a pair that is dropped. It asserts as eager does.
    dropped: Term | None = None  # what a dropped pair adds, unless that is 0


def routing_of(terms: PairTerms, trains: bool) -> Routing | None:
    """None if the second product's weight is not gathered by the pair."""
    if terms.key and terms.groups:
        key, axis = terms.key, group_axis(terms.groups.experts)
        is_inside = _is_below(key, axis.size)
        chosen, dropped = (key, None) if is_inside else _with_other_ids(terms, key, terms.groups, trains)
        return _routing(terms, key, axis, chosen, dropped)
    weight = terms.products[-1].term.args[0].args[1]
    lookups = {at for read in tm.reads(weight) for at in tm.lookups(read.indices)}
    lookups = {at for at in lookups if at.term.free <= terms.pair_axes and tm.reads(at.term)}
    if len(lookups) != 1:
        return None
    [lookup] = lookups
    axis, [key, *others] = group_axis(lookup.size), tm.reads(lookup.term)
    if not others and _is_below(key, axis.size) and position_of(_at(lookup.term, key, axis)) == axis:
        return _routing(terms, key, axis, key)
    return _routing(terms, lookup.term, axis, tm.index(lookup))


def _routing(terms: PairTerms, key: Term, axis: Axis, chosen: Term, dropped: Term | None = None) -> Routing:
    nearest = tm.apply(
        "minimum", tm.apply("maximum", key, 0, detail=0.5), tm.index(axis.size - 1), detail=0.5
    )
    expert = tm.SafeLookup(nearest, axis.size)
    terms = terms.map(lambda term: tm.substitute(_at(term, key, axis), {axis: expert}))
    return Routing(terms, expert, chosen, dropped)


def _with_other_ids(terms: PairTerms, key: Term, groups: Groups, trains: bool) -> tuple[Term, Term | None]:
    """The `chosen` and `dropped` of grouped products whose ids may be any integers."""
    if key.dtype not in INDEX_DTYPES:
        raise Unfusable(f"its ids are {key.dtype}. Sort them as int32 or int64 to fuse.")
    experts, further = groups.experts, Axis("further", torch.iinfo(key.dtype).max - groups.experts)
    ranges = [
        (tm.apply("lt", key, 0), -1 - further, groups.of_negative),
        (tm.apply("eq", key, experts), ix.ZERO + experts, groups.of_first_past),
        (tm.apply("gt", key, experts), experts + 1 + further, groups.of_further),
    ]
    fates, added = {}, set()
    for condition, ids, group in ranges:
        if group == experts and _fails(terms, key, ids):
            group = INVALID
        elif group == experts:
            added.add(_added_if_dropped(terms, key, ids, trains))
        elif group != INVALID and any(_at(own, key, ids) is not _at(own, key, group) for own in terms.terms):
            group = INVALID  # The pair would get one expert's weights and another's bias.
        fates[condition] = group
    if len(added) > 1 or any(own and further in own.free for own in added):
        raise Unfusable(_PAST_THE_LAST.format("add something that depends on the id"))
    asserts, chosen = INVALID in fates.values(), key
    for condition, group in fates.items():
        chosen = tm.where(condition, group, chosen) if asserts or group != experts else chosen
    return tm.index(tm.Lookup(chosen, experts + 1)) if asserts else chosen, next(iter(added), None)


def _fails(terms: PairTerms, key: Term, ids: Expr) -> bool:
    """Whether eager indexes a tensor out of range with each of these `ids`."""
    lookups = {at for part in tm.walk(terms.terms) for at in tm.lookups(part.indices)}
    positions = [(_at(at.term, key, ids), at.size) for at in lookups if key in tm.walk([at.term])]
    doubtful = [(at, size) for at, size in positions if not (tm.reads(at) or intervals.is_inside(at, size))]
    if any(ix.is_static(size) and intervals.of_term(at).low >= size for at, size in doubtful):
        return True
    if doubtful and not ix.is_static(ids):
        raise Unfusable(_PAST_THE_LAST.format("index a table that only some such ids fit"))
    return bool(doubtful)


def _added_if_dropped(terms: PairTerms, key: Term, ids: Expr, trains: bool) -> Term | None:
    result = _at(terms.result, key, ids)
    if any(read.tensor == terms.products[-1].total for read in tm.reads(result)):
        return None  # Eager reads memory that its product never wrote.
    if trains and not _is_multiple_of_zero(result):
        raise Unfusable(_PAST_THE_LAST.format("still add to the result"))
    return result if tm.reads(result) or not _is_multiple_of_zero(result) else None


def _is_multiple_of_zero(term: Term) -> bool:
    if term.op in ("mul", "cast", "neg", "detach", "div"):
        return any(map(_is_multiple_of_zero, term.args[: 1 if term.op == "div" else None]))
    return term.op == "const" and term.detail == 0


def _at(term: Term, key: Term, ids: Expr) -> Term:
    """`term` for a pair whose `key` is `ids`."""
    number = tm.index(ids) if key.dtype in INDEX_DTYPES else tm.cast(tm.index(ids), key.dtype)
    return settled(algebra.inline([term], lambda own: number if own is key else None)[0])


def _is_below(key: Term, limit: Expr) -> bool:
    """Whether `key` is a position along a dimension of at most `limit`, as the indices of `topk` are."""
    value = algebra.peel(key, lambda cast: cast.dtype in INDEX_DTYPES).tensor
    call = last_call(value) if isinstance(value, Value) and value.operations & _POSITIONS.keys() else None
    if not call or _POSITIONS.get(call.name) != call.which or call.get("dim") is None or not call.x.rank:
        return False
    return bool((limit - call.x.shape[call.x.dim(call.dim)]).is_nonnegative)
