"""Compiles a kernel for any GPU without launching it, and reads what the binary uses."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type


def build(function: Any, arguments: Sequence[Any], capability: int, **options: int) -> Any:
    """The `triton.jit` function compiled, and specialised on `arguments` as a launch would."""
    signature = {name: mangle_type(value) for name, value in zip(function.arg_names, arguments, strict=True)}
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, value in enumerate(arguments)
        if not signature[function.arg_names[at]].startswith("tensordesc")
        and not function.params[at].do_not_specialize
        and (value.data_ptr() if isinstance(value, torch.Tensor) else value) % 16 == 0
    }
    source = ASTSource(function, signature, attrs=aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def registers_and_spill(compiled: Any) -> tuple[int, int]:
    """For each thread; the spill in bytes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.findall(r"REG:(\d+)", usage)[0]), int(re.findall(r"STACK:(\d+)", usage)[0])
