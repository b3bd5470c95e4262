"""A first look for hyper-connections, by names and sizes alone. It spares ordinary layers the real search."""

from __future__ import annotations

from fusion_backend.matching import outline
from fusion_backend.matching.array import RULES
from fusion_backend.matching.graph import Value
from fusion_backend.matching.norms import summed_squares
from fusion_backend.matching.rowwise import MOST_PER_ROW, Rows

_MULTIPLY = outline.PRODUCTS | {"mul", "div", "addcmul"}


def may_have_gates(residual: Rows) -> bool:
    """Whether a narrow product of `residual` leads to the sums of a square matrix, or multiplies it again."""
    source = residual.source
    most = source.count * MOST_PER_ROW // int(residual.column.size)
    carriers = set(outline.nearby([source], lambda value: filter(_may_carry, value.users)))

    def is_narrow(value: Value) -> bool:
        return value.count <= most or outline.only(value, frozenset())

    def is_product(value: Value) -> bool:
        if not outline.may_multiply_and_sum(value) or summed_squares(value):
            return False
        return is_narrow(value) or outline.is_summed(value)

    def reads_residual(value: Value) -> bool:
        return any(operand in carriers for operand in value.operands)

    def further(value: Value) -> list[Value]:
        users = [user for user in value.users if user.operations <= RULES.keys() and not reads_residual(user)]
        return [user for user in users if is_narrow(user) or outline.is_summed(user)]

    gates = outline.nearby(filter(is_product, (user for value in carriers for user in value.users)), further)
    return max(len(gates), len(carriers)) >= outline.FARTHEST or any(
        (user.operations & _MULTIPLY and reads_residual(user))
        or (user.operations & outline.SUMS and _has_square(gate))
        for gate in gates
        for user in gate.users
    )


def _may_carry(value: Value) -> bool:
    """Whether `value` may be a multiple of an operand."""
    return outline.only(value, frozenset()) or bool(value.operations & (outline.SCALINGS | {"rms_norm"}))


def _has_square(value: Value) -> bool:
    sizes = [size for size in value.traced_shape if size > 1]
    return len(set(sizes)) < len(sizes)
