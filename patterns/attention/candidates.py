"""The prefilter: where the names and sizes of calls allow a product, an exponential and a second product."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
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

    def decoded_operands(self, *products: fx.Node) -> list[Value]:
        operands = (operand for node in products for operand in self.mix.graph.value(node).operands)
        return [operand for operand in operands if operand.node in self.decoded]


@dataclass(frozen=True)
class _Scores:
    """What the prefilter knows of one value: the products that it is computed from, with no other between."""

    products: frozenset[fx.Node]
    weights: int = 0  # the elements of the largest exponential since those products
    summed: frozenset[fx.Node] = frozenset()  # earlier products, whose weights a mix has already summed


def candidates(graph: Graph, decoded: Collection[fx.Node] = ()) -> Iterator[Candidate]:
    if not any(value.operations & (prefilter.EXPONENTIALS | {prefilter.SDPA}) for value in graph):
        return
    states: dict[fx.Node, _Scores] = {}
    mixes = collections.Counter[fx.Node]()  # for each product
    for value in graph:
        if prefilter.fills(value):
            continue
        known = [states[operand.node] for operand in value.operands if operand.node in states]
        summed = frozenset().union(*(state.summed for state in known))
        known = [state for state in known if not state.products <= summed]  # A denominator is no weight.
        weights = max((state.weights for state in known), default=0)
        products = frozenset().union(*(state.products for state in known if state.weights or not weights))
        if prefilter.SDPA in value.operations:
            yield Candidate(value, frozenset(), decoded)
        elif _sums_products(value, weights):
            if weights:
                mixes.update(products)
                yield Candidate(value, products, decoded, max(mixes[own] for own in products) > MOST_SEGMENTS)
            if not is_projection(value) or any(operand.node in decoded for operand in value.operands):
                added = products if "baddbmm" in value.operations else frozenset()
                states[value.node] = _Scores(added | {value.node}, 0, products if weights else frozenset())
        elif products and (value.dtype.is_floating_point or value.dtype == torch.bool):
            if value.operations & prefilter.EXPONENTIALS:
                weights = max(weights, value.count)
            is_bias = not weights and value.operations & GATHERS
            # A router's weights scale its experts' results, which are then added to the residual.
            is_residual = 0 < weights < value.count and value.operations & {"add", "index_add"}
            if not (is_bias or is_residual):
                states[value.node] = _Scores(products, weights, summed)


def _sums_products(value: Value, weights: int) -> bool:
    """Whether `value` is a matrix product, or sums a multiplication of more than `weights` elements."""
    if value.operations & prefilter.PRODUCTS:
        return prefilter.contracts(value)
    if not (value.operations & prefilter.TOTALS and any(own.count > weights for own in value.operands)):
        return False
    origins = prefilter.origins(value.operands[0], frozenset({"div", "neg"}))
    return any("mul" in origin.operations or _only_multiplies(origin) for origin in origins)


def _only_multiplies(value: Value) -> bool:
    """Whether `value` is a product that sums nothing, as `einsum("ab,b->ab")` is."""
    return bool(value.operations & prefilter.PRODUCTS) and not prefilter.contracts(value)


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
        if value.operations & prefilter.SUMS and not _only_multiplies(value):
            continue
        if not prefilter.only(value):
            follows = any(operand.count <= value.count for operand in earlier) and not prefilter.fills(value)
        else:  # An operand may lend only its shape or its dtype, as in `q.to(keys)`.
            follows = len(value.operands) == 1 or not value.body or not set(earlier).isdisjoint(value.sources)
        if follows:
            found.add(value.node)
    return found
