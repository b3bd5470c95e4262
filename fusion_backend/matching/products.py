"""Reads a sum of products as matrix products: which factors are the operands, and which only scale them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra, outline, surroundings
from fusion_backend.matching.graph import Graph, Value

_REACH = 24  # values between a softmax and the products around it


def product_in(value: Value) -> Term | None:
    """The one sum of products in the body of `value`: a matrix product, or a summed multiplication."""
    if not outline.may_multiply_and_sum(value):
        return None
    found = algebra.reductions(value.body)
    if value.is_view or len(found) != 1 or found[0].op != "sum" or not value.dtype.is_floating_point:
        return None
    summand = algebra.peel(found[0].args[0], algebra.is_skippable)
    body = algebra.opened(summand) or summand
    is_product = body.op == "mul" and not algebra.reductions(body)
    return (
        found[0] if is_product and (summand.op != "read" or surroundings.sole_use(summand.tensor)) else None
    )


def is_spelt_out(total: Term) -> bool:
    """Whether the user multiplied elementwise and then summed."""
    return total.args[0].op != "mul"


def inductor_generates(value: Value | None) -> bool:
    """Whether Inductor writes the kernel that computes `value`, and so can fuse pointwise code into it."""
    if value is None or value.body is None:
        return False
    return all(is_spelt_out(term) for term in tm.walk([value.body]) if term.op == "sum")


def only_moves(body: Term) -> bool:
    """Whether `body` is a view or a copy that strides can express."""
    if body.op == "detach":
        return only_moves(body.args[0])
    forward = all(step.is_positive or part == 1 for i in body.indices for part, step in ix.addends(i).items())
    return body.op == "read" and not body.args and forward


def only_converts(body: Term) -> bool:
    return body.op == "cast" and body.args[0].op in ("read", "detach")


def only_scales(body: Term) -> bool:
    """Whether `body` multiplies or divides floats by something smaller."""
    if body.op not in ("mul", "div") or algebra.reductions(body) or not body.dtype.is_floating_point:
        return False
    first, second = (algebra.peel(arg).free for arg in body.args)
    return second < first or (body.op == "mul" and first < second)


def factors(total: Term, own: Term, opens: Callable[[Value, Term], bool]) -> algebra.Contraction:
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

    def expand(term: Term) -> Term | None:
        body = None if keep(term) else algebra.opened(term)
        return None if body is None or (body.op == "cast" and not is_harmless(body)) else body

    found = algebra.contraction(total, is_operand)
    inner = algebra.inline([algebra.peel(factor, is_harmless, is_operand) for factor in found.inner], expand)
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


def unscaled(factor: Term) -> Term:
    """The stored element that `factor` scales, if it does; else `factor`."""
    if factor.op not in ("mul", "div", "cast", "detach") or stored(factor):
        return factor
    return unscaled(max(factor.args, key=lambda arg: len(arg.free)))


def stored(factor: Term) -> Term | None:
    """The read that `factor` is, detached or not."""
    return stored(factor.args[0]) if factor.op == "detach" else factor if factor.op == "read" else None


@dataclass(frozen=True)
class Operand:
    """An element of a tensor in memory, and how far each axis moves it."""

    term: Term
    strides: dict[Axis, int]
    value: Value | None = None  # None for the result of an earlier product

    @staticmethod
    def of(factor: Term) -> Operand | None:
        read = stored(factor)
        if read is None or (steps := surroundings.strides(read)) is None:
            return None
        return Operand(factor, steps, read.tensor)

    @property
    def is_input(self) -> bool:
        """Whether it is an argument or a parameter of the graph."""
        return self.value is not None and self.value.is_input

    def by_stride(self, axes: Sequence[Axis]) -> list[Axis]:
        return sorted(axes, key=lambda axis: -self.strides[axis])

    def runs_together(self, axes: Sequence[Axis], size: Callable[[Axis], int]) -> bool:
        """Whether `axes`, outermost first, step through memory as one axis would."""
        return all(self.strides[a] == self.strides[b] * size(b) for a, b in itertools.pairwise(axes))


def pairings(value: Value, operands: int) -> list[tuple[int, int, bool]]:
    """The order in which `torch.einsum` contracts: two positions, and whether their result goes last."""
    calls = recording.calls if (recording := value.graph.trace.recording(value.node)) else []
    path = next((call.arguments["path"] for call in calls if call.name == "einsum"), None)
    if path and len(path) == 2 * (operands - 1):
        return [(min(pair), max(pair), True) for pair in zip(path[::2], path[1::2], strict=True)]
    return [(0, 1, False)] * (operands - 1)


def around_softmaxes(graph: Graph) -> set[Value]:
    """The products of attention: one feeds a softmax, whose weights feed the other."""

    def multiplies(value: Value) -> bool:
        return bool(value.operations & outline.PRODUCTS) or product_in(value) is not None

    def reached(start: Value, step: Callable[[Value], list[Value]]) -> set[Value]:
        found, seen = set(), [start]
        for value in seen:
            for other in step(value):
                if multiplies(other):
                    found.add(graph.value(other.node))
                elif other not in seen and len(seen) < _REACH:
                    seen += [other] * (2 * other.count >= start.count)
        return found

    found: set[Value] = set()
    for value in graph:
        if value.operations & outline.EXPONENTIALS and not multiplies(value):
            before, after = reached(value, lambda v: v.operands), reached(value, lambda v: v.users)
            found |= before | after if before and after else set()
    return found
