"""Which of its arguments a function overwrites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend._torch import fake_tensors, pytree


def overwritten(function: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> set[int]:
    """The positions of the arguments that `function` writes to, as its ops' schemas declare.

    Version counters would not do: an op of a C++ extension leaves them alone.
    """
    with torch.no_grad():
        copies = [fake.clone() for fake in fakes]
        with _Writes() as writes:
            function(*copies)
    return {at for at, copy in enumerate(copies) if fake_tensors.storage(copy) in writes.storages}


def written_storages(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> set[int]:
    """The storages that one call of an op writes to, by its schema."""
    parameters = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    written = [
        args[at] if at < len(args) else kwargs.get(p.name) for at, p in enumerate(parameters) if p.is_write
    ]
    return {fake_tensors.storage(tensor) for tensor in pytree.tree_leaves(written) if tensor is not None}


class _Writes(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.storages |= written_storages(func, args, kwargs)
        return func(*args, **kwargs)
