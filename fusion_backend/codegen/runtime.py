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
        self._outputs = [buffer.name for buffer in outputs]
        empty = all(0 in map(value, buffer.shape) for buffer in outputs)
        active = [] if empty else [launch for launch in launches if all(map(value, launch.grid))]
        used = {name: arg for launch in active for name, arg in launch.arguments if isinstance(arg, Buffer)}
        allocated = used | {buffer.name: buffer for buffer in outputs}
        for buffer in inputs:
            allocated.pop(buffer.name, None)
        self._allocations = [(name, tuple(map(value, b.shape)), b.dtype) for name, b in allocated.items()]
        self._launches = [
            (
                launch.kernel,
                tuple(map(value, launch.grid)),
                [name if isinstance(arg, Buffer) else value(arg) for name, arg in launch.arguments],
            )
            for launch in active
        ]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self._device
        memory = {}
        for buffer, tensor in zip(self._inputs, tensors, strict=True):
            if tensor.dtype != buffer.dtype or tensor.device != device:
                raise ValueError(
                    f"{buffer.name} must be {buffer.dtype} on {device}, not {tensor.dtype} on {tensor.device}"
                )
            memory[buffer.name] = tensor
        for name, shape, dtype in self._allocations:
            memory[name] = torch.empty(shape, dtype=dtype, device=device)
        for kernel, grid, arguments in self._launches:
            values = [memory[arg] if isinstance(arg, str) else arg for arg in arguments]
            if (observer := launch_observer.get()) and not observer(Launched(kernel, grid, values)):
                continue
            if device.type == "cpu":
                from fusion_backend.codegen import interpreter

                interpreter.run(load(kernel), grid, values)
            else:
                with torch.cuda.device(device):
                    load(kernel)[grid](*values, num_warps=kernel.num_warps, num_stages=kernel.num_stages)
        return [memory[name] for name in self._outputs]
