"""Lets an eager call skip its checks and reshapes when its arguments are like an earlier call's."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fusion_backend import arguments
from fusion_backend._torch import eager
from fusion_backend.codegen import runtime
from fusion_backend.codegen.device import describe
from fusion_backend.codegen.op import run_observer
from fusion_backend.scoped import setting

Result = TypeVar("Result")

_MOST = 4096
_TENSORS = {torch.Tensor, torch.nn.Parameter}
_CONSTANTS = {int, float, bool, str, torch.dtype, type(None)}


@dataclass(frozen=True)
class _Route:
    call: runtime.PreparedCall
    inputs: Sequence[int]  # places among the function's tensors
    several: bool  # whether the function returns a tuple


_routes: dict[Hashable, _Route | None] = {}


def call(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, which must depend on no global setting, and change a tensor only through its op's kernels.

    If it only runs one template op on views of its tensors and returns views of the first outputs, later
    calls with the same layouts and constants go straight to that op's kernels.
    """
    if torch.compiler.is_compiling():
        return function(*args)
    tensors, tracking = [], torch.is_grad_enabled()
    signature: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind in _TENSORS and not ((tracking and arg.requires_grad) or arg.is_neg()):
            try:
                signature.append((arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() % 16))
            except RuntimeError:  # It has no memory of its own.
                return function(*args)
            tensors.append(arg)
        elif kind in _CONSTANTS:
            signature.append((kind, arg))
        elif kind in (list, tuple) and all(type(item) is int for item in arg):
            signature.append((kind, *arg))
        else:
            return function(*args)
    if not (tensors and arguments.runs_kernels(tensors[0]) and eager.is_plain_call(tensors[:1])):
        return function(*args)
    key = (function, describe(tensors[0].device), *signature)
    if route := _routes.get(key):
        results: Any = route.call.unchecked([tensors[at] for at in route.inputs])
        return tuple(results) if route.several else results[0]  # type: ignore[return-value]
    return function(*args) if key in _routes else _learn(key, function, args, tensors)


def forget() -> None:
    _routes.clear()


def _learn(
    key: Hashable, function: Callable[..., Result], args: Sequence[Any], tensors: Sequence[torch.Tensor]
) -> Result:
    runs: list[tuple[runtime.PreparedCall, Sequence[torch.Tensor], Sequence[torch.Tensor]]] = []
    with setting(run_observer, lambda *run: runs.append(run)):
        result = function(*args)
    starts = [tensor.data_ptr() for tensor in tensors]
    if all(starts) and len(set(starts)) == len(starts):  # Otherwise an address does not tell which is which.
        if len(_routes) >= _MOST:
            forget()
        _routes[key] = _route(*runs[0], tensors, result) if len(runs) == 1 else None
    return result


def _route(
    prepared: runtime.PreparedCall, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor],
    tensors: Sequence[torch.Tensor], result: Any,
) -> _Route | None:  # fmt: skip
    places = {(tensor.data_ptr(), tensor.dtype): at for at, tensor in enumerate(tensors)}
    starts = [(tensor.data_ptr(), tensor.dtype) for tensor in inputs]
    results = result if type(result) is tuple else (result,)

    def is_all_of(ours: Any, out: torch.Tensor) -> bool:
        if not (isinstance(ours, torch.Tensor) and ours.is_contiguous()):
            return False
        return (ours.data_ptr(), ours.dtype, ours.numel()) == (out.data_ptr(), out.dtype, out.numel())

    if not (
        set(starts) <= places.keys()
        and len(results) <= len(outputs)
        and all(map(is_all_of, results, outputs))
    ):
        return None
    shaped = prepared.shaped([ours.shape for ours in results])
    return _Route(shaped, [places[start] for start in starts], type(result) is tuple)
