"""The prefilter: by names and sizes alone, finds the products that one routing chains, as an expert's are."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import fx

from fusion_backend._torch import fx_nodes
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.patterns.experts.calls import SCATTERS

FARTHEST = 64  # values between two steps of a block
_GATHERS = frozenset({"getitem", "index", "index_select"})
_GROUPED = frozenset({"_grouped_mm", "grouped_mm"})
_REDUCTIONS = frozenset({"amax", "max", "sum"})


@dataclass(frozen=True)
class Chain:
    """Products whose weights one routing picks. `second` multiplies what follows from the `firsts`."""

    firsts: tuple[fx.Node, ...]
    second: fx.Node
    ids: frozenset[fx.Node]  # the integer tensors that pick the weights, and their integer sources
    sort: fx.Node | None  # for grouped products, the permutation that is nearest before their rows


def chains(graph: Graph) -> Iterator[Chain]:
    pending: dict[Value, set[Value]] = {}
    for product, ids in sorted(_routed_products(graph).items(), key=lambda item: item[0].position):
        alike = [own for own, theirs in pending.items() if theirs & ids]
        between = _before(product, alike)
        if not (firsts := [own for own in alike if own in between]):
            pending[product] = ids
            continue
        ids = ids.union(*map(pending.pop, firsts))
        if product.count and (is_grouped(product) or not _has_softmax(between)):
            sort = _nearest_sort(firsts[0]) if is_grouped(product) else None
            ids |= _integer_origins(sort.operands if sort else ())
            nodes = tuple(own.node for own in firsts)
            yield Chain(nodes, product.node, frozenset(own.node for own in ids), sort.node if sort else None)


def is_grouped(value: Value) -> bool:
    return _name(value) in _GROUPED


def is_gather(value: Value) -> bool:
    """Whether `value` picks rows of its first operand by an integer tensor."""
    return _name(value) in _GATHERS and any(map(_is_integer, value.operands[1:]))


def has_sum(value: Value) -> bool:
    return bool(value.operations & prefilter.SUMS - prefilter.PRODUCTS) or prefilter.contracts(value)


def is_cheap(value: Value) -> bool:
    """Whether `value` neither sums nor scatters."""
    return not (has_sum(value) or value.operations & SCATTERS or is_grouped(value))


def cheap_users(values: Iterable[Value]) -> list[Value]:
    """`values`, and the cheap code that follows from them."""
    return prefilter.nearby(values, lambda value: filter(is_cheap, value.users))


def _routed_products(graph: Graph) -> dict[Value, set[Value]]:
    """Each product that may take a matrix for each row, with the integer tensors that pick those."""
    found: dict[Value, set[Value]] = {}
    for value in graph:
        if is_grouped(value) and len(value.operands) == 3:
            found[value] = _integer_origins(filter(_is_integer, value.operands))
        elif value.fake.dim() > 2 and is_gather(value) and value.operands[0].fake.dim() > 2:
            ids = _integer_origins(value.operands[1:])
            after = prefilter.nearby([value], functools.partial(_weights_after, value), FARTHEST)
            for user in filter(has_sum, (user for weight in after for user in weight.users)):
                if prefilter.may_multiply_and_sum(user) and prefilter.SDPA not in user.operations:
                    found.setdefault(user, set()).update(ids)
    return found


def _weights_after(gather: Value, weight: Value) -> list[Value]:
    return [user for user in weight.users if is_cheap(user) and 2 * user.count >= gather.count]


def _before(product: Value, firsts: list[Value]) -> list[Value]:
    """What `product` is computed from, back to the `firsts` or to any other product."""
    start = min((own.position for own in firsts), default=product.position)

    def earlier(value: Value) -> list[Value]:
        is_product = value in firsts or prefilter.contracts(value) or is_grouped(value)
        operands = [] if is_product and value is not product else value.operands
        return [own.graph.value(own.node) for own in operands if own.position >= start]

    return prefilter.nearby([product], earlier, 2 * FARTHEST)


def _has_softmax(values: list[Value]) -> bool:
    """Attention over a gathered cache has the same products."""
    operations = frozenset().union(*(value.operations for value in values))
    return bool(operations & prefilter.SOFTMAXES or ("exp" in operations and operations & _REDUCTIONS))


def _nearest_sort(product: Value) -> Value | None:
    before = prefilter.nearby(product.operands[:1], lambda own: own.operands * is_cheap(own), FARTHEST)
    return next((own for own in before if "sort" in own.operations and _is_integer(own)), None)


def _integer_origins(values: Iterable[Value]) -> set[Value]:
    def earlier(value: Value) -> list[Value]:
        return [
            own for own in value.operands if _is_integer(own) and not (own.is_constant or is_gather(value))
        ]

    found = prefilter.nearby(filter(_is_integer, values), earlier, FARTHEST)
    return {own.graph.value(own.node) for own in found}


def _name(value: Value) -> str:
    return fx_nodes.target_name(value.node)


def _is_integer(value: Value) -> bool:
    return not value.dtype.is_floating_point
