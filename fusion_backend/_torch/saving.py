"""A graph pass that keeps what an op saves for its backward pass out of the caller's reach.

Eager code may overwrite the result of `softmax(scores) @ v`, since its gradient does not need it. Ours does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fusion_backend._torch import context, dynamo
from fusion_backend.codegen.op import CUSTOM_OPS, lookup


def copy_returned_results(gm: fx.GraphModule) -> None:
    """Where a forward graph both returns and saves the memory of an op's result, it saves a copy instead."""
    output = gm.graph.output_node()
    values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    returned = output.meta.get("user_visible_output_idxs", range(len(values)))
    calls = (node for node in gm.graph.nodes if node.target in CUSTOM_OPS.values())
    ours = _storages([call for call in calls if not lookup(str(call.args[2])).saves_as_eager_does])
    exposed = ours & _storages([values[at] for at in returned])
    for at, saved in enumerate(values):
        if at not in returned and _storages([saved]) & exposed:
            with gm.graph.inserting_after(saved), saved.meta["val"].fake_mode:
                values[at] = gm.graph.call_function(torch.ops.aten.clone.default, (saved,))
                values[at].meta["val"] = saved.meta["val"].clone()
            context.inherit(values[at], saved)
    if exposed:
        output.args = (tuple(values),)
        gm.recompile()


def _storages(nodes: list[Any]) -> set[int]:
    values = dynamo.leaves([node.meta.get("val") for node in nodes if isinstance(node, fx.Node)])
    return {dynamo.storage(value) for value in values if dynamo.is_fake(value)}
