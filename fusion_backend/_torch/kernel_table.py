"""Lets Inductor find our kernels by number, as it finds a user's Triton kernels.

They stay out of PyTorch's own table. `aot_compile` saves all of that by import path, and ours have none.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

from torch._higher_order_ops import triton_kernel_wrap
from torch._higher_order_ops.triton_kernel_wrap import generate_ttir, kernel_side_table
from torch._inductor.ir import TensorBox
from torch._inductor.virtualized import V

from fusion_backend._torch import patching
from fusion_backend.codegen import runtime
from fusion_backend.codegen.plan import Kernel

_ours: dict[int, Any] = {}
_numbers = itertools.count(-1, -1)  # PyTorch counts upwards from 0.


@functools.cache
def number(kernel: Kernel) -> int:
    """Inductor takes warps and stages only from an autotuner; with one choice it measures nothing."""
    import triton

    choice = triton.Config({}, num_warps=kernel.num_warps, num_stages=kernel.num_stages)
    own = next(_numbers)
    _ours[own] = triton.autotune([choice], key=[])(runtime.load(kernel))
    return own


def _get_kernel(idx: int) -> Any:
    return _ours[idx] if idx in _ours else type(kernel_side_table).get_kernel(kernel_side_table, idx)


def _generate_ttir(kernel: Any, arguments: dict[str, Any], descriptors: Any) -> Any:
    """Inductor translates a kernel at each launch, to learn what it writes. A graph's layers can share that."""
    if not any(kernel is own or kernel is own.fn for own in _ours.values()):
        return generate_ttir(kernel, arguments, descriptors)
    kinds = [x.get_dtype() if isinstance(x, TensorBox) else x for x in arguments.values()]
    translations, key = vars(V.graph).setdefault("fusion_ttir", {}), (id(kernel), repr((kinds, descriptors)))
    if key not in translations:
        translations[key] = generate_ttir(kernel, arguments, descriptors)
    return translations[key]


patching.replace(kernel_side_table, "get_kernel", _get_kernel)
patching.replace(triton_kernel_wrap, "generate_ttir", _generate_ttir)
