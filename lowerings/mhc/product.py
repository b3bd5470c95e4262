"""Plans the pass that reads the residual for its product with the weight and its sum of squares.

The sum is split over programs, which write float32 partial sums. Tiles follow the token count. If
that is symbolic, each tile's kernel is in the plan, and all but one get an empty grid.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.lowerings.mhc.operands import TEMPLATES, Operands
from fusion_backend.lowerings.mhc.post import MhcPost

_PIECES = ("high", "middle", "low")


@dataclass(frozen=True)
class _Regime:
    tile: tiles.ProductTile
    active: Expr  # 1 for the token counts that take this tile, else 0
    steps: Expr  # per split
    splits: Expr


@dataclass(frozen=True)
class ProductPass:
    """With `post`, each program first computes and writes the part of the residual that it goes on to read."""

    operands: Operands
    post: MhcPost | None
    splits: int | None  # a hint
    batch_invariant: bool

    def plan(self, planner: Planner) -> tuple[Buffer, int]:
        """Returns the partial sums `[splits, tokens, rows + 1]`, and a bound on `splits`."""
        regimes = list(self._regimes(planner))
        splits = planner.scalar("splits", sum(regime.active * regime.splits for regime in regimes))
        steps = planner.scalar("steps", sum(regime.active * regime.steps for regime in regimes))
        partials = planner.workspace("partials", (splits, *self.operands.sums.shape), torch.float32)
        for regime in regimes:
            self._launch(planner, regime, partials, steps)
        bounds = [min(r.tile.most_splits, ix.ceildiv(self._length, r.tile.stride)) for r in regimes]
        return partials, int(splits if ix.is_static(splits) else max(bounds))

    @property
    def _length(self) -> Expr:
        """What the loop runs over: after a post step all streams advance together."""
        return self.operands.residual.shape[2] if self.post else self.operands.weight.shape[1]

    def _method(self, tile: tiles.ProductTile) -> str:
        if self.operands.residual.dtype != torch.bfloat16:
            return "float32"
        return (
            "bfloat16"
            if self.operands.weight.dtype == torch.bfloat16
            else "presplit"
            if tile.presplit
            else "cut"
        )

    def _regimes(self, planner: Planner) -> Iterator[_Regime]:
        tokens, covered = self.operands.token.size, ix.ZERO
        table = tiles.POST_PRODUCT if self.post else tiles.PRODUCT
        for tile in [tiles.INVARIANT_PRODUCT] if self.batch_invariant else table:
            fits = (
                1 if tile.most_tokens is None else ix.least(1, ix.greatest(0, tile.most_tokens + 1 - tokens))
            )
            active, covered = fits - covered, fits
            if active != 0:
                tile = self._fitted(tile, planner)
                total = ix.ceildiv(self._length, tile.stride)
                wanted = tile.programs_per_multiprocessor * planner.device.multiprocessors
                steps = ix.ceildiv(total * ix.ceildiv(tokens, tile.tokens), wanted)
                if self.splits or self.batch_invariant:
                    steps = ix.ceildiv(total, self.splits or tile.most_splits)
                steps = ix.greatest(steps, ix.ceildiv(total, tile.most_splits))
                yield _Regime(tile, active, steps, ix.ceildiv(total, steps))

    def _fitted(self, tile: tiles.ProductTile, planner: Planner) -> tiles.ProductTile:
        """More rows or wider elements than the table's get a tile that still fits the card."""
        residual, rows = self.operands.residual, self.operands.row_block
        is_wide = residual.dtype != torch.bfloat16
        tokens = min(tile.tokens, 64) if rows > 32 or is_wide else tile.tokens
        longest = max(16, block_for(self._length))
        depth = min(max(16, tile.depth * 32 // max(rows, 32) // (1 + is_wide)), longest)
        stage = depth * (tokens * residual.dtype.itemsize + rows * 6)
        operands = 6 * depth * (rows + tokens * is_wide)
        spare = planner.device.capability >= 100  # There Triton keeps one buffer more.
        stages = max(1, min(tile.num_stages, (planner.device.shared_memory - operands) // stage - spare))
        warps = min(tile.num_warps, max(4, tokens // 16))  # A warp takes 16 of a dot's rows.
        columns = min(max(tile.post_columns, depth), longest) if self.post else 0
        return dataclasses.replace(
            tile, tokens=tokens, depth=depth, num_warps=warps, num_stages=stages, post_columns=columns
        )

    def _launch(self, planner: Planner, regime: _Regime, partials: Buffer, steps: Expr) -> None:
        operands, tile = self.operands, regime.tile
        token, (_, streams, hidden) = operands.token, operands.residual.shape
        split, row = Axis("split", partials.shape[0]), Axis("row", operands.weight.shape[0])
        column, k = Axis("column", self._length), Axis("k", self._length)
        left = Tile(planner, {token: tile.tokens, column: tile.depth})
        right = Tile(planner, {k: tile.depth, row: operands.row_block})
        result = Tile(planner, {token: tile.tokens, row: operands.row_block})
        stream = Axis("stream", streams)
        place = (stream, column) if self.post else ix.unflatten(column, (streams, hidden))
        position = stream * hidden + k if self.post else k
        pieces = self._cut_weight(planner, regime) if self._method(tile) == "presplit" else None
        token_tiles = ix.ceildiv(token.size, tile.tokens)
        planner.launch(
            TEMPLATES / "mhc_product.py.jinja",
            [regime.active * regime.splits * token_tiles],
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            name="mhc_post_pre_product" if self.post else "mhc_pre_product",
            tile=tile,
            method=self._method(tile),
            post=self.post and _post_context(self.post, planner, tile),
            rows=operands.row_block,
            length=self._length,
            steps=steps,
            token_tiles=planner.scalar("token_tiles", token_tiles),
            whole_splits=ix.is_static(steps) and steps * split.size == ix.ceildiv(self._length, tile.stride),
            load_residual=left.load(operands.residual[(token, *place)], once=bool(self.post)),
            load_weight=right.load(operands.weight[row, position]),
            load_pieces=pieces
            and {name: right.load(pieces[at, row, position]) for at, name in enumerate(_PIECES)},
            store_product=result.write(partials[split, token, row], "product"),
            store_squares=result.write(
                partials[split, token, row.size], "tl.sum(squares, 1, keep_dims=True)"
            ),
        )

    def _cut_weight(self, planner: Planner, regime: _Regime) -> Buffer:
        weight = self.operands.weight
        pieces = planner.workspace("pieces", (len(_PIECES), *weight.shape), torch.bfloat16)
        row, k = Axis("row", weight.shape[0]), Axis("k", weight.shape[1])
        width = min(1024, block_for(k.size))
        tile = Tile(planner, {k: width})
        planner.launch(
            TEMPLATES / "mhc_cut_weight.py.jinja",
            [regime.active * row.size * ix.ceildiv(k.size, width)],
            rows=row.size,
            width=width,
            load=tile.load(weight[row, k]),
            stores=[tile.write(pieces[at, row, k], piece) for at, piece in enumerate(_PIECES)],
        )
        return pieces


def _post_context(post: MhcPost, planner: Planner, tile: tiles.ProductTile) -> dict[str, Any]:
    """The post step runs over a few tokens at a time."""
    token, column = Axis("post_token", post.shape[0]), Axis("post_column", post.shape[2])
    count = min(tile.tokens, max(1, tile.post_elements // tile.stride))
    wide, tokens = Tile(planner, {token: count, column: tile.stride}), Tile(planner, {token: count})
    return {"tokens": count, "streams": post.shape[1], "code": post.code(token, column, wide, tokens)}
