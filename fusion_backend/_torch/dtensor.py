"""Looks inside the DTensors of a Dynamo graph."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend._torch import fake_tensors, fx_nodes, pytree
from fusion_backend._torch.modes import Modes
from fusion_backend.sharding import is_sharded

_CONVERSIONS = {"to_local", "from_local", "redistribute", "full_tensor"}


def within(node: fx.Node) -> list[Any]:
    """The DTensors among a node's results."""
    value = fx_nodes.example(node)
    return [
        t
        for t in ([value] if isinstance(value, torch.Tensor) else pytree.tree_leaves(value))
        if is_sharded(t)
    ]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return pytree.tree_map(lambda leaf: function(leaf) if is_sharded(leaf) else leaf, tree)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, past autograd; a plain tensor itself."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def is_conversion(node: fx.Node) -> bool:
    named = fx_nodes.target_name(node).removeprefix("prim_") in _CONVERSIONS
    return named and any(map(within, [node, *node.all_input_nodes]))


@dataclass(frozen=True)
class LocalCall:
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


@dataclass(frozen=True)
class Dispatch:
    """What this rank does for a piece of code on DTensors."""

    calls: list[LocalCall]  # those that the result depends on
    result: Any
    is_direct: bool  # each op on DTensors became the same op on their local parts, and nothing more


def dispatch(code: Callable[[], Any], fakes: Collection[Any], modes: Modes) -> Dispatch:
    watcher = _LocalCallWatcher()
    with fake_tensors.faking(fakes, modes), watcher:
        result = code()
    # DTensor also tries each op on tensors of the whole size, to learn its result's shape.
    needed, calls = storages(result), list[LocalCall]()
    for call in reversed(watcher.calls):
        written = call.args[:1] if call.op._schema.is_mutable else ()
        if needed & storages((call.result, written)):
            needed |= storages((call.args, call.kwargs))
            calls.insert(0, call)
    return Dispatch(calls, result, collections.Counter(call.op for call in calls) <= watcher.outer)


def storages(tree: Any) -> set[int]:
    """Those of the tensors in `tree`, and of its DTensors' local parts."""
    return {
        fake_tensors.storage(tensor)
        for tensor in map(local, pytree.tree_leaves(tree))
        if fake_tensors.is_fake(tensor)
    }


class _LocalCallWatcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.outer: collections.Counter[Any] = collections.Counter()
        self.calls: list[LocalCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_sharded(*pytree.tree_leaves((args, kwargs))):
            self.outer[func] += 1
            return NotImplemented  # DTensor has its turn, and its calls come back here.
        self.calls.append(LocalCall(func, args, kwargs or {}, func(*args, **(kwargs or {}))))
        return self.calls[-1].result
