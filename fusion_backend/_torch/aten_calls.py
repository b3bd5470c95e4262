"""Records the ATen calls that a piece of PyTorch code makes, and reads their schemas."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend._torch import pytree
from fusion_backend._torch.fake_tensors import faking, is_fake
from fusion_backend._torch.fx_nodes import SHAPE_QUERIES
from fusion_backend._torch.modes import Modes

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # takes an op and its arguments, and calls it

PURE_CUSTOM_OPS: set[str] = set()  # A user vouches for one by calling it in a pattern.


@dataclass(frozen=True)
class AtenCall:
    """One ATen call, with every argument by its name in the schema and defaults filled in."""

    name: str
    arguments: dict[str, Any]
    result: Any


@dataclass(eq=False)
class Recording:
    """What a piece of PyTorch code does, in ATen calls."""

    calls: list[AtenCall] = field(default_factory=list)
    written: list[torch.Tensor] = field(default_factory=list)
    reshaped: bool = False  # it changes a tensor's sizes or strides in place
    repeatable: bool = True  # it has no randomness and calls only ATen's ops, ours and pure custom ops
    is_decomposable: bool = False  # PyTorch can decompose one of its calls that is not named in `whole`
    result: Any = None


def record(
    code: Callable[[], Any],
    tensors: Collection[Any],
    modes: Modes,
    whole: Collection[str],
    decomposes: bool = False,
) -> Recording:
    """Runs `code` on fake tensors. Composite ops are opened, but for those named in `whole`.

    With `decomposes`, so is any other op that PyTorch has a decomposition for.
    """
    recorder = _Recorder(whole, decomposes)
    with faking(tensors, modes), torch._C._AutoDispatchBelowAutograd(), recorder:
        recorder.recording.result = code()
    return recorder.recording


class _Recorder(TorchDispatchMode):
    def __init__(self, whole: Collection[str], decomposes: bool) -> None:
        super().__init__()
        self.whole, self.decomposes = whole, decomposes
        self.recording = Recording()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.namespace == "prim" or name in SHAPE_QUERIES:
            return func(*args, **kwargs)
        if name == "detach_":  # `torch.tensor` ends with one. The user's own is never replayed.
            return args[0]
        if func.namespace == "aten" and name not in self.whole and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        is_decomposable = name not in self.whole and func in decomposition_table
        if is_decomposable and self.decomposes:
            with self:
                return decomposition_table[func](*args, **kwargs)
        self.recording.is_decomposable |= is_decomposable
        schema = func._schema
        arguments = by_name(func, args, kwargs)
        written = [
            t
            for a in schema.arguments
            if a.is_write
            for t in pytree.tree_leaves(arguments[a.name])
            if t is not None
        ]
        self.recording.written += written
        self.recording.reshaped |= torch.Tag.inplace_view in func.tags
        self.recording.repeatable &= (
            func.namespace in ("aten", "fusion") or str(func) in PURE_CUSTOM_OPS
        ) and (torch.Tag.nondeterministic_seeded not in func.tags or arguments.get("dropout_p") == 0)
        # A write is not repeated: it would change Dynamo's own example of the tensor.
        in_place = len(schema.returns) == 1 and schema.returns[0].alias_info is not None and written
        result = written[0] if in_place else func(*args, **kwargs)
        self.recording.calls.append(
            AtenCall(name if func.namespace == "aten" else str(func), arguments, result)
        )
        return result


def vouch_for_custom_ops(recording: Recording) -> None:
    """Its custom ops count as pure from now on, but for those that write, return nothing or communicate."""
    for call in recording.calls if not recording.written else ():
        if (
            "." in call.name
            and "c10d" not in call.name
            and any(map(is_fake, pytree.tree_leaves(call.result)))
        ):
            PURE_CUSTOM_OPS.add(call.name)


class Dispatching(TorchDispatchMode):
    """Hands each ATen call to `handler`."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an ATen call under its name in the schema, with defaults filled in."""
    return {
        argument.name: args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value)
        for at, argument in enumerate(op._schema.arguments)
    }


def writes(op: Any) -> bool:
    return op._schema.is_mutable


def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`. Any other op, and one with no such twin, is returned as it is."""
    twin = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    return getattr(twin, op._overloadname, op)
