"""What the attention kernels compute for one segment of the cache. The terms are the holes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.codes import CODES
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term

ONE = tm.const(1, torch.float32)
WIDEST = 576  # elements of one key or value


@dataclass(frozen=True)
class Placeholder(Buffer):
    """Stands in a hole for something that the template computes."""


def placeholder(name: str) -> Term:
    return Placeholder(name, (), torch.float32)[()]


def is_placeholder(term: Term) -> bool:
    return isinstance(term.tensor, Placeholder)


MAX = placeholder("row_max")  # a row's largest score in any segment


def element(name: str, axes: Sequence[Axis], dtype: torch.dtype = torch.float32) -> Term:
    """The element at `axes` of a buffer that has just those dimensions, or one of size 1 for none."""
    return Buffer(name, tuple(axis.size for axis in axes) or (1,), dtype)[tuple(axes) or (0,)]


def product_at(which: int) -> Term:
    return placeholder(f"product{which}")


def codes_of(operand: Term) -> Term | None:
    """The quantised element that `operand` merely widens, if it does."""
    while operand.op == "cast" and operand.dtype.itemsize > 1:
        if operand.args[0].dtype.is_floating_point and not operand.dtype.is_floating_point:
            return None
        operand = operand.args[0]
    return operand if operand.op == "read" and operand.dtype in CODES else None


def key_factor(factor: Term, token: Axis) -> Term:
    """A scale or an offset of quantised keys, to be applied after their product with the query.

    Inside the product an infinity makes NaN. After it, it could make a score of -inf, and so hide its token.
    So `x * 0 + x` turns an infinity into NaN, and leaves other numbers as they are.
    """
    return factor * 0.0 + factor if token in factor.free and factor.dtype.is_floating_point else factor


@dataclass(frozen=True)
class CacheProduct:
    """`Σ left · cached`, which the user computes in `dtype`. Only `cached` is read from the cache."""

    left: Term
    cached: Term
    axis: Axis  # the elements of one key or value
    dtype: torch.dtype
    cancels: bool = False  # most of it is subtracted again, so `left` must not be rounded
    is_latent: bool = False  # the same codes are keys and values. It is set when the split kernel is planned.

    def map(self, change: Callable[[Term], Term]) -> CacheProduct:
        return replace(self, left=change(self.left), cached=change(self.cached))


@dataclass(frozen=True)
class Segment:
    """For each row, over the tokens `t` of one segment of the cache:

        sums[i]     = Σ_t exp(score - MAX) · factors[i]
        accumulator = Σ_t exp(score - MAX) · values.left · values.cached

    `score` reads `product_at(i)` for the product of the query with `keys[i]`. A token whose score is -inf
    is left out, and the sums are 0 if all are. If a factor is `ONE`, it is the first, and its sum is the denominator.
    """

    name: str  # tells a segment's kernel, workspaces and placeholders from another's
    token: Axis
    keys: tuple[CacheProduct, ...]
    score: Term
    factors: tuple[Term, ...]
    values: CacheProduct
    # The user's code may zero a row's weights. So only the denominator takes a NaN from the scores, and the
    # other sums are NaN only by their values, as a product of those with zeros is.
    drops_nan: bool = False

    @property
    def terms(self) -> list[Term]:
        operands = [term for p in (*self.keys, self.values) for term in (p.left, p.cached)]
        return [self.score, *self.factors, *operands]

    @property
    def products(self) -> list[Term]:
        return [product_at(which) for which in range(len(self.keys))]

    @property
    def scaled_values(self) -> Term:
        return self.values.cached if self.values.left is ONE else self.values.cached * self.values.left

    def map(self, change: Callable[[Term], Term]) -> Segment:
        keys = tuple(product.map(change) for product in self.keys)
        factors = tuple(map(change, self.factors))
        return replace(
            self, keys=keys, score=change(self.score), factors=factors, values=self.values.map(change)
        )

    @property
    def has_denominator(self) -> bool:
        """Whether its first sum is that of the bare weights."""
        return self.factors[:1] == (ONE,)

    def weight_in(self, total: Term, weight: Term) -> Term:
        """`weight` as the sum `total` takes it. Beside a finite maximum, no weight is more than a rounded 1."""
        is_cleared = self.drops_nan and total is not sum_of(self.name, 0)
        return tm.where(tm.apply("lt", weight, 2.0), weight, 0.0) if is_cleared else weight

    def written_out(self) -> tuple[Term, dict[Term, Term]]:
        """The score with its products as sums, and what the weights multiply in each of the sums over tokens."""
        products = self.products
        conditions, _ = masks.unmasked(self.score, frozenset(products))

        def live(term: Term) -> Term:
            """Keeps masked data that is not finite out of the sums, and out of their gradients."""
            if not conditions:
                return term
            is_finite = tm.apply("lt", tm.apply("abs", term), math.inf)
            return tm.where(tm.apply("logical_or", masks.all_of(conditions), is_finite), term, 0.0)

        def summand(product: CacheProduct) -> Term:
            return live(tm.cast(product.left, torch.float32)) * live(tm.cast(product.cached, torch.float32))

        sums = {at: tm.reduce("sum", [p.axis], summand(p)) for at, p in zip(products, self.keys, strict=True)}
        if self.score.op == "where" and self.score.args[2].op == "const":
            # A filled score has a gradient of 0, which a masked scale of NaN must not change on its way here.
            is_kept = tm.rewrite([self.score.args[0]], sums.get)[0]
            sums = {at: tm.where(is_kept, total, tm.apply("detach", total)) for at, total in sums.items()}
        [score] = tm.rewrite([self.score], sums.get)
        summands = {sum_of(self.name, at): live(factor) for at, factor in enumerate(self.factors)}
        return score, summands | {accumulator_of(self.name): summand(self.values)}


def definitions(segments: Sequence[Segment]) -> dict[Term, Term]:
    """Each placeholder of these segments as a plain reduction."""
    parts = [(segment.token, *segment.written_out()) for segment in segments]
    found = {MAX: largest([tm.reduce("amax", [token], score) for token, score, _ in parts])}
    shift = tm.apply("detach", finite(found[MAX]))
    for segment, (token, score, summands) in zip(segments, parts, strict=True):
        weight = tm.apply("exp", score - shift)
        found |= {
            at: tm.reduce("sum", [token], segment.weight_in(at, weight) * t) for at, t in summands.items()
        }
    return found


def max_with_nan(segments: Sequence[Segment]) -> Term:
    """`MAX` as PyTorch has it. The kernels' own maximum passes over a NaN score, which their denominator keeps."""
    if not (totals := [sum_of(own.name, 0) for own in segments if own.has_denominator]):
        return MAX
    total = functools.reduce(operator.add, totals)
    return tm.where(tm.apply("ne", total, total), total, MAX)


def largest(terms: Sequence[Term]) -> Term:
    return functools.reduce(functools.partial(tm.apply, "maximum", detail=0.5), dict.fromkeys(terms))


def sum_of(segment: str, which: int) -> Term:
    return placeholder(f"{segment}sum{which}")


def accumulator_of(segment: str) -> Term:
    return placeholder(f"{segment}accumulator")


def finite(row_max: Term) -> Term:
    """What to subtract from scores: their maximum, unless that is infinite."""
    return tm.where(tm.apply("eq", tm.apply("abs", row_max), math.inf), 0.0, row_max)
