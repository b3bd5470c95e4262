"""Lets attention read keys and values that several heads share where they lie, without the repeated copy."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import fx

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.matching import algebra
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Unfusable

_OPERANDS = ("query", "key", "value")


def is_attention(node: fx.Node) -> bool:
    return node.target is F.scaled_dot_product_attention


def share_heads(graph: Graph, node: fx.Node) -> None:
    """Turns `sdpa(q, repeated(k), repeated(v))` into `sdpa(q, k, v, enable_gqa=True)`. The bits stay."""
    named: dict[str, Any] = {**dict(zip(_OPERANDS, node.args, strict=False)), **node.kwargs}
    query, *cache = (graph.value(named[name], node) for name in _OPERANDS)
    if any(len(value.shape) < 3 or value.shape[-3] != query.shape[-3] for value in (query, *cache)):
        return
    key, value = map(_unrepeated, cache)
    if key is None or value is None or key[1][-3] != value[1][-3]:
        return
    builder = Builder(graph.value(node))
    try:
        named |= {"key": builder.tensor(*key).node, "value": builder.tensor(*value).node, "enable_gqa": True}
    except Unfusable:  # What was repeated has been overwritten since.
        return
    node.args, node.kwargs = (*map(named.pop, _OPERANDS), *node.args[3:]), named


def _unrepeated(value: Value) -> tuple[tm.Term, list[Any]] | None:
    """An element of the tensor whose heads `value` repeats, each several times in a row, and its axes."""
    head = value.axes[-3]
    element = algebra.peel(value[value.axes], through=lambda cast: False)
    if head == 0 or element.op != "read" or element.args:
        return None
    group = head.size
    if head in element.free:
        found = {q for index in element.indices for q in index.atoms(ix.Quotient) if q.args[0] == head}
        if len(found) != 1 or any(
            i.xreplace(dict.fromkeys(found, ix.ZERO)).has(head) for i in element.indices
        ):
            return None
        group = found.pop().args[1]
    if (count := ix.exact_quotient(head.size, group)) is None:
        return None
    shared = ix.ZERO if count == 1 else Axis("shared", count)
    return tm.substitute(element, {head: shared * group}), [*value.axes[:-3], shared, *value.axes[-2:]]
