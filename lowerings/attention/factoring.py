"""Moves dequantisation out of the products, so that the codes go to the tensor cores as they are stored:

    Σ x · (codes - zero) · scale = Σ (x · scale) · codes - Σ x · zero · scale

This works where each factor but the codes varies with the token or with the element, and not with both. The two sums
cancel, which costs bits that a product in 16 bits has to spare. In float32 a zero point stays beside its codes.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from dataclasses import dataclass

import torch

from fusion_backend.ir import algebra, codes, masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import (
    ONE,
    CacheProduct,
    Segment,
    accumulator_of,
    codes_of,
    key_factor,
    product_at,
    sum_of,
)


@dataclass(frozen=True)
class Addend:
    """`by_token · by_element`, times the codes if it has them."""

    by_token: Term = ONE
    by_element: Term = ONE
    codes: Term | None = None


def factored(segment: Segment, result: Term) -> tuple[Segment, Term, Term | None]:
    """The segment with bare codes in its products where possible, `result` in its terms, and any `_zero_point`."""
    keys, score = list(segment.keys), segment.score
    for which, key in enumerate(segment.keys):
        addends, parts = _addends(key, segment.token), []
        for addend in addends:
            left = _times(key.left, addend.by_element)
            if addend.codes:
                keys[which] = CacheProduct(left, addend.codes, key.axis, key.dtype, cancels=len(addends) > 1)
            total = product_at(which) if addend.codes else tm.reduce("sum", [key.axis], left)
            parts.append(_times(total, key_factor(addend.by_token, segment.token)))
        score = _replaced(score, product_at(which), parts)
    values, factors = segment.values, list(segment.factors)
    addends, parts = _addends(values, segment.token), []
    zero_point = _zero_point(addends, values.axis) if result.dtype.itemsize == 2 else None
    for addend in addends:
        left = _times(segment.values.left, addend.by_token)
        if addend.codes:
            cancels = len(addends) > 1 and not zero_point
            values = CacheProduct(left, addend.codes, values.axis, values.dtype, cancels)
        else:
            factors.append(left)
        total = accumulator_of(segment.name) if addend.codes else sum_of(segment.name, len(factors) - 1)
        parts.append(_times(total, addend.by_element))
    changed = dataclasses.replace(
        segment, keys=tuple(keys), score=score, factors=tuple(factors), values=values
    )
    return changed, _replaced(result, accumulator_of(segment.name), parts), zero_point


def _replaced(term: Term, old: Term, addends: list[Term]) -> Term:
    return tm.rewrite([term], {old: functools.reduce(operator.add, addends)}.get)[0] if addends else term


def _times(a: Term, b: Term) -> Term:
    return b if a is ONE else a if b is ONE else a * b


def _addends(product: CacheProduct, token: Axis) -> list[Addend]:
    """The cached side as one addend with codes and others without; nothing if it is not that."""
    found = _expanded(product.cached, token, product.axis)
    may_cancel = len(found) == 1 or product.dtype.itemsize == 2
    return found if may_cancel and sum(addend.codes is not None for addend in found) == 1 else []


def _zero_point(addends: list[Addend], element: Axis) -> Term | None:
    """For packed codes with a scale and an offset for each token: the point in their range that decodes nearest to 0.

    The kernel adds each weight's rounding error times this point. The error that is left is then small beside the
    value, however much the two sums cancel, so the weights can be rounded.
    """
    if len(addends) != 2 or addends[0].by_element is not addends[1].by_element:
        return None
    scaled, offset = sorted(addends, key=lambda addend: addend.codes is None)
    fields = map(codes.field_of, codes.packing(scaled.codes or ONE, element).planes)
    ranges = {(field.offset, field.offset + field.mask) if field else None for field in fields}
    if len(ranges) > 1 or (ends := ranges.pop()) is None:
        return None
    point = -tm.cast(offset.by_token, torch.float32) / tm.cast(scaled.by_token, torch.float32)
    for is_inside, end in zip(("gt", "lt"), ends, strict=True):  # This also replaces NaN, from a scale of 0.
        point = tm.where(tm.apply(is_inside, point, end), point, end)
    return point


def _expanded(term: Term, token: Axis, element: Axis) -> list[Addend]:
    factors = [
        tm.cast(factor, torch.float32) if factor.dtype.itemsize == 1 else factor
        for factor in algebra.contraction(term, lambda part: part.op == "read").outer
    ]
    of_both = [factor for factor in factors if factor.free >= {token, element}]
    if len(of_both) > 1:
        return []
    by_token = algebra.product([f for f in factors if element not in f.free])
    by_element = algebra.product([f for f in factors if element in f.free and token not in f.free])
    return [
        Addend(_times(by_token, inner.by_token), _times(by_element, inner.by_element), inner.codes)
        for inner in (_opened(of_both[0], token, element) if of_both else [Addend()])
    ]


def _opened(factor: Term, token: Axis, element: Axis) -> list[Addend]:
    if codes_of(factor) or (codes.stored(factor) and codes.packing(factor, element).are_fields):
        return [Addend(codes=factor)]
    if factor.op == "cast" and factor.dtype.is_floating_point:
        # Integers may become floats earlier if they are only chosen among, or too wide to wrap around.
        [inner] = factor.args
        may_skip = inner.op == "where" or inner.dtype in (torch.int32, torch.int64)
        factor = inner if may_skip or algebra.is_skippable(factor) else factor
    if factor.op in ("add", "sub"):
        a, b = (tm.cast(arg, torch.float32) for arg in factor.args)
        sides = [_expanded(side, token, element) for side in (a, b if factor.op == "add" else -b)]
        return sides[0] + sides[1] if all(sides) else []
    if (zeroed := masks.zeroed(factor)) and element not in zeroed[0].free:
        found = _expanded(tm.cast(zeroed[1], torch.float32), token, element)
        # A scale of 0 does as well, but for float8, which has NaN.
        if not any((read := codes_of(a.codes or ONE)) and read.dtype.is_floating_point for a in found):
            return [dataclasses.replace(a, by_token=tm.where(zeroed[0], a.by_token, 0.0)) for a in found]
    return []
