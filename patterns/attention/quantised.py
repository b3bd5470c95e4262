"""Which of a graph's values belong to one attention over a quantised cache."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator

import torch
from torch import fx

from fusion_backend.ir import codes
from fusion_backend.ir import term as tm
from fusion_backend.ir.codes import CODES
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra, inlining, limits, prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.lineage import Lineage, descendants
from fusion_backend.matching.match import Miss, Unfusable
from fusion_backend.matching.quantisation import are_codes, decodes
from fusion_backend.patterns.attention.region import (
    Candidate,
    NotAttention,
    Region,
    why_unreadable,
    with_row_results,
)


class Mark(enum.Flag):
    """What a value is made of."""

    CACHED = enum.auto()  # quantised codes
    SCORES = enum.auto()  # a product with those
    WEIGHTS = enum.auto()  # an exponential


def _operation_marks(term: Term) -> Mark:
    return Mark.WEIGHTS if term.op in ("exp", "exp2") else Mark(0)


def _value_marks(value: Value, kept: Mark, summed: Mark) -> Mark:
    if are_codes(value) or value.dtype == torch.bool:
        return Mark(0) if value.dtype == torch.bool else Mark.CACHED
    if value.operations & {"exp", "exp2"} and kept & (Mark.CACHED | Mark.SCORES) == Mark.CACHED:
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
    lineage = Lineage(graph, Mark(0), _operation_marks, _value_marks)
    for value in graph:
        summed = lineage.summed(value)
        if value.body is None:
            cached = [Mark.CACHED in marks for marks in lineage.inputs(value)]
            is_sdpa = prefilter.SDPA in value.operations and cached[1:3] == [True, True]
            if (is_sdpa or ("softmax" in value.operations and any(cached))) and (
                reason := why_unreadable(value)
            ):
                yield Miss(value, reason)
        elif Mark.WEIGHTS in summed and summed & (Mark.CACHED | Mark.SCORES):
            region = functools.partial(_region, lineage)
            yield Candidate(value, region, lambda after: True, True, Mark.CACHED in summed)


def _region(lineage: Lineage[Mark], mix: Value, end: Value) -> Region:
    """`end`, which follows from the product `mix` with the values, as one term over the cache's codes."""
    along, products = _along_tokens(mix, lineage)
    return with_row_results(
        functools.partial(_written_out, lineage, mix, along, products), mix, products, end
    )


def _written_out(
    lineage: Lineage[Mark], mix: Value, along: set[Value], products: set[Value], results: list[Value]
) -> Region:
    first, *_, last = sorted(results * 2, key=lambda value: value.position)
    scored = descendants([mix, *products], last)

    def must(value: Value) -> bool:
        if inlining.is_pointwise(value):
            return value.node in scored or (Mark.CACHED in lineage[value] and decodes(value))
        return value.node in scored or (value in along and Mark.WEIGHTS in lineage[value])

    def may(value: Value) -> bool:
        return Mark.CACHED not in lineage[value] and (value in along or inlining.is_free(value))

    terms, inside = {}, set[Value]()
    for value in results:
        terms[value], opened = inlining.inlined(value[value.axes], first, must, may)
        inside |= {value for value in opened if value.node in scored}
    leaves = [read.tensor for read in tm.reads(*terms.values())]
    cache_size = max((read.tensor.count for read in codes.stored(*terms.values())), default=0)
    if not cache_size and not any(Mark.CACHED in lineage[value] for value in leaves):
        raise NotAttention

    def is_missing(value: Value) -> bool:
        dequantised = (
            Mark.CACHED in lineage[value] and value.dtype not in CODES and value.dtype.is_floating_point
        )
        return value.node in scored or (dequantised and value.body is None and value.count >= cache_size)

    region = Region(terms, inside)
    region.check(is_missing)
    if not cache_size:
        raise NotAttention
    return region


def _along_tokens(mix: Value, lineage: Lineage[Mark]) -> tuple[set[Value], set[Value]]:
    """What `mix` reads token by token, back to the cache; and of that, the products with keys."""
    found: set[Value] = set()
    products: set[Value] = set()
    body = [mix.body] if mix.body else []
    sums = [t for t in tm.walk(body, lambda t: () if t.op in tm.REDUCTIONS else t.args) if t.op == "sum"]
    pending, seen = [(total.args[0], total.detail[0], False) for total in sums], set()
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
        elif in_score and (
            Mark.SCORES in marks or (inner.op == "sum" and term.args)
        ):  # or a piece of a `cat`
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
