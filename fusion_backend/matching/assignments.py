"""Lets searches see `x[index] = value`, which returns nothing, as an in-place op that returns `x`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from fusion_backend._torch.fake_tensors import is_fake
from fusion_backend._torch.fx_nodes import example


def assign(target: Tensor, index: Any, value: Any) -> Tensor:
    target[index] = value
    return target


@contextlib.contextmanager
def returning_their_targets(graph: fx.Graph) -> Iterator[None]:
    """Afterwards the assignments that are left are as Dynamo wrote them, which PyTorch's caches need."""
    for node in graph.find_nodes(op="call_function", target=operator.setitem):
        if isinstance(target := node.args[0], fx.Node) and is_fake(example(target)):
            node.target, node.meta["example_value"] = assign, example(target)
    try:
        yield
    finally:
        for node in [node for node in graph.nodes if node.target is assign]:
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.target = operator.setitem
            del node.meta["example_value"]
