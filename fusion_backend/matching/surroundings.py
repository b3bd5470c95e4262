"""What surrounds a costly value: its sizes when it was traced, its reshapes, and the pointwise code after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusion_backend._torch import eager
from fusion_backend._torch.dynamo import example
from fusion_backend.ir import index as ix
from fusion_backend.ir import pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inlining import is_pointwise
from fusion_backend.matching.skeleton import growing

_LONGEST_TAIL = 8


def sole_use(value: Value) -> bool:
    return len(set(value.outside_uses([]))) == 1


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


def untangled(terms: Sequence[Term], *groups: Sequence[Axis]) -> tuple[list[Term], list[list[Axis]]]:
    """Splits each axis of `groups` that an index of `terms` divides, as reading through a reshape does."""
    digits = pieces.digits(terms, [axis for group in groups for axis in group])
    split = {axis: ix.flatten(own, [digit.size for digit in own]) for axis, own in digits.items()}
    return [tm.substitute(term, split) for term in terms], [
        [d for axis in group for d in digits[axis]] for group in groups
    ]


def tail(value: Value, joins: Callable[[Value, Value], bool]) -> list[Value]:
    """`value`, then each pointwise value of its size that alone uses the one before, while `joins` both."""
    values = [value]

    def follows(after: Value) -> bool:
        fits = sole_use(values[-1]) and is_pointwise(after) and ix.numel(after.shape) == ix.numel(value.shape)
        return len(values) < _LONGEST_TAIL and fits and joins(values[-1], after)

    for after in growing.forward(value, growing.consumers, follows):
        values.append(after)
    return values
