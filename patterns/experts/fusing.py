"""Finds where a block of experts ends, and decides whether it fuses."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import symints
from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.device import describe
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.lowerings.experts import cost
from fusion_backend.lowerings.experts.op import Experts
from fusion_backend.matching import limits, prefilter, quantisation, regions
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.size_hints import example_size, points
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.experts import candidates, skeleton
from fusion_backend.patterns.experts.calls import SCATTERS
from fusion_backend.patterns.experts.candidates import Chain
from fusion_backend.patterns.experts.carrying import Carrier
from fusion_backend.patterns.experts.pairs import NotExperts, PairReader, PairTerms, axes_of, located
from fusion_backend.patterns.experts.routing import routing_of
from fusion_backend.skeleton import Miss

_MOST_PAIRS = 2**31
_MOST_CHOICES = 64  # A longer sum is over something else, such as the tokens.
_FEW_FLOAT32_PAIRS = 8
_TOO_MANY = f"it routes 2³¹ rows or more, or over {_MOST_CHOICES} for a token. Cut it in pieces to fuse."
_NO_SKELETON = (
    "its products are not one or two of the same rows and then one more, each with the matrix of the row's "
    "expert."
)


@dataclass(frozen=True)
class ExpertBlock:
    """A block that fuses: `op` takes the place of the calls in `nodes`, and gives the sum in `end`."""

    end: Value
    nodes: Collection[fx.Node]
    terms: PairTerms
    inputs: Inputs
    op: Experts

    def build(self, builder: Builder) -> dict[Value, Any]:
        total = builder.shaped_like(self.end, self.inputs.call(self.op, builder)[0])
        if self.terms.whole is not self.terms.total:
            whole = tm.cast(self.terms.whole, self.end.dtype)
            total = builder.tensor(whole, axes_of(self.end), {self.terms.total.tensor: total})
        return {self.end: total}


def blocks(graph: Graph, chains: Iterable[Chain]) -> Iterator[ExpertBlock | Miss]:
    """Each chain as a block or a miss. One that turns out not to be experts gives neither."""
    static, generalise = graph.assuming_static(but=()), Generaliser[ExpertBlock](graph)
    decoded = functools.cache(lambda: quantisation.decoded_values(graph))

    def again(chain: Chain, end: fx.Node, other: Graph) -> ExpertBlock | None:
        with contextlib.suppress(Unfusable):
            return _block(chain, other.value(end), decoded())
        return None

    for chain in chains:
        second, refusals = static.value(chain.second), list[Unfusable]()
        for end in _ends(second):
            try:
                block = _block(chain, end, decoded())
            except Unfusable as refusal:
                refusals.append(refusal)
            else:
                yield generalise(block, functools.partial(again, chain, end.node))
                break
        else:
            if candidates.is_grouped(second) or not any(isinstance(own, NotExperts) for own in refusals):
                yield Miss(second, str(refusals[0]))


def _ends(second: Value) -> list[Value]:
    """Where the block might end: at the sum over the choices, or else as soon as its rows are in the tokens' order."""

    def sums(value: Value) -> bool:
        return not candidates.is_cheap(value) and value.count < second.count

    def users(value: Value) -> list[Value]:
        return regions.consumers(value) if value is second or not candidates.has_sum(value) else []

    walk = regions.forward(second, users, lambda value: value.dtype in FLOATS)
    after = [*itertools.islice(walk, limits.LONGEST_EPILOGUE)]
    ends = [_with_its_cast(own) for own in itertools.islice(filter(sums, after), 1)]
    if not candidates.is_grouped(second):
        return [*ends, second]
    moved = (own for own in after if own.operations & SCATTERS or candidates.is_gather(own))
    return [*dict.fromkeys([*ends, *itertools.islice(moved, 1)])] or [second]


def _with_its_cast(total: Value) -> Value:
    """`total`, or the cast of it that is its only use."""
    for after in regions.consumers(total) if regions.sole_use(total) else ():
        is_narrower = after.dtype in FLOATS and after.dtype.itemsize < total.dtype.itemsize
        if is_narrower and after.body is tm.cast(total[total.axes], after.dtype):
            return after
    return total


def _block(chain: Chain, end: Value, decoded: Collection[fx.Node]) -> ExpertBlock:
    graph, trains, reader = end.graph, end.fake.requires_grad, PairReader(chain, end)
    terms = reader.read()
    if not ix.is_static(*(axis.size for own in terms.products for axis in (own.column, *own.term.detail))):
        raise Unfusable("a width of its experts is symbolic. Keep their shapes static to fuse.")
    routing = routing_of(terms, trains) if terms.products[1:] else None
    if not routing or not (bound := skeleton.bind(routing.terms, routing.expert)):
        raise NotExperts(_NO_SKELETON)
    if not (graph.options.batch_invariant or terms.pair_axes <= routing.expert.term.free):
        raise NotExperts("whole sequences share an expert, and a batched product suits that.")
    if value := _escaping(graph.values(reader.nodes), end):
        raise Unfusable(
            f"{located(value)} is also used outside the experts, and the kernels do not store it."
        )
    if points(graph, terms.pair_axes) >= _MOST_PAIRS or points(graph, terms.choice_axes) > _MOST_CHOICES:
        raise Unfusable(_TOO_MANY)
    # Before a grouped product, Inductor writes all the quantised weights out. So may we, if we cannot decode them.
    for codes in [decoded, ()] if decoded and terms.groups else [decoded]:
        carrier = Carrier(end, routing, codes)
        op = carrier.op(*bound)
        if not (reason := op.layer.objection(trains) or _why_slower(op, terms, end)):
            return ExpertBlock(end, reader.nodes, terms, carrier.inputs, op)
    raise Unfusable(reason)


def _escaping(inside: Sequence[Value], end: Value) -> Value | None:
    """The first value that would keep the old products alive. `empty_like` and its kin need only its shape."""
    fills = [user for value in inside for user in value.users if prefilter.fills(user)]
    floats = (value for value in inside if value is not end and value.dtype.is_floating_point)
    return min(regions.escaping(floats, [*inside, *fills]), key=lambda value: value.position, default=None)


def _why_slower(op: Experts, terms: PairTerms, end: Value) -> str | None:
    if end.graph.options.batch_invariant or end.graph.options.interpret:
        return None
    if terms.groups:
        tokens = compute(ix.extent(terms.token_axes), functools.partial(example_size, end.graph))
        has_at_most = functools.partial(symints.is_at_most, tokens)
        return cost.objection(op.layer, has_at_most, describe(end.fake.device), op.trains)
    # Without a sort, Inductor's time grows with each pair, so a symbolic number of them always fuses.
    pairs = ix.extent(terms.pair_axes)
    is_fixed = ix.is_static(pairs) and not any(map(end.graph.assumptions, end.fake.shape[:-1]))
    if op.layer.dtype == torch.float32 and is_fixed and pairs <= _FEW_FLOAT32_PAIRS:
        return "for so few rows in float32, Inductor's kernels are as fast. Nothing needs to change."
    return None
