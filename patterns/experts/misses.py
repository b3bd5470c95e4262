"""The spellings of experts that never fuse, and what to change in each. Names and sizes alone tell them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fusion_backend._torch import fx_nodes
from fusion_backend.codegen.op import CUSTOM_OPS
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.patterns.experts.calls import SCATTERS
from fusion_backend.patterns.experts.candidates import FARTHEST, is_cheap
from fusion_backend.skeleton import Miss

_LOOP = (
    "it loops over the experts in Python, with sizes that the routing decides. Sort the tokens and call "
    '`grouped_mm` to fuse; in `transformers`, set `experts_implementation="grouped_mm"`.'
)
_OWN_OP = (
    "for float16 and float32, `transformers` runs the experts in an op of its own. Load the model in bfloat16, or "
    'set `experts_implementation="batched_mm"`, to fuse.'
)
_EVERY_EXPERT = (
    "every expert runs on every token, so a NaN in one that was not chosen reaches the result. Multiply only the "
    "chosen experts, as `weights[ids]` or with `grouped_mm`, to fuse."
)


def other_spellings(graph: Graph) -> Iterator[Miss]:
    """At most one miss for each line and reason, since a loop repeats its calls."""
    found: dict[tuple[str, str], Value] = {}
    for value in graph:
        if fx_nodes.op_name(value.node.target) == "transformers::grouped_mm_fallback":
            found.setdefault((value.source, _OWN_OP), value)
        elif _masks_each_expert(value) or _adds_one_experts_rows(value):
            found.setdefault(("", _LOOP), value)
        elif _weighs_every_expert(value):
            found.setdefault((value.source, _EVERY_EXPERT), value)
    return (Miss(value, reason) for (_, reason), value in found.items())


def _masks_each_expert(value: Value) -> bool:
    """A mask of each expert's pairs that leaves the graph: Dynamo breaks at the loop that reads it."""
    if fx_nodes.target_name(value.node) != "one_hot" or value.fake.dim() != 3:
        return False
    turned = (user for user in value.users if user.is_view and user.shape == value.shape[::-1])
    return any(user.op == "output" for own in turned for user in own.node.users)


def _adds_one_experts_rows(value: Value) -> bool:
    """The end of a loop's turn, where Dynamo has captured `nonzero`."""
    rows = [own for own in value.operands if own.has_size_from_data] if value.operations & SCATTERS else []
    return _follows_two_products(rows)


def _weighs_every_expert(value: Value) -> bool:
    """A routing matrix that a scatter fills, and that multiplies the rows or the results of all the experts."""
    if not (value.operations & {"scatter", "scatter_add"} and value.dtype.is_floating_point):
        return False
    matrices = prefilter.nearby([value], lambda own: filter(_has_one_operand, own.users), FARTHEST)
    uses = [user for own in matrices for user in own.users if "mul" in user.operations or _is_product(user)]
    others = [own for use in uses for own in use.operands if own not in matrices and own.count > value.count]
    if others and len(_batched_products_after(uses, value.traced_shape[-1])) > 1:
        return True
    if not others or _products_before(others) & _products_before(value.operands, lambda _: True):
        return False  # The matrix masks the router's own scores.
    return _follows_two_products([*others, *filter(_is_fused, uses)])


def _has_one_operand(value: Value) -> bool:
    return is_cheap(value) and len(value.operands) == 1


def _batched_products_after(values: list[Value], batch: int) -> list[Value]:
    def is_batched(value: Value) -> bool:
        return _is_fused(value) or (value.traced_shape[:-2] == (batch,) and prefilter.contracts(value))

    after = prefilter.nearby(
        values, lambda own: (u for u in own.users if is_cheap(u) or is_batched(u)), FARTHEST
    )
    return [*filter(is_batched, after)]


def _follows_two_products(values: list[Value]) -> bool:
    return bool(_products_before([operand for own in _products_before(values) for operand in own.operands]))


def _products_before(values: list[Value], through: Callable[[Value], bool] = is_cheap) -> set[Value]:
    before = prefilter.nearby(values, lambda own: own.operands * (through(own) and not _is_product(own)))
    return set(filter(_is_product, before))


def _is_product(value: Value) -> bool:
    return prefilter.contracts(value) or _is_fused(value)


def _is_fused(value: Value) -> bool:
    """The search for contractions comes earlier, and may have taken a product with the code after it."""
    return value.maker.target in CUSTOM_OPS.values()
