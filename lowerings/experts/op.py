"""The op for a layer of routed experts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_backend.codegen import sweep
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.ir import index_checks
from fusion_backend.ir import term as tm
from fusion_backend.lowerings.experts import gradients, sorting, tiles
from fusion_backend.lowerings.experts.adding import add_up
from fusion_backend.lowerings.experts.backward import saved_totals
from fusion_backend.lowerings.experts.layer import ExpertLayer
from fusion_backend.lowerings.experts.plain import PlainSteps
from fusion_backend.lowerings.experts.routed import RoutedKernel
from fusion_backend.lowerings.experts.step import RoutedStep


@dataclass(frozen=True)
class Experts(TemplateOp, name="experts"):
    """Returns the layer's result. If it `trains`, the first products' sums follow, which the backward pass reads."""

    buffers: tuple[Buffer, ...]
    layer: ExpertLayer
    trains: bool = False
    invariant: bool = False

    @property
    def inputs(self) -> Sequence[Buffer]:
        return self.buffers

    @property
    def outputs(self) -> Sequence[Buffer]:
        layer = self.layer
        out = Buffer("out", (layer.token.size, layer.down.column.size), layer.out_dtype)
        return [out, *(element.tensor for element in saved_totals(layer).values() if self.trains)]

    def saved(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs[1:]

    def as_batch_invariant(self) -> Experts:
        return dataclasses.replace(self, invariant=True)

    @functools.cached_property
    def _clamped(self) -> ExpertLayer:
        return self.layer.mapped(index_checks.clamped)

    def _steps(self, layer: ExpertLayer) -> tuple[RoutedStep, RoutedStep, tm.Term]:
        """The two products, and what a pair then adds to its token."""
        routes, down = layer.routes, layer.down
        hidden = Buffer("hidden", (routes.pairs, down.summed.size), layer.dtype)[routes.place, down.summed]
        of_pair = Buffer("of_pairs", (routes.pairs, down.column.size), layer.dtype)[routes.pair, down.column]
        saved = {element: total for total, element in saved_totals(layer).items() if self.trains}
        first = RoutedStep(
            "up", "hidden = activation(up[expert] @ x[token])", tuple((layer.x, up) for up in layer.ups),
            down.summed, {hidden: layer.hidden} | saved,
        )  # fmt: skip
        second = RoutedStep(
            "down", "of_pairs = down[expert] @ hidden", ((hidden, down),), down.column,
            {of_pair: down.at(down.column)}, workspaces=(hidden.tensor,),
        )  # fmt: skip
        [result] = tm.rewrite([layer.result], {down.at(down.column): tm.cast(of_pair, torch.float32)}.get)
        return first, second, tm.where(routes.is_routed, routes.at_own_expert(result), layer.dropped or 0.0)

    def plan(self, planner: Planner) -> None:
        layer, routes = self._clamped, self._clamped.routes
        if routes.pairs == 0:
            return
        *steps, addend = self._steps(layer)
        regimes = list(
            tiles.regimes(planner.device, routes, layer.dtype.itemsize, self.trains, layer.decodes)
        )
        with sweep.checking(planner, index_checks.need(self.layer.terms)):
            sorting.sort(planner, routes, regimes)
            for step in steps:
                buffer = next(iter(step.stores)).tensor
                planner.workspace(buffer.name, buffer.shape, buffer.dtype)
                for regime, active in regimes:
                    RoutedKernel(planner, layer, step, regime, self.invariant).launch(
                        active, step is steps[1]
                    )
            axes, formula = (layer.token, layer.down.column), "out = the sum of a token's weighted pairs"
            add_up(
                planner,
                "experts_sum",
                formula,
                self.outputs[0][axes],
                axes,
                layer.choice,
                addend,
                self.invariant,
            )

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        layer = self.layer
        plain = PlainSteps(layer.routes, self.buffers, tensors)
        *steps, addend = self._steps(layer)
        for step in steps:
            plain.run(step)
        out = plain.evaluate(
            tm.cast(addend, torch.float32), (layer.token, layer.choice, layer.down.column)
        ).sum(1)
        return [out.to(layer.out_dtype), *(plain.memory[buffer] for buffer in self.outputs[1:])]

    def backward(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        saved = outputs if self.trains else dataclasses.replace(self, trains=True)(*tensors)[1:]
        return gradients.of_inputs(self._clamped, self.buffers, tensors, saved, grads[0], needed)
