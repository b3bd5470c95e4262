"""Runs PyTorch code in float64, to tell how far rounding takes it from the exact result."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusion_backend._torch.pytree import tree_map_only


def widened(tensor: Tensor) -> Tensor:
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
        if getattr(func, "__name__", "") == "_grouped_mm":
            return _grouped_mm(*args, **kwargs)
        return func(*args, **kwargs)


def _grouped_mm(input: Tensor, mat2: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """PyTorch has none in float64. Whatever lies past the last group is 0."""
    if offs is None:
        return input @ mat2
    spans = [slice(*span) for span in itertools.pairwise([0, *offs.tolist()])]
    if input.dim() == 3:
        return _grouped_mm(mat2.mT, input.mT, offs).mT
    if mat2.dim() == 2:
        return torch.stack([input[:, span] @ mat2[span] for span in spans])
    rows = torch.cat([input[span] @ weight for span, weight in zip(spans, mat2, strict=True)])
    return torch.nn.functional.pad(rows, (0, 0, 0, len(input) - len(rows)))
