"""Launches without the checks and the dispatch that Triton repeats at each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from triton import knobs
from triton.tools.tensor_descriptor import TensorDescriptor


def launcher(
    function: Any, arguments: Sequence[Any], grid: Sequence[int], **options: Any
) -> Callable[..., None]:
    """Compiles `function` for `arguments`. The result takes them, with addresses for tensors, and a stream."""
    grid = (*grid, 1, 1)[:3]
    compiled = function.warmup(*arguments, grid=grid, **options)
    watched, settings = compiled[grid], knobs.runtime
    run, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)

    def launch(values: Sequence[Any], stream: int) -> None:
        enter, leave = settings.launch_enter_hook, settings.launch_exit_hook
        if getattr(enter, "calls", True) or getattr(leave, "calls", True):  # A profiler is listening.
            watched(*values, stream=stream)
        else:
            run(*grid, stream, *handles, *values)

    return launch


def describer(base: Any, shape: list[int], strides: list[int], block: list[int]) -> Callable[[Any], Any]:
    """Makes this descriptor for other tensors like `base`. Triton's checks of one take longer than a launch."""
    fields = vars(TensorDescriptor(base, shape, strides, block)) | {"base": None}

    def describe(tensor: Any) -> Any:
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return describe
