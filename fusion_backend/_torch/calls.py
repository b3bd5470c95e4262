"""Lists the PyTorch calls that a Python function makes, if they tell all that it does."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusion_backend._torch import dynamo

# What a function may ask of a tensor. By any other question, such as `requires_grad`, it might tell a trace from a run.
_QUERIES = {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "dtype", "device", "is_cuda", "element_size",
    "is_floating_point", "is_complex", "__hash__",
}  # fmt: skip
_HIDING = {"data", "grad", "requires_grad_", "detach_"}


class Impure(Exception):
    """The function does something that its calls do not show."""


@dataclass(frozen=True)
class Call:
    """As an FX node has it, with fake tensors for nodes."""

    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def of(function: Callable[..., Any], args: Any, kwargs: Any, modes: dynamo.Modes) -> tuple[list[Call], Any]:
    """The calls and the result, on fake tensors."""
    inputs = [leaf for leaf in dynamo.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not inputs or not all(map(dynamo.is_fake, inputs)):
        raise Impure("it takes no tensor, or a tensor subclass")
    with dynamo.faking(inputs, modes), _Lister(inputs) as lister:
        return lister.calls, function(*args, **kwargs)


def _switches() -> tuple[Any, ...]:
    """An `autograd.Function` turns off both kinds of gradient while its forward pass runs."""
    return (
        dynamo.Modes.current(),
        torch._C._is_fwd_grad_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )


class _Lister(TorchFunctionMode):
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._inputs, self._switches = set(map(dynamo.storage, inputs)), _switches()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_attribute = name == "__get__"
        name = func.__self__.__name__ if is_attribute else name
        if name in _QUERIES:
            return func(*args, **kwargs)
        if name in _HIDING or _switches() != self._switches or "out" in kwargs:
            raise Impure(f"it calls {name}, or changes how gradients or dtypes are tracked")
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        if is_in_place and dynamo.storage(args[0]) in self._inputs:
            raise Impure("it writes to an argument")
        result = func(*args, **kwargs)
        if not all(map(dynamo.is_fake, result if isinstance(result, tuple | list) else [result])):
            raise Impure(f"{name} returns no tensor")
        if is_attribute:
            self.calls.append(Call("call_function", getattr, (args[0], name), {}, result))
        elif name == "__getitem__":
            self.calls.append(Call("call_function", operator.getitem, args, kwargs, result))
        elif getattr(torch.Tensor, name, None) is func:
            self.calls.append(Call("call_method", name, args, kwargs, result))
        else:
            self.calls.append(Call("call_function", func, args, kwargs, result))
        return result
