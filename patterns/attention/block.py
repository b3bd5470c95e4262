"""Makes the op for one attention: sorts its axes, and names the tensors that its terms read."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from fusion_backend.ir import algebra, codes, index_checks
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import normalisation, segment, tiles
from fusion_backend.lowerings.attention.finite_masks import ScoreCheck
from fusion_backend.lowerings.attention.op import Attention
from fusion_backend.lowerings.attention.segment import WIDEST, CacheProduct, Segment, is_placeholder
from fusion_backend.matching import regions
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.size_hints import points
from fusion_backend.matching.skeleton import layouts
from fusion_backend.matching.surgery import memory_order
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.attention import checks, holes, library, skeleton
from fusion_backend.patterns.attention.candidates import Candidate, NotAttention
from fusion_backend.patterns.attention.segments import DraftSegment, TokenReductions

_EPILOGUE = {"read", "cast", "mul", "div", "add", "sub", "where", "detach"}
_LONGEST_EPILOGUE = 8


def longest_block(candidate: Candidate, taken: set[Any]) -> FusedAttention:
    """The block around a product with values, with as many of the casts and scales after it as fit."""
    ends = [candidate.mix]

    def normalises(after: Value) -> bool:
        """Whether `after` reads only values that follow from the scores. Other code is left to Inductor."""
        scored = regions.descendants([candidate.mix, *map(after.graph.value, candidate.products)], after)
        return all(source.node in scored for source in after.sources)

    def joins(after: Value) -> bool:
        if len(ends) == _LONGEST_EPILOGUE or not regions.sole_use(before := ends[-1]) or after.node in taken:
            return False
        narrows = after.dtype.is_floating_point and 1 < after.dtype.itemsize <= before.dtype.itemsize
        is_simple = after.body and after.body.op in _EPILOGUE and not algebra.reductions(after.body)
        fits = narrows and is_simple and ix.numel(after.shape) == ix.numel(before.shape)
        # The backward kernels take a coefficient of 0 for zeroed weights, which give the values no NaN.
        zeroes = after.body and after.body.op == "where" and after.fake.requires_grad
        return bool(fits) and not zeroes and bool(candidate.decoded or normalises(after))

    for end in regions.forward(candidate.mix, regions.consumers, joins):
        ends.append(end)
    refusals = []
    for end in reversed(ends):
        try:
            return FusedAttention(candidate, end)
        except Unfusable as reason:
            refusals.append(reason)
    raise refusals[0]


class FusedAttention:
    """The code from the queries and keys to `end`, which is the product with the values or follows from it."""

    def __init__(self, candidate: Candidate, end: Value) -> None:
        self._candidate, self.mix, self.end = candidate, end.graph.value(candidate.mix.node), end
        self._results, inside = holes.grown(candidate, end)
        self.at = min(self._results, key=lambda value: value.position)
        self.nodes = {value.node for value in inside}
        self._inputs = Inputs(by_role=True)
        self._orders: dict[Value, list[int]] = {}  # for each further result, its axes' places among the op's
        self.op = self._as_op()
        for value in sorted(inside - self._results.keys(), key=lambda value: -value.position):
            if users := value.outside_uses(inside):
                raise holes.used_elsewhere(value, users[0])
        self._choose_gradient()

    def again(self, graph: Graph) -> FusedAttention | None:
        """The same block with more symbolic sizes, if it makes as good a kernel."""
        try:
            other = FusedAttention(self._candidate, graph.value(self.end.node))
        except (Unfusable, NotAttention):
            return None
        differentiable = not (self._needs_gradient and other.op.sizes)
        return other if differentiable and other._outline == self._outline else None

    def build(self, builder: Builder, summaries: dict[Any, Any]) -> dict[Value, Any]:
        """`summaries` holds the mask summaries that earlier blocks of the graph have made, for reuse."""
        inputs = self._inputs
        if library.is_called(self):
            outs = [library.called(self.op, inputs.evaluator(builder))]
        else:
            for summary in self.op.summaries.values():
                context = builder.at.node.meta.get("custom")  # Another stream makes its own.
                reads = inputs.arguments(summary)[bool(summary.anchor) :]
                key = dataclasses.replace(summary, anchor=None), reads, repr(context)
                if key not in summaries or summaries[key].node not in builder.graph.nodes:
                    summaries[key] = inputs.call(summary, builder)[0]
                inputs.add(summary.outputs[0], functools.partial(Builder.adopt, proxy=summaries[key]))
            for check in self.op.score_checks.values():
                inputs.add(check.element.tensor, functools.partial(_checked_scores, check, inputs))
            for buffer in self.op.tensors if self._needs_gradient else ():
                inputs.add(buffer, functools.partial(Builder.saveable, value=inputs.value(buffer)))
            outs = inputs.call(self.op, builder)
        results = {self.end: builder.shaped_like(self.end, outs[0], memory_order(self.end.fake))}
        for at, (value, order) in enumerate(self._orders.items(), 1):
            results[value] = builder.shaped_like(value, outs[at].permute(order or [0]))
        return results

    @property
    def _needs_gradient(self) -> bool:
        return any(value.fake.requires_grad for value in self._results)

    def _as_op(self) -> Attention:
        """Sorts the result's axes into caches, rows and channels."""
        (_, term), *further = self._results.items()
        reductions = TokenReductions([term := tm.cast(term, self.end.dtype)])
        drafts = list(reductions.drafts.values())
        scores = [term for draft in drafts for term in draft.terms]
        summands = [factor for draft in drafts for factors, _ in draft.summands for factor in factors]
        split, axes, logical = layouts.digits(self.end, [*scores, *summands])

        def varying(terms: Sequence[Term]) -> list[Axis]:
            free = tm.free_axes(*(tm.substitute(term, split) for term in terms))
            return [axis for axis in axes if axis in free]

        channels = [axis for axis in varying(summands) if axis not in varying(scores)]
        has_codes = bool(codes.stored(*summands))
        if not channels or not (has_codes or any(draft.keys for draft in drafts)):
            raise NotAttention
        orders = {}
        if further:
            logical = [axis for axis in logical if axis not in channels]
            term = tm.substitute(term, split)
            found = {value: _aligned(term, value, own, logical) for value, own in further}
            orders = {value: order for value, (order, _) in found.items()}
            reductions, split = TokenReductions([term, *(own for _, own in found.values())]), {}
        meanings: dict[Term, Term] = {}
        segments = [_segment(draft, split, channels, meanings) for draft in reductions.drafts.values()]
        cached = [term for own in segments for term in skeleton.shared_by_rows(own)]
        caches = [axis for axis in varying(cached) if axis not in channels]
        rows = [axis for axis in axes if axis not in caches + channels]
        results = tm.rewrite([tm.substitute(result, split) for result in reductions.results], meanings.get)
        self._check(segments, results, caches)
        is_polynomial = all(axis.size.is_polynomial() for axis in caches + rows)
        roles = [(axis in caches, axis in rows) for axis in axes]
        self._outline = roles, [axis.size for axis in caches[1:]], is_polynomial, len(segments)

        names = ["batch", "head"] if len(caches) == 2 else _numbered("cache", caches)
        names += _numbered("rows", rows) + _numbered("channels", channels)
        renamed = {a: Axis(name, a.size) for a, name in zip(caches + rows + channels, names, strict=True)}
        inputs = self._inputs
        for own in segments:
            _name_inputs(own, inputs)

        def carry(term: Term) -> Term:
            return inputs.take(index_checks.clamped(tm.substitute(term, renamed)))[0]

        def ours(axes: Sequence[Axis]) -> tuple[Axis, ...]:
            return tuple(inputs.axis(renamed[axis]) for axis in axes)

        carried = tuple(dataclasses.replace(own.map(carry), token=inputs.axis(own.token)) for own in segments)
        result, *row_results = map(tm.cast, map(carry, results), [value.dtype for value in self._results])
        needed = [check for own in segments for check in checks.of_segment(own, channels)]
        needed += index_checks.need(results)
        carried_checks = tuple(check.map(carry, inputs.size) for check in dict.fromkeys(needed))
        op = Attention(
            inputs.buffers,
            axes=ours(axes),
            caches=ours(caches),
            channels=ours(channels),
            segments=carried,
            result=result,
            row_results=tuple(row_results),
            batch_invariant=self.end.graph.options.batch_invariant,
            free_sizes=inputs.sizes,
            checks=carried_checks,
        )
        by_row = [*op.caches, *op.rows.axes]
        self._orders = {value: [*map(by_row.index, ours(order))] for value, order in orders.items()}
        self._many_rows = points(self.end.graph, rows) > tiles.FEW_QUANTISED_ROWS
        return op

    def _check(self, segments: list[Segment], results: list[Term], caches: list[Axis]) -> None:
        keys = codes.stored(*(product.cached for own in segments for product in own.keys))
        values = codes.stored(*(own.values.cached for own in segments))
        # Quantised weights before a softmax, as in a router, are no cache: every sample has the same.
        is_cache = (keys and values) or any(read.free.intersection(caches) for read in keys + values)
        widths = [product.axis.size for own in segments for product in (*own.keys, own.values)]
        widths += [axis.size for term in tm.walk(results) if term.op in tm.REDUCTIONS for axis in term.detail]
        fits = ix.is_static(*widths) and max(widths) <= WIDEST
        # One sample's cache of one head looks like such weights, and under batch invariance the batch may not decide.
        is_cache = is_cache or (fits and self.end.graph.options.batch_invariant)
        if self._candidate.decoded and not is_cache:
            raise NotAttention
        if not fits:
            raise Unfusable(f"a key or value has more than {WIDEST} elements. Use smaller heads to fuse.")

    def _choose_gradient(self) -> None:
        """Takes the backward kernels if they fit. The fallbacks take any code, but are fast only for a few queries."""
        op, obstacle = self.op, None
        if op.coefficient is None:
            obstacle = (
                "its weights or its result are changed by more than a scale for each query or each key. "
                "Apply that change after the attention to fuse."
            )
        elif self._needs_gradient:
            gates = [self._inputs.value(own.tensor) for own in normalisation.bare_parameters(op.coefficient)]
            if normalisation.differentiates_max(op.coefficient, *op.row_results):
                obstacle = "its result depends on the largest score, which gets a gradient. Detach the maximum to fuse."
            elif op.coefficient.free.intersection(op.channels) or any(v.fake.requires_grad for v in gates):
                obstacle = (
                    "its weights are scaled by a learned gate. Apply the gate after the attention to fuse."
                )
            else:
                self.op = dataclasses.replace(op, trains=True)
        # Under batch invariance the number of rows may not decide.
        if obstacle and not self._candidate.decoded and (self._many_rows or op.batch_invariant):
            raise Unfusable(obstacle)


def _checked_scores(check: ScoreCheck, inputs: Inputs, builder: Builder) -> Any:
    return check.tensor(inputs.evaluator(builder))


def _aligned(result: Term, value: Value, term: Term, axes: Sequence[Axis]) -> tuple[Sequence[Axis], Term]:
    """The order of the attention's `axes` that runs through `value`, and its element `term` at those axes."""
    count = len(TokenReductions([result]).drafts)
    for order in itertools.permutations(axes):
        shape = [axis.size for axis in order]
        if ix.numel(shape) != ix.numel(value.shape):
            break
        place = ix.reshape(order, shape, value.shape)
        if not any(index.has(ix.Quotient, ix.Remainder) for index in place):
            own = tm.substitute(term, {a: i for a, i in zip(value.axes, place, strict=True) if a != 0})
            try:
                if len(TokenReductions([result, own]).drafts) == count:
                    return order, own
            except Unfusable:
                continue
    raise holes.used_elsewhere(value, value.outside_uses([])[0])


def _segment(
    draft: DraftSegment, split: dict[Axis, Expr], channels: list[Axis], meanings: dict[Term, Term]
) -> Segment:
    """Binds each of the draft's sums to the skeleton, and adds the kernel's placeholder for it to `meanings`."""
    channel = Axis("channel", ix.extent(channels))
    factors: list[Term] = []
    values: list[CacheProduct] = []
    at_digits = functools.partial(tm.substitute, mapping=split)
    score = at_digits(draft.score)
    for (summand, dtype), total in sorted(draft.summands.items(), key=lambda pair: bool(pair[0][0])):
        parts = skeleton.bind_sum(score, draft.token, channels, [*map(at_digits, summand)])
        if "value" in parts:
            values.append(CacheProduct(parts["scale"], parts["value"], channel, dtype))
            meanings[total] = segment.accumulator_of(draft.name)
        else:
            factors.append(parts["share"])
            meanings[total] = segment.sum_of(draft.name, len(factors) - 1)
    if not draft.keys:
        raise Unfusable(
            "some of its scores are no product of queries with keys. Compute them all by a product to fuse."
        )
    if len(values) != 1:
        raise Unfusable(
            "its softmax weights meet no values, or several. Multiply them by one tensor of values to fuse."
        )
    keys = tuple(product.map(at_digits) for product in draft.keys)
    return Segment(draft.name, draft.token, keys, score, tuple(factors), values[0], draft.drops_nan)


def _numbered(stem: str, axes: Sequence[Axis]) -> list[str]:
    return [stem + str(at) * (len(axes) > 1) for at in range(len(axes))]


def _name_inputs(own: Segment, inputs: Inputs) -> None:
    """Names tensors by their part in the kernel, where that is plain."""
    if own.token.size.is_Symbol:
        inputs.size(own.token.size, f"{own.name}capacity")
    roles = [(p.left, "query") for p in own.keys] + [(p.cached, "keys") for p in own.keys]
    roles += [(own.values.cached, "values"), (own.values.left, "value_scales")]
    scaled = (term for term in tm.walk([own.score]) if term.op == "mul" and is_placeholder(term.args[0]))
    roles += [(term.args[1], "key_scales") for term in scaled]
    for term, name in roles:
        floats = (read for read in tm.reads(term) if read.dtype.is_floating_point)
        if data := codes.stored(term) + sorted(floats, key=lambda read: read.dtype.itemsize):
            inputs.parameter(data[0].tensor, name)
