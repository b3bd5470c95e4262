"""Which of a graph's values belong to one attention over plain tensors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from fusion_backend._torch import dynamo
from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.matching import inlining, prefilter, quantisation
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss, Unfusable
from fusion_backend.matching.regions import descendants
from fusion_backend.patterns.attention.region import Candidate, Region, why_unreadable, with_row_results
from fusion_backend.patterns.attention.segments import CHAINED, MOST_SEGMENTS, Chains

_GATHERS = frozenset({"gather", "index", "index_select"})
_PROJECTIONS = frozenset({"linear", "addmm", "addmv"})
_ONE_KEY = "it has a single key, whose value is the result. Nothing needs to change."


@dataclass(frozen=True)
class _Scores:
    """What a value follows from, with no product between."""

    products: frozenset[fx.Node] = frozenset()
    weights: int = 0  # the elements of the largest exponential of those products


def candidates(graph: Graph) -> Iterator[Candidate | Miss]:
    chains = Chains()
    for mix, products in mixes(graph):
        # Over a quantised cache, the other pattern has given its reason.
        reports = not any(map(quantisation.are_codes, before(mix, products)))
        if chains.is_too_long_with(mix.node, products):
            reason = None if _is_projection(mix) else CHAINED
        elif mix.body is None or any(operand.has_size_from_data for operand in mix.operands):
            reason = why_unreadable(mix)
        elif prefilter.SDPA in mix.operations and not any(term.op == "peak" for term in tm.walk([mix.body])):
            reason = _ONE_KEY
        else:
            joins = functools.partial(_normalises, [mix, *map(graph.value, products)])
            yield Candidate(mix, functools.partial(_region, products), joins, False, reports)
            continue
        if reports and reason:
            yield Miss(mix, reason)


def mixes(graph: Graph) -> Iterator[tuple[Value, frozenset[fx.Node]]]:
    """By names and sizes alone: each SDPA, and each product that sums an exponential of others, with those."""
    if not any(value.operations & (prefilter.EXPONENTIALS | {prefilter.SDPA}) for value in graph):
        return
    states: dict[fx.Node, _Scores] = {}
    for value in graph:
        if prefilter.fills(value):
            continue
        known = [states[operand.node] for operand in value.operands if operand.node in states]
        weights = max((state.weights for state in known), default=0)
        products = frozenset().union(*(state.products for state in known if state.weights or not weights))
        if prefilter.SDPA in value.operations:
            yield value, frozenset()
        elif weights and _sums_products(value, weights):
            yield value, products
        elif not weights and _sums_products(value, 0):
            if not _is_projection(value):
                added = products if "baddbmm" in value.operations else frozenset()
                states[value.node] = _Scores(added | {value.node})
        elif products and (value.dtype.is_floating_point or value.dtype == torch.bool):
            if value.operations & prefilter.EXPONENTIALS:
                weights = max(weights, value.count)
            if weights or not value.operations & _GATHERS:  # A gathered product is a bias.
                states[value.node] = _Scores(products, weights)


def _sums_products(value: Value, weights: int) -> bool:
    """Whether `value` is a matrix product, or sums a multiplication of more than `weights` elements."""
    if value.operations & prefilter.PRODUCTS:
        return prefilter.contracts(value)
    sums = "sum" in value.operations and any(operand.count > weights for operand in value.operands)
    return sums and any("mul" in origin.operations for origin in prefilter.origins(value.operands[0]))


def _is_projection(value: Value) -> bool:
    """A softmax of a product with a weight is a router or a classifier."""
    sources = (source for operand in value.operands for source in prefilter.origins(operand))
    is_matrix_product = bool(value.operations & prefilter.PRODUCTS) and "baddbmm" not in value.operations
    has_weight = is_matrix_product and any(
        isinstance(s.fake, torch.nn.Parameter) and s.fake.dim() == 2 for s in sources
    )
    return has_weight or bool(value.operations & _PROJECTIONS)


def before(mix: Value, products: frozenset[fx.Node]) -> list[Value]:
    """`mix` and the values that lead to it, back to the products that make its queries, keys and values."""

    def earlier(value: Value) -> list[Value]:
        is_ours = value is mix or value.node in products
        return value.operands if is_ours or not value.operations & prefilter.PRODUCTS else []

    return prefilter.nearby([mix], earlier, 64)


def _normalises(starts: Collection[Value], value: Value) -> bool:
    """Whether `value` reads nothing but what follows from the scores. Other code is Inductor's to fuse."""
    scored = descendants(starts, value)
    return all(source.node in scored for source in value.sources)


def _region(nodes: frozenset[fx.Node], mix: Value, end: Value) -> Region:
    products = [mix.graph.value(node) for node in nodes]
    return with_row_results(functools.partial(_written_out, mix), mix, products, end)


def _written_out(mix: Value, results: list[Value], scored: set[fx.Node]) -> Region:
    multiplied, operands = _operands(mix, scored)

    def must(value: Value) -> bool:
        return value.node in scored or value in multiplied

    def may(value: Value) -> bool:
        if value in operands:
            return operands[value]
        # The gradient of a gather is a scatter, which is PyTorch's to do.
        scatters = value.fake.requires_grad and value.operations & _GATHERS
        return not scatters and (inlining.is_free(value) or _is_broadcast(value))

    region = Region.of(results, scored, must, may)
    try:
        region.check(lambda value: value.node in scored)
    except Unfusable:
        leaves = (read.tensor for read in tm.reads(*region.results.values()) if read.tensor.node in scored)
        if any("dropout" in name for value in leaves for name in value.operations):
            raise Unfusable("it has dropout. Set its probability to 0 to fuse.") from None
        raise
    return region


def _operands(mix: Value, scored: Collection[fx.Node]) -> tuple[set[Value], dict[Value, bool]]:
    """The multiplications that are then summed; and the queries, keys and values with what they are views of.

    Each of the latter comes with whether the kernels read through it.
    """
    sums = [mix.graph.value(node) for node in scored if dynamo.is_fake(dynamo.example(node))]
    bodies = [
        value.body for value in sums if value.operations & (prefilter.PRODUCTS | {"sum"}) and value.body
    ]
    factors = [(total.args[0], True) for total in tm.walk(bodies) if total.op == "sum"]
    multiplied, pending = set[Value](), list[Value]()
    for factor, is_summand in factors:
        if factor.op in ("mul", "cast", "detach"):
            factors += [(arg, is_summand and factor.op != "mul") for arg in factor.args]
        elif factor.op == "read" and (value := factor.tensor).body and (value.node in scored or is_summand):
            multiplied |= set() if value.node in scored else {value}
            factors += [] if algebra.reductions(value.body) else [(value.body, is_summand)]
        elif factor.op == "read":
            pending.append(factor.tensor)
    operands: dict[Value, bool] = {}
    for value in pending:
        if value not in operands:
            operands[value] = _is_read_through(value, mix)
            pending += value.sources if operands[value] else []
    return multiplied, operands


def _is_read_through(value: Value, mix: Value) -> bool:
    if (body := value.body) is None:
        return False
    if body.op == "cast":
        return algebra.is_exact(body) and inlining.is_free(value)
    if not inlining.selects(value):
        return False
    if len(value.sources) == 1 and not any(read.args for read in tm.reads(body)):
        return True
    # A gather or a `cat` is worth reading in place only where the copy would be the main cost, as in decoding.
    is_returned = any(user.op == "output" for user in value.outside_uses([]))
    if value.count < 4 * mix.count or is_returned:
        return False
    if (body.args[0] if body.op == "detach" else body).op == "read":  # A `cat` is a choice among reads.
        return True
    joins_tokens = all(source.shape[-1:] == value.shape[-1:] for source in value.sources)
    # Batch invariance counts tiles from the first token, wherever the pieces meet.
    return joins_tokens and len(value.sources) <= MOST_SEGMENTS and not value.graph.options.batch_invariant


def _is_broadcast(value: Value, depth: int = 8) -> bool:
    """Whether `value` is elementwise code over masks and smaller tensors, which are cheaper to read than it is."""

    def is_cheaper(source: Value) -> bool:
        is_small = source.count < value.count or source.dtype.itemsize == 1
        return is_small or inlining.is_free(source) or _is_broadcast(source, depth - 1)

    return depth > 0 and inlining.is_pointwise(value) and all(map(is_cheaper, value.sources))
