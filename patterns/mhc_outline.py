"""A first look for hyper-connections, by names and sizes alone. It spares ordinary layers the real search."""

from __future__ import annotations

import sys

from torch import fx

from fusion_backend.lowerings.mhc.operands import MOST_STREAMS
from fusion_backend.matching import outline, surroundings
from fusion_backend.matching.graph import Value
from fusion_backend.matching.lifting.array import RULES
from fusion_backend.matching.norms import summed_squares
from fusion_backend.matching.rowwise import MOST_PER_ROW, Region, Rows

_IN_GATES = RULES.keys() - {outline.SDPA}
_SUMS = outline.SUMS - {outline.SDPA}
_ADD = frozenset({"add", "addcmul", "baddbmm", "addmm"})
_MULTIPLY = outline.PRODUCTS | {"mul", "div", "addcmul"}


def may_have_gates(residual: Rows) -> bool:
    """Whether a narrow product of `residual` leads to the sums of a square matrix, or multiplies it again."""
    source = residual.source
    rows = int(surroundings.traced(source.graph, residual.count))
    carriers = set(outline.nearby([source], lambda value: filter(_may_carry, value.users)))

    def is_narrow(value: Value) -> bool:
        return value.count <= rows * MOST_PER_ROW or outline.only(value, frozenset())

    def is_product(value: Value) -> bool:
        if not outline.may_multiply_and_sum(value) or summed_squares(value):
            return False
        return is_narrow(value) or outline.is_summed(value)

    def reads_residual(value: Value) -> bool:
        return any(operand in carriers for operand in value.operands)

    def is_gate(value: Value) -> bool:
        is_next_residual = "add" in value.operations and reads_residual(value)
        fits = is_narrow(value) or outline.is_summed(value)
        return value.operations <= _IN_GATES and not is_next_residual and fits

    products = filter(is_product, (user for value in carriers for user in value.users))
    gates = outline.nearby(products, lambda value: filter(is_gate, value.users))
    return max(len(gates), len(carriers)) >= outline.FARTHEST or any(
        (user.operations & _MULTIPLY and reads_residual(user))
        or (user.operations & _SUMS and _is_square(gate, rows))
        for gate in gates
        for user in gate.users
    )


def rest_of_gates(region: Region) -> set[fx.Node]:
    """The small values that follow from those of a region that stopped growing."""
    most = max(value.count for value in region.small)
    found = outline.nearby(
        region.small, lambda value: (u for u in value.users if u.count <= most), sys.maxsize
    )
    return {value.node for value in found}


def may_spread(total: Value) -> bool:
    """Whether `total` adds an outer product to something, or is a short stack of sums."""
    if not total.dtype.is_floating_point or not total.operations:
        return False
    if total.operations <= {"stack", "cat"}:
        return 2 <= len(total.operands) <= MOST_STREAMS and all(
            any(source.operations & _ADD for source in outline.origins(piece)) for piece in total.operands
        )
    if not total.operations & _ADD:
        return False
    return any(map(_is_outer_product, _parts(total)))


def has_matrix_product(total: Value) -> bool:
    """Whether a part of `total` comes from a call that Inductor leaves to cuBLAS."""
    return any(part.operations & outline.PRODUCTS for part in _parts(total))


def _parts(total: Value) -> list[Value]:
    """The nearest values of its size that `total` adds up or scales."""
    linear = _ADD | outline.TOTALS | {"mul", "div", "neg"}

    def before(value: Value) -> list[Value]:
        return [v for v in value.operands if v.count == total.count] if outline.only(value, linear) else []

    return outline.nearby([total], before, 3 * MOST_STREAMS)


def _is_outer_product(value: Value) -> bool:
    multiplies = value.operations & (_MULTIPLY - {"linear", outline.SDPA})
    return bool(multiplies) and sum(_may_repeat(factor, value.count) for factor in value.operands) >= 2


def _may_repeat(value: Value, count: int, steps: int = 8) -> bool:
    """Whether `value` may have fewer than `count` elements of its own, and be broadcast to that many."""
    if value.count < count or not steps:
        return True
    repeats = (_may_repeat(operand, count, steps - 1) for operand in value.operands)
    if outline.only(value, frozenset()) and not value.operations & {"cat", "stack"}:
        return any(repeats)  # The others may only lend a shape or a dtype, as in `expand_as`.
    return bool(value.operations & outline.SCALINGS) and all(repeats)


def _may_carry(value: Value) -> bool:
    """Whether `value` may be a multiple of an operand."""
    if value.operations & outline.PRODUCTS:
        return not outline.contracts(value)
    scales = value.operations & (outline.SCALINGS | {"rms_norm"}) and not value.operations & outline.TOTALS
    return bool(scales) or outline.only(value, frozenset())


def _is_square(value: Value, rows: int) -> bool:
    """Whether `value` may hold one square matrix for each of the rows."""
    return any(value.traced_shape.count(n) > 1 and value.count == rows * n * n for n in value.traced_shape)
