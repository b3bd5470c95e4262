"""Loads kernels and launches them outside Inductor."""

from __future__ import annotations

import contextvars
import functools
import hashlib
import linecache
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import eager
from fusion_backend.codegen.plan import Buffer, Kernel, Launch
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Expr


@dataclass(frozen=True)
class Launched:
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: list[Any]


# Sees each launch first, and returns whether it is to run.
launch_observer: contextvars.ContextVar[Callable[[Launched], bool] | None]
launch_observer = contextvars.ContextVar("launch_observer", default=None)


@functools.cache
def load(kernel: Kernel) -> Any:
    """The kernel as a `triton.jit` function."""
    name = f"fusion_kernel_{hashlib.sha256(kernel.source.encode()).hexdigest()[:16]}"
    file = f"<{name}>"
    # Triton reads a kernel's source back through `inspect`. An entry without a time is never evicted.
    linecache.cache[file] = (len(kernel.source), None, kernel.source.splitlines(keepends=True), file)
    module = types.ModuleType(name)
    exec(compile(kernel.source, file, "exec"), vars(module))
    return getattr(module, kernel.name)


class Call:
    """A plan with every size worked out, so that a call only allocates and launches."""

    def __init__(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        launches: Sequence[Launch],
        symbols: Mapping[Expr, int],
        device: torch.device,
    ) -> None:
        def value(expr: Expr) -> int:
            return compute(expr, symbols.__getitem__)

        self._device = device
        self._inputs = inputs
        self._on_gpu = device.type != "cpu"
        empty = all(0 in map(value, buffer.shape) for buffer in outputs)
        active = [] if empty else [launch for launch in launches if all(map(value, launch.grid))]
        used = {name: arg for launch in active for name, arg in launch.arguments if isinstance(arg, Buffer)}
        allocated = used | {buffer.name: buffer for buffer in outputs}
        for buffer in inputs:
            allocated.pop(buffer.name, None)
        self._allocations = [(tuple(map(value, b.shape)), b.dtype) for b in allocated.values()]
        # A call lists the inputs, then the allocations, then these numbers. Arguments are places in that list.
        self._numbers = [
            *{value(arg) for launch in active for _, arg in launch.arguments if not isinstance(arg, Buffer)}
        ]
        places = {
            key: at
            for at, key in enumerate([*(buffer.name for buffer in inputs), *allocated, *self._numbers])
        }
        self._outputs = [places[buffer.name] for buffer in outputs]
        self._steps = [
            _Step(
                launch.kernel,
                tuple(map(value, launch.grid)),
                [places[name if isinstance(arg, Buffer) else value(arg)] for name, arg in launch.arguments],
            )
            for launch in active
        ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Every call must have the first one's alignment, which the compiled kernels rely on."""
        device = self._device
        for buffer, tensor in zip(self._inputs, tensors, strict=True):
            if tensor.dtype != buffer.dtype or tensor.device != device:
                raise ValueError(
                    f"{buffer.name} must be {buffer.dtype} on {device}, not {tensor.dtype} on {tensor.device}"
                )
        memory = [
            *tensors,
            *[torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._allocations],
        ]
        steps = self._steps
        if observer := launch_observer.get():
            steps = [s for s in steps if observer(Launched(s.kernel, s.grid, s.pick(memory + self._numbers)))]
        if not self._on_gpu:
            from fusion_backend.codegen import interpreter

            for step in steps:
                interpreter.run(load(step.kernel.serial), step.grid, step.pick(memory + self._numbers))
        elif eager.current_gpu() == device.index:
            self._launch(steps, memory)
        else:
            with torch.cuda.device(device):
                self._launch(steps, memory)
        return [memory[at] for at in self._outputs]

    def _launch(self, steps: Sequence[_Step], memory: list[Any]) -> None:
        values, stream = (
            [t.data_ptr() for t in memory] + self._numbers,
            eager.current_stream(self._device.index),
        )
        for step in steps:
            if step.compiled is None:
                step.compile(step.pick(memory + self._numbers))
            step.compiled(*step.pick(values), stream=stream)


@dataclass
class _Step:
    kernel: Kernel
    grid: tuple[int, ...]
    places: list[int]
    compiled: Any = None  # launches with addresses, and none of Triton's dispatch

    def pick(self, values: Sequence[Any]) -> list[Any]:
        return [values[at] for at in self.places]

    def compile(self, arguments: Sequence[Any]) -> None:
        kernel = self.kernel
        self.compiled = load(kernel).warmup(
            *arguments,
            grid=self.grid,
            num_warps=kernel.num_warps,
            num_stages=kernel.num_stages,
            launch_pdl=kernel.starts_early,
        )[(*self.grid, 1, 1)[:3]]
