"""Dispatcher state and symbolic numbers. Imports neither Dynamo nor Inductor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from fusion_backend.ir.index import Expr

without_modes = _disable_current_modes


def is_plain_call(tensors: Sequence[Any]) -> bool:
    """Whether nothing needs to see a call on these tensors, so that it may skip the dispatcher."""
    return (
        not torch.compiler.is_compiling()
        and all(type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_neg() for t in tensors)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        and not in_dispatch_mode()
        and not in_transform()
        and not tensors[0].is_meta
        and not in_forward_mode()
    )


def in_dispatch_mode() -> bool:
    """Whether a mode sees each ATen call of this thread, as while code is traced on fake tensors."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_transform() -> bool:
    """Whether the call is under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which a custom op would drop without a word."""
    return torch.autograd.forward_ad._current_level >= 0


# Takes a shape, strides and a dtype, and allocates on the current GPU, as Inductor's own code does.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def set_gpu(gpu: int) -> None:
    torch._C._cuda_setDevice(gpu)


def current_stream(gpu: int) -> int:
    """The raw handle, without the cost of a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(gpu)


@contextlib.contextmanager
def autocast_state(device_type: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast to `dtype`, or off. Unlike `torch.autocast`, works for a device that is absent."""
    before = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_enabled(device_type, dtype is not None)
    torch.set_autocast_dtype(device_type, dtype or before[1])
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, before[0])
        torch.set_autocast_dtype(device_type, before[1])
        torch.set_autocast_cache_enabled(cached)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if device.type == "meta" else autocast_state(device.type, None)


def is_fake(tensor: Any) -> bool:
    return type(tensor) is FakeTensor


def as_expr(size: Any) -> Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint(number: Any) -> Any:
    """The value that a symbolic number had when it was traced, without a guard; None if it is data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def typical(size: Any) -> int:
    """A size's traced value, or a guess for one that is data. For estimates and orderings only."""
    if (value := hint(size)) is not None:
        return value
    known = size.node.shape_env.backed_var_to_val
    return int(
        size.node.expr.xreplace({s: known.get(s, sympy.Integer(1001)) for s in size.node.expr.free_symbols})
    )


@functools.cache
def clamp_gradient_at_limit(limit_is_tensor: bool) -> float:
    """The share of the gradient that `clamp` gives an input equal to its limit. It differs by version."""
    with without_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, requires_grad=True, device="cpu")
        y = x.clamp(min=x.detach()) if limit_is_tensor else x.clamp(min=0)
        return torch.autograd.grad(y, x)[0].item()
