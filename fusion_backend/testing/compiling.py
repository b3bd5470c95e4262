"""Compiles kernels for a GPU that is not there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend.arguments import interpret
from fusion_backend.codegen import runtime
from fusion_backend.codegen.binary import build
from fusion_backend.codegen.device import GPUS, planning_for
from fusion_backend.codegen.plan import Kernel
from fusion_backend.scoped import setting


@dataclass(frozen=True)
class Binary:
    kernel: Kernel
    ttgir: str
    ptx: str
    shared_memory: int
    registers: int
    spilled_bytes: int


@contextlib.contextmanager
def record_launches(run: bool = True) -> Iterator[list[runtime.Launched]]:
    """Lists the kernels launched inside by an op or the interpreter. Without `run`, none is executed."""
    launched: list[runtime.Launched] = []

    def observe(launch: runtime.Launched) -> bool:
        launched.append(launch)
        return run

    with setting(runtime.launch_observer, observe):
        yield launched


def through_inductor() -> contextlib.AbstractContextManager[list[str]]:
    """Inside, `fusion.interpret` lowers ops as on a GPU: Inductor's module allocates and launches.

    Yields a list that receives the source of each such module. Caches are off.
    """
    from fusion_backend._torch import cpu_inductor

    return cpu_inductor.inlining()


def compile_kernels(function: Callable[..., Any], *args: Any, capability: int = 90) -> list[Binary]:
    """Compiles every kernel that `function` launches, as planned for a GPU of `capability`, and checks that it fits.

    `function` calls `fusion_backend.ops`, or was compiled with `fusion.interpret`. It gets CPU
    tensors, and no kernel runs, so real sizes cost nothing.
    """
    if capability not in GPUS:
        raise ValueError(f"capability must be one of {list(GPUS)}, not {capability}")
    with planning_for(GPUS[capability]), interpret(), record_launches(run=False) as launched:
        function(*args)
    assert launched, "the function launched no kernel of ours"
    first = {launch.kernel: launch.arguments for launch in reversed(launched)}
    binaries = [_compile(kernel, arguments, capability) for kernel, arguments in reversed(first.items())]
    for binary in binaries:
        limit = GPUS[capability].shared_memory
        assert binary.shared_memory <= limit, (
            f"{binary.kernel.name} needs {binary.shared_memory} bytes of shared memory; sm_{capability} has {limit}"
        )
    return binaries


def _compile(kernel: Kernel, arguments: Sequence[Any], capability: int) -> Binary:
    from fusion_backend._triton.compiling import registers_and_spill

    compiled = build(kernel, arguments, capability)
    registers, stack = registers_and_spill(compiled)
    return Binary(
        kernel, compiled.asm["ttgir"], compiled.asm["ptx"], compiled.metadata.shared, registers, stack
    )
