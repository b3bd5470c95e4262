"""Batch invariance: after the patterns have run, every call that still reduces gets an invariant kernel.

This is no search. Each node is replayed to see which ATen ops it calls. One that calls an op with a
substitute runs under `rerouting` from then on, so every spelling that reaches that op is covered.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import aten_calls, eager, fake_tensors, fx_nodes, pytree, symints, vmap
from fusion_backend._torch.fx_nodes import example
from fusion_backend._torch.modes import Modes, modes_by_node
from fusion_backend._torch.pytree import tree_flatten
from fusion_backend._torch.rerouting import rerouting
from fusion_backend.codegen.device import why_no_kernels
from fusion_backend.codegen.op import CUSTOM_OPS, lookup
from fusion_backend.lowerings.invariant.substitutes import SUBSTITUTES, needs_substitute, reroute
from fusion_backend.matching.copying import COPY
from fusion_backend.matching.driver import planned_kernels
from fusion_backend.matching.surgery import memory_order
from fusion_backend.matching.trace import Trace, run, source_of, tensors_of
from fusion_backend.options import Options
from fusion_backend.patterns.invariant.misses import objection
from fusion_backend.registry import GraphPass, register_graph_pass
from fusion_backend.report import Findings, ReportedMiss

NAME = "batch_invariant"

# What Inductor fuses follows the sizes, so a fused result must have the bits of an unfused one.
_SETTINGS = {
    "emulate_precision_casts": True,  # Round after each 16-bit op, and contract no product into an addition.
    "pattern_matcher": False,  # It drops pairs of casts and merges products, for some shapes only.
}
_DEFAULTS = {
    # So that gradients repeat: no reduction's tile is chosen by timing it, and `_torch/ordering.py` replaces atomics.
    "deterministic": True,
    # Joining a norm's two gradients guards on the number of tokens, so a trainer would compile again for other sizes.
    "triton.mix_order_reduction": False,
}
_INTERPRETER_SETTINGS = {"cpp.simdlen": 1}  # A CPU's vector `exp` differs from the scalar one.
# Inductor turns a division by a constant into a product, and a constant power into products and roots.
_SPECIALISED = {"div": "other", "pow": "exponent"}


def settings(given: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Inductor's configuration under the option."""
    for key, value in _SETTINGS.items():
        if given.get(key, value) != value:
            raise ValueError(f"fusion.batch_invariant needs Inductor's {key} to be {value}; drop that option")
    return {**_DEFAULTS, **(_INTERPRETER_SETTINGS if options.interpret else {}), **given, **_SETTINGS}


def warn(findings: Findings) -> None:
    for miss in findings.misses:
        if miss.pattern == NAME:
            warnings.warn(f"{miss.source}: not batch invariant: {miss.reason}", stacklevel=2)


def make_invariant(module: fx.GraphModule, options: Options, modes: Modes, list_kernels: bool) -> Findings:
    """Rewrites `module` in place, with one miss for each op and line that stays as it is."""
    findings, rerouted = Findings(), []
    fakes = [tensor for node in module.graph.nodes for tensor in tensors_of(node)]
    modes_at = modes_by_node(module.graph, modes)
    for node, own in modes_at.items():
        for body, flows in fx_nodes.bodies(node):
            findings.add(make_invariant(body, options, Modes(own.grad and flows, own.autocast), list_kernels))
        reasons, reduces = _study(node, fakes, own, options)
        findings.misses += [ReportedMiss(NAME, source_of(node), reason) for reason in reasons]
        rerouted += [node] * reduces
    for node in rerouted:
        _reroute(node)
        if list_kernels:
            findings.add(Findings(kernels=planned_kernels(node, Modes(False, modes_at[node].autocast))))
    module.recompile()
    findings.misses = list(dict.fromkeys(findings.misses))
    return findings


def _study(node: fx.Node, fakes: Sequence[Any], modes: Modes, options: Options) -> tuple[list[str], bool]:
    """Why `node` cannot be made invariant, and whether it is to be rerouted."""
    name = fx_nodes.target_name(node)
    touched = pytree.tree_leaves([example(n) for n in (*node.all_input_nodes, node)])
    tensors = [value for value in touched if isinstance(value, torch.Tensor)]
    if not (node.op.startswith("call") and tensors) or fx_nodes.bodies(node) or _computes_nothing(node):
        return [], False
    if node.target in CUSTOM_OPS.values():
        if (op := lookup(str(node.args[2])).as_batch_invariant()) is None:
            advice = "Give it an `as_batch_invariant` method, or disable its pattern."
            return [f"{name} is a template op whose order of summation is unknown. {advice}"], False
        node.update_arg(2, op.key)
        return [], False
    if not all(map(fake_tensors.is_fake, tensors)):
        if _is_exact_under_vmap(node, tensors, modes):
            return [], False
        return [f"{name} takes a tensor subclass, or runs under torch.func. Pass plain tensors."], False
    try:
        recording = aten_calls.record(lambda: run(node), fakes, modes, SUBSTITUTES)
    except Exception:  # A higher-order op, say.
        return [
            f"{name or node.name} runs code whose order of summation is unknown. Write it in plain PyTorch."
        ], False
    for call in recording.calls:
        number = call.arguments.get(_SPECIALISED.get(call.name.removesuffix("_"), ""))
        if isinstance(number, torch.SymInt | torch.SymFloat) and eager.hint(number) is not None:
            symints.guard_value(number)
    reasons = [reason for call in recording.calls if (reason := objection(call))]
    reducing = [call for call in recording.calls if needs_substitute(call.name, call.arguments)]
    if any(map(objection, reducing)) or not reducing:
        return reasons, False
    name, device = reducing[0].name, pytree.tree_leaves(reducing[0].result)[0].device
    if not fx_nodes.is_pytorch_call(node):
        return [*reasons, f"{name} is inside a function that Dynamo does not trace. Let it be traced."], False
    if why_no_kernels(device, options.interpret):
        return [*reasons, f"{name} runs on the {device.type} device. Move its tensors to a CUDA GPU."], False
    return reasons, True


def _is_exact_under_vmap(node: fx.Node, tensors: Sequence[torch.Tensor], modes: Modes) -> bool:
    """Whether `node` needs no invariant kernel for one of `vmap`'s samples. It then needs none for them all."""
    plain = [*map(vmap.unwrapped, tensors)]
    if not all(map(fake_tensors.is_fake, plain)):
        return False
    if vmap.is_boundary(node) or node.target is operator.getitem:
        return True
    if not fx_nodes.is_pytorch_call(node):
        return False

    def for_one_sample() -> Any:
        arguments = fx.map_arg((node.args, node.kwargs), lambda n: vmap.one_sample(example(n)))
        return fx_nodes.call_node(node, *arguments)

    try:
        calls = aten_calls.record(for_one_sample, plain, modes, SUBSTITUTES).calls
    except Exception:  # It needs a tensor's data, say.
        return False
    return not any(objection(call) or needs_substitute(call.name, call.arguments) for call in calls)


def _computes_nothing(node: fx.Node) -> bool:
    bookkeeping = ("item", "tolist", "register_hook", "retain_grad", "requires_grad_", "detach_")
    moves = Trace.is_element(node) or node.target is COPY
    return fx_nodes.is_shape_query(node) or moves or fx_nodes.target_name(node) in bookkeeping


def _reroute(node: fx.Node) -> None:
    """Makes `node` run under `rerouting`, and give its new tensors the strides that later views rely on."""
    original = fx.Graph().create_node(node.op, node.target)  # `node` is about to call something else.
    inputs = {fake_tensors.storage(tensor) for arg in node.all_input_nodes for tensor in tensors_of(arg)}
    orders = [
        memory_order(value)
        if fake_tensors.is_fake(value) and fake_tensors.storage(value) not in inputs
        else None
        for value in pytree.tree_leaves(example(node))
    ]

    def invariant(*args: Any, **kwargs: Any) -> Any:
        with rerouting(reroute):
            result = fx_nodes.call_node(original, args, kwargs)
        values, structure = tree_flatten(result)
        return structure.unflatten([_laid_out(*pair) for pair in zip(values, orders, strict=True)])

    node.op, node.target = "call_function", invariant


def _laid_out(value: Any, order: list[int] | None) -> Any:
    if order is None or value.permute(order).is_contiguous():
        return value
    return value.permute(order).contiguous().permute([order.index(dim) for dim in sorted(order)])


register_graph_pass(GraphPass(lambda options: options.batch_invariant, settings, make_invariant, warn))
