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
from fusion_backend.codegen.products.product import ALIGNMENT, Sums, shape_of
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts import tiles
from fusion_backend.lowerings.experts.layer import Routes
from fusion_backend.lowerings.experts.operands import COUNT, for_tma, gathered_product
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
        tile = tiles.for_gradients(planner.device, self.dtype.itemsize)
        block = tuple(map(covering, (tile.rows, tile.columns), shape_of(self.axes)))
        warps = tile.num_warps if block == (tile.rows, tile.columns) else 4
        condition, rare, usual = self._branches()
        sums, expert = self._sums(usual, block), Axis("expert", self.routes.expert.size)
        tiling = Tiling(block[0], block[1], tile.depth, warps, tile.num_stages)
        tiling = fitted(tiling, sums, planner.device.shared_memory)
        loop, out = MainLoop(planner, sums, tiling), self.outputs[0][(expert, *self.axes)]
        sizes = dataclasses.replace(sums.sizes, batch=expert.size)
        position = place(planner, sums.first, out, tiling, 1, sizes)
        top, start = map(_first, self.axes, block, (position.row_tile, position.column_tile))
        code = _gathering(loop, top, start)
        if target := for_tma(planner, out, self.axes, is_own=True) if tile.descriptors else None:
            store = target.store(loop.described(target, block), block, (top, start), {}, "total")
        else:
            blocks = dict(zip(code.indices, block, strict=True))
            store = Block(loop.tile, blocks).store(self.outputs[0][(expert, *blocks)], "total")
        # With short steps, the rare loop needs no more registers than the usual one.
        short = dataclasses.replace(tiling, depth=SMALLEST_BLOCK)
        is_in_place = all(self.routes.place in factor.free for factor in self.factors)
        planner.launch(
            TEMPLATES / "experts_weight_grad.py.jinja",
            [position.tiles],
            num_warps=tiling.num_warps,
            # Triton gives half of the stages to the loads of `order`.
            num_stages=tiling.num_stages if is_in_place else 2 * tiling.num_stages - 1,
            descriptors=loop.descriptors,
            place=position.lines,
            code=code,
            is_rare=condition and loop.tile.assign(is_rare=condition),
            rare=_gathering(MainLoop(planner, self._sums(rare, block), short, loop.tile), top, start),
            store=store,
        )

    def _branches(self) -> tuple[Term | None, Sequence[Term], Sequence[Term]]:
        """The rare condition, the factors where it holds, and those where it does not."""
        for chosen in self.factors:
            if chosen.op == "where" and not chosen.args[0].free:
                rare, usual = (
                    [arg if own is chosen else own for own in self.factors] for arg in chosen.args[1:]
                )
                return chosen.args[0], rare, usual
        return None, self.factors, self.factors

    def _sums(self, factors: Sequence[Term], block: Sequence[int]) -> Sums:
        routes, axes, operands = self.routes, tuple(map(_padded, self.axes, block)), []
        for factor, side, old, new in zip(factors, _SIDES, self.axes, axes, strict=True):
            at = {routes.place: Axis(f"place_{side}", routes.pairs), old: new}
            operands.append(tm.substitute(routes.at_pair(factor, f"pair_{side}"), at))
        (left, right), member = operands, Axis("member", COUNT)
        return Sums((gathered_product(left, right, axes, member, dtype=self.dtype, tf32=self.tf32),))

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


def _padded(axis: Axis, block: int) -> Axis:
    """`axis` in whole tiles, if its last one can repeat some of the one before. Masks would cost registers."""
    overlaps = axis.size > block and axis.size % ALIGNMENT == 0
    return Axis(axis.name, ix.ceildiv(axis.size, block) * block) if overlaps else axis


def _first(axis: Axis, block: int, tile: Expr) -> Expr:
    return tile * block if _padded(axis, block) == axis else ix.least(tile * block, axis.size - block)


def _gathering(loop: MainLoop, top: Expr, start: Expr) -> LoopCode:
    """The loop's code, with the statements that find each step's places and pairs."""
    code, lines = loop.code(top, start), []
    loads = " ".join(line for dot in code.dots for line in dot.loads)
    for side, k in _SIDES.items():
        if re.search(rf"\b(place|pair)_{side}\b", loads):
            lines.append(f"place_{side} = begin + tl.minimum({k}, count - 1)")
        if re.search(rf"\bpair_{side}\b", loads):
            lines.append(f"pair_{side} = tl.load(order + place_{side})")
    return dataclasses.replace(code, stepping=code.stepping + lines)
