"""What the functions in `fusion_backend.ops` share: argument checks, and the way to their template ops.

All of it traces under `torch.compile` without a graph break.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusion_backend import versions
from fusion_backend._torch import eager
from fusion_backend._torch.marks import mark_constant
from fusion_backend.codegen.op import TemplateOp

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class _Switches(threading.local):
    def __init__(self) -> None:
        self.interpret = False  # Dynamo would take a class attribute as constant.
        self.without_kernels = False


_switches = _Switches()


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Inside, `fusion_backend.ops` run their kernels on CPU tensors too, in Triton's interpreter."""
    before, _switches.interpret = _switches.interpret, True
    try:
        yield
    finally:
        _switches.interpret = before


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Inside, `fusion_backend.ops` run their PyTorch reference on any device."""
    before, _switches.without_kernels = _switches.without_kernels, True
    try:
        yield
    finally:
        _switches.without_kernels = before


def runs_kernels(tensor: torch.Tensor) -> bool:
    """Whether an op on `tensor` runs its kernels. If not, it runs its PyTorch reference, as under `torch.func`."""
    has_kernels = tensor.is_cuda or (_switches.interpret and tensor.is_cpu)
    return has_kernels and not (eager.in_transform() or _switches.without_kernels)


def is_exported() -> bool:
    """Whether `torch.export` records this call. It then becomes an op of `stored/fusion2.py`, not a template op."""
    return _is_exporting() and (torch.compiler.is_dynamo_compiling() or eager.in_dispatch_mode())


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


mark_constant(_is_exporting)  # Dynamo 2.11 would itself answer yes, in any compile.


def op_factory(make: Callable[..., TemplateOp]) -> Callable[..., Callable[..., Any]]:
    """Caches a function from hashable constants to an op, and keeps Dynamo out of it."""

    @functools.lru_cache(maxsize=1024)
    def cached(*constants: Any) -> TemplateOp:
        versions.check()
        return make(*constants)

    def name_and_key(*constants: Any) -> tuple[str, str]:
        return cached(*constants).name, cached(*constants).key

    mark_constant(name_and_key)

    def factory(*constants: Any) -> Callable[..., Any]:
        if not torch.compiler.is_dynamo_compiling():
            return cached(*constants)
        name, key = name_and_key(*constants)
        return lambda *tensors, sizes=(): getattr(torch.ops.fusion, name).default(
            list(tensors), list(sizes), key
        )

    return factory


def static(size: Any) -> Any:
    """A size that kernels are specialised on. Under `torch.compile`, another value recompiles."""
    return guard_scalar(size)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(static(value))


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return static(value)


def check_tensors(**tensors: Any) -> None:
    """Each is a tensor, on the device of the first."""
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != tensors[first].device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {tensors[first].device}")
        if eager.in_forward_mode() and runs_kernels(tensor) and unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, and the kernels have no forward-mode gradient")


def check_floats(**tensors: Any) -> None:
    check_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[Any]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
