"""Makes one op of each group: the products of one input, and as much of the code around them as pays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.naming import POINTER
from fusion_backend.codegen.op import CUSTOM_OPS
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.product import allows_tf32
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.projection.group import Branch, SharedInput
from fusion_backend.lowerings.projection.op import Projection
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match
from fusion_backend.matching.surgery import memory_order
from fusion_backend.patterns.projection import branches, cost, prologue
from fusion_backend.patterns.projection.early import is_settled, may_start_early
from fusion_backend.patterns.projection.epilogue import CodeAfter
from fusion_backend.patterns.projection.linears import Linear, Linears
from fusion_backend.patterns.projection.prologue import Prologue


class GroupSearch:
    def __init__(self, linears: Linears) -> None:
        self._linears, self._taken = linears, linears.taken

    def matches(self) -> Iterator[Match]:
        for value in self._linears.candidates:
            if (first := self._linears.bound(value)) and (fused := self._best(first)):
                computed = (own for own in fused.after.values if not own.is_view)
                self._taken.update(own.node for own in (*fused.results, *computed))
                yield fused.match()

    def _best(self, first: Linear) -> _FusedGroup | None:
        others = map(self._linears.bound, self._linears.siblings(first.value)[1:])
        alike = [
            first,
            *(own for own in others if own and (own.x, own.token, own.k) == (first.x, first.token, first.k)),
        ]
        for before in filter(None, (prologue.with_norm(alike, self._taken), prologue.plain(first))):
            at = min([first.value, *before.kept], key=lambda value: value.position)
            products = [own for own in alike if own is first or self._is_ready(own, at)]
            if at is not first.value and not self._is_ready(first, at):
                continue
            fused = _FusedGroup(at, before, *self._grown(products, at), products)
            if self._saves_launches(fused) and fused.most_tokens:
                return fused
        return None

    def _is_ready(self, product: Linear, at: Value) -> bool:
        """Whether the weight and the bias of `product` can be had before `at`."""
        values = [
            read.tensor for read in tm.reads(product.weight, product.element) if read is not product.total
        ]
        return all(prologue.is_ready_at(at, value, self._taken) for value in values)

    def _grown(self, products: Sequence[Linear], at: Value) -> tuple[CodeAfter, list[branches.Piece]]:
        """Gives up a result at a time, until a kernel can compute all. It always can the products themselves."""
        refused: set[Value] = set()
        totals, values = {own.total.tensor: own for own in products}, {own.value for own in products}
        while True:
            after = CodeAfter(products, at, self._taken, refused)
            ends = {value: (value[value.axes], after.opened(value[value.axes])) for value in after.results}
            for write in after.writes:
                element = tm.rebuild(write.element, [*map(after.opened, write.element.args)])
                ends[write.call] = element, after.opened(write.source[write.source.axes])
            cuts = {end: branches.cut(*pair, totals) for end, pair in ends.items()}
            found = [piece for own in cuts.values() for piece in own or ()]
            unfit = [end for end, own in cuts.items() if not (own and all(map(cost.fits, _alone(own))))]
            if (
                not unfit
                and (whole := branches.joined(found, lambda size: size))
                and all(map(cost.fits, whole))
            ):
                return after, found
            if not (unfit := [end for end in unfit or ends if end not in values]):
                return after, found
            refused.add(max(unfit, key=lambda value: value.position))

    def _saves_launches(self, fused: _FusedGroup) -> bool:
        """Whether it is more than a product with a bias or an activation, or follows launches that it can overlap."""
        [first, *others], source = fused.products, fused.products[0].x.tensor
        if not fused.pieces:
            return False
        if others or fused.before.values or fused.after.writes or first.is_quantised:
            return True
        if self._taken or source.maker.target in CUSTOM_OPS.values():
            return True
        added = (own for v in fused.after.values if v.operations == {"add"} for own in v.operands)
        has_residual = any(own not in fused.after.values and own.shape == first.value.shape for own in added)
        return has_residual or any(len(piece.reads) > 1 for piece in fused.pieces)


def _alone(pieces: Sequence[branches.Piece]) -> list[Branch | None]:
    return [*(branches.joined(pieces, lambda size: size) or [None])]


@dataclass
class _FusedGroup:
    at: Value
    before: Prologue
    after: CodeAfter
    pieces: list[branches.Piece]
    products: Sequence[Linear]

    def __post_init__(self) -> None:
        self._inputs = Inputs(by_role=True)
        self.results = [*self.before.kept, *self.after.results]
        self._group = self._carried()
        self.most_tokens = (
            cost.most_tokens(self._group, self.products[0], self._launches()) if self.pieces else 0
        )

    def match(self) -> Match:
        inputs, caches = self._inputs, [self._inputs.parameter(own.cache) for own in self.after.writes]
        op = Projection(
            tuple(buffer for buffer in inputs.buffers if buffer not in caches), self._group,
            tuple(self._outputs.values()), tuple(caches), inputs.sizes, self.most_tokens,
        )  # fmt: skip

        def build(builder: Builder) -> dict[Value, Any]:
            builder.set_grad_enabled(False)
            outputs = inputs.update(op, builder) if caches else inputs.call(op, builder)
            return {
                value: builder.shaped_like(value, outputs[at], memory_order(value.fake))
                for at, value in enumerate(self.results)
            }

        return Match(self.at, build, [own.call for own in self.after.writes])

    def _launches(self) -> int:
        """How many kernels Inductor would need beside the products."""
        has_code = any(
            not value.is_view for value in self.after.values.keys() - {p.value for p in self.products}
        )
        return bool(self.before.values) + (has_code or bool(self.after.writes))

    def _carried(self) -> SharedInput:
        """The group over the op's buffers, under names that identical layers share."""
        inputs, first = self._inputs, self.products[0]
        found = branches.joined(self.pieces, inputs.size) or []
        run = Axis("run", first.k.size)
        if kept := self.before.kept:
            pairs = ((v[(*ix.unflatten(first.token, v.shape[:-1]), run)], term) for v, term in kept.items())
            found.append(
                Branch(
                    run,
                    (),
                    tuple((at, tm.substitute(term, {first.k: run})) for at, term in pairs),
                    is_norm=True,
                )
            )
        for read in tm.reads(self.before.operand):
            inputs.parameter(
                read.tensor, "x" if read.tensor.fake.dim() > 1 or read is first.x else "gain", POINTER
            )
        for read in tm.reads(*(own.weight for branch in found for own in branch.products)):
            inputs.parameter(read.tensor, "weight" if read.tensor.fake.dim() > 1 else "entries", POINTER)
        for write in self.after.writes:
            inputs.parameter(write.cache, "cache", POINTER)
        self._outputs = {
            value: Buffer(
                f"out{at or ''}{POINTER}",
                tuple(inputs.size(value.shape[dim]) for dim in memory_order(value.fake)),
                value.dtype,
            )
            for at, value in enumerate(self.results)
        }

        def taken(term: Term) -> Term:
            return inputs.take(algebra.inline([term], lambda t: t.args[0] if t.op == "detach" else None)[0])[
                0
            ]

        def stored(element: Term, value: Term) -> tuple[Term, Term]:
            if (result := element.tensor) in self._outputs:
                element = self._outputs[result][
                    tuple(element.indices[dim] for dim in memory_order(result.fake))
                ]
            return taken(element), taken(tm.cast(value, element.dtype))

        ours = tuple(
            Branch(
                branch.run,
                tuple(dataclasses.replace(own, weight=taken(own.weight)) for own in branch.products),
                tuple(stored(*pair) for pair in branch.results),
                branch.is_norm,
            )
            for branch in found
        )
        tf32 = allows_tf32() and any(own.dtype == torch.float32 for own in self.products)
        given = [read.tensor for read in tm.reads(self.before.operand)]
        weights = [read.tensor for read in tm.reads(*(own.weight for own in self.products))]
        gains = dict.fromkeys(
            inputs.parameter(own) for own in given if is_settled(own) and len(own.shape) == 1
        )
        operand, is_early = taken(self.before.operand), may_start_early(given, weights)
        return SharedInput(inputs.axis(first.token), first.k, operand, ours, tf32, is_early, tuple(gains))
