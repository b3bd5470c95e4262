"""The op that takes a layer's gradient back through each pair: to the first products' sums, and on to `x`.

The second product is not saved. Its result is `scale · total + rest`, so all that `hidden` and `scale` read gets the
gradient of `hidden · scale · hidden_grad`, where `hidden_grad` is the unscaled product of `out_grad` and `down`.
"""

from __future__ import annotations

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
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul, scale_and_rest
from fusion_backend.lowerings.experts.plain import PlainSteps
from fusion_backend.lowerings.experts.routed import SHARE, RoutedKernel, RoutedStep
from fusion_backend.lowerings.experts.sorting import SortedPairs


def saved_totals(layer: ExpertLayer) -> dict[Term, Term]:
    """Where the forward pass leaves each sum that the activation reads."""
    routes, feature = layer.routes, layer.down.summed
    totals = [up.at(column) for up in layer.ups for column in layer.up_columns(up)]
    return {
        total: Buffer(numbered("saved", number), (routes.pairs, feature.size), layer.dtype)[
            routes.place, feature
        ]
        for number, total in enumerate(totals)
    }


@dataclass(frozen=True)
class ExpertsBackward(TemplateOp, name="experts_backward"):
    """Takes the layer's inputs, its saved sums and `out_grad`. A sorted result has no rows for dropped pairs."""

    buffers: tuple[Buffer, ...]
    layer: ExpertLayer
    wanted: tuple[Buffer, ...]

    @property
    def inputs(self) -> Sequence[Buffer]:
        return [
            *self.buffers,
            *(saved.tensor for saved in saved_totals(self.layer).values()),
            self.out_grad.tensor,
        ]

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
    def out_grad(self) -> Term:
        layer = self.layer
        return Buffer("out_grad", (layer.token.size, layer.down.column.size), layer.dtype)[
            layer.token, layer.down.column
        ]

    @functools.cached_property
    def scale_and_rest(self) -> tuple[Term, Term | None]:
        found = scale_and_rest(self.layer.result, self.layer.down.at(self.layer.down.column))
        assert found is not None, "see `ExpertLayer.objection`"
        return found

    def up_grad(self, up: Matmul, column: Expr) -> Term:
        """The gradient of a first product's sums."""
        return self._sorted(numbered("total_grad", self.layer.ups.index(up)), up.column, column)

    @property
    def down_factors(self) -> tuple[Term, Term]:
        """The factors of `down`'s gradient. In float16, a scaled activation could flush to zero."""
        layer, feature = self.layer, self.layer.down.summed
        scaled = tm.cast(self.out_grad * self.scale_and_rest[0], layer.dtype)
        return scaled if layer.dtype == torch.float16 else self.out_grad, self._sorted(
            "hidden", feature, feature
        )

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
        """The same for the others, whose gradient is still to be summed over the pairs. A bias shares its sum's."""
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
        seed = self._hidden * self.scale_and_rest[0], self._through_down.at(self.layer.down.summed), []
        saved = saved_totals(self.layer).values()
        return gradient.of_reads([seed], lambda read: read in saved or read.tensor in self.wanted, None)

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
        layer = self.layer
        stores = self._of_totals | {at: self._gradients[read] for read, at in self.of_expert_reads.items()}
        if self.wants(layer.down.weight):
            grad, hidden = self.down_factors
            stores[hidden] = self._hidden * self.scale_and_rest[0] if grad is self.out_grad else self._hidden
        formula = "the gradient of the activation's inputs, from out_grad[token] @ down[expert]"
        return RoutedStep(
            "hidden_grad", formula, ((self.out_grad, self._through_down),), layer.down.summed, stores
        )

    def _with_shares(self, count: Expr) -> RoutedStep:
        routes, step = self.layer.routes, self._first_step
        shares = {
            Buffer(f"{at.tensor.name}_shares", (routes.pairs, count), torch.float32)[
                routes.pair, SHARE
            ]: self._gradients[read]
            for read, at in self.of_pair_reads.items()
        }
        return RoutedStep(step.name, step.formula, step.products, step.feature, step.stores, shares)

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
            panels = (
                active * RoutedKernel(planner, layer, self._first_step, own).panels for own, active in regimes
            )
            share = Axis("share", planner.scalar("shares", sum(panels)))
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
