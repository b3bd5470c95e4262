"""Hands a graph to Inductor, and lowers template ops to kernels inside Inductor's own code."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch._inductor import config, ir, lowering
from torch._inductor.compile_fx import compile_fx
from torch._inductor.virtualized import V
from torch.utils._sympy import functions as symbolic

from fusion_backend._torch import (
    accumulate,
    alignment,
    backward,
    cache_keys,
    empty_grids,
    in_place,
    kernel_table,
    ordering,
    patching,
    saving,
    small_work,
    tiling,
)
from fusion_backend.codegen import op as template_op
from fusion_backend.codegen.device import describe
from fusion_backend.codegen.plan import Buffer, Descriptor, Kernel, Launch
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr

INLINE_ON: tuple[str, ...] = ("cuda",)  # Elsewhere the op is called, and interprets its kernels.

_FUNCTIONS = {
    ix.Quotient: symbolic.FloorDiv,
    ix.Remainder: symbolic.PythonMod,
    ix.Least: symbolic.Min,
    ix.Greatest: symbolic.Max,
}


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's configuration for a mode or its own options, checked as `backend="inductor"` does."""
    parameters = inspect.signature(torch._TorchCompileInductorWrapper).parameters
    arguments = dict.fromkeys(parameters) | {"mode": mode, "options": dict(options)}
    return torch._TorchCompileInductorWrapper(**arguments).config


def compile_graph(
    gm: torch.fx.GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any]
) -> Callable[..., Any]:
    for op in template_op.CUSTOM_OPS.values():
        _register(op)
    _register_updating()
    tiling.count_reads_of_results()
    compile_aten = backward.inner_compiler()
    is_ordered = bool(patches.get("deterministic"))
    marked = functools.partial(cache_keys.marked, is_ordered=is_ordered)

    @marked()  # A backward graph is compiled after this function has returned.
    def compile_inner(aten: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        accumulate.fold_additions(aten)
        if kwargs.get("is_inference"):
            small_work.save_launches(aten)
        if not (kwargs.get("is_backward") or kwargs.get("is_inference")):
            saving.copy_returned_results(aten)
        if is_ordered:
            ordering.order_additions(aten)
        return compile_aten(aten, *args, **kwargs)

    with marked():
        return compile_fx(gm, inputs, inner_compile=compile_inner, config_patches=dict(patches))  # type: ignore[return-value]


def savable(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled` in the form that `aot_compile` asks of a backend, if that is the caller."""
    is_ahead_of_time = torch._functorch.config.force_autograd_cache and hasattr(compiled, "serialize")
    return BundledAOTAutogradSerializableCallable(compiled) if is_ahead_of_time else compiled


@functools.cache
def _register(custom_op: Any) -> None:
    def lower(tensors: list[Any], sizes: list[Any], key: str) -> Any:
        if _may_inline(op := template_op.lookup(key), tensors, sizes):
            stored = [_in_memory(tensor) for tensor in tensors]
            overwrite = in_place.find(op, stored)
            op = overwrite.op if overwrite else op
            launches, symbols = _planned(op, stored, sizes)
            # The C++ wrapper cannot build a descriptor of a view, nor split a block that is too large for one copy.
            if not (V.graph.cpp_wrapper and any(launch.descriptors for launch in launches)):
                aligned = [*map(alignment.ensured, stored)]
                results = _inline(op, aligned, launches, symbols)
                return overwrite.finish(stored, aligned, results) if overwrite else results
        is_sole = V.graph.cpp_wrapper and len(V.graph.current_node.meta["val"]) == 1
        target = custom_op if config.assert_indirect_indexing else template_op.UNCHECKED
        call = lowering.fallback_handler(
            template_op.SOLE_RESULT if is_sole else target, add_to_fallback_set=False
        )
        return [call(tensors, sizes, key)] if is_sole else call(tensors, sizes, key)

    lowering.register_lowering(custom_op, type_promotion_kind=None)(lower)
    lowering.add_layout_constraint(custom_op, lowering.constrain_to_fx_strides)


@functools.cache
def _register_updating() -> None:
    def lower(tensors: list[Any], sizes: list[Any], key: str, targets: list[Any]) -> None:
        if not _may_inline(op := template_op.lookup(key), tensors, sizes):
            lowering.fallback_handler(template_op.UPDATING, add_to_fallback_set=False)(
                tensors, sizes, key, targets
            )
            return
        stored, written = [*map(_in_memory, tensors)], [*map(_in_memory, targets)]
        launches, symbols = _planned(op, stored + written[: len(op.updated)], sizes)
        # A cache is as aligned as Inductor's own write would take it to be. A copy of it would lose the write.
        _inline(op, [*map(alignment.ensured, stored), *written], launches, symbols)

    lowering.register_lowering(template_op.UPDATING, type_promotion_kind=None)(lower)
    lowering.add_layout_constraint(template_op.UPDATING, lowering.constrain_to_fx_strides)


def _may_inline(op: template_op.TemplateOp, tensors: list[Any], sizes: list[Any]) -> bool:
    """A lowering stays registered, so plain Inductor meets it too."""
    is_ours = cache_keys.is_marked() and tensors[0].get_device().type in INLINE_ON
    return is_ours and op.has_plan and not config.fx_wrapper and all(map(_can_be_passed, sizes))


def _can_be_passed(number: Any) -> bool:
    """Inductor passes a kernel's integer as an int32 unless it is too large, and so fails if it is too small."""
    return V.graph.sizevars.guard_or_true(sympy.Ge(number, torch.iinfo(torch.int32).min))


def _planned(
    op: template_op.TemplateOp, tensors: list[Any], sizes: list[Any]
) -> tuple[Sequence[Launch], dict[Expr, Any]]:
    simplify = V.graph.sizevars.simplify
    geometry = [([*map(simplify, t.get_size())], [*map(simplify, t.get_stride())]) for t in tensors]
    device = describe(tensors[0].get_device())
    return template_op.specialise(op, geometry, sizes, device, [*map(alignment.start, tensors)])


def _inline(
    op: template_op.TemplateOp, tensors: list[Any], launches: Sequence[Launch], symbols: Mapping[Expr, Any]
) -> list[Any]:
    """`tensors` has the inputs, and may go on with room for the outputs."""
    device = tensors[0].get_device()

    def value(expr: Expr) -> Any:
        if expr.is_Atom:
            return sympy.sympify(symbols.get(expr, expr))
        return _FUNCTIONS.get(expr.func, expr.func)(*map(value, expr.args))

    def number(expr: Expr) -> Any:
        return int(result) if (result := value(expr)).is_Integer else result

    memory = {buffer.name: tensor for buffer, tensor in zip([*op.inputs, *op.outputs], tensors, strict=False)}

    def tensor(buffer: Buffer) -> Any:
        if buffer.name not in memory:
            shape = [*map(value, buffer.shape)]
            memory[buffer.name] = lowering.empty_strided(
                shape, ix.dense_strides(shape), dtype=buffer.dtype, device=device
            )
        return memory[buffer.name]

    def argument(ours: Any) -> Any:
        if isinstance(ours, Descriptor):
            return _viewed(tensor(ours.buffer), [*map(value, ours.shape)], [*map(value, ours.strides)])
        return tensor(ours) if isinstance(ours, Buffer) else number(ours)

    call = lowering.lowerings[triton_kernel_wrapper_mutation]
    for launch in launches:
        grid = (*map(number, launch.grid), 1, 1)[:3]
        if 0 not in grid:
            call(
                kernel_idx=kernel_table.number(launch.kernel.analysable),
                constant_args_idx=kernel_side_table.add_constant_args({}),
                grid=[grid],
                tma_descriptor_metadata={
                    name: ("stable", (d.block,)) for name, d in launch.descriptors.items()
                },
                kwargs={name: argument(a) for name, a in launch.arguments},
            )
            if launch.kernel != launch.kernel.analysable:
                _let_overlap(V.graph.operations[-1], launch.kernel)
            if launch.kernel.asserts:  # Inductor would drop a kernel that writes nothing.
                vars(V.graph.operations[-1])["has_side_effects"] = lambda: True
            empty_grids.skip_if_empty(V.graph.operations[-1], math.prod(grid))
    return [tensor(buffer) for buffer in op.outputs]


def _let_overlap(node: Any, kernel: Kernel) -> None:
    """Gives a lowered launch the kernel's overlapping form.

    Inductor has by now read its analysable form; it would take the inline assembly in this one for a write to
    every argument. It passes no launch attribute for a user's kernel, so that goes into the definition's text.
    """
    assert isinstance(node, ir.UserDefinedTritonKernel)
    patching.replace(node, "kernel_idx", kernel_table.number(kernel))
    generate = node.codegen

    def codegen(wrapper: Any) -> None:
        def define(name: str, text: str, *args: Any, **kwargs: Any) -> None:
            text = patching.replace_text(text, "triton_meta={", "triton_meta={'launch_pdl': True, ")
            type(wrapper).define_kernel(wrapper, name, text, *args, **kwargs)

        with mock.patch.object(wrapper, "define_kernel", define):
            generate(wrapper)

    if kernel.starts_early:
        patching.replace(node, "codegen", codegen)


def _in_memory(tensor: Any) -> Any:
    """`tensor` as a buffer, or a view of one, whose strides Inductor can no longer change."""
    stored = ir.ExternKernel.realize_input(tensor)
    if ir.is_storage_and_layout(stored):
        ir.as_storage_and_layout(stored, freeze=True)
    return stored if isinstance(stored, ir.TensorBox) else ir.TensorBox(stored)


def _viewed(tensor: Any, shape: list[Any], strides: list[Any]) -> Any:
    """Another view that begins where `tensor` does."""
    storage, layout = ir.as_storage_and_layout(tensor, freeze=True)
    view = ir.FixedLayout(layout.device, layout.dtype, shape, strides, layout.offset)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=view))
