"""Attention over a quantised cache. For each query, over the cached tokens `t`:

    score  = hole(Σ_d query[d] · key[t, d])                 scales, soft caps, biases and masks
    peak   = max_t score
    mass   = Σ_t exp(score - peak)
    mixed  = Σ_t exp(score - peak) · value[t]
    result = hole(peak, mass, mixed)                        usually mixed / mass

where `key` or `value` is a hole over 8-bit codes. A softmax needs no recognising: every sum of
`exp(score - shift) · x` in the user's code is `exp(peak - shift) · Σ_t exp(score - peak) · x`, and the rest
of their arithmetic stays as written. So a masked row gives what it gives in eager. A cache that is a
`cat` has one such segment for each piece.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import masks, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import segment
from fusion_backend.lowerings.attention.op import Attention
from fusion_backend.lowerings.attention.segment import CODES, WIDEST, Product, Segment
from fusion_backend.matching import algebra, outline, surroundings
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.lineage import Lineage
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.surgery import memory_order
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.patterns.attention_region import (
    Mark,
    Unquantised,
    lineage_of,
    may_attend_to_codes,
    written_out,
)
from fusion_backend.registry import register_search

MOST_SEGMENTS = 4
MOST_SDPA_ROWS = 256  # queries per cache head: 16 tokens of 16 heads
_TAIL = {"read", "cast", "mul", "div", "add", "sub", "where", "detach"}


@register_search("quantized_attention", priority=20)
def find_attention(graph: Graph) -> Iterator[Match | Miss]:
    if not may_attend_to_codes(graph):
        return
    static = graph.assuming_static(but=())
    lineage = lineage_of(static)
    generalise = Generaliser[Block](graph)
    taken: set[Any] = set()
    for value in static:
        summed = lineage.summed(value)
        if value.body is None:
            if reason := _why_unreadable(value, lineage):
                yield Miss(value, reason)
        elif Mark.WEIGHTS in summed and summed & (Mark.CACHED | Mark.SCORES) and value.node not in taken:
            try:
                block = longest_block(value, lineage, taken)
            except Unquantised:
                continue
            except Unfusable as reason:
                if Mark.CACHED in summed:
                    yield Miss(value, str(reason))
                continue
            taken |= block.nodes
            block = generalise(block, block.again)
            yield Match(block.end, block.build)


def _why_unreadable(value: Value, lineage: Lineage[Mark]) -> str | None:
    """For a softmax or SDPA over a quantised cache that has no form in index notation."""
    cached = [Mark.CACHED in marks for marks in lineage.inputs(value)]
    is_sdpa = outline.SDPA in value.operations and cached[1:3] == [True, True]
    if not (is_sdpa or ("softmax" in value.operations and any(cached))):
        return None
    if any(operand.has_size_from_data for operand in value.operands):
        return "its length is read from a tensor by the host. Pass the length as an int, or mask with it, to fuse."
    recording = value.graph.trace.recording(value.node)
    return "it has dropout. Set dropout_p=0 to fuse." if recording and not recording.repeatable else None


def longest_block(mix: Value, lineage: Lineage[Mark], taken: set[Any]) -> Block:
    """The block around the product `mix`, with as many of the casts and scales after it as fit."""

    def joins(before: Value, after: Value) -> bool:
        narrows = after.dtype.is_floating_point and 1 < after.dtype.itemsize <= before.dtype.itemsize
        return narrows and after.node not in taken and after.body is not None and after.body.op in _TAIL

    refusals = []
    for end in reversed(surroundings.tail(mix, joins)):
        try:
            return Block(mix, end, lineage)
        except Unquantised:
            raise
        except Unfusable as reason:
            refusals.append(reason)
    raise refusals[0]


# The sums over tokens


@dataclass
class Stretch:
    """A segment while it is read. `summands` has the factors beside `exp(score - peak)` in each sum."""

    name: str
    token: Axis
    keys: tuple[Product, ...]
    score: Term
    summands: dict[tuple[tuple[Term, ...], torch.dtype], Term] = field(default_factory=dict)

    @property
    def peak(self) -> Term:
        return segment.peak_of(self.name)

    def total(self, factors: Sequence[Term], dtype: torch.dtype) -> Term:
        key = tuple(factors), dtype if factors else torch.float32
        return self.summands.setdefault(key, segment.stand_in(f"{self.name}total{len(self.summands)}"))

    @property
    def terms(self) -> list[Term]:
        return [self.score, *(term for product in self.keys for term in (product.left, product.cached))]


class Sweeps:
    """Replaces each maximum and sum over tokens in a term by what the kernels compute."""

    def __init__(self, term: Term) -> None:
        self.stretches: dict[tuple[Term, tuple[Product, ...]], Stretch] = {}
        [term] = tm.rewrite([term], _settled_test)
        self._outputs = term.free
        self._seams: dict[Expr, set[Expr]] = {}
        for sweep in filter(self._is_sweep, tm.walk([term])):
            axis = sweep.detail[0]
            self._seams.setdefault(axis.size, set()).update(pieces.seams(sweep.args[0], axis))
        [self.result] = tm.rewrite([term], lambda part: self._swept(part) if self._is_sweep(part) else None)

    def _is_sweep(self, term: Term) -> bool:
        return term.op in tm.REDUCTIONS and term.free <= self._outputs

    def _swept(self, sweep: Term) -> Term:
        if len(sweep.detail) > 1 or sweep.op not in ("sum", "peak", "amax", "max"):
            raise Unfusable(_NO_SOFTMAX)
        [axis], parts = sweep.detail, []
        for start, length in pieces.stretches(axis.size, self._seams[axis.size]):
            token = Axis("token", length) if length != 1 else ix.ZERO
            body = pieces.decided(tm.substitute(sweep.args[0], {axis: start + token}))
            if token not in body.free:
                parts.append(
                    body * tm.as_number(length, body.dtype) if sweep.op == "sum" and length != 1 else body
                )
            else:
                parts.append(self._sum(body, token) if sweep.op == "sum" else self._stretch(body, token).peak)
        if sweep.op == "sum":
            return functools.reduce(operator.add, parts)
        peak = functools.reduce(functools.partial(tm.apply, "maximum", detail=0.5), parts)
        return tm.apply("detach", peak) if sweep.op == "peak" else peak

    def _sum(self, body: Term, token: Axis) -> Term:
        """`Σ_t exp(score - shift) · x` as `exp(peak - shift) · Σ_t exp(score - peak) · x`."""
        inner, outer, axes = _factors(tm.reduce("sum", [token], body), token)
        weights = [
            factor
            for factor in inner
            if any(t.op in ("sum", "peak") or _is_stand_in(t) for t in tm.walk([factor]))
        ]
        if len(axes) != 1 or len(weights) != 1:
            raise Unfusable(_NO_SOFTMAX)
        [weight], others = weights, [factor for factor in inner if factor not in weights]
        if weight.op == "where":
            return algebra.product([self._zeroed_sum(weight, others, token, body.dtype), *outer])
        if weight.op != "exp":
            raise Unfusable(_NO_SOFTMAX)
        score, shifts = _as_difference(weight.args[0]), list[Term]()
        while (
            score.op == "sub"
            and token not in score.args[1].free
            and any(map(_is_stand_in, tm.walk(score.args[1:])))
        ):
            score, shifts = _as_difference(score.args[0]), [score.args[1], *shifts]
        stretch = self._stretch(score, token)
        rescale = tm.apply("exp", functools.reduce(operator.sub, shifts, stretch.peak))
        return algebra.product([stretch.total(others, body.dtype), rescale, *outer])

    def _zeroed_sum(self, choice: Term, others: list[Term], token: Axis, dtype: torch.dtype) -> Term:
        """Weights that are set to 0 for whole rows, or again where the scores are masked, to drop NaN."""
        if (zeroed := masks.zeroed(choice)) is None:
            raise Unfusable(_NO_SOFTMAX)
        condition, weight = zeroed
        total = self._sum(tm.cast(algebra.product([weight, *others]), dtype), token)
        if token not in condition.free:
            return tm.where(condition, total, 0.0)
        for stretch in self.stretches.values():
            live, _ = masks.unmasked(stretch.score, frozenset([segment.product_at(0)]))
            if len(self.stretches) == 1 and set(live) == set(masks.conjuncts(condition)):
                return tm.where(tm.apply("eq", stretch.total([], dtype), 0.0), 0.0, total)
        raise Unfusable(
            "some weights are set to 0 after the softmax. Mask the scores with -inf instead to fuse."
        )

    def _stretch(self, score: Term, token: Axis) -> Stretch:
        """The segment with this score. Its products with the keys become the kernel's."""
        if any(map(_is_stand_in, tm.walk([score]))):
            raise Unfusable(_NO_SOFTMAX)
        keys: list[Product] = []

        def expand(term: Term) -> Term | None:
            if term.op not in tm.REDUCTIONS:
                return None
            inner, outer, axes = _factors(term, None)
            if (
                term.op != "sum"
                or token not in term.free
                or any(t.op in tm.REDUCTIONS for t in tm.walk(inner))
            ):
                raise Unfusable(_NO_SOFTMAX)
            depth = Axis(f"depth{len(keys) or ''}", ix.numel(axis.size for axis in axes))
            inner = [tm.substitute(factor, ix.flattened(axes, depth)) for factor in inner]
            keys.append(_product(inner, token, depth, term.dtype))
            return algebra.product([segment.product_at(len(keys) - 1), *outer])

        [score] = tm.rewrite(algebra.inline([score], expand), _without_rounding)
        name = f"segment{len(self.stretches)}_" if self.stretches else ""
        return self.stretches.setdefault(
            (_bare(score), tuple(keys)), Stretch(name, token, tuple(keys), _bare(score))
        )


def _settled_test(term: Term) -> Term | None:
    """A softmax is never infinite, and is NaN just where its denominator is: for whole rows."""
    if term.op == "where" and term.args[0].op == "const":
        return term.args[1 if term.args[0].detail else 2]
    if term.op not in ("eq", "ne") or not _is_softmax(weight := _bare(term.args[0])):
        return None
    if term.op == "ne" and term.args[0] is term.args[1]:
        return tm.apply("ne", weight.args[1], weight.args[1])
    is_infinite = term.op == "eq" and term.args[1].op == "const" and math.isinf(term.args[1].detail)
    return tm.const(False, torch.bool) if is_infinite else None


def _is_softmax(term: Term) -> bool:
    """Whether `term` is `exp(x - peak) / Σ exp(x - peak)`, as the softmax's rule writes it."""
    if term.op != "div" or (mass := term.args[1]).op != "sum" or (summand := mass.args[0]).op != "exp":
        return False
    shifted = summand.args[0]
    if shifted.op != "sub" or shifted.args[1] is not tm.reduce("peak", mass.detail, shifted.args[0]):
        return False
    return any(
        tm.substitute(summand, {mass.detail[0]: axis}) is term.args[0] for axis in term.free - mass.free
    )


_NO_SOFTMAX = (
    "its weights are not a softmax of the scores over the cached tokens, the axis that the product with the "
    "values sums. Take the softmax over that one axis, and apply nothing but scales to it, to fuse."
)


def _factors(total: Term, name: Axis | None) -> tuple[list[Term], list[Term], tuple[Axis, ...]]:
    """A sum's factors inside it and outside it, and its axes. The first axis gets `name`."""
    found = algebra.contraction(total, lambda term: term.op == "read")
    renamed = dict(zip(found.axes, [name] if name else [], strict=False))
    inner, outer = (
        [tm.cast(f, torch.float32) if f.dtype in CODES else f for f in factors if not _is_one(f)]
        for factors in (found.inner, found.outer)
    )
    return [tm.substitute(factor, renamed) for factor in inner], outer, found.axes


def _product(
    factors: Sequence[Term], cached: Axis | Sequence[Axis], axis: Axis, dtype: torch.dtype
) -> Product:
    """The factors that vary along `cached` make one side of the product, and the rest the other."""
    along = {cached} if isinstance(cached, Axis) else set(cached)
    left = algebra.product([factor for factor in factors if along.isdisjoint(factor.free)])
    return Product(left, algebra.product([factor for factor in factors if along & factor.free]), axis, dtype)


def _is_one(term: Term) -> bool:
    return term.op == "const" and term.detail == 1


def _is_stand_in(term: Term) -> bool:
    return term.op == "read" and not isinstance(term.tensor, Value)


def _bare(term: Term) -> Term:
    return algebra.peel(term, algebra.is_skippable, lambda part: part.op == "read")


def _as_difference(term: Term) -> Term:
    """`term` bare, with a negated maximum or sum that it adds as one that it subtracts."""
    term = _bare(term)
    for first, second in itertools.permutations(term.args if term.op == "add" else (), 2):
        if (negated := _bare(second)).op == "neg" and any(map(_is_stand_in, tm.walk([negated]))):
            return first - negated.args[0]
    return term


def _without_rounding(term: Term) -> Term | None:
    rounds = term.op == "cast" and algebra.is_skippable(term)
    return term.args[0] if rounds and any(map(_is_stand_in, tm.walk([term]))) else None


# The block in the graph


class Block:
    """The code from the cache to `end`, which is the product `mix` with the values or follows from it."""

    def __init__(self, mix: Value, end: Value, lineage: Lineage[Mark]) -> None:
        self.mix, self.end, self._lineage = mix, end, lineage
        term, self._inside = written_out(mix, end, lineage)
        self.nodes = {value.node for value in self._inside}
        self._inputs = Inputs()
        self.op = self._as_op(Sweeps(tm.cast(term, end.dtype)))
        for value in sorted(self._inside - {end}, key=lambda value: -value.position):
            if users := value.outside_uses(self._inside):
                raise Unfusable(
                    f"`{value.name}` ({value.source}), which follows from the scores, is also returned or "
                    f"used by `{users[0].name}`, so it must be written out. Drop that use to fuse."
                )

    def again(self, graph: Graph) -> Block | None:
        """The same block with more symbolic sizes, if it makes as good a kernel."""
        try:
            other = Block(graph.value(self.mix.node), graph.value(self.end.node), self._lineage)
        except Unfusable:
            return None
        differentiable = not (self.end.fake.requires_grad and other.op.sizes)
        return other if differentiable and other._outline == self._outline else None

    def build(self, builder: Builder) -> dict[Value, Any]:
        out = self._inputs.call(self.op, builder)[0]
        return {self.end: builder.shaped_like(self.end, out, memory_order(self.end.fake))}

    def _as_op(self, sweeps: Sweeps) -> Attention:
        """Sorts the result's axes into caches, rows and channels, and names what the terms read."""
        stretches, inputs = list(sweeps.stretches.values()), self._inputs
        scores = [term for stretch in stretches for term in stretch.terms]
        summands = [factor for stretch in stretches for factors, _ in stretch.summands for factor in factors]
        whole = [axis for dim in memory_order(self.end.fake) if (axis := self.end.axes[dim]) != 0]
        digits = pieces.digits([*scores, *summands], whole)
        split = {axis: ix.flatten(own, [digit.size for digit in own]) for axis, own in digits.items()}
        axes = [digit for own in digits.values() for digit in own]

        def varying(terms: Sequence[Term]) -> list[Axis]:
            free = frozenset().union(*(tm.substitute(term, split).free for term in terms))
            return [axis for axis in axes if axis in free]

        channels = [axis for axis in varying(summands) if axis not in varying(scores)]
        if not channels:
            raise Unquantised
        meanings: dict[Term, Term] = {}
        segments = [_segment(stretch, split, channels, meanings) for stretch in stretches]
        cached = [product.cached for own in segments for product in (*own.keys, own.values)]
        caches = [axis for axis in varying(cached) if axis not in channels]
        rows = [axis for axis in axes if axis not in caches + channels]
        [result] = tm.rewrite([tm.substitute(sweeps.result, split)], meanings.get)
        self._check(segments, result, caches, rows)
        fixed = [axis.size for axis in caches[1:]] + [
            all(axis.size.is_polynomial() for axis in caches + rows)
        ]
        self._outline = [(axis in caches, axis in rows) for axis in axes], fixed, len(segments)

        names = dict(
            zip(caches, ["batch", "head"] if len(caches) == 2 else _numbered("cache", caches), strict=True)
        )
        names |= dict(
            zip(rows + channels, _numbered("rows", rows) + _numbered("channels", channels), strict=True)
        )
        renamed = {axis: Axis(names[axis], axis.size) for axis in axes}
        for own in segments:
            _name_inputs(own, inputs)

        def carry(term: Term) -> Term:
            return inputs.take(pieces.clamped(tm.substitute(term, renamed)))[0]

        def ours(axes: Sequence[Axis]) -> tuple[Axis, ...]:
            return tuple(inputs.axis(renamed[axis]) for axis in axes)

        carried = tuple(dataclasses.replace(own.map(carry), token=inputs.axis(own.token)) for own in segments)
        arguments = ours(axes), ours(caches), ours(channels), carried, tm.cast(carry(result), self.end.dtype)
        invariant = self.end.graph.options.batch_invariant
        return Attention(inputs.buffers, *arguments, batch_invariant=invariant, free_sizes=inputs.sizes)

    def _check(self, segments: list[Segment], result: Term, caches: list[Axis], rows: list[Axis]) -> None:
        keys, values = (
            [read for product in products for read in tm.reads(product.cached) if read.dtype in CODES]
            for products in ([p for own in segments for p in own.keys], [own.values for own in segments])
        )
        # Quantised weights before a softmax, as in a router, are no cache: every sample has the same.
        if not (keys and values) and not any(read.free.intersection(caches) for read in keys + values):
            raise Unquantised
        widths = [product.axis.size for own in segments for product in (*own.keys, own.values)]
        widths += [
            axis.size for term in tm.walk([result]) if term.op in tm.REDUCTIONS for axis in term.detail
        ]
        if not ix.is_static(*widths) or max(widths) > WIDEST:
            raise Unfusable(f"a key or value has more than {WIDEST} elements. Use smaller heads to fuse.")
        if len(segments) > MOST_SEGMENTS:
            raise Unfusable(
                f"the cache is joined from more than {MOST_SEGMENTS} tensors. Keep it in one, and gather "
                "its pages with a table, to fuse."
            )
        count = ix.numel(axis.size for axis in rows)
        if outline.SDPA in self.mix.operations and ix.is_static(count) and count > MOST_SDPA_ROWS:
            raise Unfusable(
                f"{count} queries share each cache head, as in prefill. Past {MOST_SDPA_ROWS}, arithmetic "
                "bounds the time, and PyTorch's own kernels take it. Pass fewer tokens at once to fuse."
            )


def _segment(
    stretch: Stretch, split: dict[Axis, Expr], channels: list[Axis], meanings: dict[Term, Term]
) -> Segment:
    """Tells the product with the values from the other sums. Adds what stands for each to `meanings`."""
    channel = Axis("channel", ix.numel(axis.size for axis in channels))
    factors: list[Term] = []
    values: list[Product] = []
    for (summand, dtype), total in stretch.summands.items():
        own = [tm.substitute(factor, split) for factor in summand]
        if any(factor.free.intersection(channels) for factor in own):
            values.append(_product(own, channels, channel, dtype))
            meanings[total] = segment.mixed_of(stretch.name)
        else:
            factors.append(algebra.product(own))
            meanings[total] = segment.sum_of(stretch.name, len(factors) - 1)
    if len(values) != 1:
        raise Unfusable(
            "its softmax weights meet no values, or several. Multiply them by one tensor of values to fuse."
        )
    at_digits = functools.partial(tm.substitute, mapping=split)
    keys = tuple(product.map(at_digits) for product in stretch.keys)
    return Segment(stretch.name, stretch.token, keys, at_digits(stretch.score), tuple(factors), values[0])


def _numbered(stem: str, axes: Sequence[Axis]) -> list[str]:
    return [stem + str(at) * (len(axes) > 1) for at in range(len(axes))]


def _name_inputs(own: Segment, inputs: Inputs) -> None:
    """Names tensors by their part in the kernel, where that is plain."""
    if own.token.size.is_Symbol:
        inputs.size(own.token.size, f"{own.name}capacity")
    roles = [(p.left, "query") for p in own.keys] + [(p.cached, "keys") for p in own.keys]
    roles += [(own.values.cached, "values"), (own.values.left, "value_scales")]
    roles += [
        (t.args[1], "key_scales") for t in tm.walk([own.score]) if t.op == "mul" and _is_stand_in(t.args[0])
    ]
    for term, name in roles:
        data = [read for read in tm.reads(term) if read.dtype in CODES or read.dtype.is_floating_point]
        if data:
            inputs.parameter(min(data, key=lambda read: read.dtype.itemsize).tensor, name)
