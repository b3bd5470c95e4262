"""What the `with` blocks around a node say about it: its stream, memory pool, memory budget and source line."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from fusion_backend._torch import fx_nodes

_INHERITED = ("stack_trace", "nn_module_stack", "custom")  # Streams, pools and budgets are in the last.
_SYNCHRONISING = {
    "wait_stream", "wait_event", "record_event", "synchronize", "synchronize_stream", "synchronize_event",
    "synchronize_device",
}  # fmt: skip


def inherit(new: fx.Node, old: fx.Node) -> None:
    """Makes `new` run as if it stood on `old`'s line."""
    new.meta.update({key: old.meta[key] for key in _INHERITED if key in old.meta})
    if "custom" in new.meta:  # Later passes write to it.
        new.meta["custom"] = dict(new.meta["custom"])


@dataclass(frozen=True)
class Place:
    """Where a node's work is queued. Work may move only between nodes of one place."""

    stream: int | None
    memory_pool: int | None
    synchronisations: int  # how many come before it in the graph


def places(nodes: Iterable[fx.Node]) -> dict[fx.Node, Place]:
    found, count = {}, 0
    for node in nodes:
        custom = node.meta.get("custom", {})
        found[node] = Place(custom.get("stream"), custom.get("mempool"), count)
        count += _synchronises(node)
    return found


def share_a_place(a: fx.Node, b: fx.Node) -> bool:
    found = places(a.graph.nodes)
    return found[a] == found[b]


def _synchronises(node: fx.Node) -> bool:
    if node.op == "call_method" and isinstance(fx_nodes.example(node.all_input_nodes[0]), torch.Event):
        return True
    return fx_nodes.target_name(node) in _SYNCHRONISING
