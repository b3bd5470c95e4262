"""Tells the user why a small Sinkhorn was left to Inductor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss
from fusion_backend.matching.rowwise import Region

MOST_STREAMS = 16  # A larger matrix is something else, such as the scores in feature matching.
_FEWEST_SUMS = 3
_NO_PRODUCT = (
    "Their input does not come from a product of an RMS-normalised tensor in the same graph. Normalise "
    "the tensor that is multiplied, with no graph break or autograd.Function in between, to fuse."
)


def stray_sinkhorns(graph: Graph, tried: Sequence[Region], fused: Sequence[Region]) -> Iterator[Miss]:
    """A miss for each chain of row and column sums that is in none of `fused`, with the first obstacle."""
    claimed = {value.node for region in fused for value in region.small}
    small = {value.node for region in tried for value in region.small}
    refusals = {value.node: why for region in reversed(tried) for value, why in region.reasons.items()}
    sums: dict[Any, int] = {}  # the length of the chain so far
    causes: dict[Any, str | None] = {}
    for value in graph:
        node, inputs = value.node, value.node.all_input_nodes
        totals = [term for term in tm.walk([value.body] if value.body else []) if term.op == "sum"]
        if node not in small:
            causes[node] = next(filter(None, map(causes.get, inputs)), None)
            if node in refusals and (totals or small.intersection(inputs)) and not causes[node]:
                causes[node] = f"`{value.name}` ({value.source}) is in the way: {refusals[node]}"
        if value.body is not None and node not in claimed:
            before = max((sums.get(source, 0) for source in inputs), default=0)
            in_chain = any(map(_is_over_small_square, totals))
            sums[node] = before + in_chain if in_chain or not totals else 0
            if in_chain and sums[node] == _FEWEST_SUMS:
                yield Miss(value, f"these Sinkhorn rounds are left out. {causes.get(node) or _NO_PRODUCT}")


def _is_over_small_square(total: Term) -> bool:
    sources: list[Value] = list({read.tensor: None for read in tm.reads(total)})
    if len(total.detail) != 1 or len(sources) != 1:
        return False
    size = total.detail[0].size
    return sources[0].shape[-2:] == (size, size) and ix.within(
        sources[0].traced_shape[-1], 2, MOST_STREAMS + 1
    )
