"""Compiles a kernel for a GPU without launching it. The GPU need not be there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion_backend._torch import eager
from fusion_backend.codegen import runtime
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.plan import Buffer, Descriptor, Kernel, Launch

_TENSOR_MEMORY = 512  # columns, in which Blackwell's tensor cores keep their sums


def build(kernel: Kernel, arguments: Sequence[Any], capability: int) -> Any:
    """Triton's compiled kernel, specialised on `arguments` as a launch would."""
    from fusion_backend._triton import compiling

    compiled = compiling.build(runtime.load(kernel), arguments, capability, **runtime.options(kernel))
    if (needed := compiled.metadata.tmem_size or 0) > _TENSOR_MEMORY:
        raise RuntimeError(f"{kernel.name} needs {needed} columns of tensor memory, of {_TENSOR_MEMORY}")
    return compiled


def check(launches: Sequence[Launch], device: Device) -> None:
    """Raises unless each kernel compiles for `device` and fits it, with its arguments aligned."""
    for launch in launches:
        with eager.without_modes():
            arguments = [_placeholder(argument) for _, argument in launch.arguments]
            needed = build(launch.kernel, arguments, device.capability).metadata.shared
        if needed > device.shared_memory:
            raise RuntimeError(
                f"{launch.kernel.name} needs {needed} bytes of shared memory, and the GPU has {device.shared_memory}"
            )


def _placeholder(argument: Any) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    if isinstance(argument, Descriptor):
        memory = torch.empty(argument.block, dtype=argument.buffer.dtype, device="cpu")
        return TensorDescriptor.from_tensor(memory, list(argument.block))
    return torch.empty(0, dtype=argument.dtype, device="cpu") if isinstance(argument, Buffer) else 16
