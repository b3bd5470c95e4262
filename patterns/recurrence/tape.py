"""Records the ATen calls that a function makes at one batch size and length."""

from __future__ import annotations

import functools
import random
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fusion_backend._torch import aten_calls, eager, fake_tensors, vmap
from fusion_backend._torch.pytree import tree_flatten, tree_leaves, tree_map_only
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence.counting import Follower, Integer
from fusion_backend.patterns.recurrence.limits import Meetings
from fusion_backend.patterns.recurrence.surroundings import Surroundings

_MOST_STEPS = 100_000
_HIDES_STEPS = "uses `vmap`, a scan or another op that hides its steps. Write a Python loop to fuse."
_CHANGES_GRADIENTS = {"detach", "detach_", "data", "requires_grad_", "register_hook", "retain_grad", "grad"}
_SHOWS_MEMORY = {"stride", "storage_offset", "data_ptr", "untyped_storage"}
_SHOWS_VALUES = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
# Ops that take only the sizes of their tensor, with what they fill the new one with.
_FILLS = {"zeros": 0, "ones": 1, "empty": torch.nan, "empty_strided": torch.nan, "full": None}


class Raises(Unfusable):
    """The function does not take arguments of these sizes."""


@dataclass(frozen=True)
class TensorLayout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorLayout:
        return TensorLayout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor, as one step sees it."""

    number: int
    layout: TensorLayout
    is_data: bool  # whether it depends on an argument's elements, and not on positions alone


@dataclass(frozen=True, eq=False)
class Step:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: tuple[Slot, ...]  # the tensors among its arguments
    results: tuple[Slot, ...]
    place: Hashable
    source: str

    @functools.cached_property
    def name(self) -> str:
        """With no `_` for in place."""
        return self.op.overloadpacket.__name__.removesuffix("_")

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        return aten_calls.by_name(self.op, self.args, self.kwargs)

    @property
    def is_data(self) -> bool:
        return any(operand.is_data for operand in self.operands)

    def arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """With `tensors` in place of its operands."""
        pending = iter(tensors)

        def filled(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [filled(item) for item in value]
            return next(pending) if isinstance(value, Slot) else value

        return filled(self.args), {name: filled(value) for name, value in self.kwargs.items()}


@dataclass(frozen=True)
class Tape:
    """The first slots are the function's tensor arguments."""

    arguments: tuple[TensorLayout, ...]
    steps: list[Step]
    results: list[Any]  # the leaves of what it returns, with a `Slot` for each tensor
    structure: Any
    meetings: Meetings
    ran: set[types.CodeType]


def record(
    function: Callable[..., Any],
    layouts: Sequence[TensorLayout],
    need_gradients: Sequence[bool],
    surroundings: Surroundings,
) -> Tape:
    """Runs `function(*tensors)` on fake tensors. Whatever it changes outside itself is put back."""
    follower, drawn = Follower(surroundings.memoised), random.getstate()
    with fake_tensors.apart():
        tensors = [
            torch.empty_strided(t.shape, t.strides, dtype=t.dtype, device=t.device).requires_grad_(needs)
            for t, needs in zip(layouts, need_gradients, strict=True)
        ]
        recorder = _TapeRecorder(tensors, follower)
        try:
            with _Calls(recorder), aten_calls.Dispatching(recorder.on_op), follower.following():
                result = function(*tensors)
        except Unfusable:
            raise
        except Exception as error:
            shapes = ", ".join(str(list(layout.shape)) for layout in layouts)
            cause = f"{type(error).__name__}: {str(error).strip()[:120]}"
            raise Raises(f"it raises on tensors of the shapes {shapes} ({cause}).") from None
        finally:
            if changed := surroundings.undo_changes():
                name = "a variable of its closure" if changed[0] == "cell_contents" else f"`{changed[0]}`"
                raise Unfusable(f"it changes {name}, outside itself. Return the value instead, to fuse.")
        if random.getstate() != drawn:
            random.setstate(drawn)
            raise Unfusable("it draws a random number. Draw it outside, and pass it in, to fuse.")
        leaves, structure = tree_flatten(result)
        return Tape(
            tuple(layouts),
            recorder.steps,
            recorder.results(leaves),
            structure,
            follower.meetings,
            follower.ran,
        )


class _TapeRecorder:
    def __init__(self, arguments: Sequence[torch.Tensor], follower: Follower) -> None:
        self.steps: list[Step] = []
        self.follower = follower
        self._tensors = list(arguments)  # keeps each `id` in use
        self._numbers = {id(tensor): number for number, tensor in enumerate(arguments)}
        self._arguments = set(map(fake_tensors.storage, arguments))
        self._data, self._grad = set(self._arguments), torch.is_grad_enabled()
        # The storages that a gradient should pass through.
        self._trained = {fake_tensors.storage(t) for t in arguments if t.requires_grad and self._grad}

    def refuse(self, reason: str) -> Unfusable:
        return Unfusable(f"{self.follower.place()[1]} {reason}")

    def check_origin(self, tensor: torch.Tensor) -> None:
        if not fake_tensors.is_fake(tensor) and fake_tensors.is_fake(vmap.unwrapped(tensor)):
            raise self.refuse(_HIDES_STEPS)
        if not fake_tensors.is_fake(tensor):
            raise self.refuse("reads a tensor that is not an argument of the function. Pass it in to fuse.")
        if fake_tensors.storage(tensor) in self._trained and not tensor.requires_grad:
            raise self.refuse("takes a tensor that was detached, so its gradients are not the recurrence's.")

    def results(self, leaves: list[Any]) -> list[Any]:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            self.check_origin(tensor)
        if len(set(map(fake_tensors.storage, tensors)) - self._arguments) < len(tensors):
            raise Unfusable("a result shares memory with an argument or another result. Clone it to fuse.")
        if odd := [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor | None)]:
            kind = "number" if isinstance(odd[0], int | float) else type(odd[0]).__name__
            raise Unfusable(f"it returns a {kind}. Return only tensors and None to fuse.")
        return [leaf if leaf is None else self._slot(leaf) for leaf in leaves]

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.follower.following(False):
            result = op(*args, **kwargs)
            # `linalg.inv` checks for a singular matrix. The delta rule's is triangular, with ones on its diagonal.
            if op.namespace != "prim" and op.overloadpacket.__name__ != "_linalg_check_errors":
                self._add(op, args, kwargs, result)
            return result

    def _add(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name, outputs = op.overloadpacket.__name__, tree_leaves(result)
        if not all(isinstance(output, torch.Tensor) for output in outputs):
            raise self.refuse("reads a tensor's value in Python, so its steps may depend on the data.")
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            raise self.refuse(f"calls `{name}`, which is random or not PyTorch's own.")
        if (kind := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            fill = aten_calls.by_name(op, args, kwargs).get("fill_value", _FILLS[kind])
            op, args = torch.ops.aten.full.default, (list(result.shape), fill)
            kwargs = {"dtype": result.dtype, "device": result.device}
        elif name == "lift_fresh":
            with eager.without_modes():
                op, args = torch.ops.aten.lift_fresh_copy.default, (args[0].clone(),)
        inputs = [x for x in tree_leaves((args, kwargs)) if fake_tensors.is_fake(x)]
        self._check(op, inputs)
        slots = {id(tensor): self._slot(tensor) for tensor in inputs}
        if any(slot.is_data for slot in slots.values()):
            self._data.update(map(fake_tensors.storage, outputs))
        if not self._trained.isdisjoint(map(fake_tensors.storage, inputs)):
            self._trained.update(fake_tensors.storage(own) for own in outputs if own.is_floating_point())
        args, kwargs = tree_map_only(torch.Tensor, lambda x: slots.get(id(x), x), (args, kwargs))
        operands, results = tuple(slots[id(x)] for x in inputs), tuple(map(self._slot, outputs))
        self.steps.append(Step(op, args, kwargs, operands, results, *self.follower.place()))

    def _check(self, op: Any, inputs: list[torch.Tensor]) -> None:
        if aten_calls.writes(op) and fake_tensors.storage(inputs[0]) in self._arguments:
            raise self.refuse("writes to an argument. Return the new value instead, to fuse.")
        # Autograd saves tensors so. The user's own never gets here.
        is_ours = op is torch.ops.aten.detach.default
        if torch.is_grad_enabled() != self._grad and not is_ours and any(x.requires_grad for x in inputs):
            raise self.refuse("changes gradients, by a grad mode or an `autograd.Function`.")
        for tensor in inputs:
            if tensor.dtype == torch.float64 and fake_tensors.storage(tensor) in self._data:
                raise self.refuse("computes in float64, and the kernels in float32.")
        if len(self.steps) > _MOST_STEPS:
            raise Unfusable(f"it makes more than {_MOST_STEPS} calls for one short sequence.")

    def _slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        return Slot(
            self._numbers[id(tensor)], TensorLayout.of(tensor), fake_tensors.storage(tensor) in self._data
        )


class _Calls(TorchFunctionMode):
    """Sees what never becomes an ATen call of its own: questions about sizes, and changes to gradients."""

    def __init__(self, recorder: _TapeRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self._recorder, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        with recorder.follower.following(False):
            if getattr(func, "namespace", "") == "higher_order":
                raise recorder.refuse(_HIDES_STEPS)
            if name in _CHANGES_GRADIENTS:
                raise recorder.refuse(f"uses `{name}`, so its gradients are not the recurrence's.")
            if name in _SHOWS_VALUES:
                raise recorder.refuse(
                    "reads a tensor's value in Python, so its steps may depend on the data."
                )
            if name in _SHOWS_MEMORY:
                raise recorder.refuse(
                    f"asks for `{name}`, so it may depend on how its tensors lie in memory."
                )
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, torch.Tensor):
                    recorder.check_origin(leaf)
            result = _SPELT_OUT.get(func, func)(*args, **kwargs or {})
        if name in ("shape", "size", "numel"):
            return Integer(result) if isinstance(result, int) else torch.Size(map(Integer, result))
        return result


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    x, dims = input.float(), tuple(range(-len(normalized_shape), 0))
    x = x * (x.square().mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x if weight is None else x * weight).to(input.dtype)


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    x, dims = input.float(), tuple(range(-len(normalized_shape), 0))
    x = _rms_norm(x - x.mean(dims, keepdim=True), normalized_shape, weight, eps)
    return (x if bias is None else x + bias).to(input.dtype)


_SPELT_OUT: dict[Any, Callable[..., Any]] = {F.rms_norm: _rms_norm, F.layer_norm: _layer_norm}
