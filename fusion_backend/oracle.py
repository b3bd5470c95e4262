"""Runs PyTorch code in float64, to tell how far rounding takes it from the exact result."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusion_backend._torch.pytree import tree_map_only


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype in Float64.NARROW else tensor


class Float64(TorchFunctionMode):
    """Inside, floats of 16 bits or more are widened, and so are casts to them."""

    NARROW = (torch.float32, torch.float16, torch.bfloat16)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.view and isinstance(args[-1], torch.dtype):
            return func(*args)  # It reads bits, and rounds nothing.
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.double
        args, kwargs = tree_map_only(
            torch.dtype, lambda d: torch.float64 if d in self.NARROW else d, (args, kwargs or {})
        )
        args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
        return func(*args, **kwargs)
