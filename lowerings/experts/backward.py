"""The op that takes a layer's gradient back through each pair: to the first products' sums, and on to `x`.

The second product is not saved. It is only scaled and added to, so the gradient of `hidden` is `scale · hidden_grad`,
where `hidden_grad` is the product of the result's gradient and `down`. That of `scale` is `Σ hidden · hidden_grad`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products.loop import numbered
from fusion_backend.ir import gradient
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts import sorting, tiles
from fusion_backend.lowerings.experts.adding import add_up
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul
from fusion_backend.lowerings.experts.plain import PlainSteps
from fusion_backend.lowerings.experts.routed import RoutedKernel
from fusion_backend.lowerings.experts.sorting import SortedPairs
from fusion_backend.lowerings.experts.step import SHARE, RoutedStep
from fusion_backend.lowerings.experts.upstream import Upstream


def saved_totals(layer: ExpertLayer) -> dict[Term, Term]:
    """Where the forward pass leaves each sum that the activation reads."""
    routes, feature = layer.routes, layer.down.summed
    totals = [up.at(column) for up in layer.ups for column in layer.up_columns(up)]
    shape = routes.pairs, feature.size
    buffers = (Buffer(numbered("saved", number), shape, layer.dtype) for number in range(len(totals)))
    return {total: buffer[routes.place, feature] for total, buffer in zip(totals, buffers, strict=True)}


@dataclass(frozen=True)
class ExpertsBackward(TemplateOp, name="experts_backward"):
    """Takes the layer's inputs, its saved sums and `Upstream`'s. A sorted result has no rows for dropped pairs."""

    buffers: tuple[Buffer, ...]
    layer: ExpertLayer
    wanted: tuple[Buffer, ...]

    @property
    def inputs(self) -> Sequence[Buffer]:
        upstream = self.upstream
        reads = tm.reads(
            *saved_totals(self.layer).values(), upstream.unit, upstream.size, upstream.is_extreme
        )
        return [*self.buffers, *(read.tensor for read in reads)]

    @property
    def outputs(self) -> Sequence[Buffer]:
        found = SortedPairs(self.layer.routes)
        elements = [
            *self._first_step.stores,
            *self.of_pair_reads.values(),
            *([self.x_grad] if self.x_grad else []),
        ]
        return [found.order, found.groups, *dict.fromkeys(element.tensor for element in elements)]

    def wants(self, term: Term) -> bool:
        """Whether a gradient flows from `term` to a wanted input."""
        return bool(gradient.of_reads([(term, term, [])], lambda read: read.tensor in self.wanted, None))

    @property
    def upstream(self) -> Upstream:
        return Upstream(self.layer)

    def up_grad(self, up: Matmul, column: Expr) -> Term:
        """The gradient of a first product's sums."""
        return self._sorted(numbered("total_grad", self.layer.ups.index(up)), up.column, column)

    @property
    def hidden(self) -> Term:
        """The activation for `down`'s gradient: times `scale`, unless that is extreme."""
        return self._sorted("hidden", self.layer.down.summed, self.layer.down.summed)

    @property
    def x_axes(self) -> tuple[Axis, ...]:
        layer = self.layer
        return layer.token, *([layer.choice] if layer.choice in layer.x.free else []), layer.ups[0].summed

    @property
    def x_grad(self) -> Term | None:
        buffer = Buffer("x_grad", tuple(axis.size for axis in self.x_axes), self.layer.x.dtype)
        return buffer[self.x_axes] if self.wants(self.layer.x) else None

    @property
    def of_pair_reads(self) -> dict[Term, Term]:
        """For each wanted read that varies with the pair, such as a routing weight: where its gradient is."""
        pair = self.layer.token, self.layer.choice
        reads = [
            read for read in self._gradients if read.tensor in self.wanted and not read.free.isdisjoint(pair)
        ]
        return {
            read: Buffer(numbered("pair_grad", number), (pair[0].size, pair[1].size), torch.float32)[pair]
            for number, read in enumerate(reads)
        }

    @property
    def of_expert_reads(self) -> dict[Term, Term]:
        """For each other wanted read: where its gradient for each pair is, which is still to be summed.

        A bias has the gradient of the sum that it is added to, so that is stored only once.
        """
        feature = self.layer.down.summed
        stored = {value: element for element, value in self._of_totals.items()}
        reads = [
            read for read in self._gradients if read.tensor in self.wanted and read not in self.of_pair_reads
        ]
        return {
            read: stored.get(self._gradients[read])
            or self._sorted(numbered("read_grad", number), feature, feature, torch.float32)
            for number, read in enumerate(reads)
        }

    def _sorted(self, name: str, columns: Axis, column: Expr, dtype: torch.dtype | None = None) -> Term:
        routes = self.layer.routes
        return Buffer(name, (routes.pairs, columns.size), dtype or self.layer.dtype)[routes.place, column]

    @functools.cached_property
    def _hidden(self) -> Term:
        saved = {total: tm.cast(own, torch.float32) for total, own in saved_totals(self.layer).items()}
        return tm.cast(tm.rewrite([self.layer.hidden], saved.get)[0], self.layer.dtype)

    @property
    def _through_down(self) -> Matmul:
        return self.layer.down.transposed("hidden_grad")

    @functools.cached_property
    def _gradients(self) -> dict[Term, Term]:
        """For each pair and feature: the gradients of the saved sums, and of wanted reads in `hidden` and `scale`."""
        saved, upstream = saved_totals(self.layer).values(), self.upstream
        of_unit = self._through_down.at(self.layer.down.summed)
        seeds = [
            (self._hidden, of_unit * (upstream.size * upstream.scale), ()),
            (upstream.scale, of_unit * self._hidden * upstream.size, ()),
        ]
        return gradient.of_reads(seeds, lambda read: read in saved or read.tensor in self.wanted, None)

    @functools.cached_property
    def _of_totals(self) -> dict[Term, Term]:
        layer, saved, zero = self.layer, saved_totals(self.layer), tm.const(0.0, torch.float32)
        return {
            self.up_grad(up, column): self._gradients.get(saved[up.at(column)], zero)
            for up in layer.ups
            if self.wants(layer.x) or self.wants(up.weight)
            for column in layer.up_columns(up)
        }

    @functools.cached_property
    def _first_step(self) -> RoutedStep:
        layer, upstream = self.layer, self.upstream
        stores = self._of_totals | {at: self._gradients[read] for read, at in self.of_expert_reads.items()}
        if self.wants(layer.down.weight):
            stores[self.hidden] = self._hidden * tm.where(upstream.is_extreme, 1.0, upstream.scale)
        formula = "the gradient of the activation's inputs, from unit_grad[token] @ down[expert]"
        products = ((upstream.unit, self._through_down),)
        return RoutedStep("hidden_grad", formula, products, layer.down.summed, stores)

    def _with_shares(self, count: Expr) -> RoutedStep:
        routes, shares = self.layer.routes, {}
        for read, at in self.of_pair_reads.items():
            buffer = Buffer(f"{at.tensor.name}_shares", (routes.pairs, count), torch.float32)
            shares[buffer[routes.pair, SHARE]] = self._gradients[read]
        return dataclasses.replace(self._first_step, shares=shares)

    def _second_step(self) -> RoutedStep:
        layer, routes, width = self.layer, self.layer.routes, self.layer.ups[0].summed
        products = tuple((self.up_grad(up, up.column), up.transposed(up.name)) for up in layer.ups)
        total = functools.reduce(operator.add, (matmul.at(width) for _, matmul in products))
        element = Buffer("of_pairs", (routes.pairs, width.size), layer.dtype)[routes.pair, width]
        own = tuple(rows.tensor for rows, _ in products)
        return RoutedStep(
            "x_grad", "of_pairs = total_grad @ up[expert]", products, width, {element: total}, workspaces=own
        )

    def plan(self, planner: Planner) -> None:
        layer, routes = self.layer, self.layer.routes
        regimes = list(tiles.regimes(planner.device, routes, layer.dtype.itemsize, trains=True))
        sorting.sort(planner, routes, regimes)

        def run(step: RoutedStep) -> None:
            for element in (*step.stores, *step.shares):
                planner.workspace(element.tensor.name, element.tensor.shape, element.dtype)
            for regime, active in regimes:
                RoutedKernel(planner, layer, step, regime).launch(active)

        if self._first_step.stores or self.of_pair_reads:
            counts = (
                active * RoutedKernel(planner, layer, self._first_step, own).whole.shares
                for own, active in regimes
            )
            share = Axis("share", planner.scalar("shares", sum(counts)))
            run(step := self._with_shares(share.size))
            for at, shares in zip(self.of_pair_reads.values(), step.shares, strict=True):
                value = tm.where(routes.is_routed, shares.tensor[routes.pair, share], 0.0)
                formula, axes = f"{at.tensor.name} = the sum of a pair's shares", (layer.token, layer.choice)
                add_up(planner, "experts_pair_grad", formula, at, axes, share, value)
        if self.x_grad:
            run(step := self._second_step())
            value = tm.where(routes.is_routed, next(iter(step.stores)), 0.0)
            over = Axis("once", 1) if layer.choice in self.x_axes else layer.choice
            add_up(
                planner,
                "experts_x_sum",
                "x_grad = the sum of a token's pairs",
                self.x_grad,
                self.x_axes,
                over,
                value,
            )

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        plain = PlainSteps(self.layer.routes, self.inputs, tensors)
        plain.run(step := self._with_shares(1))
        for at, shares in zip(self.of_pair_reads.values(), step.shares, strict=True):
            plain.memory[at.tensor] = plain.memory[shares.tensor].view(plain.experts.shape)
        if self.x_grad:
            plain.run(step := self._second_step())
            of_pairs = plain.of_routed(next(iter(step.stores)), step.feature).float()
            total = of_pairs if self.layer.choice in self.x_axes else of_pairs.sum(1)
            plain.memory[self.x_grad.tensor] = total.to(self.x_grad.dtype)
        return [plain.memory[buffer] for buffer in self.outputs]
