"""Swaps ATen ops for other code above autograd, so that the other code's gradients are used."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend._torch import eager

# From an op's name and its arguments by name to its result. `NotImplemented` runs the op, or opens a
# composite one, with those arguments, which the function may have changed.
Reroute: TypeAlias = Callable[[str, dict[str, Any]], Any]


@contextlib.contextmanager
def rerouting(reroute: Reroute) -> Iterator[None]:
    """`reroute` sees each ATen call inside, after autocast and before composite ops are opened.

    The calls take plain tensors, so a transform of `torch.func` around them has nothing to do.
    """
    with temporarily_clear_interpreter_stack():
        above = _dispatch_keys()
        with (
            # Not every version tells a backend so.
            mock.patch.object(torch.compiler, "_is_compiling_flag", True),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            _Rerouter(reroute, above, _dispatch_keys()),
        ):
            yield


def _dispatch_keys() -> tuple[Any, Any]:
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


class _Rerouter(TorchDispatchMode):
    """Calls reach it with autograd switched off, and so whole. It switches autograd on again to run them."""

    def __init__(self, reroute: Reroute, above: tuple[Any, Any], below: tuple[Any, Any]) -> None:
        super().__init__()
        self._reroute, self._above, self._below = reroute, above, below
        self._cpu_autocast = torch.is_autocast_enabled("cpu")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten":
            with self._with_autograd():
                return func(*args, **kwargs)
        parameters = func._schema.arguments
        named = {
            p.name: args[at] if at < len(args) else kwargs.get(p.name, p.default_value)
            for at, p in enumerate(parameters)
        }
        name = func.overloadpacket.__name__
        # On a CPU, autocast passes over `einsum` and meets the products inside it.
        awaits_cast = name == "einsum" and named["tensors"][0].is_cpu and self._cpu_autocast
        with self._with_autograd():
            if not awaits_cast and (result := self._reroute(name, named)) is not NotImplemented:
                return result
            args = [named[p.name] for p in parameters[: len(args)]]
            kwargs = {key: named[key] for key in kwargs}
            if not func._can_decompose():
                return func(*args, **kwargs)
        with torch._C._ForceDispatchKeyGuard(*self._below), self:
            return func.decompose(*args, **kwargs)

    @contextlib.contextmanager
    def _with_autograd(self) -> Iterator[None]:
        with (
            torch._C._ForceDispatchKeyGuard(*self._above),
            eager.autocast_state("cpu", None),
            eager.autocast_state("cuda", None),
        ):
            yield
