"""Tells the user why gates, or a small Sinkhorn, were left to Inductor."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

from torch import fx

from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss
from fusion_backend.matching.skeleton.row_scope import RowScope
from fusion_backend.matching.trace import source_of
from fusion_backend.skeleton import Bound

_LARGEST_MATRIX = 16  # A larger matrix is something else, such as the scores in feature matching.
_FEWEST_SUMS = 3
_NO_PRODUCT = (
    "Their input does not come from a product of an RMS-normalised tensor in the same graph. Normalise "
    "the tensor that is multiplied, with no graph break or autograd.Function in between, to fuse."
)


def stray_sinkhorns(
    graph: Graph, reported: Collection[fx.Node], tried: Callable[[], Sequence[RowScope]]
) -> Iterator[Miss]:
    """A miss for each chain of row and column sums outside `reported`, with the first obstacle."""
    causes = functools.cache(lambda: _obstacles(graph, tried()))
    sums: dict[fx.Node, int] = {}  # the length of the chain so far
    for value in graph:
        before = max((sums.get(source, 0) for source in value.node.all_input_nodes), default=0)
        may_start = value.operations & prefilter.SUMS and any(map(_is_small_square, value.operands))
        may_pass_on = before and not value.operations & prefilter.SUMS
        if value.node in reported or not (may_start or may_pass_on):
            continue
        if before >= _FEWEST_SUMS:  # The rest of a chain that has its miss.
            sums[value.node] = before
            continue
        if value.body is not None:
            in_chain = any(map(_is_over_small_square, _totals(value)))
            sums[value.node] = before + in_chain if in_chain or not _totals(value) else 0
            if in_chain and sums[value.node] == _FEWEST_SUMS:
                yield Miss(
                    value, f"these Sinkhorn rounds are left out. {causes().get(value.node) or _NO_PRODUCT}"
                )


def obstacle_to_gates(m: Bound) -> str | None:
    """Why the gates are not fused, if every use of the logits is a graph output or an opaque call."""
    trace = m.at.graph.trace
    users = [user for layout, _ in m.scope.results for user in layout.value.outside_uses(m.scope.small)]
    if not users or any(trace.operations(user) and trace.is_pure(user) for user in users):
        return None
    if users[0].op == "output":
        return "the gates are not in this graph. Remove the graph break before them to fuse them and the mix."
    return (
        f"`{users[0].name}` ({source_of(users[0])}) hides the gates, so they and the mix are left to Inductor. "
        "Write it in plain PyTorch to fuse them."
    )


def may_mix(hole: RowScope) -> bool:
    """Whether a value after the product may weigh the streams. The delta rule's outer product with its key does not."""
    size = hole.traced_rows * hole.rows.parts * hole.rows.column.size

    def weighs(value: Value) -> bool:
        if hole.reach.multiples.isdisjoint(value.operands):
            return False
        if value.operations & prefilter.PRODUCTS:
            return bool(value.count < size)
        return bool(value.operations & {"mul", "addcmul"} and value.count <= size)

    return any(weighs(user) for value in hole.reach.values for user in value.users)


def obstacle_to_mix(hole: RowScope) -> Miss | None:
    """A miss for a call that the kernels lack, if it lies between the product and what may be a mix's weights."""
    reached = hole.reach.values
    for value, call in ((v, u) for v in reached for u in v.users if u.count == v.count and u not in reached):
        after = prefilter.nearby([call], lambda own: (u for u in own.users if u.count <= own.count))
        beyond = dataclasses.replace(hole.reach, values=after)
        if beyond.is_cut_short or not beyond.may_weigh_operand() or call.body is not None:
            continue
        if call in hole.grown().reasons and value in hole.small and hole.products_in(hole.small[value][1]):
            return Miss(
                hole.anchor or value, f"`{call.name}` ({call.source}) is in the way: {hole.reasons[call]}"
            )
    return None


def gates_of(hole: RowScope) -> set[fx.Node]:
    """The small values of `hole`, with those that would follow if it had not stopped at its limit."""
    most = max(value.count for value in hole.small) if hole.is_too_large else -1
    found = prefilter.nearby(hole.small, lambda value: (u for u in value.users if u.count <= most), math.inf)
    return {value.node for value in found}


def _obstacles(graph: Graph, tried: Sequence[RowScope]) -> dict[fx.Node, str | None]:
    """For each value outside the holes, why the first call between a hole and that value was refused."""
    small = {value.node for hole in tried for value in hole.small}
    furthest_last = sorted(tried, key=lambda hole: -len(hole.small))[::-1]
    refusals = {value.node: why for hole in furthest_last for value, why in hole.reasons.items()}
    causes: dict[fx.Node, str | None] = {}
    for value in graph:
        node, inputs = value.node, value.node.all_input_nodes
        if node not in small:
            causes[node] = next(filter(None, map(causes.get, inputs)), None)
            if node in refusals and not causes[node] and (small.intersection(inputs) or _totals(value)):
                causes[node] = f"`{value.name}` ({value.source}) is in the way: {refusals[node]}"
    return causes


def _totals(value: Value) -> list[Term]:
    return tm.sums(value.body) if value.body else []


def _is_small_square(value: Value) -> bool:
    *_, rows, columns = 0, 0, *value.traced_shape
    return rows == columns and 2 <= columns <= _LARGEST_MATRIX


def _is_over_small_square(total: Term) -> bool:
    sources: list[Value] = list({read.tensor: None for read in tm.reads(total)})
    if len(total.detail) != 1 or len(sources) != 1:
        return False
    return sources[0].shape[-2:] == (total.detail[0].size,) * 2 and _is_small_square(sources[0])
