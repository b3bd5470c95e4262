"""Loads kernels and launches them outside Inductor."""

from __future__ import annotations

import contextvars
import copy
import functools
import hashlib
import linecache
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import asserts, eager
from fusion_backend.codegen.plan import Buffer, Descriptor, Kernel, Launch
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


def options(kernel: Kernel) -> dict[str, Any]:
    """What Triton compiles it with. `debug` alone would also assert that no int32 arithmetic wraps."""
    found = {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages}
    return found | {"debug": asserts.are_enabled(), "sanitize_overflow": False} if kernel.asserts else found


class PreparedCall:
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
        empty = outputs and all(0 in map(value, buffer.shape) for buffer in outputs)
        active = [] if empty else [launch for launch in launches if all(map(value, launch.grid))]
        arguments = [argument for launch in active for _, argument in launch.arguments]
        descriptors = [argument for argument in arguments if isinstance(argument, Descriptor)]
        used = [*(a for a in arguments if isinstance(a, Buffer)), *(d.buffer for d in descriptors)]
        allocated = {buffer.name: buffer for buffer in (*used, *outputs)}
        for buffer in inputs:
            allocated.pop(buffer.name, None)
        self._allocations = [_allocation([*map(value, b.shape)], b.dtype) for b in allocated.values()]
        self._numbers = [*{value(a) for a in arguments if not isinstance(a, Buffer | Descriptor)}]
        # A call lists the inputs, allocations, numbers and descriptors. Arguments are places in that list.
        keys = [*(buffer.name for buffer in inputs), *allocated, *self._numbers, *descriptors]
        places = {key: at for at, key in enumerate(keys)}

        def place(argument: Any) -> int:
            if isinstance(argument, Buffer):
                return places[argument.name]
            return places[argument if isinstance(argument, Descriptor) else value(argument)]

        self._views = [
            (place(d.buffer), [*map(value, d.shape)], [*map(value, d.strides)], [*d.block])
            for d in descriptors
        ]
        self._describers: list[tuple[int, Callable[[Any], Any]]] | None = None
        self._outputs = [places[buffer.name] for buffer in outputs]
        self._steps = [
            _PreparedLaunch(
                launch.kernel,
                tuple(map(value, launch.grid)),
                [place(argument) for _, argument in launch.arguments],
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
        return self.unchecked(tensors)

    def shaped(self, shapes: Sequence[Sequence[int]]) -> PreparedCall:
        """This call with its first outputs in other shapes of the same size, and without the others."""
        call = copy.copy(self)
        call._allocations, call._outputs = [*self._allocations], self._outputs[: len(shapes)]
        for place, shape in zip(call._outputs, shapes, strict=True):
            at = place - len(self._inputs)
            call._allocations[at] = _allocation(shape, self._allocations[at][-1])
        return call

    def unchecked(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For tensors that are known to have the right dtypes and device."""
        device = self._device
        if not self._on_gpu:
            empty: Callable[..., torch.Tensor] = _empty_on_cpu
        elif eager.current_gpu() == device.index:
            empty = eager.empty_on_gpu
        else:
            with torch.cuda.device(device):
                return self.unchecked(tensors)
        memory = [*tensors, *[empty(*allocation) for allocation in self._allocations]]
        steps, rest = self._steps, self._numbers + self._descriptors(memory) if self._views else self._numbers
        if observer := launch_observer.get():
            steps = [s for s in steps if observer(Launched(s.kernel, s.grid, s.pick(memory + rest)))]
        if self._on_gpu:
            self._launch(steps, memory, rest)
        else:
            from fusion_backend._triton import interpreter

            for step in steps:
                interpreter.run(
                    load(step.kernel.serial), step.grid, step.pick(memory + rest), asserts.are_enabled()
                )
        return [memory[at] for at in self._outputs]

    def _descriptors(self, memory: list[Any]) -> list[Any]:
        if self._describers is None:
            from fusion_backend._triton.launching import describer

            self._describers = [(at, describer(memory[at], *view)) for at, *view in self._views]
        return [describe(memory[at]) for at, describe in self._describers]

    def _launch(self, steps: Sequence[_PreparedLaunch], memory: list[Any], rest: list[Any]) -> None:
        if self._views:  # Descriptors are built by the driver, which needs a context. A new thread has none.
            eager.set_gpu(self._device.index)
        values, stream = [t.data_ptr() for t in memory] + rest, eager.current_stream(self._device.index)
        for step in steps:
            if step.launch is None or (step.kernel.asserts and step.checks != asserts.are_enabled()):
                step.compile(step.pick(memory + rest))
            step.launch(step.pick(values), stream)


def _allocation(
    shape: Sequence[int], dtype: torch.dtype
) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(shape), torch.empty(shape, device="meta").stride(), dtype


def _empty_on_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


@dataclass
class _PreparedLaunch:
    kernel: Kernel
    grid: tuple[int, ...]
    places: list[int]
    launch: Any = None  # takes addresses and a stream, and skips Triton's dispatch
    checks: bool = False  # whether `launch` was compiled with its asserts

    def pick(self, values: Sequence[Any]) -> list[Any]:
        return [values[at] for at in self.places]

    def compile(self, arguments: Sequence[Any]) -> None:
        from fusion_backend._triton.launching import launcher

        kernel = self.kernel
        self.launch = launcher(
            load(kernel), arguments, self.grid, launch_pdl=kernel.starts_early, **options(kernel)
        )
        self.checks = kernel.asserts and asserts.are_enabled()
