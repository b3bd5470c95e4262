"""Reads the parts of a Dynamo graph that run under `torch.vmap`."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._C import _functorch
from torch.utils import _pytree as pytree

from fusion_backend._torch import fx_nodes


def is_boundary(node: fx.Node) -> bool:
    """Whether `node` takes a tensor into a `vmap`, or out of one."""
    return fx_nodes.target_name(node) in ("_add_batch_dim", "_remove_batch_dim")


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds all samples."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def one_sample(value: Any) -> Any:
    """`value`, with an empty tensor of one sample's shape in place of each that `vmap` has batched."""
    return pytree.tree_map_only(
        torch.Tensor,
        lambda t: unwrapped(t).new_empty(t.shape) if _functorch.is_batchedtensor(t) else t,
        value,
    )
