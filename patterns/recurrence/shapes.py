"""Notices a recurrence that Dynamo has traced call by call, from nothing but the names and sizes of those calls."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fusion_backend._torch import eager, fake_tensors
from fusion_backend._torch.fx_nodes import example, target_name
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Miss
from fusion_backend.matching.trace import Trace, tensors_of

_REMEDY = (
    "this looks like linear attention or a state-space layer that Dynamo has traced call by call. Put it in a function "
    "of tensors and wrap that in fusion_backend.recurrence, as hf.compile does with a transformers model's functions."
)
# `x.mT` and its like are a `getattr` in PyTorch 2.11's graphs, and ops of their own in 2.14's.
_TRANSPOSES = {
    "transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis", "adjoint", "t",
    "getattr", "mT", "mH", "numpy_T", "matrix_H",
}  # fmt: skip
_VIEWS = _TRANSPOSES | {
    "getitem", "unsqueeze", "squeeze", "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten",
    "expand", "expand_as", "contiguous", "to", "type_as", "float", "clone",
}  # fmt: skip
_SCALINGS = _VIEWS | {"mul", "imul", "mul_", "einsum"}
_SUMS = {"add", "iadd", "add_"}
_PRODUCTS = {"matmul", "bmm", "einsum"}
_MASKS = {"masked_fill", "tril", "where"}
_CUTS = {"getitem", "select", "narrow"}
_NEAR = 24  # calls


def find_unrolled(graph: Graph) -> Iterator[Miss]:
    """One miss at most: the layers of a model would all give the same."""
    for node in _matrices(graph):
        name = target_name(node)
        if (name == "cumsum" and _is_chunks_decay(node)) or (_adds(node) and _is_in_a_loop(node)):
            yield Miss(graph.value(node), _REMEDY)
            return


def state_updates(graph: Graph) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Each sum that may add `k vᵀ` to a state that the graph is given, with the calls that may read the new state."""
    for node in _matrices(graph):
        if target_name(node) in _SUMS and example(node).dim() > 2:
            is_given = any(state.op in ("placeholder", "get_attr") for state, _ in _updates(node))
            if is_given and (
                readers := [reader for reader in _readers(node) if fake_tensors.is_fake(example(reader))]
            ):
                yield node, readers


def products_of_steps(graph: Graph) -> set[fx.Node]:
    """The calls that may read a decode step's old or new state. An earlier search leaves them to this family."""
    sums = [node for node, _ in state_updates(graph)]
    states = [state for node in sums for state, _ in _updates(node)]
    return {reader for state in (*sums, *states) for reader in _readers(state)}


def _matrices(graph: Graph) -> Iterator[fx.Node]:
    for node in graph.trace.nodes:
        if fake_tensors.is_fake(value := example(node)) and value.is_floating_point() and value.dim() > 1:
            yield node


def _is_chunks_decay(total: fx.Node) -> bool:
    """Whether a cumulative sum becomes a masked matrix of decays between positions, which scales a product."""
    names = {target_name(node) for node in _after(total, _VIEWS | _MASKS | {"sub", "exp"})}
    scales = bool(names & {"mul", "einsum"})  # The pattern `einsum` may have absorbed the multiplication.
    return "exp" in names and scales and bool(names & _MASKS)


def _is_in_a_loop(total: fx.Node) -> bool:
    """Whether it adds `k vᵀ` to zeros or to this very line's last result, with a key that is cut from a sequence."""
    for state, outer in _updates(total):
        is_earlier = _adds(state) and state.meta.get("stack_trace") == total.meta.get("stack_trace")
        if (is_earlier or target_name(state) in ("zeros", "new_zeros")) and _readers(state):
            for factor in outer.all_input_nodes:
                calls = _since(state, factor)
                if state not in calls and _CUTS & set(map(target_name, calls)):
                    return True
    return False


def _updates(total: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each pair of a state and an outer product, both as large as `total`, that it may be the sum of."""
    operands, count = total.all_input_nodes, _count(total)
    pairs = [operands, operands[::-1]] if len(operands) == 2 else []
    if _is_fused_product(total):
        pairs = [[carried, operands[0]] for carried in operands[0].all_input_nodes]
    for carried, update in pairs:
        for outer in _before(update, _SCALINGS):
            if _count(outer) == count and _is_outer_product(outer):
                yield from (
                    (state, outer)
                    for state in _before(carried, _SCALINGS | {"sub"})
                    if _count(state) == count
                )


def _adds(node: fx.Node) -> bool:
    return target_name(node) in _SUMS or _is_fused_product(node)


def _is_fused_product(node: fx.Node) -> bool:
    """Whether it is the result of the pattern `einsum`, which runs earlier and may have absorbed the sum after it."""
    return Trace.is_element(node) and target_name(node.all_input_nodes[0]) == "einsum"


def _is_outer_product(node: fx.Node) -> bool:
    name, factors = target_name(node), node.all_input_nodes
    if len(factors) < 2 or name not in _PRODUCTS | {"mul"}:
        return False
    is_over_tokens = name != "mul" and (name == "einsum" or target_name(factors[0]) in _TRANSPOSES)
    return is_over_tokens or all(_count(factor) < _count(node) or _is_expanded(factor) for factor in factors)


def _is_expanded(node: fx.Node) -> bool:
    return any(eager.typical(step) == 0 for tensor in tensors_of(node) for step in tensor.stride())


def _readers(state: fx.Node) -> list[fx.Node]:
    return [node for node in _after(state, _SCALINGS) if target_name(node) in _PRODUCTS | {"sum"}]


def _since(start: fx.Node, end: fx.Node) -> list[fx.Node]:
    return prefilter.nearby([end], lambda node: node.all_input_nodes if node > start else ())


def _after(start: fx.Node, through: set[str]) -> list[fx.Node]:
    return prefilter.nearby(start.users, lambda node: node.users if _is_among(node, through) else (), _NEAR)


def _before(start: fx.Node, through: set[str]) -> list[fx.Node]:
    return prefilter.nearby(
        [start], lambda node: node.all_input_nodes if _is_among(node, through) else (), _NEAR
    )


def _is_among(node: fx.Node, names: set[str]) -> bool:
    """A `cat` of one tensor, as einops's `pack` makes, is a copy."""
    name = target_name(node)
    return ("clone" if name == "cat" and len(node.all_input_nodes) == 1 else name) in names


def _count(node: fx.Node) -> int:
    return sum(eager.typical(tensor.numel()) for tensor in tensors_of(node))
