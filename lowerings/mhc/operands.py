"""What the mHC ops and their holes have in common."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import tiles

TEMPLATES = Path(__file__).parent
PIECES = ("high", "middle", "low")  # bfloat16 numbers that add up to a float32 one
MOST_STREAMS = 8
WIDEST = MOST_STREAMS * (MOST_STREAMS + 2)
WIDEST_NORM = 8192  # To normalise the mix, a program holds a whole row of it.


@dataclass(frozen=True)
class Operands:
    """The residual `[tokens, streams, hidden]` and the weight `[rows, streams * hidden]`."""

    residual: Buffer
    weight: Buffer

    @property
    def token(self) -> Axis:
        return Axis("token", self.residual.shape[0])

    @property
    def stream(self) -> Axis:
        return Axis("r0", self.residual.shape[1])

    @property
    def column(self) -> Axis:
        return Axis("column", self.residual.shape[2])

    @property
    def sums(self) -> Buffer:
        """What the holes read: a token's product with each row of the weight, then its sum of squares."""
        return Buffer("sums", (self.token.size, self.weight.shape[0] + 1), torch.float32)

    def product(self, row: Expr) -> Term:
        return self.sums[self.token, row]

    @property
    def squares(self) -> Term:
        return self.sums[self.token, self.weight.shape[0]]

    def mixed_element(self, dtype: torch.dtype) -> Term:
        """Stands for the mix at `column` in the code that follows it."""
        return Buffer("mixed_row", (self.column.size,), dtype)[self.column]

    @property
    def row_block(self) -> int:
        """The weight's rows, padded for `tl.dot`."""
        return max(16, block_for(self.weight.shape[0]))


@dataclass(frozen=True)
class Gate:
    """A small output: `value` for each token and each point of `axes`."""

    axes: tuple[Axis, ...]
    value: Term
    dtype: torch.dtype


def gate_tokens(token: Axis, values: Iterable[Term], most: int = tiles.GATE_TOKENS) -> int:
    """How many tokens a program computes holes for: one element per thread, where there are enough."""
    sizes = [[block_for(a.size) for a in term.free if a.name.startswith("r")] for term in tm.walk(values)]
    count = max(1, min(tiles.GATE_TOKENS * 16 // int(max(map(ix.numel, sizes), default=1)), most))
    return min(count, block_for(token.size)) if ix.is_static(token.size) else count


def row_tile(planner: Planner, residual: Buffer, config: tiles.RowTile) -> tuple[Tile, int]:
    """A tile over the columns of one token, and its width."""
    _, streams, hidden = residual.shape
    width = max(8, min(block_for(hidden), max(config.elements // block_for(streams), 256 * config.num_warps)))
    return Tile(planner, {Axis("column", hidden): width}), width
