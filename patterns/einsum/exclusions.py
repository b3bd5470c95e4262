"""Products that are left alone, judged by names and sizes before they are lifted."""

from __future__ import annotations

from fusion_backend.codegen.products.product import FLOAT8
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.patterns.attention.candidates import candidates


def is_linear_layer(value: Value) -> bool:
    """The commonest plain product: an activation times a stored matrix.

    It is not that if an operand is float8, the activation is an input, or the result is summed.
    """
    if not value.operations <= {"linear", "matmul", "mm", "addmm"}:
        return False
    operands = value.operands[1:] if "addmm" in value.operations else value.operands[:2]
    if len(operands) != 2 or any(len(source.traced_shape) != 2 for source in prefilter.origins(operands[1])):
        return False
    left, right = (prefilter.origins(operand, prefilter.SCALINGS) for operand in operands)
    is_stored = all(source.is_input or prefilter.only(source) for source in right)
    if not is_stored or any(source.dtype in FLOAT8 for source in left + right):
        return False
    direct = prefilter.origins(operands[0])
    if any(source.is_input and (len(source.traced_shape) > 1 or source in direct) for source in left):
        return False
    return not prefilter.is_summed(value)


def around_softmaxes(graph: Graph) -> set[Value]:
    """The products of attention: one feeds a softmax, whose weights feed the other."""
    found = (own for own in candidates(graph) if not own.is_routed)
    return {graph.value(node) for own in found for node in (own.mix.node, *own.products)}
