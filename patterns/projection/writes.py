"""Writes of a few positions to a cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import fx_nodes
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching.assignments import assign
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.lifting.array import replaced
from fusion_backend.matching.lifting.rules.views import lookup
from fusion_backend.matching.trace import may_overlap_itself


@dataclass(frozen=True)
class CacheWrite:
    """`call` puts `source` in `cache`, at `positions` along `dim`."""

    call: Value
    cache: Value
    dim: int
    positions: Value
    source: Value
    wraps: bool  # whether a negative position counts from the end

    @staticmethod
    def of(graph: Graph, node: fx.Node) -> CacheWrite | None:
        """For `cache.index_copy_(dim, positions, source)` and `cache[:, :, positions] = source`."""
        if not graph.trace.writes(node) or graph.trace.is_pure(node) or not (found := _arguments(node)):
            return None
        dim, *tensors = found
        if not isinstance(dim, int) or not all(
            isinstance(own, fx.Node) and graph.values([own]) for own in tensors
        ):
            return None
        cache, positions, source = (graph.value(own, node) for own in tensors)
        if len(positions.shape) != 1 or positions.dtype not in (torch.int32, torch.int64) or not cache.shape:
            return None
        dim %= len(cache.shape)
        is_whole = source.shape == tuple(replaced(cache.shape, dim, *positions.shape))
        is_plain = not (cache.fake.requires_grad or may_overlap_itself(cache.fake))
        if not (is_whole and is_plain) or {cache.fake.device, positions.fake.device} != {source.fake.device}:
            return None
        return CacheWrite(graph.value(node), cache, dim, positions, source, wraps=node.target is assign)

    @property
    def element(self) -> Term:
        """Where the element of `source` at its axes goes."""
        axes = self.source.axes
        position = tm.cast(self.positions[axes[self.dim]], torch.int64)
        return self.cache[
            tuple(replaced(axes, self.dim, lookup(position, self.cache.shape[self.dim], self.wraps)))
        ]

    def may_move_to(self, at: Value) -> bool:
        """Whether nothing reads the data that the call overwrites. A fused region may repeat such a read later."""
        trace, aliases = at.graph.trace, at.graph.trace.aliases(self.cache.node)
        users = (user for alias in aliases for user in alias.users if user in trace.position)
        earlier = (user for user in users if trace.position[user] < self.call.position)
        readers = (user for user in earlier if trace.version(self.cache.node, user) == self.cache.version)
        is_unseen = all(
            fx_nodes.is_shape_query(u) or (trace.is_view(u) and trace.is_pure(u)) for u in readers
        )
        # A view that is made later is made again, and a copy would take the write in its place.
        is_there = any(trace.position[alias] < at.position for alias in aliases)
        return is_unseen and is_there and self.cache.is_available(at)


def _arguments(node: fx.Node) -> tuple[Any, ...] | None:
    """The dimension, the cache, the positions and the source."""
    if node.op == "call_method" and node.target == "index_copy_":
        given = dict(zip(("self", "dim", "index", "source"), node.args, strict=False)) | dict(node.kwargs)
        return given.get("dim"), given["self"], given.get("index"), given.get("source")
    if node.target is not assign:
        return None
    cache, index, source = node.args
    parts = list(index) if isinstance(index, tuple) else [index]
    chosen = [at for at, part in enumerate(parts) if part is not ... and part != slice(None)]
    if len(chosen) != 1:
        return None
    [at] = chosen
    return at - len(parts) if ... in parts[:at] else at, cache, parts[at], source
