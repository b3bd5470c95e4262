"""Moves zero points out of the products, so that the codes go to the tensor cores as they are stored:

    Σ x · (codes - zero) = Σ x · codes - Σ x · zero

where each other factor varies with the token or with the element, and not with both.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch

from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import (
    ONE,
    Product,
    Segment,
    codes_of,
    mixed_of,
    product_at,
    sum_of,
)
from fusion_backend.matching import algebra


@dataclass(frozen=True)
class Addend:
    """A product of factors, sorted by what they vary with."""

    by_token: list[Term]
    by_element: list[Term]
    by_both: list[Term]


def separated(segment: Segment, result: Term) -> tuple[Segment, Term]:
    """The segment without zero points in its products, and `result` in its terms."""
    keys, score, token = list(segment.keys), segment.score, segment.token
    for which, key in enumerate(segment.keys):
        if found := _addends(key, token):
            codes, zero = found
            left = [_times(key.left, addend.by_element) for addend in found]
            keys[which] = Product(left[0], codes.by_both[0], key.axis, key.dtype, cancels=True)
            whole = _times(product_at(which), codes.by_token)
            whole += _times(tm.reduce("sum", [key.axis], left[1]), zero.by_token)
            [score] = tm.rewrite([score], {product_at(which): whole}.get)
    values, factors = segment.values, segment.factors
    if found := _addends(values, token):
        codes, zero = found
        left = [_times(values.left, addend.by_token) for addend in found]
        values, factors = (
            Product(left[0], codes.by_both[0], values.axis, values.dtype, cancels=True),
            (*factors, left[1]),
        )
        whole = _times(mixed_of(segment.name), codes.by_element)
        whole += _times(sum_of(segment.name, len(factors) - 1), zero.by_element)
        [result] = tm.rewrite([result], {mixed_of(segment.name): whole}.get)
    return dataclasses.replace(segment, keys=tuple(keys), score=score, factors=factors, values=values), result


def _times(first: Term, others: list[Term]) -> Term:
    return algebra.product(others if first is ONE else [first, *others])


def _addends(product: Product, token: Axis) -> tuple[Addend, Addend] | None:
    """The cached side as codes plus something that needs no product, if it is that."""
    whole = _sorted([product.cached], token, product.axis)
    if len(whole.by_both) != 1:
        return None
    [total] = whole.by_both
    if total.op == "cast" and total.args[0].dtype in (torch.int32, torch.int64):  # too wide to wrap around
        total = total.args[0]
    if total.op not in ("add", "sub") or total.dtype.itemsize == 1:
        return None
    sides = [total.args[0], total.args[1] if total.op == "add" else -tm.cast(total.args[1], torch.float32)]
    shared = whole.by_token + whole.by_element
    zero, codes = sorted(
        (_sorted([*shared, tm.cast(side, torch.float32)], token, product.axis) for side in sides),
        key=lambda addend: len(addend.by_both),
    )
    return (
        (codes, zero) if not zero.by_both and len(codes.by_both) == 1 and codes_of(codes.by_both[0]) else None
    )


def _sorted(terms: Collection[Term], token: Axis, element: Axis) -> Addend:
    found = Addend([], [], [])
    for term in terms:
        for factor in algebra.contraction(term, lambda part: part.op == "read").outer:
            factor = tm.cast(factor, torch.float32) if factor.dtype.itemsize == 1 else factor
            if element not in factor.free:
                found.by_token.append(factor)
            else:
                (found.by_both if token in factor.free else found.by_element).append(factor)
    return found
