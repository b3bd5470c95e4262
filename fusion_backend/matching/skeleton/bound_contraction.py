"""Skeletons whose hole is the elementwise code after one sum of products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.pieces import untangled
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.skeleton import derived_prefilter, growing, language
from fusion_backend.matching.skeleton.growing import Epilogue
from fusion_backend.matching.skeleton.language import Group, Hole

TOTAL = Buffer("sum", (), torch.float32)[()]  # the placeholder of the sum in the code after it


class ContractionSkeleton:
    """`hole(Sum(k, left[m, k] * right[n, k]))[m, n]`, with any `Group`s."""

    def __init__(self, form: Term) -> None:
        self.total, *others = form.tensor.sums
        self.parts = language.factors(self.total.args[0])
        if others or form.free != self.total.free:
            raise ValueError(f"{form} must take one Sum and have its indices, or else end with `...`")
        self.groups = {
            (tuple(i in p.free for p in self.parts), i in form.free): i for i in self.total.args[0].free
        }
        is_plain = all(type(index) is Group and not index.max for index in self.total.args[0].free)
        holes = [part.tensor == Hole(part.tensor.name) for part in set(self.parts)]
        if holes != [True, True] or not is_plain:
            raise ValueError(f"{language.spelt(self.total)} must multiply two Holes over Groups with no max")
        if len(self.groups) < len(self.total.args[0].free):
            raise ValueError(
                f"nothing in {language.spelt(self.total)} tells two of its Groups apart. Join them"
            )

    def search(self, graph: Graph, when: Callable[[Any], bool]) -> Iterator[BoundContraction]:
        taken: set[Value] = set()
        for value in graph:
            if value not in taken and derived_prefilter.may_be(self.total, value):
                m = BoundContraction(self, value, taken)
                if when(m) and product_in(value):
                    yield m


@dataclass(frozen=True)
class Factored:
    """The epilogue's end at `axes` is `hole`, where `TOTAL` sums the product of `factors` over `summed`."""

    epilogue: Epilogue
    hole: Term
    factors: list[Term]
    axes: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    fits: bool  # whether the factors are the skeleton's two, and each axis belongs to one of its groups


@dataclass(frozen=True)
class BoundContraction:
    """A sum of products in the body of `at`. A lowering adds the values that it replaces to `taken`."""

    skeleton: ContractionSkeleton
    at: Value
    taken: set[Value]

    @functools.cached_property
    def written(self) -> Term:
        """The sum as the user wrote it."""
        return algebra.reductions(self.at.body)[0]

    def epilogues(self, joins: Callable[[Value], bool] = bool) -> list[Epilogue]:
        """Longest first. They may sum again, as `bmm(a, b).sum(0)` does, and never grow."""

        def fits(value: Value) -> bool:
            if sums := algebra.reductions(value.body):
                return all(t.op == "sum" and is_spelt_out(t) for t in sums) and value.count < self.at.count
            return value.count <= self.at.count

        found = growing.epilogues(self.at, lambda v: v not in self.taken and fits(v) and joins(v))
        return list(found)[::-1]

    def factored(self, epilogue: Epilogue, scales: bool = True, casts: bool = True) -> Factored | None:
        """The factors take in the views and copies before the product, and if asked the scales and casts."""
        root, own, element = self.at, self.written, epilogue.element()
        totals = algebra.reductions(element)
        if not element or len(totals) != 1 or not epilogue.end.dtype.is_floating_point:
            return None

        overwritten: set[Value] = set()

        def is_reachable(value: Value) -> bool:
            """A value that was overwritten, as `a * b` is in `(a * b).mul_(s).sum()`, must be opened in turn."""
            is_overwritten = value.position < root.position and not value.is_available(root)
            if is_overwritten and is_spelt_out(own) and value.body and opens(value, value.body):
                overwritten.add(value)
            return value in overwritten or value.is_available(root)

        def opens(value: Value, body: Term) -> bool:
            if value in self.taken or not all(is_reachable(read.tensor) for read in tm.reads(body)):
                return False
            if body.op in ("mul", "div") and growing.sole_use(value):
                return (scales and _only_scales(body)) or (is_spelt_out(own) and value.count > root.count)
            return _only_moves(body) or (
                casts and body.op == "cast" and body.args[0].op in ("read", "detach")
            )

        found = _factors(totals[0], own, opens)
        if any(read.tensor in overwritten for read in tm.reads(*found.inner, *found.outer)):
            return None
        # The user's order of several scales is lost here, and `einsum` may apply a scale to an operand.
        if len(found.outer) > 1 or algebra.contraction(own, lambda term: term.op == "read").outer:
            return None
        [hole] = algebra.inline([element], {totals[0]: algebra.product([TOTAL, *found.outer])}.get)
        (hole, *factors), (axes, summed) = untangled([hole, *found.inner], epilogue.axes, found.axes)
        roles = {(tuple(axis in f.free for f in factors), axis in axes) for axis in (*axes, *summed)}
        return Factored(
            epilogue, hole, factors, tuple(axes), tuple(summed), roles <= self.skeleton.groups.keys()
        )


def product_in(value: Value) -> Term | None:
    """The one sum of products in the body of `value`: a matrix product, or a summed multiplication."""
    found = algebra.reductions(value.body)
    if value.is_view or len(found) != 1 or found[0].op != "sum" or not value.dtype.is_floating_point:
        return None
    summand = algebra.peel(found[0].args[0], algebra.is_skippable)
    body = algebra.opened(summand) or summand
    is_product = body.op == "mul" and not algebra.reductions(body)
    return found[0] if is_product and (summand.op != "read" or growing.sole_use(summand.tensor)) else None


def is_spelt_out(total: Term) -> bool:
    """Whether the user multiplied elementwise and then summed."""
    return total.args[0].op != "mul"


def _only_moves(body: Term) -> bool:
    """Whether `body` is a view or a copy that strides can express."""
    if body.op == "detach":
        return _only_moves(body.args[0])
    forward = all(step.is_positive or part == 1 for i in body.indices for part, step in ix.addends(i).items())
    return body.op == "read" and not body.args and forward


def _only_scales(body: Term) -> bool:
    """Whether `body` multiplies or divides floats by something smaller."""
    if body.op not in ("mul", "div") or algebra.reductions(body) or not body.dtype.is_floating_point:
        return False
    first, second = (algebra.peel(arg).free for arg in body.args)
    return second < first or (body.op == "mul" and first < second)


def _factors(total: Term, own: Term, opens: Callable[[Value, Term], bool]) -> algebra.Contraction:
    """`total`, which is the product `own` or a sum over it, as a sum of products.

    It looks into the values that `opens` accepts, given with their body. A scale stays on its operand, as the
    user wrote it: without it the product might overflow or flush to zero.
    """
    multiplications = _multiplications(own)

    def keep(term: Term) -> bool:
        return term.op == "read" and ((body := term.tensor.body) is None or not opens(term.tensor, body))

    def is_operand(term: Term) -> bool:
        if term.op != "read" or keep(term):
            return keep(term)
        return term.tensor.body.op in ("mul", "div") and term.tensor not in multiplications

    def is_harmless(cast: Term) -> bool:
        is_byte = cast.args[0].dtype in (torch.int8, torch.uint8)
        return algebra.is_skippable(cast) or (is_byte and cast.dtype.is_floating_point)

    def is_harmlessly_computed(term: Term) -> bool:
        body = None if term.op != "read" or keep(term) else algebra.opened(term)
        return body is not None and (body.op != "cast" or is_harmless(body))

    found = algebra.contraction(total, is_operand)
    inner = (
        growing.backward(algebra.peel(f, is_harmless, is_operand), is_harmlessly_computed)
        for f in found.inner
    )
    return algebra.Contraction(found.axes, tuple(inner), found.outer)


def _multiplications(total: Term) -> set[Value]:
    """The value that multiplies the operands of a spelt-out product, and those that scale it before the sum."""
    found, varying = set(), list(total.args)
    while len(varying) == 1:
        read = algebra.peel(varying[0], algebra.is_skippable)
        if (body := algebra.opened(read)) is None or body.op not in ("mul", "div"):
            break
        found.add(read.tensor)
        varying = [arg for arg in body.args if not algebra.peel(arg).free.isdisjoint(total.detail)]
    return found
