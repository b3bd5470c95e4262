"""Cuts the tokens into segments, and replaces the maxima and sums over each by what the kernels compute."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusion_backend.ir import algebra, masks, pieces, softmax
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import normalisation, segment
from fusion_backend.lowerings.attention.segment import MAX, WIDEST, CacheProduct, is_placeholder
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.attention import skeleton
from fusion_backend.patterns.attention.skeleton import NO_SOFTMAX, as_floats

MOST_SEGMENTS = 4
_TOO_MANY_SEGMENTS = (
    f"the cache is joined from more than {MOST_SEGMENTS} tensors. Keep it in one, and gather its pages with a "
    "table, to fuse."
)


@dataclass
class DraftSegment:
    """A segment whose axes are not yet sorted. `summands` maps the factors beside `exp(score - max)` to a sum."""

    name: str
    token: Axis
    keys: tuple[CacheProduct, ...]
    score: Term
    summands: dict[tuple[tuple[Term, ...], torch.dtype], Term] = field(default_factory=dict)
    drops_nan: bool = False

    def total(self, factors: Sequence[Term], dtype: torch.dtype) -> Term:
        key = tuple(factors), dtype if factors else torch.float32
        return self.summands.setdefault(key, segment.placeholder(f"{self.name}total{len(self.summands)}"))

    @property
    def terms(self) -> list[Term]:
        return [self.score, *(term for product in self.keys for term in (product.left, product.cached))]


class TokenReductions:
    """Replaces each maximum and sum over tokens in a term by what the kernels compute."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.drafts: dict[tuple[Term, tuple[CacheProduct, ...]], DraftSegment] = {}
        terms = tm.rewrite(terms, softmax.settled_test)
        self._outputs = tm.free_axes(*terms)
        self._boundaries: dict[Expr, set[Expr]] = {}
        self._shifts: dict[Term, None] = {}
        self._maxima: list[set[str]] = []  # the segments that each of the user's maxima spans
        for reduction in filter(self._is_over_tokens, tm.walk(terms)):
            axis = reduction.detail[0]
            boundaries = self._boundaries.setdefault(axis.size, set())
            boundaries |= pieces.cat_boundaries(reduction.args[0], axis, 2 * MOST_SEGMENTS)
            if len(boundaries) >= 2 * MOST_SEGMENTS:  # Single tokens and sinks are no segments.
                raise Unfusable(_TOO_MANY_SEGMENTS)
        self.results = tm.rewrite(terms, self._online)
        if len(self.drafts) > MOST_SEGMENTS:
            raise Unfusable(_TOO_MANY_SEGMENTS)
        spans = self._maxima or [{draft.name} for draft in self.drafts.values()][:1]
        if any(len(names) < len(self.drafts) for names in spans):
            raise Unfusable(NO_SOFTMAX)
        for shift in reversed(self._shifts):
            if normalisation.differentiates_max(shift) and normalisation.ignores_shift(self.results, shift):
                self.results = tm.rewrite(self.results, {shift: tm.apply("detach", shift)}.get)

    def _is_over_tokens(self, term: Term) -> bool:
        return term.op in tm.REDUCTIONS and term.free <= self._outputs

    def _online(self, reduction: Term) -> Term | None:
        """A reduction over tokens in terms of each segment's maximum and sums. None for any other term."""
        if not self._is_over_tokens(reduction):
            return None
        if len(reduction.detail) > 1 or reduction.op not in {"sum", *softmax.MAXIMA}:
            raise Unfusable(NO_SOFTMAX)
        [axis], parts, names = reduction.detail, [], set()
        for start, length in pieces.segments(axis.size, self._boundaries[axis.size]):
            token = Axis("token", length) if length != 1 else ix.ZERO
            body = pieces.decided(tm.substitute(reduction.args[0], {axis: start + token}))
            if token not in body.free:
                is_repeated = reduction.op == "sum" and length != 1
                parts.append(body * tm.as_number(length, body.dtype) if is_repeated else body)
            elif reduction.op == "sum":
                parts.append(algebra.product(self._sum(body, token)))
            else:
                shifted = softmax.ScoreRow(token, _has_scores).unshifted(body)
                names.add((draft := self._draft(shifted, token)).name)
                if reduction.op != "peak":  # The denominator tells whether the maximum is NaN.
                    draft.total([], torch.float32)
                parts.append(shifted.at(MAX))
        if reduction.op == "sum":
            return functools.reduce(operator.add, parts)
        self._maxima += [names] * bool(names)
        largest = segment.largest(parts)
        return tm.apply("detach", largest) if reduction.op == "peak" else largest

    def _sum(self, body: Term, token: Axis) -> list[Term]:
        """`Σ_t exp(score - shift) · x` as factors: `Σ_t exp(score - max) · x`, then `exp(max - shift)` and others."""
        summand, *further = softmax.ScoreRow(token, _has_scores).summands(body)
        inner, outer = as_floats(summand.inner), as_floats(summand.outer)
        if summand.scored and not (further or summand.exponent):
            return [*self._zeroed_sum(summand.scored, inner, token, body.dtype), *outer]
        if further or summand.scored or not summand.exponent:
            raise Unfusable(NO_SOFTMAX)
        rescale = tm.apply("exp", summand.exponent.at(tm.apply("detach", MAX)))
        return [self._draft(summand.exponent, token).total(inner, body.dtype), rescale, *outer]

    def _zeroed_sum(
        self, choice: Term, others: Sequence[Term], token: Axis, dtype: torch.dtype
    ) -> list[Term]:
        """As `_sum`, for weights that the user sets to 0 to drop NaN: in whole rows, or under the scores' own mask."""
        if (zeroed := masks.zeroed(choice)) is None:
            raise Unfusable(NO_SOFTMAX)
        condition, weight = zeroed
        total, *scales = self._sum(tm.cast(algebra.product([weight, *others]), dtype), token)
        draft = next((own for own in self.drafts.values() if total in own.summands.values()), None)
        if token in condition.free:
            live = masks.unmasked(draft.score, frozenset([segment.product_at(0)]))[0] if draft else []
            if not draft or len(self.drafts) > 1 or set(live) != set(masks.conjuncts(condition)):
                raise Unfusable(
                    "some weights are set to 0 after the softmax. Mask the scores with -inf instead to fuse."
                )
            condition = tm.apply("ne", draft.total([], dtype), 0.0)
        if not draft or total is draft.total([], dtype):
            return [tm.where(condition, algebra.product([total, *scales]), 0.0)]
        draft.drops_nan = True
        return [total, tm.where(condition, algebra.product(scales), 0.0)]

    def _draft(self, shifted: softmax.Shifted, token: Axis) -> DraftSegment:
        """The segment that has this score. The score's products of queries with keys become placeholders."""
        self._shifts |= dict.fromkeys(map(softmax.bare, shifted.shifts))
        if _has_placeholder(shifted.score):
            raise Unfusable(NO_SOFTMAX)
        score, products = skeleton.bind_score(shifted.score, token)
        keys: list[CacheProduct] = []
        totals: dict[Term, Term] = {}
        for placeholder, whole in products.items():
            parts = []
            for start, length in _parts_of_a_key(whole):
                depth = Axis(f"depth{len(keys) or ''}", length)
                part = whole.map(functools.partial(tm.substitute, mapping={whole.axis: start + depth}))
                parts.append(segment.product_at(len(keys)))
                keys.append(dataclasses.replace(part.map(pieces.decided), axis=depth))
            totals[placeholder] = functools.reduce(operator.add, parts)
        [score] = tm.rewrite([score], lambda term: totals.get(term) or _streamlined(term))
        name = f"segment{len(self.drafts)}_" if self.drafts else ""
        draft = DraftSegment(name, token, tuple(keys), softmax.bare(score))
        return self.drafts.setdefault((draft.score, draft.keys), draft)


def _parts_of_a_key(product: CacheProduct) -> list[tuple[Expr, Expr]]:
    """The start and length of each part. A latent has two: its codes, and a shorter part that is not quantised."""
    size = product.axis.size
    if ix.is_static(size) and size <= WIDEST:
        parts = pieces.segments(size, pieces.cat_boundaries(product.cached, product.axis, MOST_SEGMENTS))
        if len(parts) == 2 and parts[0][1] != parts[1][1]:
            return parts
    return [(ix.ZERO, size)]


def _has_placeholder(term: Term) -> bool:
    return any(map(is_placeholder, tm.walk([term])))


def _has_scores(term: Term) -> bool:
    return any(part.op in ("sum", "peak") or is_placeholder(part) for part in tm.walk([term]))


def _streamlined(term: Term) -> Term | None:
    """A rule for `rewrite`: drops a rounding of the score, and turns its divisions and scales into one product."""
    if not _has_placeholder(term):
        return None
    parts: Any = term.op, *term.args
    match parts:
        case "cast", x if algebra.is_skippable(term):
            return x
        case "div", x, Term(op="const", detail=divisor) if 1e-30 < abs(divisor) < 1e30:
            return _scaled(x, tm.const(1 / divisor, torch.float32), term.dtype)
        case ("mul", Term(op="const") as scale, x) | ("mul", x, Term(op="const") as scale):
            return _scaled(x, scale, term.dtype)
        case "tanh", x if term.dtype == torch.bfloat16:
            return tm.apply("rough_tanh", x, dtype=term.dtype)
    return None


def _scaled(x: Term, scale: Term, dtype: torch.dtype) -> Term:
    """`x * scale`. Two scales in a row become one, unless the first could overflow or their product underflow."""
    if x.op == "mul" and x.dtype.is_floating_point and x.args[1].op == "const":
        first = x.args[1].detail
        if abs(first) <= 1 and abs(first * scale.detail) > 1e-30:
            x, scale = x.args[0], tm.const(first * scale.detail, torch.float32)
    return tm.apply("mul", x, scale, dtype=dtype)
