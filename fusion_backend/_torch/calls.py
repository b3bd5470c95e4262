"""Lists the PyTorch calls that a Python function makes, if they tell all that it does."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend._torch import fake_tensors, pytree, writes
from fusion_backend._torch.modes import Modes

# What a function may ask of a tensor. By any other question, such as `requires_grad`, it might tell a trace from a run.
_QUERIES = {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "dtype", "device", "is_cuda", "element_size",
    "is_floating_point", "is_complex", "__hash__",
}  # fmt: skip
_HIDING = {"data", "grad", "requires_grad_", "detach_"}


class Impure(Exception):
    """The function does something that its calls do not show."""


@dataclass(frozen=True)
class ListedCall:
    """As an FX node has it, with fake tensors for nodes."""

    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def of(
    function: Callable[..., Any], args: Any, kwargs: Any, modes: Modes, is_ours: bool = False
) -> tuple[list[ListedCall], Any]:
    """The calls and the result, on fake tensors. A function that `is_ours` may ask anything of a tensor."""
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not inputs or not all(map(fake_tensors.is_fake, inputs)):
        raise Impure("it takes no tensor, or a tensor subclass")
    with (
        fake_tensors.faking(inputs, modes),
        _Watcher(inputs) as watcher,
        _Lister(inputs, watcher, is_ours) as lister,
    ):
        result = function(*args, **kwargs)
        if fault := lister.fault("returns"):
            raise Impure(fault)
    return lister.calls, result


def _switches() -> tuple[Any, ...]:
    """An `autograd.Function` turns off both kinds of gradient while its forward pass runs."""
    return (
        Modes.current(),
        torch._C._is_fwd_grad_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch._C._len_torch_dispatch_stack(),
        torch._C._dispatch_tls_local_exclude_set(),
        torch.get_default_dtype(),
    )


def _state(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What can change about a tensor with no ATen call."""
    with torch._C.DisableTorchFunction():
        hooks = len(tensor._backward_hooks or ())  # type: ignore[has-type]
        return tensor.requires_grad, tensor.retains_grad, hooks, fake_tensors.storage(tensor)


class _Watcher(TorchDispatchMode):
    """Sees the ATen calls, which is what AOTAutograd would trace. Each must belong to a listed call."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._inputs = set(map(fake_tensors.storage, inputs))
        self.is_listing = False
        self.fault: str | None = None  # Kept rather than raised, since the function might catch an exception.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_listing and func.namespace != "prim":
            self.refuse(f"it hides its call of {func.overloadpacket.__name__} from `__torch_function__`")
        if not self._inputs.isdisjoint(writes.written_storages(func, args, kwargs)):
            self.refuse("it writes to an argument")
        return func(*args, **kwargs)

    def refuse(self, fault: str) -> NoReturn:
        self.fault = self.fault or fault
        raise Impure(self.fault)


class _Lister(TorchFunctionMode):
    def __init__(self, inputs: list[torch.Tensor], watcher: _Watcher, is_ours: bool) -> None:
        super().__init__()
        self.calls: list[ListedCall] = []
        self._watcher, self._is_ours, self._switches = watcher, is_ours, _switches()
        self._states = {id(tensor): (tensor, _state(tensor)) for tensor in inputs}

    def fault(self, step: str, operands: Any = None) -> str | None:
        """What the function has done beyond the listed calls, to `operands` or else to any tensor."""
        ids = (
            self._states if operands is None else self._states.keys() & map(id, pytree.tree_leaves(operands))
        )
        if _switches() != self._switches:
            return f"it changes how gradients or dtypes are tracked before it {step}"
        if any(_state(tensor) != state for tensor, state in map(self._states.__getitem__, ids)):
            return f"it changes a tensor's memory, gradient or hooks before it {step}"
        return self._watcher.fault

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_attribute = name == "__get__"
        name = func.__self__.__name__ if is_attribute else name
        if name in _QUERIES:
            return self._run(func, args, kwargs)
        if name in _HIDING or "out" in kwargs:
            self._watcher.refuse(f"it calls {name}, or changes how gradients or dtypes are tracked")
        fault = self.fault(f"calls {name}", (args, kwargs))
        result = self._run(func, args, kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        if self._is_ours and not any(map(fake_tensors.is_fake, results)):
            return result
        if fault or not all(map(fake_tensors.is_fake, results)):
            self._watcher.refuse(fault or f"{name} returns no tensor")
        self._states |= {id(tensor): (tensor, _state(tensor)) for tensor in results}
        if is_attribute:
            self.calls.append(ListedCall("call_function", getattr, (args[0], name), {}, result))
        elif name == "__getitem__":
            self.calls.append(ListedCall("call_function", operator.getitem, args, kwargs, result))
        elif getattr(torch.Tensor, name, None) is func:
            self.calls.append(ListedCall("call_method", name, args, kwargs, result))
        else:
            self.calls.append(ListedCall("call_function", func, args, kwargs, result))
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._watcher.is_listing = True
        try:
            return func(*args, **kwargs)
        finally:
            self._watcher.is_listing = False
