"""Carries a bound block over from the user's graph to the experts' op."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend.codegen.naming import POINTER, roles
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.product import allows_tf32
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul
from fusion_backend.lowerings.experts.op import Experts
from fusion_backend.matching import quantisation
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.experts.routing import Routing
from fusion_backend.patterns.experts.skeleton import BoundProduct


class Carrier:
    """Makes the op and its `inputs`. Weights that are among the `decoded` values are decoded in its kernels."""

    def __init__(self, end: Value, routing: Routing, decoded: Collection[fx.Node]) -> None:
        self.inputs = Inputs(by_role=True)
        self._end, self._routing, self._terms, self._decoded = end, routing, routing.terms, decoded
        self._trains = end.fake.requires_grad
        self._token = Axis("token", self.inputs.size(ix.extent(self._terms.token_axes), "tokens"))
        self._choice = Axis("choice", ix.extent(self._terms.choice_axes))
        self._expert = Axis("expert", routing.expert.size)
        self._views: dict[Term, Term] = {}

    def op(self, firsts: Sequence[BoundProduct], second: BoundProduct) -> Experts:
        terms, routing, products = self._terms, self._routing, [*firsts, second]
        if len(dtypes := {own.product.term.dtype for own in products}) > 1:
            raise Unfusable("its products have different dtypes. Give them one to fuse.")
        [dtype], width = dtypes, Axis("width", firsts[0].summed.size)
        inner, output = Axis("inner", second.summed.size), Axis("output", terms.column.size)
        if second.product.column.size != output.size:
            raise Unfusable("it uses only a part of its second product. Cut the weight instead to fuse.")
        names = ["gate", "up"][-len(firsts) :]
        ups = [
            self._matmul(name, own, Axis(f"{name}_column", own.product.column.size), width)
            for name, own in zip(names, firsts, strict=True)
        ]
        down = self._matmul("down", second, output, inner)
        totals = {own.product.total: ours.totals for own, ours in zip(products, [*ups, down], strict=True)}

        def hole(term: Term, name: str = "") -> Term:
            [term] = tm.rewrite([term], lambda t: totals[t.tensor][t.indices] if t.tensor in totals else None)
            return self._hole(tm.substitute(term, {second.summed: inner, terms.column: output}), name)

        if {own.product.total for own in firsts} & {read.tensor for read in tm.reads(terms.result)}:
            raise Unfusable("its first product is used again after its second. Compute that apart to fuse.")
        rows = self._without_needless_detach(tm.substitute(firsts[0].rows, {firsts[0].summed: width}))
        layer = ExpertLayer(
            self._token, self._choice, self._expert, hole(routing.chosen, "ids"),
            self._view("x", tm.cast(rows, dtype), whole=True), tuple(ups), hole(second.rows), down, hole(terms.result),
            dtype, self._end.dtype if terms.whole is terms.total else torch.float32,
            routing.dropped and hole(routing.dropped),
            tf32=dtype == torch.float32 and allows_tf32() and all(own.product.is_matmul for own in products),
        )  # fmt: skip
        if self.inputs.sizes:
            raise Unfusable("it computes with a symbolic integer. Pass that as a tensor to fuse.")
        read = {own.tensor for own in tm.reads(*layer.terms)}
        live = {own.tensor for own in tm.walk(layer.terms, lambda t: () if t.op == "detach" else t.args)}
        for buffer in self.inputs.buffers:
            if buffer.dtype.is_floating_point and not (self._trains and buffer in live):
                self.inputs.detach(buffer)
        return Experts(tuple(own for own in self.inputs.buffers if own in read), layer, self._trains)

    def _matmul(self, name: str, bound: BoundProduct, column: Axis, summed: Axis) -> Matmul:
        names = {bound.expert: self._expert, bound.product.column: column, bound.summed: summed}
        weight = self._without_needless_detach(tm.substitute(bound.weight, names))
        codes = quantisation.decoding(weight, self._end, self._decoded, self._trains)
        is_stored = weight.op == "read" and sorted(weight.indices, key=str) == sorted(names.values(), key=str)
        if is_stored and not codes:  # Its gradient then has the layout that it has.
            self.inputs.parameter(weight.tensor, name, POINTER)
        if codes or is_stored or not (self._trains or weight.op == "read"):
            [weight] = self.inputs.take(codes or weight)
        else:
            axes = self._expert, column, summed
            weight = self.inputs.view(f"{name}_weight{POINTER}", tm.undetached(weight), axes)[axes]
            if bound.weight.op == "detach":
                self.inputs.detach(weight.tensor)
        return Matmul(f"{name}_total", weight, column, summed)

    def _hole(self, term: Term, name: str = "") -> Term:
        """`term` over the op's buffers. A tensor that it reads along the tokens gets one dimension for those."""
        term, pairs = self._without_needless_detach(term), self._terms.pair_axes
        role = roles([term])

        def carried(part: Term) -> Term | None:
            if part.op == "index" and not part.args and part.free.intersection(self._terms.token_axes):
                return self._view("positions", part)
            plain = algebra.ungathered(part, self._routing.expert, self._expert) if part.indices else part
            if isinstance(part.tensor, Value) and plain.free & pairs:
                if part.args and part.free - pairs:
                    raise Unfusable(
                        f"`{part.tensor.name}` is gathered for each pair and column, but not by the expert's id alone."
                    )
                return self._view(name or role[part], part)
            if isinstance(part.tensor, Value) and plain.args:
                return self._view(role[part], plain)
            return None if plain is part else plain

        [term] = algebra.inline([term], carried)
        names = dict.fromkeys(self._terms.choice_axes, self._choice)
        return self.inputs.take(tm.substitute(term, names))[0]

    def _view(self, name: str, term: Term, whole: bool = False) -> Term:
        """A read of a new input that holds `term`. With `whole`, it has a row for each token even if all are alike."""
        if term not in self._views:
            terms, dims = self._terms, dict[Axis, tuple[Axis, ...]]()
            if whole or term.free.intersection(terms.token_axes):
                dims[self._token] = terms.token_axes
            if term.free.intersection(terms.choice_axes):
                dims[self._choice] = terms.choice_axes
            dims |= {axis: (axis,) for axis in ix.by_name(term.free - terms.pair_axes)}
            if any(own.name == name + POINTER for own in self.inputs.buffers):
                name = f"{name}_{len(self._views)}"
            buffer = Buffer(name + POINTER, tuple(self.inputs.size(axis.size) for axis in dims), term.dtype)
            self.inputs.add(buffer, functools.partial(self._tensor, term, [*dims.values()]))
            self._views[term] = buffer[tuple(dims)]
        return self._views[term]

    def _tensor(self, term: Term, dims: Sequence[tuple[Axis, ...]], builder: Builder) -> Any:
        """The backward pass reads it, where eager's may have kept only a sorted copy."""
        values = dict.fromkeys(read.tensor for read in tm.reads(term) if self._trains)
        saved = {value: builder.saveable(value) for value in values if value.is_available(self._end)}
        tensor = builder.tensor(term, sum(dims, ()), saved)
        return tensor.reshape([builder.size(ix.extent(dim)) for dim in dims])

    def _without_needless_detach(self, term: Term) -> Term:
        return term if self._trains else tm.rewrite([term], tm.undetached)[0]
