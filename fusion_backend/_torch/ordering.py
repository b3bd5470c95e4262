"""A graph pass that gives additions at indices a fixed order. Inductor's own kernels use atomics for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_PAD_GRADIENTS = (
    aten.replication_pad1d_backward.default,
    aten.replication_pad2d_backward.default,
    aten.replication_pad3d_backward.default,
)


@torch.library.custom_op("fusion::add_in_order", mutates_args=())
def add_in_order(
    onto: Tensor | None,
    size: Sequence[int],
    indices: Sequence[Tensor | None],
    values: Tensor,
    dim: int | None,
    mask: Tensor | None,
) -> Tensor:
    """Adds `values` at `indices` to a copy of `onto`, or to zeros of `size` on the device of `values`.

    With `dim`, it adds as `scatter_add` does. Where `mask` is false it adds nothing, and an index may be out of range.
    On a GPU, `index_put_` sorts the positions, and then adds the values of each in turn.
    """
    out = values.new_zeros(size) if onto is None else onto.clone(memory_format=torch.contiguous_format)
    if dim is not None and (index := indices[0]) is not None:
        index = index.masked_fill(index < 0, out.shape[dim])  # It is an error, which `index_put_` would wrap.
        grid = torch.meshgrid([torch.arange(n, device=index.device) for n in index.shape], indexing="ij")
        indices = [index if at == dim % index.dim() else own for at, own in enumerate(grid)]
        values = values[tuple(map(slice, index.shape))]
    if mask is not None:
        indices = [i if i is None else i.clamp(-n, n - 1) for i, n in zip(indices, out.shape, strict=False)]
        values = torch.where(mask, values, 0)
    return aten.index_put_(out, indices, values, True)


@add_in_order.register_fake
def _(onto: Tensor | None, size: Sequence[int], indices: Any, values: Tensor, dim: Any, mask: Any) -> Tensor:
    return values.new_empty(size) if onto is None else onto.new_empty(onto.shape)


@torch.library.custom_op("fusion::replication_pad_gradient", mutates_args=())
def replication_pad_gradient(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    """The gradient of `F.pad(x, padding, "replicate")`, which PyTorch's own kernel adds with atomics."""
    sources = [
        torch.arange(-before, size + after, device=x.device).clamp(0, size - 1)
        for size, before, after in zip(reversed(x.shape), padding[::2], padding[1::2], strict=False)
    ]
    indices = [None] * (x.dim() - len(sources)) + [*torch.meshgrid(sources[::-1], indexing="ij")]
    return aten.index_put_(x.new_zeros(x.shape), indices, grad, True)


@replication_pad_gradient.register_fake
def _(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    return x.new_empty(x.shape)


def order_additions(gm: fx.GraphModule) -> None:
    """Rewrites an ATen graph and its subgraphs in place."""
    for module in [module for module in gm.modules() if isinstance(module, fx.GraphModule)]:
        for node in list(module.graph.nodes):
            if node.target in _PAD_GRADIENTS:
                node.target = torch.ops.fusion.replication_pad_gradient.default
            elif (addition := _addition(node)) and node.meta["val"].is_floating_point():
                onto: Any = node.args[0]
                # One number may be on the CPU, whatever device it is added to.
                is_beside = addition[1].meta["val"].device == node.meta["val"].device
                is_zero = onto.target is aten.full.default and onto.args[1] == 0 and is_beside
                node.target, node.kwargs = torch.ops.fusion.add_in_order.default, {}
                node.args = (None, onto.args[0], *addition) if is_zero else (onto, [], *addition)
                if not onto.users:
                    module.graph.erase_node(onto)
        module.recompile()


def _addition(node: fx.Node) -> tuple[Any, Any, int | None, Any] | None:
    """The indices, values, `dim` and mask of a call that may add several values to one element."""
    args: Any = node.args
    if node.target in _PUTS and args[3:] == (True,):
        return args[1], args[2], None, None
    if node.target is aten._unsafe_masked_index_put_accumulate.default:
        return args[2], args[3], None, args[1]
    is_scatter = node.target is aten.scatter_add.default
    if not (is_scatter or node.target is aten.index_add.default) or not node.meta["val"].dim():
        return None
    _, dim, index, values = args
    if is_scatter:
        count = index.meta["val"].shape[dim]
        return None if isinstance(count, int) and count <= 1 else ([index], values, dim, None)
    if node.kwargs.get("alpha", 1) != 1 or index.meta["val"].dim() != 1:
        return None
    return [None] * (dim % node.meta["val"].dim()) + [index], values, None, None
