"""`torch._grouped_mm` on the experts' kernels, for batch invariance where no whole block of experts has fused.

Each row is a pair that is already in its place. Group `g` has the rows from `ends[g - 1]` to `ends[g]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

from fusion_backend import arguments
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products.product import allows_tf32
from fusion_backend.codegen.tile import block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.experts import sorting, tiles
from fusion_backend.lowerings.experts.by_expert import SumsByExpert
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul, Routes
from fusion_backend.lowerings.experts.routed import RoutedKernel
from fusion_backend.lowerings.experts.step import RoutedStep

TEMPLATE = Path(__file__).with_name("grouped_tiles.py.jinja")
_BLOCK = 512  # tiles or columns that a program of `TEMPLATE` writes at a time


def grouped_product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`x[m] @ weight[g]` for each row `m` of group `g`. Rows past the last group are zero."""
    if any(guard_or_false(size == 0) for size in (*x.shape, *weight.shape)):
        return x @ weight.sum(0)
    routes = _routes(x, ends)
    k, n = (Axis(name, arguments.static(size)) for name, size in zip("kn", weight.shape[1:], strict=True))
    rows = Buffer("x_ptr", (routes.pairs, k.size), x.dtype)[routes.place, k]
    matrices = Buffer("weight_ptr", (routes.expert.size, k.size, n.size), x.dtype)
    matmul = Matmul("total", matrices[routes.expert, k, n], n, k)
    layer = ExpertLayer(
        routes.token, routes.choice, routes.expert, routes.chosen, rows, (), rows, matmul, matmul.at(n),
        x.dtype, x.dtype, tf32=allows_tf32(),
    )  # fmt: skip
    return GroupedProduct(layer)(x, weight, ends.contiguous())[0]


def grouped_sums(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """`x[rows of g].T @ y[rows of g]` for each group `g`."""
    if any(guard_or_false(size == 0) for size in (*x.shape, *y.shape)):
        return (x.mT @ y).repeat(ends.shape[0], 1, 1)
    routes, ends = _routes(x, ends), ends.clamp(0, x.shape[0])
    k, n = Axis("k", arguments.static(x.shape[1])), Axis("n", arguments.static(y.shape[1]))
    left = Buffer("left_ptr", (routes.pairs, k.size), x.dtype)[routes.place, k]
    right = Buffer("right_ptr", (routes.pairs, n.size), x.dtype)[routes.place, n]
    buffers = left.tensor, right.tensor, sorting.SortedPairs(routes).groups
    begins = torch.nn.functional.pad(ends[:-1], (1, 0))
    op = GroupedSums(buffers, routes, (left, right), (k, n), x.dtype, allows_tf32())
    return op(x, y, torch.stack([begins, ends - begins], 1))[0]


@dataclass(frozen=True)
class GroupedProduct(TemplateOp, name="grouped_product"):
    """The second product of `layer` alone."""

    layer: ExpertLayer

    @property
    def inputs(self) -> Sequence[Buffer]:
        layer = self.layer
        return layer.x.tensor, layer.down.weight.tensor, Buffer("ends", (layer.expert.size,), torch.int32)

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [Buffer("out", (self.layer.token.size, self.layer.down.column.size), self.layer.dtype)]

    def as_batch_invariant(self) -> TemplateOp:
        return self

    def plan(self, planner: Planner) -> None:
        layer, routes, matmul = self.layer, self.layer.routes, self.layer.down
        # The rows are sorted, so only training's regimes apply.
        regimes = list(tiles.regimes(planner.device, routes, layer.dtype.itemsize, trains=True))
        most_tiles = sorting.most_tiles(routes, min(regime.height for regime, _ in regimes))
        planner.workspace("tile_count", (1,), torch.int32)
        planner.workspace("tile_table", (most_tiles, 3), torch.int32)
        height = planner.scalar("height", sum(regime.height * active for regime, active in regimes))
        planner.launch(
            TEMPLATE, [max(routes.expert.size, planner.device.multiprocessors)], varying=[height], height=height,
            most_tiles=planner.scalar("most_tiles", most_tiles), groups=routes.expert.size, rows=routes.pairs,
            columns=matmul.column.size, bins=block_for(routes.expert.size), block=_BLOCK,
        )  # fmt: skip
        stores = {self.outputs[0][routes.place, matmul.column]: layer.result}
        step = RoutedStep("down", "out = weight[expert] @ x", ((layer.x, matmul),), matmul.column, stores)
        for regime, active in regimes:
            RoutedKernel(planner, layer, step, regime, invariant=True).launch(active)

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        x, weight, ends = tensors
        return [torch.where(_members(ends, x.shape[0]), x @ weight, 0).sum(0)]

    def backward(
        self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:  # fmt: skip
        (x, weight, ends), [grad], of_weight = tensors, grads, None
        if needed[1]:  # The weight's gradient gets the weight's layout.
            is_transposed = guard_or_false(weight.stride(1) == 1)
            of_weight = grouped_sums(grad, x, ends).mT if is_transposed else grouped_sums(x, grad, ends)
        return grouped_product(grad, weight.mT, ends) if needed[0] else None, of_weight, None


@dataclass(frozen=True)
class GroupedSums(SumsByExpert, name="grouped_sums"):
    """With the gradients of its two factors, which a weight's gradient does not need."""

    def as_batch_invariant(self) -> TemplateOp:
        return self

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        x, y, spans = tensors
        members = _members(spans.sum(1), x.shape[0])
        return [torch.where(members, x, 0).mT @ torch.where(members, y, 0)]

    def backward(
        self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], grads: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:  # fmt: skip
        (x, y, spans), [grad] = tensors, grads
        ends = spans[:, 0] + spans[:, 1]
        of_x = grouped_product(y, grad.mT, ends) if needed[0] else None
        return of_x, grouped_product(x, grad, ends) if needed[1] else None, None


def _routes(x: Tensor, ends: Tensor) -> Routes:
    """No kernel reads which expert a row has chosen, since `ends` give the groups."""
    rows = arguments.static(x.shape[0]) if has_static_value(x.shape[0]) else ix.size_symbol("tokens")
    groups = Axis("expert", arguments.static(ends.shape[0]))
    return Routes(Axis("token", rows), Axis("choice", 1), groups, tm.const(0, torch.int32))


def _members(ends: Tensor, rows: int) -> Tensor:
    """Whether each row, along the second dimension, is in each group."""
    group = (torch.arange(rows, device=ends.device) >= ends[:, None]).sum(0)
    return (group == torch.arange(ends.shape[0], device=ends.device)[:, None])[..., None]
