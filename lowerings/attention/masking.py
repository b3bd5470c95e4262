"""Reads a segment's masks, and works out which range of keys each query needs, or of queries each key.

A condition that compares positions gives a limit directly. Any other is evaluated once by `MaskSummary`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import Segment

CHUNKS = 32
ZERO = tm.const(0, torch.float32)


@dataclass(frozen=True)
class Span:
    """Nothing outside `[first, last)` counts, and no mask applies inside `[inner_first, inner_last)`."""

    first: Term
    last: Term
    inner_first: Term
    inner_last: Term
    chunks: (
        Term | None
    )  # from a summary: a bit for each of the axis's `CHUNKS` parts in which something counts

    @property
    def terms(self) -> list[Term]:
        return [self.first, self.last, self.inner_first, self.inner_last, *filter(None, [self.chunks])]


@dataclass(frozen=True)
class Masks:
    """The masks in a segment's score."""

    infinite: tuple[Term, ...]  # unless all of these hold, the score is -inf
    finite: tuple[Term, ...]  # unless all of these hold, it is at or below half of `finfo.min`
    biases: tuple[Term, ...]  # addends that may be masks, and are then mostly 0
    score: Term  # where the `infinite` conditions hold
    inner_score: Term  # where all conditions hold and the biases are 0

    @staticmethod
    def of(segment: Segment) -> Masks:
        products = frozenset(segment.products)
        infinite, score = masks.unmasked(segment.score, products)
        finite: list[Term] = []
        biases: list[Term] = []

        def inner(term: Term) -> Term:
            op, args = term.op, term.args
            if op == "where" and products.isdisjoint(tm.walk(args[:1])):
                for kept, fill, holds in ((args[1], args[2], True), (args[2], args[1], False)):
                    if _is_finite_mask(fill):
                        finite.extend(masks.conjuncts(args[0], holds))
                        return inner(kept)
            if op == "add":
                a, b = map(inner, args)
                return a if _is_zero(b) else b if _is_zero(a) else a + b
            if op == "cast" and min(term.dtype.itemsize, args[0].dtype.itemsize) > 1 and _is_float(args[0]):
                return ZERO if _is_zero(rest := inner(args[0])) else tm.cast(rest, term.dtype)
            if segment.token in term.free and products.isdisjoint(tm.walk([term])) and _may_be_mask(term):
                biases.append(term)
                finite.append(tm.apply("logical_not", tm.apply("le", term, threshold(term.dtype))))
                return ZERO
            return term

        inner_score = inner(score)
        return Masks(tuple(infinite), tuple(finite), tuple(biases), score, inner_score)

    @property
    def conditions(self) -> tuple[Term, ...]:
        return self.infinite + self.finite

    @property
    def lowest_live_score(self) -> float:
        """A row whose maximum is below this has only scores under finite masks."""
        fills = [t for t in tm.walk([self.score]) if t in self.biases or _is_finite_mask(t)]
        return max(threshold(fill.dtype) for fill in fills) / 2

    def at(self, place: dict[Axis, ix.Expr]) -> Masks:
        groups = (self.infinite, self.finite, self.biases, (self.score, self.inner_score))
        infinite, finite, biases, scores = (tuple(tm.substitute(t, place) for t in own) for own in groups)
        return Masks(infinite, finite, biases, *scores)

    def unlimited(self, axis: Axis) -> list[Term]:
        """The conditions that are no limits on `axis`, and so need a summary."""
        return [condition for condition in self.conditions if masks.limit(condition, axis) is None]

    def span(self, axis: Axis, summary: Sequence[Term], revives: bool) -> Span:
        """The span along `axis`. `summary` has the elements of the `MaskSummary`, if there is one.

        Where finite masks leave nothing, a softmax weighs what they hide. With `revives` the span covers that.
        """
        size = _as_int32(tm.index(axis.size))
        first, last = (bound(self.conditions, axis, upper, summary[upper : upper + 1]) for upper in (0, 1))
        first, last = first or tm.const(0, torch.int32), last or size
        is_live = tm.apply("lt", first, last)
        inner = (tm.where(is_solid := tm.apply("ne", summary[2], 0), first, size) if summary else first), last
        if not (self.finite and revives):
            bounded = first.op != "const" and last is not size
            outer = (tm.where(is_live, first, size), tm.where(is_live, last, 0)) if bounded else (first, last)
            return Span(*outer, *inner, summary[3] if summary else None)
        if summary:  # Between its ends a summary may have holes.
            ends = [is_solid, tm.apply("eq", first, summary[0]), tm.apply("eq", last, summary[1])]
            is_live = tm.apply("logical_and", is_live, joined("logical_or", ends))
        return Span(
            tm.where(is_live, first, bound(self.infinite, axis, False) or 0),
            tm.where(is_live, last, bound(self.infinite, axis, True) or size),
            *inner,
            tm.where(is_live, summary[3], -1) if summary else None,
        )


def bound(conditions: Sequence[Term], axis: Axis, upper: int, more: Sequence[Term] = ()) -> Term | None:
    """The tightest lower or upper limit that `conditions` and `more` put on `axis`, inside its range."""
    limits = (masks.limit(condition, axis) for condition in conditions)
    if not (own := [limit.at for limit in limits if limit and limit.upper == upper] + list(more)):
        return None
    tightest = joined("minimum" if upper else "maximum", own)
    return _as_int32(tm.apply("minimum", tm.apply("maximum", tightest, 0), tm.index(axis.size)))


def joined(op: str, terms: Sequence[Term]) -> Term:
    return functools.reduce(functools.partial(tm.apply, op), terms)


def threshold(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min / 2


def _as_int32(term: Term) -> Term:
    return tm.const(term.detail, torch.int32) if term.op == "const" else tm.cast(term, torch.int32)


def _is_float(term: Term) -> bool:
    return term.dtype.is_floating_point


def _is_zero(term: Term) -> bool:
    return term.op == "const" and term.detail == 0


def _is_finite_mask(fill: Term) -> bool:
    while fill.op == "cast" and _is_float(fill) and fill.dtype.itemsize > 1:
        fill = fill.args[0]
    return fill.op == "const" and _is_float(fill) and -math.inf < fill.detail <= threshold(fill.dtype)


def _may_be_mask(term: Term) -> bool:
    is_data = term.op == "read" and _is_float(term) and term.dtype.itemsize > 1
    return is_data or any(map(_is_finite_mask, tm.walk([term])))
