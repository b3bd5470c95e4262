"""Compiles a kernel for a card without launching it. The card need not be there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion_backend._torch import dynamo
from fusion_backend.codegen import runtime
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.plan import Buffer, Descriptor, Kernel, Launch


def build(kernel: Kernel, arguments: Sequence[Any], capability: int) -> Any:
    """Triton's compiled kernel, specialised on `arguments` as a launch would."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    function = runtime.load(kernel)
    signature = {name: mangle_type(value) for name, value in zip(function.arg_names, arguments, strict=True)}
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, value in enumerate(arguments)
        if not signature[function.arg_names[at]].startswith("tensordesc")
        and not function.params[at].do_not_specialize
        and (value.data_ptr() if isinstance(value, torch.Tensor) else value) % 16 == 0
    }
    return triton.compile(
        ASTSource(function, signature, attrs=aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": kernel.num_warps, "num_stages": kernel.num_stages},
    )


def check(launches: Sequence[Launch], device: Device) -> None:
    """Raises unless each kernel compiles for `device` and fits it, with its arguments aligned."""
    for launch in launches:
        with dynamo.without_modes():
            arguments = [_stand_in(argument) for _, argument in launch.arguments]
            needed = build(launch.kernel, arguments, device.capability).metadata.shared
        if needed > device.shared_memory:
            raise RuntimeError(
                f"{launch.kernel.name} needs {needed} bytes of shared memory, and the GPU has {device.shared_memory}"
            )


def _stand_in(argument: Any) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    if isinstance(argument, Descriptor):
        memory = torch.empty(argument.block, dtype=argument.buffer.dtype, device="cpu")
        return TensorDescriptor.from_tensor(memory, list(argument.block))
    return torch.empty(0, dtype=argument.dtype, device="cpu") if isinstance(argument, Buffer) else 16
