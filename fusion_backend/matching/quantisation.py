"""Which values of a graph are quantised codes, or decode them."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import codes, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.codes import CODES
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.unfusable import Unfusable

_MASKS = frozenset({"bitwise_and", "bitwise_right_shift", "__rshift_", "__irshift_"})
_DIVISIONS = frozenset({"floor_divide", "remainder", "div"})
_FARTHEST = 32  # values between stored codes and their last integer form


def are_codes(value: Value) -> bool:
    """Whether `value` has 8-bit codes, or takes bits out of a matrix of wider words."""
    if value.dtype in CODES or not _is_integer(value) or not value.operations & _MASKS:
        return value.dtype in CODES
    return any(
        source.dtype in (torch.int16, torch.int32) and source.fake.dim() > 1 and not source.is_constant
        for operand in value.operands
        for source in prefilter.origins(operand)
    )


def decoded_values(graph: Graph) -> set[fx.Node]:
    """By names alone: the codes, and what follows from them with no sum on the way, as a decoded weight does."""
    decoded, summed = set[fx.Node](), set[fx.Node]()
    for value in graph if any(map(are_codes, graph)) else ():
        operands = {operand.node for operand in value.operands}
        if value.operations & prefilter.SUMS or (operands & summed and not _is_integer(value)):
            summed.add(value.node)
        elif are_codes(value) or (operands & decoded and value.dtype != torch.bool):
            decoded.add(value.node)
    return decoded


def decodes(value: Value) -> bool:
    """Whether a kernel should compute `value`, which follows pointwise from codes, rather than read it."""
    if value.body is None or unsupported(value.body):
        return False
    if value.dtype not in CODES or inlining.selects(value) or _unpacks(value):
        return True
    if not value.is_view:
        return False
    # A view of all the stored bytes as other codes is read in place. One of a gather or a `cat` would need that
    # copy, and one of a slice would hide from the kernel how its bytes are aligned.
    is_stored = all(own.is_view or own.body is None for own in prefilter.origins(value))
    return not is_stored or any(own.count > value.count for own in prefilter.origins(value))


def is_decoded(factor: Term, decoded: Collection[fx.Node]) -> bool:
    return any(read.tensor.node in decoded for read in tm.reads(factor))


def decoding(weight: Term, at: Value, decoded: Collection[fx.Node], trains: bool) -> Term | None:
    """`weight` in terms of its stored codes, for a kernel placed at `at`. None if it is not quantised."""

    def must_open(value: Value) -> bool:
        return value.node in decoded and inlining.is_pointwise(value) and decodes(value)

    def may_open(value: Value) -> bool:
        return value.node not in decoded and inlining.is_free(value)

    if not is_decoded(weight, decoded):
        return None
    try:
        weight = pieces.decided(inlining.inlined(weight, at, must_open, may_open, lambda _: trains)[0])
    except Unfusable:
        return None
    return weight if codes.stored(weight) else None


def _unpacks(value: Value) -> bool:
    """Whether `value` is a step from packed integers to one code for each element."""

    def earlier(step: Value) -> list[Value]:
        return step.operands if all(map(_is_integer, step.operands)) else []

    steps = prefilter.nearby([value], earlier, _FARTHEST)
    before = (step for step in steps if earlier(step) and not step.is_constant)
    return any(step.operations & (_MASKS | _DIVISIONS) for step in before) or (
        # A shift to the left, before one to the right, extends a sign.
        bool(earlier(value)) and any(user.operations & _MASKS for user in value.users) and _shifts_left(value)
    )


def _shifts_left(value: Value) -> bool:
    return bool(value.operations & {"bitwise_left_shift", "__lshift_"})


def _is_integer(value: Value) -> bool:
    return not value.dtype.is_floating_point
