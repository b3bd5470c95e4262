"""Keeps Triton's cache keys the same in every process, so that saved cache artifacts spare its compiles."""

from __future__ import annotations

import functools


@functools.cache
def settle() -> None:
    """Makes now the choice of `ptxas` that Inductor makes just before its first kernel.

    Where PyTorch ships its own, Inductor switches Triton to it. Triton's keys hold the version of whichever
    it saw first: its own in a process that lowers a graph, and PyTorch's in one that only loads it.
    """
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
    from triton.backends.nvidia.compiler import get_ptxas_version

    _set_triton_ptxas_path()
    get_ptxas_version.cache_clear()
