"""The checks of a segment's indices. Only a block table's entries past the live length are excused."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from fusion_backend.ir import index as ix
from fusion_backend.ir import index_checks, masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.index_checks import IndexCheck
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import Segment
from fusion_backend.lowerings.attention.skipping import FINITE_MASK_BELOW


def of_segment(segment: Segment, channels: Sequence[Axis]) -> Iterator[IndexCheck]:
    entries, token = _table_entries(segment, channels), segment.token
    for check in index_checks.need(segment.terms):
        used = entries.intersection(tm.reads(check.position))
        conditions = _live_conditions(segment) if used else []
        if not all(_has_pages(entry, token) for entry in used):
            # An entry for each token may be a choice of tokens. A length ends such a table, and a mask does not.
            conditions = [c for c in conditions if (limit := masks.limit(c, token)) and limit.upper]
        yield dataclasses.replace(check, live=masks.all_of(conditions), token=token) if conditions else check


def _table_entries(segment: Segment, channels: Sequence[Axis]) -> set[Term]:
    """The reads that say where a token's whole key or value lies."""
    elements = {*channels, *(product.axis for product in segment.keys)}
    cached = tm.reads(*(product.cached for product in (*segment.keys, segment.values)))
    positions = [position for read in cached if not read.free.isdisjoint(elements) for position in read.args]
    return {
        read for read in tm.reads(*positions) if segment.token in read.free and read.free.isdisjoint(elements)
    }


def _has_pages(entry: Term, token: Axis) -> bool:
    """Whether neighbouring tokens share `entry`."""
    indices = (index for part in tm.walk([entry]) for index in part.indices)
    return not any(token in ix.axes_of(i.replace(ix.Quotient, lambda *_: ix.ZERO)) for i in indices)


def _live_conditions(segment: Segment) -> list[Term]:
    """A token is live for a query where all of these hold. A large finite mask counts as a mask."""
    products = frozenset(segment.products)
    conditions, score = masks.unmasked(segment.score, products)
    scores = {*products}
    for term in tm.walk([score]):
        if scores.isdisjoint(term.args):
            continue
        scores.add(term)
        for at, other in enumerate(term.args):
            if other in scores or not other.dtype.is_floating_point:
                continue
            if term.op == "add":
                conditions.append(tm.apply("logical_not", tm.apply("lt", other, FINITE_MASK_BELOW)))
            elif term.op == "where" and term.args[0] not in scores and _is_low(other):
                conditions += masks.conjuncts(term.args[0], at == 2)
    return [condition for condition in conditions if segment.token in condition.free]


def _is_low(fill: Term) -> bool:
    return (
        _is_low(fill.args[0]) if fill.op == "cast" else fill.op == "const" and fill.detail < FINITE_MASK_BELOW
    )
