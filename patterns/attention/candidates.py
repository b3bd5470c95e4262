"""The prefilter: where the names and sizes of calls allow a product, an exponential and a second product."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.quantisation import are_codes
from fusion_backend.patterns.attention.segments import MOST_SEGMENTS

GATHERS = frozenset({"gather", "index", "index_select"})
_PROJECTIONS = frozenset({"linear", "addmm", "addmv"})


class NotAttention(Exception):
    """The code is no attention, so it is neither a match nor a miss."""


@dataclass(frozen=True)
class Candidate:
    """`mix` is an SDPA, or a product that may weigh values by a softmax of the results of `products`."""

    mix: Value
    products: frozenset[fx.Node]
    decoded: Collection[fx.Node]  # the codes and their decoding. Empty in the search for plain attention.
    is_chained: bool = False  # whether more than MOST_SEGMENTS mixes share one of the products
    is_routed: bool = False  # whether only the largest weights reach `mix`, as a router's do

    def decoded_operands(self, *products: fx.Node) -> list[Value]:
        operands = (operand for node in products for operand in self.mix.graph.value(node).operands)
        return [operand for operand in operands if operand.node in self.decoded]


@dataclass(frozen=True)
class _Scores:
    """What the prefilter knows of one value: the products that it is computed from, with no other between."""

    products: frozenset[fx.Node]
    weights: int = 0  # the elements of the largest exponential since those products
    summed: frozenset[fx.Node] = frozenset()  # earlier products, whose weights a mix has already summed
    is_routed: bool = False


def candidates(graph: Graph, decoded: Collection[fx.Node] = ()) -> Iterator[Candidate]:
    if not any(value.operations & (prefilter.EXPONENTIALS | {prefilter.SDPA}) for value in graph):
        return
    states: dict[fx.Node, _Scores] = {}
    mixes = collections.Counter[fx.Node]()  # for each product
    for value in graph:
        if prefilter.fills(value):
            continue
        known = _known(value, states)
        if prefilter.SDPA in value.operations:
            yield Candidate(value, frozenset(), decoded)
        elif _sums_products(value, known.weights, decoded):
            if known.weights:
                mixes.update(known.products)
                is_chained = max(mixes[own] for own in known.products) > MOST_SEGMENTS
                yield Candidate(value, known.products, decoded, is_chained, known.is_routed)
            if not is_projection(value) or any(operand.node in decoded for operand in value.operands):
                added = known.products if "baddbmm" in value.operations else frozenset()
                summed = known.products if known.weights else frozenset()
                states[value.node] = _Scores(added | {value.node}, summed=summed)
        elif known.products and (value.dtype.is_floating_point or value.dtype == torch.bool):
            weights = max(known.weights, value.count if value.operations & prefilter.EXPONENTIALS else 0)
            is_bias = not weights and value.operations & GATHERS
            # A router's weights scale its experts' results, which are then added to the residual.
            is_residual = 0 < weights < value.count and value.operations & {"add", "index_add"}
            if not (is_bias or is_residual):
                is_routed = known.is_routed or bool(weights and "topk" in value.operations)
                states[value.node] = _Scores(known.products, weights, known.summed, is_routed)


def _known(value: Value, states: Mapping[fx.Node, _Scores]) -> _Scores:
    """What `value` takes over from its operands."""

    def is_denominator(operand: Value, state: _Scores) -> bool:
        """Whether `operand` is a row's maximum or sum, on its way to scale the result of its own mix."""
        return state.products <= summed and all(operand.count < graph.value(p).count for p in state.products)

    graph = value.graph
    known = [(operand, states[operand.node]) for operand in value.operands if operand.node in states]
    summed = frozenset().union(*(state.summed for _, state in known))
    kept = [state for operand, state in known if not is_denominator(operand, state)]
    weighed = [state for state in kept if state.weights]
    products = frozenset().union(*(state.products for state in weighed or kept))
    weights = max((state.weights for state in weighed), default=0)
    return _Scores(products, weights, summed, bool(weighed) and all(state.is_routed for state in weighed))


def _sums_products(value: Value, weights: int, decoded: Collection[fx.Node]) -> bool:
    """Whether `value` is a matrix product, or sums a multiplication of more than `weights` elements.

    Among codes, any sum or mean counts. Elsewhere a mean is usually a norm's.
    """
    if value.operations & prefilter.PRODUCTS:
        return prefilter.contracts(value)
    if not (value.operations & prefilter.TOTALS and any(own.count > weights for own in value.operands)):
        return False
    if (decoded and weights) or any(own.node in decoded for own in value.operands):
        return value.dtype.is_floating_point
    origins = prefilter.origins(value.operands[0])
    return "sum" in value.operations and any("mul" in origin.operations for origin in origins)


def is_projection(value: Value) -> bool:
    """Whether `value` is a product with a weight. The softmax of one is a router or a classifier."""
    sources = (source for operand in value.operands for source in prefilter.origins(operand))
    is_matrix_product = bool(value.operations & prefilter.PRODUCTS) and "baddbmm" not in value.operations
    has_weight = is_matrix_product and any(own.is_parameter and own.fake.dim() == 2 for own in sources)
    return has_weight or bool(value.operations & _PROJECTIONS)


def decoded_nodes(graph: Graph) -> set[fx.Node]:
    """The codes, and all that follows from them with no reduction on the way."""
    found = {value.node for value in graph if are_codes(value)}
    for value in graph if found else ():
        earlier = [operand for operand in value.operands if operand.node in found]
        if not earlier or value.dtype == torch.bool:
            continue
        if value.operations & (prefilter.SUMS - prefilter.PRODUCTS) or prefilter.contracts(value):
            continue
        if not prefilter.only(value):
            follows = any(operand.count <= value.count for operand in earlier) and not prefilter.fills(value)
        else:  # An operand may lend only its shape or its dtype, as in `q.to(keys)`.
            follows = len(value.operands) == 1 or not value.body or not set(earlier).isdisjoint(value.sources)
        if follows:
            found.add(value.node)
    return found
