"""Attention's skeleton, which is bound to the sums over each segment once `segments` has normalised them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusion_backend.ir import algebra, codes, softmax
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import CacheProduct, Segment, key_factor
from fusion_backend.matching.skeleton.binding import Binder
from fusion_backend.matching.skeleton.scopes import SoftmaxScope
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.skeleton import Exp, Group, Hole, Sum, skeleton

NO_SOFTMAX = (
    "its weights are not a softmax of the scores over the cached tokens, the axis that the product with the "
    "values sums. Take the softmax over that one axis, and apply nothing but scales to it, to fuse."
)

b, m, t, d, c = map(Group, ("cache", "row", "token", "depth", "channel"))


@skeleton
def attention(
    query: Hole, key: Hole, value: Hole, scale: Hole, share: Hole, score: Hole, result: Hole
) -> Term:
    """`score` has the scales, soft caps, biases and masks. `result` usually divides its sums, and has the sinks.

    `share` and `scale` are usually 1. In a quantised cache, `scale` is each token's scale of its value.
    """
    weight = Exp(score(Sum(d, query[b, m, d] * key[b, t, d]))[b, m, t])
    return result(Sum(t, weight * share[b, m, t]), Sum(t, weight * scale[b, m, t] * value[b, t, c]))[b, m, c]


def bind_score(score: Term, token: Axis) -> tuple[Term, dict[Term, CacheProduct]]:
    """`score` with a placeholder for each product of queries with keys, and those products.

    All other axes count as `b` here. Only the bound parts show which of them are `m`: see `shared_by_rows`.
    """
    binder = Binder({b: ix.by_name(score.free - {token}), m: (), t: (token,)}, _ScoreScope(score, token))
    [hole] = {part for part in attention.parts if part.tensor.name == "score"}
    score, products = binder.fill(hole, score), {}
    for buffer, own in binder.sums.items():
        query, key = own.by_name["query"], own.by_name["key"]
        products[buffer[0, 0]] = CacheProduct(query, key, own.axes[d][0], (own.written or score).dtype)
    return score, products


def bind_sum(score: Term, token: Axis, channels: Sequence[Axis], factors: Sequence[Term]) -> dict[str, Term]:
    """The parts of a sum over tokens of `exp(score)` times `factors`, by name."""
    factors = [tm.apply("exp", score), *factors]
    others = ix.by_name(tm.free_axes(*factors) - {token, *channels})
    axes = {b: others, m: (), t: (token,), c: tuple(channels)}
    if (parts := SoftmaxScope(score).bind(attention.forms[0], axes, token, factors)) is None:
        raise Unfusable(NO_SOFTMAX)
    return parts


def shared_by_rows(segment: Segment) -> list[Term]:
    """The terms of the parts that lack `m`. The axes that none of them varies with are the kernel's rows."""
    terms = {"query": [own.left for own in segment.keys], "key": [own.cached for own in segment.keys]}
    terms |= {"score": [segment.score], "scale": [segment.values.left], "value": [segment.values.cached]}
    names = (part.tensor.name for part in attention.parts if m not in part.free)
    return [term for name in names for term in terms.get(name, ())]


def as_floats(factors: Sequence[Term]) -> tuple[Term, ...]:
    return tuple(
        tm.cast(factor, torch.float32) if factor.dtype in codes.CODES else factor for factor in factors
    )


@dataclass
class _ScoreScope(SoftmaxScope):
    token: Axis
    mismatch = NO_SOFTMAX

    def factors(self, term: Term) -> algebra.Contraction:
        """With one axis for all those that the user sums."""
        found = softmax.factors(term)
        if self.token not in term.free or any(map(algebra.reductions, found.inner)):
            raise Unfusable(NO_SOFTMAX)
        if not term.dtype.is_floating_point:
            raise Unfusable(
                "its scores are summed as integers. Convert the operands to floats first to fuse."
            )
        depth = Axis("depth", ix.extent(found.axes))
        inner = (tm.substitute(factor, ix.flattened(found.axes, depth)) for factor in as_floats(found.inner))
        outer = as_floats(found.outer)
        if codes.stored(*found.inner):
            outer = tuple(key_factor(factor, self.token) for factor in outer)
        return algebra.Contraction((depth,), tuple(inner), outer)
