"""Reads the calls that have no form in index notation: sorts, counts, scatters and grouped products."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import pytree
from fusion_backend._torch.fx_nodes import example
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Value
from fusion_backend.matching.lifting.array import Array, Call, Element, Indices, replaced
from fusion_backend.matching.lifting.lift import lift

SCATTERS = frozenset({"index_copy", "index_put", "index_add", "scatter", "scatter_add", "scatter_reduce"})


def last_call(value: Value) -> Call | None:
    """The ATen call that gives `value`. `name` is its op, and `which` the place of `value` among its results."""
    graph, trace, maker = value.graph, value.graph.trace, value.maker
    is_plain = trace.is_pure(maker) and all(map(trace.trusts, [maker, *maker.all_input_nodes]))
    recording = trace.recording(maker) if is_plain and value.version == trace.version(value.node) else None
    if not (recording and recording.calls):
        return None
    *earlier, call = recording.calls
    results = zip(pytree.tree_leaves(example(maker)), pytree.tree_leaves(recording.result), strict=False)
    replayed = next((ours for theirs, ours in results if theirs is value.fake), None)
    which = next((at for at, own in enumerate(pytree.tree_leaves(call.result)) if own is replayed), None)
    tensors = [leaf for leaf in pytree.tree_leaves(call.arguments) if isinstance(leaf, torch.Tensor)]
    known = {id(operand.fake): graph.operand(operand.node, maker) for operand in value.operands}
    arrays = lift(dataclasses.replace(recording, calls=earlier, result=tensors), known, graph.size)
    if which is None or None in arrays or call.arguments.get("out") is not None:
        return None
    by_id = dict(zip(map(id, tensors), arrays, strict=True))

    def converted(leaf: Any) -> Any:
        return graph.size(leaf) if isinstance(leaf, torch.SymInt) else by_id.get(id(leaf), leaf)

    found = Call(**pytree.tree_map(converted, call.arguments))
    found.x, found.name, found.which = found.get("self"), call.name.removesuffix("_"), which
    return found


@dataclass(frozen=True)
class Scatter:
    """Each element of `source` is written or added to `base`, at its `position` along `dim`."""

    base: Array
    dim: int
    count: Expr  # the size of `source` along `dim`. In every other dimension it has the size of `base`.
    position: Element
    source: Element
    adds: bool


def scatter_of(value: Value) -> Scatter | None:
    """`value` as a scatter, whichever op spells it."""
    if not value.operations & SCATTERS or not (call := last_call(value)) or call.name not in SCATTERS:
        return None
    base = call.x
    adds = call.name.endswith("add") or bool(call.get("accumulate") or call.get("reduce"))
    if call.get("reduce", "add") not in ("add", "sum") or not call.get("include_self", True):
        return None
    given = [(call.dim, call.index)] if call.name != "index_put" else [*enumerate(call.indices)]
    given = [(dim, index) for dim, index in given if index is not None]
    source = call.get("source", call.get("src", call.get("values")))
    if len(given) != 1 or call.get("alpha", 1) != 1 or not base.rank or not isinstance(source, Array):
        return None
    [(dim, index)] = given
    dim = base.dim(dim)
    if index.dtype not in (torch.int32, torch.int64) or source.rank > base.rank:
        return None
    if call.name.startswith("scatter"):
        covers = index.rank == base.rank and replaced(index.shape, dim) == replaced(base.shape, dim)
        return Scatter(base, dim, index.shape[dim], index, source, adds) if covers else None

    def position(at: Indices) -> Term:
        return index([at[dim]])

    return Scatter(base, dim, index.shape[0], position, source, adds) if index.rank == 1 else None
