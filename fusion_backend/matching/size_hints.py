"""The values that symbolic sizes had in the call that Dynamo traced. Reading them adds no guard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusion_backend._torch import eager
from fusion_backend._torch.fx_nodes import example
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.matching.graph import Graph


def example_size(graph: Graph, symbol: Expr) -> Any:
    """A symbolic size as the SymInt that Dynamo has for it."""
    node, dim = graph.trace.size_sources[symbol]
    return example(node) if dim is None else example(node).shape[dim]


def traced(graph: Graph, size: Expr) -> Expr:
    """`size`, or an index, with each symbolic size at the value that it had when the graph was traced."""
    symbols = [s for s in getattr(size, "free_symbols", ()) if s in graph.trace.size_sources]
    return (
        ix.substitute(size, {s: eager.typical(example_size(graph, s)) for s in symbols}) if symbols else size
    )


def points(graph: Graph, axes: Iterable[Axis]) -> int:
    """How many points `axes` spanned when the graph was traced."""
    return int(traced(graph, ix.numel(axis.size for axis in axes)))
