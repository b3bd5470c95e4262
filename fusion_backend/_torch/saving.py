"""A graph pass that keeps what fused code saves for its backward pass out of the caller's reach.

Eager code may overwrite the result of `softmax(scores) @ v`, since its gradient does not need it. Ours does.
"""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from fusion_backend._torch import context, fake_tensors, fx_nodes, pytree
from fusion_backend.codegen.op import CUSTOM_OPS, lookup

_REPLACEMENT = (
    "fusion_replacement"  # among a node's annotations, which AOTAutograd passes on to its ATen calls
)


def mark_as_replacement(node: fx.Node) -> None:
    """A user's replacement may save a result that the code it replaces did not."""
    node.meta.setdefault("custom", {})[_REPLACEMENT] = True


def copy_returned_results(forward: fx.GraphModule) -> None:
    """Where a forward graph both returns and saves the memory of a fused result, it saves a copy instead."""
    counts: Any = TracingContext.get().fw_metadata
    returned = counts.num_mutated_inp_runtime_indices + counts.num_outputs + counts.num_intermediate_bases
    _copy_saved(forward, range(returned))


def _copy_saved(gm: fx.GraphModule, returned: Collection[int]) -> None:
    """The outputs of `gm` that are not at the positions `returned` are saved for the backward pass."""
    output = gm.graph.output_node()
    values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    results = [values[at] for at in returned]
    for region, used in _regions(gm, results).items():
        _copy_saved(region, used)
    exposed = _fused_storages(gm) & _storages(results)
    for at, saved in enumerate(values):
        if at not in returned and _storages([saved]) & exposed:
            with gm.graph.inserting_after(saved), saved.meta["val"].fake_mode:
                values[at] = gm.graph.call_function(torch.ops.aten.clone.default, (saved,))
                values[at].meta["val"] = saved.meta["val"].clone()
            context.inherit(values[at], saved)
    if exposed:
        output.args = (tuple(values),)
        gm.recompile()


def _regions(gm: fx.GraphModule, results: Collection[Any]) -> dict[fx.GraphModule, set[int]]:
    """Each `nested_compile_region` of `gm`, with the positions of the outputs that `gm` reads or returns."""
    regions = collections.defaultdict(set)
    for call in gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        [(region, _)] = fx_nodes.bodies(call)
        for item in call.users:
            if item in results or any(user.op != "output" for user in item.users):
                regions[region].add(item.args[1])
    return regions


def _fused_storages(gm: fx.GraphModule) -> set[int]:
    """The storages that fused code allocates, and that eager code might not have saved."""
    owners = {storage: node for node in reversed(gm.graph.nodes) for storage in _storages([node])}
    return {storage for storage, node in owners.items() if _may_save_more(node)}


def _may_save_more(node: fx.Node) -> bool:
    if node.target in CUSTOM_OPS.values() and not lookup(str(node.args[2])).saves_as_eager_does:
        return True
    return _REPLACEMENT in node.meta.get("custom", {})


def _storages(nodes: list[Any]) -> set[int]:
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes if isinstance(node, fx.Node)])
    return {fake_tensors.storage(value) for value in values if fake_tensors.is_fake(value)}
