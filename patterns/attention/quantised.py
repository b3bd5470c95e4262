"""Which of a graph's values belong to one attention over a quantised cache."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterable, Iterator

import torch
from torch import fx

from fusion_backend.ir import algebra, codes
from fusion_backend.ir import term as tm
from fusion_backend.ir.codes import CODES
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, limits, prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss, Unfusable
from fusion_backend.matching.quantisation import are_codes, decodes
from fusion_backend.patterns.attention.region import (
    Candidate,
    NotAttention,
    Region,
    why_unreadable,
    with_row_results,
)
from fusion_backend.patterns.attention.segments import CHAINED, Chains

_EXPONENTIALS = frozenset({"exp", "exp2"})


class Mark(enum.Flag):
    """What a value is made of."""

    CACHED = enum.auto()  # quantised codes
    SCORES = enum.auto()  # a product with those
    WEIGHTS = enum.auto()  # an exponential


class Lineage:
    """The marks that each value takes from what it reads, other than inside a maximum.

    A value without a body keeps the marks of the operands that are no larger than it.
    """

    def __init__(self, graph: Graph) -> None:
        self._marks: dict[fx.Node, Mark] = {}
        for value in graph:
            if value.body is None:
                nodes = (node for node in value.node.all_input_nodes if node in self._marks)
                kept = _joined(self._marks[node] for node in nodes if graph.value(node).count <= value.count)
            else:
                outside = tm.walk([value.body], lambda t: () if t.op in tm.REDUCTIONS else t.args)
                kept = _joined(map(self._of, outside))
            self._marks[value.node] = _value_marks(value, kept, self.within(*_sums(value)))

    def __getitem__(self, value: Value) -> Mark:
        return self._marks.get(value.node, Mark(0))

    def within(self, *terms: Term) -> Mark:
        return _joined(map(self._of, tm.walk(terms)))

    def _of(self, term: Term) -> Mark:
        return (
            self[term.tensor] if term.op == "read" else Mark.WEIGHTS if term.op in _EXPONENTIALS else Mark(0)
        )


def _joined(marks: Iterable[Mark]) -> Mark:
    return functools.reduce(operator.or_, marks, Mark(0))


def _sums(value: Value) -> list[Term]:
    """A sum of integers is no product with the cache. It may be a bias."""
    return [
        term for term in algebra.reductions(value.body) if term.op == "sum" and term.dtype.is_floating_point
    ]


def _value_marks(value: Value, kept: Mark, summed: Mark) -> Mark:
    """`summed` has the marks of all that it sums over, and `kept` those of what it reads elsewhere."""
    if are_codes(value) or value.dtype == torch.bool:
        return Mark(0) if value.dtype == torch.bool else Mark.CACHED
    if value.operations & _EXPONENTIALS and kept & (Mark.CACHED | Mark.SCORES) == Mark.CACHED:
        return Mark.CACHED  # a scale that is stored as its exponent
    return kept | Mark.SCORES if summed & (Mark.CACHED | Mark.SCORES) and Mark.WEIGHTS not in summed else kept


def may_attend_to_codes(graph: Graph) -> bool:
    """A prefilter, by names alone: whether codes meet an exponential across at most one product."""
    if not any(map(are_codes, graph)):
        return False
    marks: dict[fx.Node, Mark] = {}
    for value in graph:
        own = Mark.CACHED if are_codes(value) else Mark(0)
        for operand in value.operands:
            own |= marks.get(operand.node, Mark(0))
        if own and prefilter.contracts(value):
            if Mark.CACHED in own and (Mark.WEIGHTS in own or prefilter.SDPA in value.operations):
                return True
            own = Mark.SCORES if Mark.CACHED in own else Mark(0)
        elif value.operations & prefilter.EXPONENTIALS:
            if own & (Mark.CACHED | Mark.SCORES):
                return True
            own |= Mark.WEIGHTS
        elif value.operations & prefilter.TOTALS and Mark.CACHED | Mark.WEIGHTS in own:
            return True
        marks[value.node] = own
    return False


def candidates(graph: Graph) -> Iterator[Candidate | Miss]:
    lineage, chains = Lineage(graph), Chains()
    for value in graph:
        summed = lineage.within(*_sums(value))
        if value.body is None:
            cached = [Mark.CACHED in lineage[operand] for operand in value.operands]
            is_sdpa = prefilter.SDPA in value.operations and cached[1:3] == [True, True]
            if (is_sdpa or ("softmax" in value.operations and any(cached))) and (
                reason := why_unreadable(value)
            ):
                yield Miss(value, reason)
        elif Mark.WEIGHTS in summed and summed & (Mark.CACHED | Mark.SCORES):
            region = functools.partial(_region, lineage, chains)
            yield Candidate(value, region, lambda after: True, True, Mark.CACHED in summed)


def _region(lineage: Lineage, chains: Chains, mix: Value, end: Value) -> Region:
    """`end`, which follows from the product `mix` with the values, as one term over the cache's codes."""
    along, products = _along_tokens(mix, lineage)
    if chains.is_too_long_with(mix.node, [product.node for product in products]):
        raise Unfusable(CHAINED)
    return with_row_results(functools.partial(_written_out, lineage, along), mix, products, end)


def _written_out(lineage: Lineage, along: set[Value], results: list[Value], scored: set[fx.Node]) -> Region:
    def must(value: Value) -> bool:
        if inlining.is_pointwise(value):
            return value.node in scored or (Mark.CACHED in lineage[value] and decodes(value))
        return value.node in scored or (value in along and Mark.WEIGHTS in lineage[value])

    def may(value: Value) -> bool:
        return Mark.CACHED not in lineage[value] and (value in along or inlining.is_free(value))

    region = Region.of(results, scored, must, may)
    leaves = [read.tensor for read in tm.reads(*region.results.values())]
    cache_size = max((read.tensor.count for read in codes.stored(*region.results.values())), default=0)
    if not cache_size and not any(Mark.CACHED in lineage[value] for value in leaves):
        raise NotAttention

    def is_missing(value: Value) -> bool:
        dequantised = (
            Mark.CACHED in lineage[value] and value.dtype not in CODES and value.dtype.is_floating_point
        )
        return value.node in scored or (dequantised and value.body is None and value.count >= cache_size)

    region.check(is_missing)
    if not cache_size:
        raise NotAttention
    return region


def _along_tokens(mix: Value, lineage: Lineage) -> tuple[set[Value], set[Value]]:
    """What `mix` reads token by token, back to the cache; and of that, the products with keys."""
    found: set[Value] = set()
    products: set[Value] = set()
    pending, seen = [(total.args[0], total.detail[0], False) for total in _sums(mix)], set()
    while pending:
        term, token, in_score = step = pending.pop()
        if term.op == "peak":  # The softmax may span more tokens than `mix` does.
            pending.append((term.args[0], term.detail[0], True))
        if token not in term.free or step in seen:
            continue
        seen.add(step)
        if term.op == "sum":  # Only a sum of scores has further products inside it.
            in_score &= lineage.within(term) & (Mark.CACHED | Mark.SCORES) == Mark.SCORES
        if (inner := algebra.opened(term)) is None:
            pending += [(arg, token, in_score or term.op == "exp") for arg in term.args]
            continue
        value, marks = term.tensor, lineage[term.tensor]
        if inlining.is_pointwise(value):
            follows = in_score or marks & ~Mark.SCORES or inner.op in ("read", "cast", "mul", "div", "where")
        elif in_score and (Mark.SCORES in marks or (inner.op == "sum" and term.args)):  # or a `cat`'s piece
            follows = True
            products.add(value)
        else:
            follows = Mark.WEIGHTS in marks
        if follows and value.dtype not in CODES:
            found.add(value)
            if len(found) > limits.MOST_VALUES:
                raise Unfusable(limits.TOO_LARGE)
            pending.append((inner, token, in_score))
    return found, products
