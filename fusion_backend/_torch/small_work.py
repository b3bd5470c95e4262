"""A graph pass for work so small that its launches are all that it costs, as in a decode step.

Inductor gives each counter a kernel, and calls a library for a rotary's angles and for a router's `topk`.
"""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import context

aten = torch.ops.aten

DEVICES: tuple[str, ...] = ("cuda",)
_MOST_PRODUCTS = 2**15
_MOST_ROWS, _MOST_CANDIDATES = 256, 512  # Inductor sorts no longer row in a kernel of its own.


def save_launches(gm: fx.GraphModule) -> None:
    """Rewrites an ATen graph in place."""
    graph = gm.graph
    _join_counters(graph)
    for node in [*graph.nodes]:
        if node.target in (aten.mm.default, aten.bmm.default):
            _multiply(node)
        elif node.target is aten.topk.default:
            _sort(node)
    gm.recompile()


def _join_counters(graph: fx.Graph) -> None:
    """A static cache has one in each layer. A graph ends with a `copy_` to each input that it updates."""
    groups: dict[Any, list[fx.Node]] = collections.defaultdict(list)
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if (step := _step(copy)) is not None:
            groups[step, copy.meta["val"].device, copy.meta["val"].dtype].append(copy)
    places = context.places(graph.nodes) if groups else {}
    for (step, *_), copies in groups.items():
        if len(copies) < 2 or len({places[copy] for copy in copies}) > 1:
            continue
        joined = _before(min(copies), aten._foreach_add.Scalar, [copy.args[0] for copy in copies], step)
        for at, copy in enumerate(copies):
            total = copy.all_input_nodes[1]
            copy.replace_input_with(total, _before(min(copies), operator.getitem, joined, at))
            if not total.users:
                graph.erase_node(total)


def _step(copy: fx.Node) -> int | None:
    """The constant that `copy` adds to an input of one integer, if it does."""
    counter, total = copy.args[:2]
    if not (isinstance(counter, fx.Node) and counter.op == "placeholder" and isinstance(total, fx.Node)):
        return None
    value = counter.meta["val"]
    is_counter = (
        value.dim() == 0 and value.dtype in (torch.int32, torch.int64) and value.device.type in DEVICES
    )
    adds = total.target is aten.add.Tensor and total.args[0] is counter and not total.kwargs
    return total.args[1] if is_counter and adds and type(total.args[1]) is int else None


def _multiply(node: fx.Node) -> None:
    """A product of matrices that sums over one index is pointwise."""
    depth = node.all_input_nodes[0].meta["val"].shape[-1]
    if isinstance(depth, int) and depth == 1 and _is_small(node.meta["val"], _MOST_PRODUCTS):
        _replace(node, _dense(node, _before(node, aten.mul.Tensor, *node.args)))


def _sort(node: fx.Node) -> None:
    """A stable sort also breaks ties as the GPU's `topk` does, for the earlier candidate."""
    source, count, dim, largest = (*node.args, *(-1, True)[len(node.args) - 2 :])[:4]
    value = node.all_input_nodes[0].meta["val"]
    if node.kwargs or not (
        isinstance(count, int) and value.dim() and _is_small(value, _MOST_ROWS * value.shape[dim])
    ):
        return
    if value.shape[dim] > _MOST_CANDIDATES:
        return
    ordered = _before(node, aten.sort.stable, source, stable=True, dim=dim, descending=largest)
    for result in [*node.users]:
        whole = _before(node, operator.getitem, ordered, result.args[1])
        _replace(result, _dense(node, _before(node, aten.slice.Tensor, whole, dim, 0, count)))
    node.graph.erase_node(node)


def _is_small(value: torch.Tensor, most: int) -> bool:
    """Only float32: Inductor may skip the rounding of a narrower operand, which a library's kernel sees."""
    is_static = all(isinstance(size, int) for size in value.shape)
    return (
        is_static
        and 0 < value.numel() <= most
        and value.dtype == torch.float32
        and value.device.type in DEVICES
    )


def _before(node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args, kwargs)
    new.meta["val"] = target(*fx.map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
    context.inherit(new, node)
    return new


def _dense(place: fx.Node, node: fx.Node) -> fx.Node:
    return _before(place, aten.clone.default, node, memory_format=torch.contiguous_format)


def _replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
