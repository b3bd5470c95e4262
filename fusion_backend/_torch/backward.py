"""Compiles a backward graph, which happens long after the backend has returned, and retreats if that fails."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.pattern_matcher import CallFunctionVarArgs
from torch._inductor.virtualized import V

from fusion_backend._torch import eager, fx_nodes
from fusion_backend.codegen.op import CUSTOM_OPS, TemplateOp, lookup
from fusion_backend.scoped import setting

_on_retreat: contextvars.ContextVar[Callable[[Exception], None] | None]
_on_retreat = contextvars.ContextVar("on_retreat", default=None)


def retreating(tell: Callable[[Exception], None] | None) -> contextlib.AbstractContextManager[None]:
    """A graph compiled inside gets PyTorch code for the ops of a backward pass that fails. `tell` hears of it."""
    return setting(_on_retreat, tell)


def inner_compiler() -> Callable[..., Any]:
    """For `compile_fx`."""
    if (tell := _on_retreat.get()) is None:
        return compile_fx_inner

    def compile_inner(gm: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        if not (settings.get("is_backward") and _replaceable(gm)):
            return compile_fx_inner(gm, inputs, **settings)
        untouched = fx_nodes.copied(gm)
        try:
            return compile_fx_inner(gm, inputs, **settings)
        except Exception as error:
            with V.set_fake_mode(detect_fake_mode(inputs)):
                for node in _replaceable(untouched):
                    _replace(node)
            compiled = compile_fx_inner(untouched, inputs, **settings)
            tell(error)
            return compiled

    return compile_inner


def _replaceable(gm: fx.GraphModule) -> list[fx.Node]:
    return [
        node
        for module in gm.modules()
        if isinstance(module, fx.GraphModule)
        for node in module.graph.nodes
        if node.target in CUSTOM_OPS.values()
        and type(lookup(str(node.args[2]))).reference is not TemplateOp.reference
    ]


def _replace(node: fx.Node) -> None:
    op = lookup(str(node.args[2]))

    def reference(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        with eager.without_autocast(tensors[0].device):
            return [result.contiguous() for result in op.reference(*tensors)]

    if len(op.outputs) == 1:  # Inductor puts a lone result in the call's own place.
        for element in list(node.users):
            element.replace_all_uses_with(node)
            node.graph.erase_node(element)
        node.meta["val"] = node.meta["val"][0]
    match: Any = CallFunctionVarArgs(node.target).match(node)  # type: ignore[arg-type]
    match.replace_by_example(reference, node.args[0])
    match.graph.owning_module.recompile()
