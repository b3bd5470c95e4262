"""Adds nodes to a Dynamo graph."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import fx

from fusion_backend._torch import context, fake_tensors
from fusion_backend._torch.modes import Modes
from fusion_backend.matching.trace import run


class Inserter(fx.proxy.GraphAppendingTracer):
    """Puts calls and their examples just `before` one node. They run in `modes`, as if on the line of `like`."""

    def __init__(self, before: fx.Node, like: fx.Node, fakes: Collection[Any], modes: Modes) -> None:
        super().__init__(before.graph)
        self._before, self._like, self._fakes, self.modes = before, like, fakes, modes
        self.created: list[fx.Node] = []

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None, type_expr: Any = None
    ) -> fx.Node:
        node = self.insert(kind, target, args, kwargs, name)
        with fake_tensors.faking(self._fakes, self.modes):
            node.meta["example_value"] = run(node)
        return node

    def insert(self, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> fx.Node:
        """A node that has no example yet."""
        with self.graph.inserting_before(self._before):
            self.created.append(node := self.graph.create_node(kind, target, tuple(args), dict(kwargs), name))
        context.inherit(node, self._like)
        return node

    def undo(self) -> None:
        for node in reversed(self.created):
            self.graph.erase_node(node)
