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
from fusion_backend.lowerings.mhc import streams, tiles

TEMPLATES = Path(__file__).parent
PIECES = ("high", "middle", "low")  # those of `cut_float32`
MOST_STREAMS = 8
MOST_NORMALISED_APART = 16  # streams of a pre step that has a norm for each
WIDEST = MOST_STREAMS * (MOST_STREAMS + 2)
WIDEST_NORM = 8192  # To normalise the mix, a program holds a whole row of it.


@dataclass(frozen=True)
class Operands:
    """The residual, in a shape of `streams.py`, and the weight `[rows, n * H]`.

    A token is one vector of `n * H` elements to normalise and multiply. With `per_stream` it is `n` vectors, and the
    weight is `[rows, H]`.
    """

    residual: Buffer
    weight: Buffer
    per_stream: bool = False

    @property
    def token(self) -> Axis:
        return Axis("token", streams.sizes(self.residual)[0])

    @property
    def stream(self) -> Axis:
        return Axis("r0", self.residual.shape[1])

    @property
    def column(self) -> Axis:
        return Axis("column", self.residual.shape[-1])

    def element(self, token: Expr, stream: Expr, column: Expr) -> Term:
        return streams.element(self.residual, token, stream, column)

    @property
    def vectors(self) -> int:
        """How many a token has."""
        return int(self.stream.size) if self.per_stream else 1

    def of_vector(self, vector: Expr, k: Expr) -> Term:
        """An element of a vector. Those of all tokens are numbered in turn."""
        if self.per_stream:
            token, stream = ix.unflatten(vector, (self.token.size, self.vectors))
            return self.element(token, stream, k)
        return self.element(vector, *ix.unflatten(k, (self.stream.size, self.column.size)))

    @property
    def sums(self) -> Buffer:
        """What the holes read: each vector's product with each row of the weight, then each one's sum of squares."""
        return Buffer("sums", (self.token.size, self.vectors * (self.weight.shape[0] + 1)), torch.float32)

    def places(self, vector: Expr, row: Expr) -> tuple[tuple[Expr, Expr], tuple[Expr, Expr]]:
        """Where in `sums` a vector's product with `row` is, and its sum of squares."""
        token, own = ix.unflatten(vector, (self.token.size, self.vectors)) if self.per_stream else (vector, 0)
        return (token, own * self.weight.shape[0] + row), (token, self.vectors * self.weight.shape[0] + own)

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
    _, n, hidden = streams.sizes(residual)
    width = max(8, min(block_for(hidden), max(config.elements // block_for(n), 256 * config.num_warps)))
    return Tile(planner, {Axis("column", hidden): width}), width
