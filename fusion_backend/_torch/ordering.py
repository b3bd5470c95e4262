"""A graph pass that gives additions at indices a fixed order. Inductor's own kernels use atomics for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


@torch.library.custom_op("fusion::add_in_order", mutates_args=())
def add_in_order(
    onto: Tensor | None,
    size: Sequence[int],
    indices: Sequence[Tensor | None],
    values: Tensor,
    dim: int | None,
) -> Tensor:
    """Adds `values` at `indices` to a copy of `onto`, or to zeros of `size`. With `dim`, as `scatter_add` does.

    On a GPU, `index_put_` sorts the positions, and then adds the values of each in turn.
    """
    out = values.new_zeros(size) if onto is None else onto.clone(memory_format=torch.contiguous_format)
    if dim is not None and (index := indices[0]) is not None:
        grid = torch.meshgrid([torch.arange(n, device=index.device) for n in index.shape], indexing="ij")
        indices = [index if at == dim % index.dim() else own for at, own in enumerate(grid)]
        values = values[tuple(map(slice, index.shape))]
    return aten.index_put_(out, indices, values, True)


@add_in_order.register_fake
def _(onto: Tensor | None, size: Sequence[int], indices: Any, values: Tensor, dim: int | None) -> Tensor:
    return values.new_empty(size) if onto is None else onto.new_empty(onto.shape)


def order_additions(gm: fx.GraphModule) -> None:
    """Rewrites an ATen graph and its subgraphs in place."""
    for module in [module for module in gm.modules() if isinstance(module, fx.GraphModule)]:
        for node in list(module.graph.nodes):
            if (addition := _addition(node)) and node.meta["val"].is_floating_point():
                onto: Any = node.args[0]
                is_zero = onto.target is aten.full.default and onto.args[1] == 0
                node.target, node.kwargs = torch.ops.fusion.add_in_order.default, {}
                node.args = (None, onto.args[0], *addition) if is_zero else (onto, [], *addition)
                if not onto.users:
                    module.graph.erase_node(onto)
        module.recompile()


def _addition(node: fx.Node) -> tuple[Any, Any, int | None] | None:
    """The indices, values and `dim` of a call that may add several values to one element."""
    args: Any = node.args
    if node.target in _PUTS and args[3:] == (True,):
        return args[1], args[2], None
    is_scatter = node.target is aten.scatter_add.default
    if not (is_scatter or node.target is aten.index_add.default) or not node.meta["val"].dim():
        return None
    _, dim, index, values = args
    if is_scatter:
        count = index.meta["val"].shape[dim]
        return None if isinstance(count, int) and count <= 1 else ([index], values, dim)
    if node.kwargs.get("alpha", 1) != 1 or index.meta["val"].dim() != 1:
        return None
    return [None] * (dim % node.meta["val"].dim()) + [index], values, None
