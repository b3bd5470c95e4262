"""Runs Inductor's real generated module, with our kernels inlined as on a GPU, on CPU tensors."""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import tensor_is_aligned

from fusion_backend._torch import asserts, inductor
from fusion_backend._triton import interpreter
from fusion_backend.codegen import runtime
from fusion_backend.codegen.plan import Kernel


@contextlib.contextmanager
def inlining() -> Iterator[list[str]]:
    """Yields a list that receives the source of each module that Inductor generates."""
    import triton
    from triton.backends.compiler import GPUTarget

    stub = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_benchmarker=lambda: None,
    )
    modules: list[str] = []
    write_descriptor = PythonWrapperCodegen.generate_tma_descriptor

    def with_import(wrapper: Any, descriptor: Any) -> None:  # A module for the CPU may not import Triton.
        wrapper.add_import_once("import triton")
        write_descriptor(wrapper, descriptor)

    recompute = SchedulerNode.recompute_size_and_body

    def keeping_order(node: Any, *args: Any, **kwargs: Any) -> None:
        """The C++ backend would forget that a loop reads what a launch writes, and might run the loop first."""
        recompute(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    with (
        mock.patch.object(SchedulerNode, "recompute_size_and_body", keeping_order),
        torch._inductor.config.patch(force_disable_caches=True, compile_threads=1),
        mock.patch.object(inductor, "INLINE_ON", ("cpu", "cuda")),
        mock.patch("torch._inductor.graph.should_assume_input_aligned", tensor_is_aligned),
        mock.patch.object(type(triton.runtime.driver), "active", stub),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="interpreter"),
        mock.patch("torch.utils._triton.has_triton_tensor_descriptor_host_tma", return_value=True),
        mock.patch.object(AsyncCompile, "triton", lambda self, name, source, **_: _Launcher(name, source)),
        mock.patch.object(GraphLowering, "save_output_code", modules.append),
        mock.patch.object(PythonWrapperCodegen, "generate_tma_descriptor", with_import),
    ):
        yield modules


class _Launcher:
    def __init__(self, name: str, source: str) -> None:
        self._asserts = asserts.are_enabled()
        imports = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
        self._kernel = Kernel(name, imports + source[re.search(r"^@triton.jit", source, re.M).start() :])  # type: ignore[union-attr]

    def run(self, *arguments: Any, stream: Any = None) -> None:
        grid = tuple(arguments[-3:])
        if all(grid):
            interpreter.run(runtime.load(self._kernel.serial), grid, arguments[:-3], self._asserts)
