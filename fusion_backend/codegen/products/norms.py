"""The sums inside an operand, such as a norm's sum of squares. A program takes them before its main loop."""

from __future__ import annotations

import textwrap
from collections.abc import Collection

import torch

from fusion_backend.codegen import printer
from fusion_backend.codegen.block import Block
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term


class Norms:
    """Collects the statements for those sums. A sum that several operands have is taken once."""

    def __init__(self, tile: Tile, num_warps: int, invariant: bool) -> None:
        self._tile, self._num_warps, self._invariant = tile, num_warps, invariant
        self._lines: list[str] = []
        self._totals: dict[Term, Term] = {}  # by the summand

    def taken(self, operand: Term, block: Block, summed: Collection[Axis]) -> Term:
        """`operand` with a variable in place of each sum. One of the two axes of its `block` is among `summed`."""

        def placeholder(total: Term) -> Term | None:
            if total.op != "sum":
                return None
            [lane] = [axis for axis in block.blocks if axis not in summed]
            along = Axis(f"{lane}_element", ix.extent(total.detail))
            summand = tm.substitute(total.args[0], ix.flattened(total.detail, along))
            if summand not in self._totals:
                self._totals[summand] = Buffer(self._tile.variable("norm"), (lane.size,), torch.float32)[lane]
                self._add_up(summand, block, lane, along)
            block.tile.define(self._totals[summand], self._totals[summand].tensor.name)
            return self._totals[summand]

        return tm.rewrite([operand], placeholder)[0]

    def define_in(self, tile: Tile) -> list[str]:
        """Tells `tile` of the sums, and returns the statements that have not been asked for yet."""
        for total in self._totals.values():
            tile.define(total, total.tensor.name)
        lines, self._lines = self._lines, []
        return lines

    def _add_up(self, summand: Term, block: Block, lane: Axis, along: Axis) -> None:
        name = self._totals[summand].tensor.name
        fitting = tiles.NORM_ELEMENTS * self._num_warps // block.blocks[lane]
        step = tiles.INVARIANT_NORM_STEP if self._invariant else covering(max(fitting, 16), along.size)
        blocks = dict((lane, size) if axis == lane else (along, step) for axis, size in block.blocks.items())
        own = Block(self._tile, blocks, [*block.tile.ragged])
        earlier = self.define_in(own.tile)
        value = f"tl.where({own.mask}, {name}_share, 0.0)" if own.mask else f"{name}_share"
        is_one_step = ix.ceildiv(along.size, step) == 1
        body = [
            f"{along} = {'' if is_one_step else 'start + '}{own.tile.lanes(along)}",
            own.tile.assign(**{f"{name}_share": tm.cast(summand, torch.float32)}),
            f"{name}_shares += {value}",
        ]
        if not is_one_step:
            loop = (
                f"for start in tl.range(0, {printer.expression(along.size)}, {step}, loop_unroll_factor=2):"
            )
            body = [loop, *(textwrap.indent(line, "    ") for line in body)]
        shares = Buffer(f"{name}_shares", (lane.size, along.size), torch.float32)[lane, along]
        own.tile.define(shares, shares.tensor.name)
        self._lines = [
            *earlier,
            f"{name}_shares = tl.zeros({[*blocks.values()]}, tl.float32)",
            *body,
            own.tile.assign(**{name: tm.reduce("sum", [along], shares)}),
        ]
