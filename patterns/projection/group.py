"""A group of the user's graph, and the op for it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusion_backend.codegen.naming import POINTER
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.product import allows_tf32
from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.projection.group import Branch, SharedInput
from fusion_backend.lowerings.projection.op import Projection
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match
from fusion_backend.matching.surgery import memory_order
from fusion_backend.patterns.projection import branches
from fusion_backend.patterns.projection.early import is_settled, may_start_early
from fusion_backend.patterns.projection.epilogue import CodeAfter
from fusion_backend.patterns.projection.linears import Linear
from fusion_backend.patterns.projection.prologue import Prologue


@dataclass
class FoundGroup:
    """The op goes before `at`. `pieces` are those of the results and the writes of `after`."""

    at: Value
    before: Prologue
    products: Sequence[Linear]
    after: CodeAfter
    pieces: Sequence[branches.Piece]
    _inputs: Inputs = field(default_factory=lambda: Inputs(by_role=True), init=False)

    @functools.cached_property
    def results(self) -> list[Value]:
        return [*self.before.kept, *self.after.results]

    @property
    def small_kernels(self) -> int:
        """How many Inductor would need beside the products."""
        code = self.after.values.keys() - {own.value for own in self.products}
        return bool(self.before.values) + any([*self.after.writes, *(not value.is_view for value in code)])

    @functools.cached_property
    def for_op(self) -> SharedInput:
        """The group over the op's buffers, under names that identical layers share."""
        inputs, first = self._inputs, self.products[0]
        found = [*(branches.joined(self.pieces, inputs.size) or ()), *self.before.branches(first)]
        given = [read.tensor for read in tm.reads(self.before.operand)]
        weights = [read.tensor for read in tm.reads(*(p.weight for own in found for p in own.products))]
        for value in given:
            inputs.parameter(
                value, "x" if len(value.shape) > 1 or value is first.x.tensor else "gain", POINTER
            )
        for value in weights:
            inputs.parameter(value, "weight" if len(value.shape) > 1 else "entries", POINTER)
        for write in self.after.writes:
            inputs.parameter(write.cache, "cache", POINTER)
        gains = [inputs.parameter(value) for value in given if is_settled(value) and len(value.shape) == 1]
        return SharedInput(
            inputs.axis(first.token),
            first.k,
            self._carried(self.before.operand),
            tuple(map(self._branch, found)),
            tf32=allows_tf32() and any(own.dtype == torch.float32 for own in self.products),
            starts_early=may_start_early(given, weights),
            gains=tuple(dict.fromkeys(gains)),
        )

    def match(self, most_tokens: int) -> Match:
        group, inputs = self.for_op, self._inputs
        caches = tuple(inputs.parameter(own.cache) for own in self.after.writes)
        others = tuple(buffer for buffer in inputs.buffers if buffer not in caches)
        op = Projection(others, group, tuple(self._outputs.values()), caches, inputs.sizes, most_tokens)

        def build(builder: Builder) -> dict[Value, Any]:
            builder.set_grad_enabled(False)
            outputs = inputs.update(op, builder) if caches else inputs.call(op, builder)
            return {
                value: builder.shaped_like(value, outputs[at], memory_order(value.fake))
                for at, value in enumerate(self.results)
            }

        return Match(self.at, build, [own.call for own in self.after.writes])

    @functools.cached_property
    def _outputs(self) -> dict[Value, Buffer]:
        """Each has the dimensions of its result, in the order that those have in memory."""
        outputs = {}
        for at, value in enumerate(self.results):
            shape = tuple(self._inputs.size(value.shape[dim]) for dim in memory_order(value.fake))
            outputs[value] = Buffer(f"out{at or ''}{POINTER}", shape, value.dtype)
        return outputs

    def _branch(self, found: Branch) -> Branch:
        products = tuple(dataclasses.replace(own, weight=self._carried(own.weight)) for own in found.products)
        results = []
        for element, value in found.results:
            if (output := self._outputs.get(element.tensor)) is not None:
                element = output[tuple(element.indices[dim] for dim in memory_order(element.tensor.fake))]
            results.append((self._carried(element), self._carried(tm.cast(value, element.dtype))))
        return dataclasses.replace(found, products=products, results=tuple(results))

    def _carried(self, term: Term) -> Term:
        [term] = algebra.inline([term], lambda own: own.args[0] if own.op == "detach" else None)
        return self._inputs.take(term)[0]
