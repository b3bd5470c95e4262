"""What the attention kernels compute for one segment of the cache. The terms are the holes."""

from __future__ import annotations

import functools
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


@dataclass(frozen=True)
class CacheProduct:
    """`Σ left · cached`, which the user computes in `dtype`. Only `cached` is read from the cache."""

    left: Term
    cached: Term
    axis: Axis  # the elements of one key or value
    dtype: torch.dtype
    cancels: bool = False  # most of it is subtracted again, so `left` must not be rounded

    def map(self, change: Callable[[Term], Term]) -> CacheProduct:
        return replace(self, left=change(self.left), cached=change(self.cached))


@dataclass(frozen=True)
class Segment:
    """For each row, over the tokens `t` of one segment of the cache:

        sums[i]     = Σ_t exp(score - MAX) · factors[i]
        accumulator = Σ_t exp(score - MAX) · values.left · values.cached

    `score` reads `product_at(i)` for the product of the query with `keys[i]`. A token whose score is -inf
    is left out, and the sums are 0 if all are.
    """

    name: str  # tells a segment's kernel, workspaces and placeholders from another's
    token: Axis
    keys: tuple[CacheProduct, ...]
    score: Term
    factors: tuple[Term, ...]
    values: CacheProduct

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
        return Segment(self.name, self.token, keys, change(self.score), factors, self.values.map(change))

    def written_out(self) -> tuple[Term, dict[Term, Term]]:
        """The score with its products as sums, and what the weights multiply in each of the sums over tokens."""
        products = self.products
        conditions, _ = masks.unmasked(self.score, frozenset(products))

        def live(term: Term) -> Term:
            """Keeps what is masked out of the sums, and out of their gradients."""
            return tm.where(masks.all_of(conditions), term, 0.0) if conditions else term

        def summand(product: CacheProduct) -> Term:
            return live(tm.cast(product.left, torch.float32)) * live(tm.cast(product.cached, torch.float32))

        sums = {at: tm.reduce("sum", [p.axis], summand(p)) for at, p in zip(products, self.keys, strict=True)}
        [score] = tm.rewrite([self.score], sums.get)
        summands = {sum_of(self.name, at): live(factor) for at, factor in enumerate(self.factors)}
        return score, summands | {accumulator_of(self.name): summand(self.values)}


def definitions(segments: Sequence[Segment]) -> dict[Term, Term]:
    """Each placeholder of these segments as a plain reduction."""
    parts = [(segment.token, *segment.written_out()) for segment in segments]
    found = {MAX: largest([tm.reduce("amax", [token], score) for token, score, _ in parts])}
    shift = tm.apply("detach", finite(found[MAX]))
    for token, score, summands in parts:
        weight = tm.apply("exp", score - shift)
        found |= {at: tm.reduce("sum", [token], weight * term) for at, term in summands.items()}
    return found


def largest(terms: Sequence[Term]) -> Term:
    return functools.reduce(functools.partial(tm.apply, "maximum", detail=0.5), dict.fromkeys(terms))


def sum_of(segment: str, which: int) -> Term:
    return placeholder(f"{segment}sum{which}")


def accumulator_of(segment: str) -> Term:
    return placeholder(f"{segment}accumulator")


def finite(row_max: Term) -> Term:
    """What to subtract from scores: their maximum, unless all are -inf."""
    return tm.where(tm.apply("eq", row_max, float("-inf")), 0.0, row_max)
