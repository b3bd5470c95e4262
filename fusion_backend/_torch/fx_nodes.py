"""Reads the nodes of a Dynamo graph: what they call, their examples and their subgraphs."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch import fx

# Higher-order ops whose bodies are ordinary code, and whether gradients flow in there.
_BODIES = {
    "tag_activation_checkpoint": True,
    "invoke_subgraph": True,
    "cond": True,
    "while_loop": True,
    "wrap": True,
    "autograd_function_apply": False,
}

SHAPE_QUERIES = {
    "size", "numel", "dim", "stride", "sym_size", "sym_numel", "sym_stride", "shape", "storage_offset",
}  # fmt: skip


def target_name(node: fx.Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def op_name(target: Any) -> str:
    """Such as `aten::mm`; empty for a target that is no op."""
    return getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", "")


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def example_or_body(node: fx.Node) -> Any:
    """As `example`, but a subgraph has none and stands for itself."""
    is_body = node.op == "get_attr" and example(node) is None
    return operator.attrgetter(str(node.target))(node.graph.owning_module) if is_body else example(node)


def is_shape_query(node: fx.Node) -> bool:
    return (node.args[1] if target_name(node) == "getattr" else target_name(node)) in SHAPE_QUERIES


def is_pytorch_call(node: fx.Node) -> bool:
    """Whether the ATen calls under `node` tell all it does. A user's function may hide a custom gradient."""
    if node.op == "call_method" or isinstance(
        node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket
    ):
        return True
    if node.op != "call_function" or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    module = getattr(node.target, "__module__", None) or ""
    return (
        isinstance(node.target, types.MethodDescriptorType | types.WrapperDescriptorType)
        or type(node.target).__name__ in ("numpy_to_tensor_wrapper", "numpy_operator_wrapper")
        or module
        in ("torch", "_operator", "builtins", "torch.functional", "torch.nn.functional", "torch._tensor")
        or module in ("torch._C._nn", "torch._C._linalg", "torch._C._special")
    )


def call_node(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def mark_as_body(module: fx.GraphModule) -> None:
    """Notes that `module` is a subgraph, as of a checkpoint or a `cond`."""
    module.meta["fusion_is_body"] = True


def is_in_a_body(node: fx.Node) -> bool:
    return "fusion_is_body" in getattr(node.graph.owning_module, "meta", ())


def mark_as_reader(node: fx.Node) -> None:
    """Vouches that a call which cannot be replayed writes to none of its arguments."""
    node.meta["fusion_only_reads"] = True


def is_reader(node: fx.Node) -> bool:
    return node.meta.get("fusion_only_reads", False)


def bodies(node: fx.Node) -> list[tuple[fx.GraphModule, bool]]:
    """The subgraphs that `node` runs, each with whether gradients flow in it."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator) or node.target.name() not in _BODIES:
        return []
    attributes = [
        operator.attrgetter(str(a.target))(node.graph.owning_module)
        for a in node.all_input_nodes
        if a.op == "get_attr"
    ]
    return [(body, _BODIES[node.target.name()]) for body in attributes if isinstance(body, fx.GraphModule)]


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """A copy with graphs of its own, that shares the tensors."""
    graph = fx.Graph()
    twins: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, twins)).meta.update(module.graph.output_node().meta)
    copy = fx.GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copied(child))
    copy.meta.update(module.meta)
    for old, new in [(module, copy), *twins.items()]:  # Dynamo hangs notes for AOTAutograd on both.
        vars(new).update({name: note for name, note in vars(old).items() if name not in vars(new)})
    return copy
