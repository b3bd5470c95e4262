"""Notices a recurrence that Dynamo has traced call by call, from nothing but the ops and sizes of those calls."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_backend._torch import eager
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss

_REMEDY = (
    "this looks like linear attention or a state-space layer that Dynamo has traced call by call. Put it in a function "
    "of tensors and wrap that in fusion_backend.recurrence, as hf.compile does with a transformers model's functions."
)
# The pattern `einsum` runs earlier. Its op may have absorbed a scaling before the product, and a sum after it.
_FUSED_PRODUCT = "fusion.einsum.default"
_EINSUMS = frozenset({"einsum", _FUSED_PRODUCT})
_SCALINGS = _EINSUMS | {"mul"}
_PRODUCTS = _EINSUMS | {"matmul", "bmm"}
_MASKS = frozenset({"masked_fill", "tril", "where"})
_TRANSPOSES = frozenset({"transpose", "permute", "t"})
_CUTS = frozenset({"slice", "select", "index", "unbind", "split", "split_with_sizes", "chunk"})
_NEAR = 24  # values


def find_unrolled(graph: Graph) -> Iterator[Miss]:
    """One miss at most: the layers of a model would all give the same."""
    for value in _matrices(graph):
        if (value.operations == {"cumsum"} and _is_chunks_decay(value)) or (
            _adds(value) and _is_in_a_loop(value)
        ):
            yield Miss(value, _REMEDY)
            return


def state_updates(graph: Graph) -> Iterator[tuple[Value, list[Value]]]:
    """Each sum that may add `k vᵀ` to a state that the graph is given, with the values that may read the new state."""
    for value in _matrices(graph):
        if value.operations == {"add"} and value.fake.dim() > 2:
            is_step = any(state.is_input and _is_of_one_token(outer) for state, outer in _updates(value))
            if is_step and (readers := _readers(value)):
                yield value, readers


def readers_of_states(total: Value) -> list[Value]:
    """The values that may read the state before or after the update `total`."""
    states = [total, *(state for state, _ in _updates(total))]
    return [reader for state in states for reader in _readers(state)]


def _matrices(graph: Graph) -> Iterator[Value]:
    return (value for value in graph if value.dtype.is_floating_point and value.fake.dim() > 1)


def _is_chunks_decay(total: Value) -> bool:
    """Whether a cumulative sum becomes a masked matrix of decays between positions, which scales a product."""
    found = {name for value in _after(total, _MASKS | {"sub", "exp"}) for name in value.operations}
    return "exp" in found and bool(found & _SCALINGS) and bool(found & _MASKS)


def _is_in_a_loop(total: Value) -> bool:
    """Whether it adds `k vᵀ` to zeros or to this very line's last result, with a key that is cut from a sequence."""
    line = total.node.meta.get("stack_trace")
    for state, outer in _updates(total):
        is_earlier = _adds(state) and state.node.meta.get("stack_trace") == line
        if (is_earlier or state.operations & {"zeros", "new_zeros"}) and _readers(state):
            for factor in outer.operands:
                since = _since(state, factor)
                is_cut = any(value.operations & _CUTS for value in since)
                if is_cut and all(value.node is not state.node for value in since):
                    return True
    return False


def _updates(total: Value) -> Iterator[tuple[Value, Value]]:
    """Each pair of a state and an outer product, both as large as `total`, that it may be the sum of."""
    pairs = [total.operands, total.operands[::-1]] if len(total.operands) == 2 else []
    if _FUSED_PRODUCT in total.operations:
        pairs = [[carried, total] for carried in total.operands]
    for carried, update in pairs:
        for outer in _before(update, _SCALINGS):
            if outer.count == total.count and _is_outer_product(outer):
                states = _before(carried, _SCALINGS | {"sub"})
                yield from ((state, outer) for state in states if state.count == total.count)


def _adds(value: Value) -> bool:
    return value.operations in ({"add"}, {_FUSED_PRODUCT})


def _is_outer_product(value: Value) -> bool:
    factors = value.operands
    if len(factors) < 2 or not value.operations & (_PRODUCTS | {"mul"}):
        return False
    if value.operations & _EINSUMS or (value.operations & _PRODUCTS and factors[0].operations & _TRANSPOSES):
        return True  # It may sum over tokens.
    return all(factor.count < value.count or _is_expanded(factor) for factor in factors)


def _is_of_one_token(outer: Value) -> bool:
    return _FUSED_PRODUCT not in outer.operations and not prefilter.contracts(outer)


def _is_expanded(value: Value) -> bool:
    return any(eager.typical(step) == 0 for step in value.fake.stride())


def _readers(state: Value) -> list[Value]:
    return [value for value in _after(state, _SCALINGS) if value.operations & (_PRODUCTS | {"sum"})]


def _since(start: Value, end: Value) -> list[Value]:
    return prefilter.nearby([end], lambda value: value.operands if value.position > start.position else ())


def _after(start: Value, through: frozenset[str]) -> list[Value]:
    return prefilter.nearby(start.users, lambda value: value.users if _passes(value, through) else (), _NEAR)


def _before(start: Value, through: frozenset[str]) -> list[Value]:
    return prefilter.nearby([start], lambda value: value.operands if _passes(value, through) else (), _NEAR)


def _passes(value: Value, through: frozenset[str]) -> bool:
    """Whether it is a view, a copy or a cast of one tensor, or else one of the ops in `through`."""
    if not value.operations:  # Either the call returns its operand, or what it does is not known.
        return value.is_view
    return prefilter.only(value, through) and not prefilter.joins_several(value)
