"""What the attention kernels compute for one stretch of the cache. The terms are the holes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term

CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
ONE = tm.const(1, torch.float32)
WIDEST = 512  # elements of one key or value


def stand_in(name: str) -> Term:
    """Stands in a hole for something that the template computes."""
    return Buffer(name, (), torch.float32)[()]


def product_at(which: int) -> Term:
    return stand_in(f"product{which}")


def codes_of(operand: Term) -> Term | None:
    """The quantised element that `operand` merely widens, if it does."""
    while operand.op == "cast" and operand.dtype.itemsize > 1:
        if operand.args[0].dtype.is_floating_point and not operand.dtype.is_floating_point:
            return None
        operand = operand.args[0]
    return operand if operand.op == "read" and operand.dtype in CODES else None


@dataclass(frozen=True)
class Product:
    """`Σ left · cached`, which the user computes in `dtype`. Only `cached` is read from the cache."""

    left: Term
    cached: Term
    axis: Axis  # the elements of one key or value
    dtype: torch.dtype
    cancels: bool = False  # most of it is subtracted again, so `left` must not be rounded

    def map(self, change: Callable[[Term], Term]) -> Product:
        return replace(self, left=change(self.left), cached=change(self.cached))


@dataclass(frozen=True)
class Segment:
    """For each row, over the tokens `t` of one stretch of the cache:

        peak    = max_t score
        sums[i] = Σ_t exp(score - peak) · factors[i]
        mixed   = Σ_t exp(score - peak) · values.left · values.cached

    `score` reads `product_at(i)` for the product of the query with `keys[i]`. A token whose score is -inf
    is left out, and `sums` and `mixed` are 0 if all are.
    """

    name: str  # tells a segment's kernel, workspaces and stand-ins from another's
    token: Axis
    keys: tuple[Product, ...]
    score: Term
    factors: tuple[Term, ...]
    values: Product

    @property
    def terms(self) -> list[Term]:
        operands = [term for p in (*self.keys, self.values) for term in (p.left, p.cached)]
        return [self.score, *self.factors, *operands]

    def map(self, change: Callable[[Term], Term]) -> Segment:
        keys = tuple(product.map(change) for product in self.keys)
        factors = tuple(map(change, self.factors))
        return Segment(self.name, self.token, keys, change(self.score), factors, self.values.map(change))

    def definitions(self) -> dict[Term, Term]:
        """Each of this segment's stand-ins as a plain reduction."""
        products = [product_at(which) for which in range(len(self.keys))]
        conditions, _ = masks.unmasked(self.score, frozenset(products))

        def live(term: Term) -> Term:
            """Keeps what is masked out of the sums, and out of their gradients."""
            return tm.where(masks.all_of(conditions), term, 0.0) if conditions else term

        def summand(product: Product) -> Term:
            return live(tm.cast(product.left, torch.float32)) * live(tm.cast(product.cached, torch.float32))

        sums = {at: tm.reduce("sum", [p.axis], summand(p)) for at, p in zip(products, self.keys, strict=True)}
        [score] = tm.rewrite([self.score], sums.get)
        peak = tm.reduce("amax", [self.token], score)
        weight = tm.apply("exp", score - finite(peak))
        summands = {sum_of(self.name, at): live(factor) for at, factor in enumerate(self.factors)}
        summands[mixed_of(self.name)] = summand(self.values)
        totals = {at: tm.reduce("sum", [self.token], weight * term) for at, term in summands.items()}
        return totals | {peak_of(self.name): peak}


def peak_of(segment: str) -> Term:
    return stand_in(f"{segment}peak")


def sum_of(segment: str, which: int) -> Term:
    return stand_in(f"{segment}sum{which}")


def mixed_of(segment: str) -> Term:
    return stand_in(f"{segment}mixed")


def finite(peak: Term) -> Term:
    """What to subtract from scores: their peak, unless all are -inf."""
    return tm.where(tm.apply("eq", peak, float("-inf")), 0.0, peak)
