"""The products of a few rows with a stored or a quantised matrix."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import fx

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.tiles import SHORTEST_DECODED_STEP
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra, index_checks
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.projection.tiles import MOST_TOKENS
from fusion_backend.matching import prefilter, quantisation
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.regions import Epilogue
from fusion_backend.matching.skeleton.search import Search
from fusion_backend.patterns.projection import cost, skeleton
from fusion_backend.skeleton import Bound

_CALLS = prefilter.PRODUCTS - {prefilter.SDPA}
_NORMALISING = prefilter.SCALINGS | {"add", "sub", "rsqrt", "sqrt"}
_SHORTEST_SUM = 16  # A shorter one is a low-rank update, with no weight to speak of.
_NEAREST = 12  # values between a product and the sum of its norm


@dataclass(frozen=True, eq=False)
class Linear:
    """`value`, whose element at `token` and `column` is `element`. That reads `total`, the sum of `x * weight`."""

    value: Value
    token: Axis
    column: Axis
    k: Axis
    x: Term
    weight: Term
    total: Term
    element: Term
    dtype: torch.dtype
    is_quantised: bool

    def at(self, indices: tuple[Expr, ...]) -> Term:
        token = ix.flatten(indices[:-1], self.value.shape[:-1])
        return tm.substitute(self.element, {self.token: token, self.column: indices[-1]})


class Linears:
    """The `Linear`s of one graph. The graph's sizes are taken as static, but for a batch."""

    def __init__(self, graph: Graph) -> None:
        is_off = graph.options.batch_invariant or graph.trace.trains
        found = [] if is_off else [value for value in graph if _may_be_linear(value)]
        self.graph = graph.assuming_static(but=[size for value in found for size in value.shape[:-1]])
        self.candidates = [self.graph.value(value.node) for value in found]
        self._search = Search(skeleton.linear, self.graph, grows=False)
        self.taken = self._search.taken  # by the groups so far. No operand is looked for behind these.

    @functools.cached_property
    def _decoded(self) -> set[fx.Node]:
        return quantisation.decoded_values(self.graph)

    @functools.cached_property
    def _takes_quantised(self) -> bool:
        """Whether some quantised product has a norm or a sibling. If all are alone, they are `einsum`'s."""
        quantised = [value for value in self.candidates if self._has_codes(value)]
        return any(self.siblings(value)[1:] or _may_have_norm(value) for value in quantised)

    def quantised(self) -> set[fx.Node]:
        found = (self.bound(value) for value in self.candidates if self._has_codes(value))
        return {own.value.node for own in found if own and own.is_quantised}

    def siblings(self, value: Value) -> list[Value]:
        """By names alone: `value`, and the later products that may have its input."""
        ours = self._inputs[value]
        return [
            v
            for v in self.candidates
            if v.position >= value.position and not ours.isdisjoint(self._inputs[v])
        ]

    def bound(self, value: Value) -> Linear | None:
        if (
            value.node in self.taken
            or value.body is None
            or (self._has_codes(value) and not self._takes_quantised)
        ):
            return None
        m = next(self._search.bindings(Epilogue((value,)), casts=False), None)
        found = m and self._linear(m)
        return found if found and cost.may_gain(found) else None

    @functools.cached_property
    def _inputs(self) -> dict[Value, set[Value]]:
        return {value: {*prefilter.origins(_operands(value)[0])} for value in self.candidates}

    def _has_codes(self, value: Value) -> bool:
        return _operands(value)[1].node in self._decoded

    def _linear(self, m: Bound) -> Linear | None:
        [bound], [(layout, element)], value = m.sums.values(), m.results, m.at
        groups = [m.axes.get(index, ()) for index in (skeleton.t, skeleton.n, skeleton.k)]
        token, column, k = axes = [*map(Axis, ("token", "column", "k"), map(ix.extent, groups))]
        is_matrix = (
            layout.is_in_order and column.size == value.shape[-1] and ix.is_static(column.size, k.size)
        )
        if not is_matrix or k.size < _SHORTEST_SUM or m.objection():
            return None
        at = {
            old: new
            for own, axis in zip(groups, axes, strict=True)
            for old, new in ix.flattened(own, axis).items()
        }
        x, weight = (tm.substitute(m.terms[name], at) for name in ("x", "weight"))
        x = tm.undetached(
            algebra.peel(x, keep=lambda term: term.op == "read" and term.tensor.node in self.taken)
        )
        if x.op != "read" or x.args or x.dtype not in FLOATS or x.tensor.node in self._decoded:
            return None
        is_quantised = quantisation.is_decoded(weight, self._decoded)
        stored = self._codes(weight, value, k) if is_quantised else self._floats(weight)
        total = Buffer(f"product{value.position}", (token.size, column.size), torch.float32)[token, column]
        [element] = tm.rewrite(
            [tm.substitute(element, at)], lambda term: total if term.tensor in m.sums else None
        )
        dtype, is_matmul = bound.precision
        if stored is None or not is_matmul or dtype not in FLOATS or unsupported(stored, element):
            return None
        return Linear(value, token, column, k, x, stored, total, element, dtype, is_quantised)

    def _floats(self, weight: Term) -> Term | None:
        read = tm.undetached(algebra.peel(weight, algebra.is_skippable))
        is_stored = read.op == "read" and not read.args and self.graph.trace.is_input(read.tensor.node)
        return read if is_stored and read.dtype in FLOATS else None

    def _codes(self, weight: Term, at: Value, k: Axis) -> Term | None:
        found = quantisation.decoding(weight, at, self._decoded, trains=False)
        if found is None or k.size % SHORTEST_DECODED_STEP or index_checks.need([found]):
            return None
        is_intact = all(read.tensor.is_available(at) for read in tm.reads(found))
        return index_checks.clamped(found) if is_intact else None


def _operands(value: Value) -> list[Value]:
    """The activation and the weight, where a call has those."""
    return value.operands[-2:] if "addmm" in value.operations else value.operands[:2]


def _may_be_linear(value: Value) -> bool:
    """By names and sizes. Only a batch may be symbolic: a prompt's length would need another graph when it grew."""
    if not value.operations & _CALLS or value.dtype not in FLOATS or value.fake.requires_grad:
        return False
    if not value.count or value.has_size_from_data or value.traced_shape[-1:] < (2,):
        return False
    if value.count > MOST_TOKENS * value.traced_shape[-1] or len(operands := _operands(value)) != 2:
        return False
    is_step = all(ix.is_static(*own.shape[1:-1]) for own in (value, *prefilter.origins(operands[0])))
    return is_step and len(operands[1].shape) == 2


def _may_have_norm(value: Value) -> bool:
    def earlier(own: Value) -> list[Value]:
        return own.operands if prefilter.only(own, _NORMALISING) else []

    before = prefilter.nearby(_operands(value)[:1], earlier, _NEAREST)
    return any(own.operations & (prefilter.NORMS | prefilter.TOTALS) for own in before)
