"""A graph pass that moves the addition of two gradients into the op that writes one of them."""

from __future__ import annotations

import operator
from typing import Any, cast

import torch
from torch import fx

from fusion_backend._torch import context
from fusion_backend.codegen.op import CUSTOM_OPS, lookup

aten = torch.ops.aten
_RESHAPES = {aten.view.default, aten.reshape.default, aten._unsafe_view.default}


def fold_additions(gm: fx.GraphModule) -> None:
    """Rewrites an ATen graph and its subgraphs in place."""
    for module in [module for module in gm.modules() if isinstance(module, fx.GraphModule)]:
        calls = [node for node in module.graph.nodes if node.target in CUSTOM_OPS.values()]
        folded = [call for call in calls if any(_accumulate(call, result) for result in [*call.users])]
        if folded:
            module.recompile()


def _accumulate(call: fx.Node, result: fx.Node) -> bool:
    tensors, sizes, key = cast(Any, call.args)
    if result.target is not operator.getitem or (op := lookup(key).accumulating(result.args[1])) is None:  # type: ignore[arg-type]
        return False
    ours = result
    while len(ours.users) == 1 and _keeps_order(next(iter(ours.users))):
        ours = next(iter(ours.users))
    total = next(iter(ours.users), None)
    if total is None or len(ours.users) > 1 or total.target is not aten.add.Tensor or total.kwargs:
        return False
    other = total.args[total.args[0] is ours]
    if not isinstance(other, fx.Node) or other is ours or not _alike(other, ours) or not other < call:
        return False
    if not context.share_a_place(call, total):
        return False
    value = result.meta["val"]
    shape = [size if isinstance(size, int) else -1 for size in value.shape]
    if shape.count(-1) > 1:
        return False
    with call.graph.inserting_before(call), value.fake_mode:
        carried = call.graph.call_function(aten.reshape.default, (other, shape))
        carried.meta["val"] = other.meta["val"].reshape(shape)
    context.inherit(carried, call)
    call.args = ([*tensors, carried], sizes, op.key)
    call.meta.pop("eager_input_vals", None)
    total.replace_all_uses_with(ours)
    call.graph.erase_node(total)
    return True


def _keeps_order(node: fx.Node) -> bool:
    """Whether `node` is a view of its contiguous input with the elements in the same order."""
    is_view = node.target in _RESHAPES or node.target in (
        aten.permute.default,
        aten.squeeze.dim,
        aten.unsqueeze.default,
    )
    return is_view and node.meta["val"].is_contiguous()


def _alike(a: fx.Node, b: fx.Node) -> bool:
    first, second = a.meta["val"], b.meta["val"]
    return first.dtype == second.dtype and str(first.shape) == str(second.shape)
