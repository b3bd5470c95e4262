"""Tensors of no dimensions that stand for numbers, as NumPy's scalars do in a Dynamo graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fusion_backend._torch import fake_tensors
from fusion_backend._torch.fx_nodes import example
from fusion_backend.matching.trace import Trace, tensors_of


def taken_as(node: fx.Node, call: fx.Node) -> torch.dtype | None:
    """The dtype in which `call` uses the scalar `node`, if it narrows that or takes it from another device."""
    scalar, result = example(node), example(call)
    if scalar.dim() or not fake_tensors.is_fake(result) or not result.dim():
        return None
    tensors = [result, *(tensor for arg in call.all_input_nodes for tensor in tensors_of(arg))]
    floats = {tensor.dtype for tensor in tensors if tensor.dim() and tensor.is_floating_point()}
    if scalar.dtype == torch.float64 and floats and torch.float64 not in floats:
        return torch.float32
    return scalar.dtype if scalar.device != result.device else None


def constant(node: fx.Node, trace: Trace) -> Any:
    """The number in `node` if it is the same in every call, as that of `np.sqrt(64)` is. Otherwise None."""
    fixed = not (trace.is_input(node) or trace.is_written(node) or example(node).requires_grad)
    return fake_tensors.folded(example(node)) if fixed else None
