"""The op that sums over each expert's pairs: the gradients of weights and biases, with no atomics."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fusion_backend.codegen.block import SMALLEST_BLOCK, Block
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products.blocks import lanes
from fusion_backend.codegen.products.loop import LoopCode, MainLoop, fitted
from fusion_backend.codegen.products.places import place
from fusion_backend.codegen.products.product import Sums, shape_of
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts import tiles
from fusion_backend.lowerings.experts.layer import Routes
from fusion_backend.lowerings.experts.operands import COUNT, GatheredProduct, for_tma
from fusion_backend.lowerings.experts.plain import PlainSteps

TEMPLATES = Path(__file__).parent
_SIDES = {"across": "k", "down": "k_down"}  # the main loop's names for a step's pairs, in each operand


@dataclass(frozen=True)
class SumsByExpert(TemplateOp, name="experts_weight_grad"):
    """`out[expert, *axes] = Σ over the expert's pairs of the factors' product`. Each factor has one of `axes`.

    `buffers` include those of `SortedPairs`. Two factors are multiplied in `dtype`. If one is a `where` whose
    condition is the same for all pairs, that is taken to be rare, and gets a slow loop of its own.
    """

    buffers: tuple[Buffer, ...]
    routes: Routes
    factors: tuple[Term, ...]
    axes: tuple[Axis, ...]
    dtype: torch.dtype
    tf32: bool = False

    @property
    def inputs(self) -> Sequence[Buffer]:
        return self.buffers

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [Buffer("out", (self.routes.expert.size, *shape_of(self.axes)), self.dtype)]

    def plan(self, planner: Planner) -> None:
        (self._plan_sum if len(self.factors) == 1 else self._plan_product)(planner)

    def _plan_sum(self, planner: Planner) -> None:
        [factor], [axis], routes = self.factors, self.axes, self.routes
        member, column = Axis("member", COUNT), Axis("column", axis.size)
        height, width = tiles.SUMMED_BLOCK
        width = min(width, block_for(column.size))
        block = Block(Tile(planner, {}), {member: height, column: width})
        value = block.tile.assign(value=tm.substitute(routes.at_pair(factor), {axis: column}))
        planner.launch(
            TEMPLATES / "experts_bias_grad.py.jinja",
            Grid(expert=routes.expert.size, column_block=ix.ceildiv(column.size, width)),
            columns=lanes(column, ix.size_symbol("column_block") * width, width),
            shape=[height, width],
            gathers=bool(re.search(r"\bpair\b", value)),
            value=value,
            store=block.tile.write(self.outputs[0][Axis("expert", routes.expert.size), column], "total"),
        )

    def _plan_product(self, planner: Planner) -> None:
        tile, expert = (
            tiles.for_gradients(planner.device, self.dtype.itemsize),
            Axis("expert", self.routes.expert.size),
        )
        conditions = [f.args[0] for f in self.factors if f.op == "where" and not f.args[0].free]
        rare, usual = (
            [f.args[at] if f.args[:1] == (*conditions,) != () else f for f in self.factors] for at in (1, 2)
        )
        sums = self._sums(usual)
        rows, columns = map(covering, (tile.rows, tile.columns), shape_of(self.axes))
        warps = tile.num_warps if (rows, columns) == (tile.rows, tile.columns) else 4
        tiling = fitted(
            Tiling(rows, columns, tile.depth, warps, tile.num_stages), sums, planner.device.shared_memory
        )
        loop, out = MainLoop(planner, sums, tiling), self.outputs[0][(expert, *self.axes)]
        position = place(
            planner, sums.first, out, tiling, 1, dataclasses.replace(sums.sizes, batch=expert.size)
        )
        corner = position.row_tile * rows, position.column_tile * columns
        code, short = (
            _gathering(loop, corner),
            dataclasses.replace(tiling, depth=SMALLEST_BLOCK),
        )  # It saves registers.
        [panel] = code.panels
        if target := for_tma(planner, out, self.axes, is_own=True) if tile.descriptors else None:
            store = target.store(
                loop.described(target, (rows, columns)), (rows, columns), corner, {}, "total"
            )
        else:
            block = Block(loop.tile, {loop.row: rows, panel.column: columns})
            store = block.store(self.outputs[0][expert, loop.row, panel.column], "total")
        planner.launch(
            TEMPLATES / "experts_weight_grad.py.jinja",
            [position.tiles],
            num_warps=tiling.num_warps,
            num_stages=2 * tiling.num_stages - 1,  # Triton gives half of the stages to the loads of `order`.
            descriptors=loop.descriptors,
            place=position.lines,
            code=code,
            is_rare=loop.tile.assign(is_rare=conditions[0]) if conditions else None,
            rare=_gathering(MainLoop(planner, self._sums(rare), short, loop.tile), corner),
            store=store,
        )

    def _sums(self, factors: Sequence[Term]) -> Sums:
        routes = self.routes
        left, right = (
            tm.substitute(
                routes.at_pair(factor, f"pair_{side}"), {routes.place: Axis(f"place_{side}", routes.pairs)}
            )
            for factor, side in zip(factors, _SIDES, strict=True)
        )
        return Sums(
            (GatheredProduct(left, right, self.axes, (Axis("member", COUNT),), self.dtype, tf32=self.tf32),)
        )

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        plain = PlainSteps(self.routes, self.buffers, tensors)
        factors = [
            plain.of_routed(*own).flatten(0, 1).float() for own in zip(self.factors, self.axes, strict=True)
        ]
        sums = []
        for expert in range(self.routes.expert.size):
            first, *second = (torch.where(plain.experts.reshape(-1, 1) == expert, own, 0) for own in factors)
            sums.append(first.mT @ second[0] if second else first.sum(0))
        return [torch.stack(sums).to(self.dtype)]


def _gathering(loop: MainLoop, corner: tuple[Expr, Expr]) -> LoopCode:
    """The loop's code, with the statements that find each step's places and pairs."""
    code, lines = loop.code(*corner), []
    loads = " ".join(line for dot in code.dots for line in dot.loads)
    for (side, k), factor in zip(_SIDES.items(), loop.sums.first.factors, strict=True):
        if re.search(rf"\bplace_{side}\b", loads):  # Only a bare read is masked as a whole.
            lines.append(
                f"place_{side} = begin + {k if factor.op == 'read' else f'tl.minimum({k}, count - 1)'}"
            )
        if re.search(rf"\bpair_{side}\b", loads):  # Unsigned, it is divided by a shift.
            lines.append(
                f"pair_{side} = tl.load(order + begin + {k}, mask={k} < count, other=0).to(tl.uint32)"
            )
    return dataclasses.replace(code, stepping=code.stepping + lines)
