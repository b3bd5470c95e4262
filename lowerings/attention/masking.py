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
from fusion_backend.ir import masks, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import finite_masks
from fusion_backend.lowerings.attention.finite_masks import hiding_value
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

    def whole_where(self, condition: Term, axis: Axis) -> Span:
        """This span, but all of `axis` where `condition` holds."""
        first = self.first if self.first.op == "const" else tm.where(condition, 0, self.first)
        last = tm.where(condition, _as_int32(tm.index(axis.size)), self.last)
        chunks = self.chunks and tm.where(condition, -1, self.chunks)
        return Span(first, last, self.inner_first, self.inner_last, chunks)


@dataclass(frozen=True)
class Masks:
    """The masks in a segment's score."""

    infinite: tuple[Term, ...]  # unless all of these hold, the score is -inf
    finite: tuple[Term, ...]  # unless all of these hold, a finite mask hides the key: see `finite_masks.py`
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
                finite.append(tm.apply("logical_not", tm.apply("le", term, hiding_value(term.dtype))))
                return ZERO
            return term

        inner_score = inner(score)
        return Masks(tuple(infinite), tuple(finite), tuple(biases), score, inner_score)

    @property
    def conditions(self) -> tuple[Term, ...]:
        return self.infinite + self.finite

    @property
    def depth(self) -> float:
        """How far below 0 the highest of the finite masks is."""
        fills = [t for t in tm.walk([self.score]) if t in self.biases or _is_finite_mask(t)]
        return -max(hiding_value(fill.dtype) for fill in fills)

    @property
    def has_large_bias(self) -> Term | None:
        """Where a bias neither hides its key nor is small."""

        def is_large(bias: Term) -> Term:
            most = finite_masks.SMALL_BIASES * self.depth / len(self.biases)
            hides = tm.apply("le", bias, hiding_value(bias.dtype))
            is_small = tm.apply("le", tm.apply("abs", bias), most)
            return tm.apply("logical_not", tm.apply("logical_or", hides, is_small))

        return joined("logical_or", [*map(is_large, self.biases)]) if self.biases else None

    @property
    def needs_score_check(self) -> bool:
        """Whether it takes a look at the queries and keys to know that the finite masks outweigh the scores."""
        if not self.finite:
            return False
        is_filled = not self.biases and _is_only_filled(self.score, self.inner_score)
        if is_filled and self.depth == -hiding_value(torch.float32):  # Any lower score would overflow.
            return finite_masks.has_infinity(self.inner_score)
        return not finite_masks.bound_from_code(self.inner_score) < finite_masks.SMALL_SCORES * self.depth

    def may_leave_no_key(self, token: Axis) -> bool:
        """Whether the masks of -inf may make a row *dead*. A causal mask, for one, leaves each row a key."""
        limits = [masks.limit(condition, token) for condition in self.infinite]
        firsts = [tm.index(0), *(limit.at for limit in limits if limit and not limit.upper)]
        lasts = [tm.index(token.size), *(limit.at for limit in limits if limit and limit.upper)]
        tests = (pieces.decided(tm.apply("lt", first, last)) for first in firsts for last in lasts)
        return bool(limits) and not (
            all(limits) and all(test.op == "const" and test.detail for test in tests)
        )

    def at(self, place: dict[Axis, ix.Expr]) -> Masks:
        groups = (self.infinite, self.finite, self.biases, (self.score, self.inner_score))
        infinite, finite, biases, scores = (tuple(tm.substitute(t, place) for t in own) for own in groups)
        return Masks(infinite, finite, biases, *scores)

    def unlimited(self, axis: Axis) -> list[Term]:
        """The conditions that are no limits on `axis`, and so need a summary."""
        return [condition for condition in self.conditions if masks.limit(condition, axis) is None]

    def has_live_key(self, token: Axis, summary: Sequence[Term]) -> Term:
        """Whether some key of a row is certain to meet all the conditions."""
        first, last = self._ends(token, summary)
        is_live = tm.apply("lt", first, last)
        if not summary:
            return is_live
        # Between its ends a summary may have holes.
        ends = [
            tm.apply("ne", summary[2], 0),
            tm.apply("eq", first, summary[0]),
            tm.apply("eq", last, summary[1]),
        ]
        return tm.apply("logical_and", is_live, joined("logical_or", ends))

    def span(self, axis: Axis, summary: Sequence[Term], skips_hidden: Term | None = None) -> Span:
        """The span along `axis`. `summary` has the elements of the `MaskSummary`, if there is one.

        Where `skips_hidden` is false, the span is *revived*: it covers what the finite masks hide.
        """
        size, (first, last) = _as_int32(tm.index(axis.size)), self._ends(axis, summary)
        inner = (tm.where(tm.apply("ne", summary[2], 0), first, size) if summary else first), last
        if skips_hidden is None:
            is_live, bounded = tm.apply("lt", first, last), first.op != "const" and last is not size
            outer = (tm.where(is_live, first, size), tm.where(is_live, last, 0)) if bounded else (first, last)
            return Span(*outer, *inner, summary[3] if summary else None)
        return Span(
            tm.where(skips_hidden, first, bound(self.infinite, axis, False) or 0),
            tm.where(skips_hidden, last, bound(self.infinite, axis, True) or size),
            *inner,
            tm.where(skips_hidden, summary[3], -1) if summary else None,
        )

    def _ends(self, axis: Axis, summary: Sequence[Term]) -> tuple[Term, Term]:
        first, last = (bound(self.conditions, axis, upper, summary[upper : upper + 1]) for upper in (0, 1))
        return first or tm.const(0, torch.int32), last or _as_int32(tm.index(axis.size))


def passes_nan(segment: Segment) -> bool:
    """Whether a dead row's NaN may reach the scores' gradients. An added mask passes it on, and a fill does not."""
    score = segment.score
    while True:
        fills = [
            not tm.reads(arg) and not arg.free and finite_masks.has_infinity(arg) for arg in score.args[1:]
        ]
        if score.op == "where" and any(fills):
            score = score.args[2 if fills[0] else 1]
        elif score.op == "cast" or (score.op == "mul" and score.args[1].op == "const"):
            score = score.args[0]
        else:
            has_mask = masks.unmasked(score, frozenset(segment.products))[0]
            return bool(has_mask) and Masks.of(segment).may_leave_no_key(segment.token)


def bound(conditions: Sequence[Term], axis: Axis, upper: int, more: Sequence[Term] = ()) -> Term | None:
    """The tightest lower or upper limit that `conditions` and `more` put on `axis`, inside its range."""
    limits = (masks.limit(condition, axis) for condition in conditions)
    if not (own := [limit.at for limit in limits if limit and limit.upper == upper] + list(more)):
        return None
    tightest = joined("minimum" if upper else "maximum", own)
    return _as_int32(tm.apply("minimum", tm.apply("maximum", tightest, 0), tm.index(axis.size)))


def joined(op: str, terms: Sequence[Term]) -> Term:
    return functools.reduce(functools.partial(tm.apply, op), terms)


def _as_int32(term: Term) -> Term:
    return tm.const(term.detail, torch.int32) if term.op == "const" else tm.cast(term, torch.int32)


def _is_float(term: Term) -> bool:
    return term.dtype.is_floating_point


def _is_zero(term: Term) -> bool:
    return term.op == "const" and term.detail == 0


def _is_finite_mask(fill: Term) -> bool:
    while fill.op == "cast" and _is_float(fill) and fill.dtype.itemsize > 1:
        fill = fill.args[0]
    return fill.op == "const" and _is_float(fill) and -math.inf < fill.detail <= hiding_value(fill.dtype)


def _is_only_filled(score: Term, inner_score: Term) -> bool:
    """Whether `score` is either `inner_score` or a finite mask, with nothing added to that."""
    choices = tm.walk(
        [score], lambda term: term.args[1:] if term.op == "where" and term is not inner_score else ()
    )
    return all(term is inner_score or term.op == "where" or _is_finite_mask(term) for term in choices)


def _may_be_mask(term: Term) -> bool:
    is_data = term.op == "read" and _is_float(term) and term.dtype.itemsize > 1
    return is_data or any(map(_is_finite_mask, tm.walk([term])))
