"""The kernels' steps in plain PyTorch, for previews and for a backward pass whose kernels fail to compile."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusion_backend._torch.eager import is_fake
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.layer import Matmul, Routes
from fusion_backend.lowerings.experts.sorting import SortedPairs
from fusion_backend.lowerings.experts.step import RoutedStep


class PlainSteps:
    """`memory` has the inputs and all that the steps have stored. A share is its whole sum, at the index 0."""

    def __init__(self, routes: Routes, buffers: Sequence[Buffer], tensors: Sequence[Tensor]) -> None:
        self.routes, self.memory = routes, dict(zip(buffers, tensors, strict=True))
        self._pair, experts = (routes.token, routes.choice), int(routes.expert.size)
        self.experts = on_tensors(buffers, tensors)(routes.expert_or(experts), self._pair)
        self._order = self.experts.flatten().argsort(stable=True)
        self._places = Buffer("places", (routes.token.size, routes.choice.size), torch.int64)
        self.memory[self._places] = self._order.argsort().view_as(self.experts)
        counts = (self.experts.flatten()[:, None] == torch.arange(experts, device=self.experts.device)).sum(0)
        self.memory[SortedPairs(routes).order] = self._order.int()
        self.memory[SortedPairs(routes).groups] = torch.stack([counts.cumsum(0) - counts, counts], 1).int()

    def evaluate(self, term: Term, axes: Sequence[Axis]) -> Tensor:
        """Unless the expert is among `axes`, `term` is taken at each pair's own."""
        routes = self.routes
        term = tm.substitute(term, {routes.place: tm.SafeLookup(self._places[self._pair], routes.pairs)})
        term = term if routes.expert in axes else routes.at_own_expert(term)
        return on_tensors([*self.memory], [*self.memory.values()])(term, axes)

    def of_routed(self, term: Term, axis: Axis) -> Tensor:
        """`term` at each pair and `axis`, with zeros for the dropped pairs."""
        return self.evaluate(tm.where(self.routes.is_routed, term, 0.0), (*self._pair, axis))

    def run(self, step: RoutedStep) -> None:
        totals = {}
        for rows, matmul in step.products:
            buffer = Buffer(matmul.name, (*self._places.shape, matmul.column.size), torch.float32)
            self.memory[buffer], totals[matmul.totals] = self._multiplied(rows, matmul), buffer

        def value(term: Term) -> Tensor:
            [term] = tm.rewrite(
                [term], lambda t: totals[t.tensor][(*self._pair, *t.indices)] if t.tensor in totals else None
            )
            return self.of_routed(tm.cast(term, torch.float32), step.feature).flatten(0, 1)

        for buffer in dict.fromkeys(element.tensor for element in step.stores):
            elements = [element for element in step.stores if element.tensor == buffer]
            alternates = elements[0].indices[-1] == 2 * step.feature
            whole = torch.stack(
                [value(step.stores[own]) for own in elements], 2 if alternates else 1
            ).flatten(1)
            is_sorted = self.routes.place in elements[0].free
            self.memory[buffer] = (whole[self._order] if is_sorted else whole).to(buffer.dtype)
        for element, term in step.shares.items():
            self.memory[element.tensor] = value(term).sum(1, keepdim=True)

    def _multiplied(self, rows: Term, matmul: Matmul) -> Tensor:
        x = self.of_routed(rows, matmul.summed).float()
        weights = self.evaluate(matmul.weight, (self.routes.expert, matmul.summed, matmul.column))
        total = x.new_zeros(*x.shape[:2], weights.shape[2])
        for expert, weight in enumerate(weights):
            is_own = self.experts == expert
            if is_fake(x) or torch.compiler.is_compiling():  # Then no size may depend on data.
                total = torch.where(is_own[..., None], x @ weight.float(), total)
            elif is_own.any():
                total = total.index_put((is_own,), x[is_own] @ weight.float())
        return total
