"""An Inductor pass that moves the addition of two gradients into the op that writes one of them."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V

from fusion_backend.codegen.keys import package_digest
from fusion_backend.codegen.op import CUSTOM_OPS, lookup

aten = torch.ops.aten
_RESHAPES = {aten.view.default, aten.reshape.default, aten._unsafe_view.default}


def with_pass(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` with the pass, after the user's own. A pass of theirs without a `uuid` still turns caching off."""
    theirs = settings.get("post_grad_custom_pre_pass", config.post_grad_custom_pre_pass)
    return settings | {"post_grad_custom_pre_pass": _Accumulate(theirs)}


class _Accumulate(CustomGraphPass):
    def __init__(self, theirs: Any) -> None:
        self._theirs = (
            [] if theirs is None else list(theirs) if isinstance(theirs, list | tuple) else [theirs]
        )

    def uuid(self) -> Any:
        ids = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._theirs]
        return None if None in ids else (package_digest(), *ids)

    def __call__(self, graph: fx.Graph) -> None:
        for theirs in self._theirs:
            theirs(graph)
        for node in [node for node in graph.nodes if node.target in CUSTOM_OPS.values()]:
            for result in [user for user in node.users if user.target is operator.getitem]:
                if _accumulate(node, result):
                    break


def _accumulate(call: fx.Node, result: fx.Node) -> bool:
    tensors, sizes, key = call.args  # type: Any, Any, Any
    if (op := lookup(key).accumulating(result.args[1])) is None:  # type: ignore[arg-type]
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
    value = result.meta["val"]
    shape = [size if isinstance(size, int) else -1 for size in value.shape]
    if shape.count(-1) > 1:
        return False
    with call.graph.inserting_before(call), V.fake_mode:
        carried = call.graph.call_function(aten.reshape.default, (other, shape))
        carried.meta["val"] = other.meta["val"].reshape(shape)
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
