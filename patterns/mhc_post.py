"""The post step of hyper-connections, which spreads a sublayer's output `y` over the streams:

    X'[j] = post[j] · y + Σ_i comb[i, j] · X[i]

or, without `comb`, `X'[j] = post[j] · y + X[j]`, where `post` is computed from `X` or both are inputs.

Where `X'` feeds a pre step, the two become one op.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import eager
from fusion_backend.arguments import FLOATS
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc.operands import MOST_STREAMS
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.lowerings.mhc.pre import MhcPostPre, MhcPre
from fusion_backend.matching import algebra, inlining, lineage, surroundings
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.norms import normalised_tensors
from fusion_backend.matching.rowwise import Rows
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.patterns.mhc_outline import has_matrix_product, may_spread
from fusion_backend.registry import register_search


@register_search("mhc_post", priority=21)
def find_post_steps(graph: Graph) -> Iterator[Match | Miss]:
    static, generalise = graph.assuming_static(but=()), Generaliser[PostStep](graph)
    residuals = functools.cache(lambda: normalised_tensors(graph))
    for total in (static.value(value.node) for value in graph if may_spread(value)):
        for at in Indices.choices(total):
            step = PostStep.of(total, at)
            if step and not (graph.options.batch_invariant and step.may_spread_over_the_batch(residuals())):
                yield generalise(step, step.again).match()
                break


@dataclass(frozen=True)
class Indices:
    """One way to see a value as `[token, j, column]`."""

    token: Expr
    i: Axis  # the old stream
    j: Axis  # the new stream
    column: Axis
    element: Term  # the value's
    sizes: tuple[Expr, ...]  # its shape, with dimensions that a reshape joined apart again
    order: tuple[int, ...]  # those of the tokens, then that of the streams, then that of the columns

    @staticmethod
    def choices(total: Value) -> Iterator[Indices]:
        """The streams may be on any axis. The columns are on the last of the others."""
        if (body := algebra.unstacked(total[total.axes]) or total.body) is None:
            return
        addends = [algebra.peel(addend, algebra.is_skippable) for addend in algebra.addends(body)]
        whole = [axis for axis in total.axes if axis != 0]
        [body, *_], [axes] = surroundings.untangled([body, *addends], whole)
        sizes, dims = tuple(axis.size for axis in axes), range(len(axes))
        for stream in sorted(dims, key=lambda dim: (dim != len(axes) - 2, -dim)) if len(axes) > 1 else ():
            *lead, last = [dim for dim in dims if dim != stream]
            if ix.is_static(sizes[stream], sizes[last]) and sizes[stream] <= MOST_STREAMS:
                token = Axis("token", ix.numel(sizes[dim] for dim in lead)) if lead else ix.ZERO
                i, j, column = Axis("i", sizes[stream]), Axis("j", sizes[stream]), Axis("column", sizes[last])
                names = ix.flattened([axes[dim] for dim in lead], token) | {
                    axes[stream]: j,
                    axes[last]: column,
                }
                yield Indices(token, i, j, column, tm.substitute(body, names), sizes, (*lead, stream, last))

    @property
    def is_usual(self) -> bool:
        """Whether the value is `[..., n, H]`, or a reshape of that."""
        return self.order == tuple(sorted(self.order))

    def is_operand(self, term: Term) -> bool:
        """No operand of the step varies with both the new stream and the column."""
        return term.op == "read" and not {self.j, self.column} <= term.free

    def factors(self, addend: Term, summed: Sequence[Axis]) -> tuple[Term, Term] | None:
        """`addend` as `Σ small · wide` over `summed`, where only `wide` varies with the column."""
        found = algebra.contraction(addend, self.is_operand)
        if [axis.size for axis in found.axes] != [axis.size for axis in summed]:
            return None
        terms = [
            tm.substitute(f, dict(zip(found.axes, summed, strict=True))) for f in (*found.inner, *found.outer)
        ]
        wide = [term for term in terms if self.column in term.free]
        small = [algebra.peel(term, algebra.is_skippable) for term in terms if term not in wide]
        if len(wide) != 1 or self.j in wide[0].free or not any(self.j in term.free for term in small):
            return None
        gate = algebra.product(
            small
        )  # Several factors are multiplied in float32: float16 might not hold them.
        return gate if len(small) == 1 else tm.cast(
            gate, torch.promote_types(gate.dtype, torch.float32)
        ), wide[0]


@dataclass(frozen=True)
class PostStep:
    total: Value
    at: Indices
    streams: Term  # over i
    layer: Term
    post: Term
    comb: Term | None

    @staticmethod
    def of(total: Value, at: Indices) -> PostStep | None:
        element = algebra.peel(at.element, algebra.is_skippable, at.is_operand)
        addends = algebra.addends(element, at.is_operand)
        for parts in (element.args, addends) if element.op == "add" else [addends]:
            for place, part in enumerate(parts):
                spread, others = at.factors(part, []), [*parts[:place], *parts[place + 1 :]]
                if spread and (carried := _carried(others, at, spread[0])):
                    return PostStep(total, at, carried[1], spread[1], spread[0], carried[0])
        return None

    def again(self, graph: Graph) -> PostStep | None:
        """The same step with more symbolic sizes."""
        total = graph.value(self.total.node)
        at = next((at for at in Indices.choices(total) if at.order == self.at.order), None)
        return PostStep.of(total, at) if at else None

    def may_spread_over_the_batch(self, residuals: Sequence[Rows]) -> bool:
        """Whether the streams might be samples, as in `h + g[:, None] * v`, which is a step only in a small batch.

        They are not if a norm runs over all of them, or if `comb` mixes them and they follow the first dimension.
        """
        at, sources = self.at, tm.reads(algebra.peel(self.streams))
        width = at.i.size * at.column.size
        if any(
            rows.source.node is sources[-1].tensor.node and rows.column.size == width for rows in residuals
        ):
            return False
        first = ix.axes_of(*(index for read in sources for index in read.indices[:1]))
        leads = ix.numel(at.sizes[: at.order[-2] + 1]) <= self.total.shape[0]
        return self.comb is None or bool(leads or first & {at.i, at.column})

    def match(self) -> Match | Miss:
        terms = [self.streams, self.layer, self.post, *filter(None, [self.comb])]
        if others := {self.total.dtype, *(term.dtype for term in terms)} - set(FLOATS):
            return Miss(
                self.total, f"it has {others.pop()} operands. Use bfloat16, float16 or float32 to fuse."
            )
        if not all(map(algebra.may_regroup, terms[2:])):
            return Miss(
                self.total,
                "a scale follows one of its products, and might overflow or flush to zero if it came first. "
                "Apply it to the gate to fuse.",
            )
        if self._has_streams_innermost and not has_matrix_product(self.total):
            return Miss(
                self.total,
                "its streams are innermost in memory, where Inductor's one kernel is faster than ours and the "
                "copy after it. Store the residual as [..., n, H] to fuse.",
            )
        return Match(self.total, self._build)

    @property
    def _has_streams_innermost(self) -> bool:
        return self.at.order[-2] == len(self.at.order) - 1 and eager.typical(self.total.fake.stride(-1)) == 1

    def _build(self, builder: Builder) -> dict[Value, Any]:
        at, inputs, result = self.at, Inputs(), surroundings.narrowed(self.total)
        inputs.size(ix.numel(at.sizes[dim] for dim in at.order[:-2]), "tokens")
        streams = inputs.view("streams", algebra.peel(self.streams), [at.token, at.i, at.column])
        layer = inputs.view("layer", algebra.peel(self.layer), [at.token, at.column])
        post = inputs.view("post", self.post, [at.token, at.j])
        comb = inputs.view("comb", self.comb, [at.token, at.i, at.j]) if self.comb else None
        tokens, n, hidden = streams.shape
        op = MhcPost(
            (tokens, int(n), int(hidden)),
            streams.dtype,
            layer.dtype,
            post.dtype,
            comb.dtype if comb else None,
            result.dtype,
        )
        out = inputs.call(op, builder)[0]
        if not at.is_usual:
            out = out.reshape([builder.size(at.sizes[dim]) for dim in at.order])
            out = out.permute([at.order.index(dim) for dim in sorted(at.order)])
        return {result: builder.shaped_like(result, out)}


def _carried(addends: Sequence[Term], at: Indices, post: Term) -> tuple[Term | None, Term] | None:
    """`comb` and `X`, if `addends` are the old streams' part: one sum, one term per stream, or `X[j]` itself."""
    if len(addends) == 1:
        found = at.factors(addends[0], [at.i])
        if found and at.i in found[0].free and at.i in found[1].free:
            return found
        [streams] = addends
        source = algebra.peel(streams)
        if source.op != "read" or not {at.j, at.column} <= streams.free or not at.is_usual:
            return None
        # After a graph break both are inputs, and where the gate came from cannot be seen.
        is_input = all(term.op == "read" and term.tensor.node.op == "placeholder" for term in (post, source))
        is_input = is_input and _has_fixed_streams(source, at.j)
        return (
            (None, tm.substitute(streams, {at.j: at.i}))
            if is_input or lineage.follows_from(post, source.tensor)
            else None
        )
    pairs = [at.factors(addend, []) for addend in addends]
    if len(pairs) != at.i.size or not all(pairs):
        return None
    comb, stacked = (
        algebra.rolled([algebra.peel(pair[side]) for pair in pairs if pair], at.i) for side in (0, 1)
    )
    return (comb, stacked) if comb and stacked else None


def _has_fixed_streams(read: Term, stream: Axis) -> bool:
    """A symbolic size may be a length."""
    sizes = zip(read.indices, read.tensor.fake.shape, strict=True)
    return all(isinstance(size, int) for index, size in sizes if index.has(stream))


@register_search("mhc_post_pre", priority=19)
def find_post_then_pre(graph: Graph) -> Iterator[Match]:
    posts = {results[0]: (op, inputs) for op, inputs, results in graph.calls(MhcPost) if results}
    for pre, (residual, *parameters), results in graph.calls(MhcPre):
        element = algebra.peel(residual[residual.axes], through=lambda cast: False)
        if element.tensor in posts and algebra.is_reshape(element, residual):
            post, inputs = posts.pop(element.tensor)
            fused = MhcPostPre.of(post, pre)
            # A mix needs the post step's very streams. Without one, any view of the same elements will do.
            fits = pre.inputs[0] == post.outputs[0] or (
                pre.mix is None and pre.inputs[0].shape[0] == post.shape[0]
            )
            if fits and all(inlining.is_computable(value, element.tensor) for value in parameters):
                yield Match(
                    element.tensor,
                    functools.partial(_build_post_pre, fused, inputs, parameters, element.tensor, results),
                )


def _build_post_pre(
    op: MhcPostPre,
    inputs: list[Value],
    parameters: list[Value],
    residual: Value,
    results: dict[int, Value],
    builder: Builder,
) -> dict[Value, Any]:
    outputs = op(
        *map(builder.value, inputs), *(builder.tensor(value[value.axes], value.axes) for value in parameters)
    )
    return {residual: outputs[0]} | {value: outputs[1 + at] for at, value in results.items()}
