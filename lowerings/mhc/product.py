"""Plans the pass that reads the residual for its product with the weight and its sum of squares.

The sum is split over programs, which write float32 partial sums. Tiles follow the token count.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen import printer
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile
from fusion_backend.codegen.variants import at_most, first_fitting
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.lowerings.mhc.operands import TEMPLATES, Operands
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.lowerings.mhc.post_product import PostProduct
from fusion_backend.lowerings.mhc.weight import cut_weight, fitted, is_presplit, multiply

Config = tiles.ProductTile | tiles.RowsTile


@dataclass(frozen=True)
class _Variant:
    tile: Config
    post: MhcPost | None  # if the kernel takes that step too
    post_product: PostProduct | None  # plans the kernel, for the tile of many tokens
    active: Expr  # 1 for the token counts that take this tile, else 0
    total: int  # steps in the whole sum
    steps: Expr  # per split

    @property
    def splits(self) -> Expr:
        return ix.ceildiv(self.total, self.steps)

    @property
    def writes_mix(self) -> bool:
        return bool(self.post_product and self.post_product.mix_weights)


@dataclass(frozen=True)
class PartialProducts:
    """What is left for the last kernel, at the token counts where `active` is 1."""

    sums: Buffer  # [splits, tokens, rows + 1]
    most_splits: int
    is_short: bool  # few tokens in many splits
    active: Expr
    unmixed: Expr  # `active`, or 0 where the mix has been written too


@dataclass(frozen=True)
class ProductPass:
    """With `post`, that step comes first: inside the product's kernel where one suits it, else in its own."""

    operands: Operands
    post: MhcPost | None
    splits: int | None  # a hint
    batch_invariant: bool
    post_product: PostProduct | None  # the kernel for many tokens after a post step

    def plan(self, planner: Planner) -> list[PartialProducts]:
        variants = list(self._variants(planner))
        splits = planner.scalar("splits", sum(variant.active * variant.splits for variant in variants))
        steps = planner.scalar("steps", sum(variant.active * variant.steps for variant in variants))
        partials = planner.workspace("partials", (splits, *self.operands.sums.shape), torch.float32)
        planner.workspace("alarm", (1,), torch.int32)  # See `overflow.jinja`.
        if self.post and (apart := sum(variant.active for variant in variants if not variant.post)) != 0:
            self.post.plan(planner, apart)
        presplit = [variant.active for variant in variants if is_presplit(self.operands, variant.tile)]
        pieces = cut_weight(planner, self.operands.weight, sum(presplit)) if presplit else None
        for variant in variants:
            if isinstance(variant.tile, tiles.RowsTile):
                self._launch_rows(planner, variant, variant.tile, partials)
            elif variant.post_product:
                variant.post_product.plan(planner, variant.tile, variant.active, partials, pieces)
            else:
                self._launch(planner, variant, variant.tile, partials, steps, pieces)
        groups = [(short, [*group]) for short, group in itertools.groupby(variants, _is_short)]
        return [
            PartialProducts(
                partials,
                int(splits) if ix.is_static(splits) else max(min(r.tile.most_splits, r.total) for r in group),
                short,
                sum(variant.active for variant in group),
                sum(variant.active for variant in group if not variant.writes_mix),
            )
            for short, group in groups
        ]

    def _table(self, planner: Planner) -> list[tuple[Config, MhcPost | None, PostProduct | None]]:
        if self.batch_invariant:
            return [(tiles.INVARIANT_PRODUCT, self.post, None)]
        fused = [row.on(planner.device) for row in tiles.POST_PRODUCT] if self.post else []
        few = [(tile, self.post, None) for tile in fused]
        if self.post_product and (many := self.post_product.table(planner.device)):
            return [*few, *((tile, self.post, self.post_product) for tile in many)]
        plain = [row.on(planner.device) for row in tiles.PRODUCT]
        beyond = fused[-1].most_tokens if fused else 0
        return [*few, *((tile, None, None) for tile in plain if (tile.most_tokens or math.inf) > beyond)]

    @property
    def _vector(self) -> Axis:
        """These kernels take each vector as a token of its own."""
        return Axis("token", self.operands.token.size * self.operands.vectors)

    def _length(self, together: object) -> int:
        """What the loop runs over: one stream, if all advance `together`."""
        return int(self.operands.column.size if together else self.operands.weight.shape[1])

    def _variants(self, planner: Planner) -> Iterator[_Variant]:
        tokens = self._vector.size
        table = ((row, at_most(tokens, row[0].most_tokens)) for row in self._table(planner))
        for (tile, post, post_product), active in first_fitting(table):
            tile = tile if post_product else fitted(tile, self.operands, self._length(post), planner.device)
            total = ix.ceildiv(self._length(post), tile.depth)
            steps = ix.ceildiv(total, min(self.splits or tile.most_splits, tile.most_splits))
            if isinstance(tile, tiles.ProductTile) and not (self.splits or self.batch_invariant):
                wanted = tile.programs_per_multiprocessor * planner.device.multiprocessors
                token_tiles = ix.greatest(1, ix.ceildiv(tokens, tile.tokens))
                if post_product:  # Its splits are equally long, so they should fill whole waves.
                    waves = ix.ceildiv(tile.least_splits * token_tiles, wanted)
                    steps = ix.greatest(steps, ix.ceildiv(total, ix.floordiv(waves * wanted, token_tiles)))
                else:
                    steps = ix.greatest(steps, ix.ceildiv(total * token_tiles, wanted))
            yield _Variant(tile, post, post_product, active, int(total), steps)

    def _launch_rows(
        self, planner: Planner, variant: _Variant, tile: tiles.RowsTile, partials: Buffer
    ) -> None:
        operands, post = self.operands, variant.post
        token, hidden = self._vector, operands.column.size
        split, row = Axis("split", variant.splits), Axis("row", operands.weight.shape[0])
        column = Axis("column", self._length(post))
        wide, scalars = Tile(planner, {row: tile.rows, column: tile.depth}), Tile(planner, {})
        if variant.splits * variant.steps != variant.total:
            wide.ragged.add(column)
        code = post and post.code(token, column, wide, scalars)
        if code:
            rounded = f".to({printer.TRITON_TYPES[operands.residual.dtype]})"
            parts = [
                {
                    "weight": wide.load(operands.weight[row, j * hidden + column]),
                    "value": f"({value}){rounded}",
                    "store": wide.write(operands.element(token, j, column), f"new{j}"),
                }
                for j, value in enumerate(code.values)
            ]
        else:
            element = operands.of_vector(token, column)
            parts = [{"weight": wide.load(operands.weight[row, column]), "value": wide.load(element)}]
        product, squares = (partials[(split, *place)] for place in operands.places(token, row))
        grid = Grid(token=token.size, group=ix.ceildiv(row.size, tile.rows), split=split.size)
        planner.launch(
            TEMPLATES / "mhc_product_rows.py.jinja",
            grid.when(variant.active),
            num_warps=tile.num_warps,
            name="mhc_post_pre_product" if post else "mhc_pre_product",
            tile=tile,
            post=code,
            streams=parts,
            real=wide.mask([column]) if post else "",
            steps=variant.steps,
            store_product=wide.write(product, "total"),
            store_squares=scalars.write(squares, "tl.sum(squares)"),
        )

    def _launch(
        self, planner: Planner, variant: _Variant, tile: tiles.ProductTile, partials: Buffer, steps: Expr,
        pieces: Buffer | None,
    ) -> None:  # fmt: skip
        operands, post, length = self.operands, variant.post, self._length(variant.post)
        token, streams, hidden = self._vector, operands.stream.size, operands.column.size
        split, row = Axis("split", partials.shape[0]), Axis("row", operands.weight.shape[0])
        column, k = Axis("column", length), Axis("k", length)
        left = Tile(planner, {token: tile.tokens, column: tile.depth})
        right = Tile(planner, {k: tile.depth, row: operands.row_block})
        result = Tile(planner, {token: tile.tokens, row: operands.row_block})
        stream = Axis("stream", streams)
        element = operands.element(token, stream, column) if post else operands.of_vector(token, column)
        product, squares = (partials[(split, *place)] for place in operands.places(token, row))
        position = stream * hidden + k if post else k
        token_tiles = ix.ceildiv(token.size, tile.tokens)
        planner.launch(
            TEMPLATES / "mhc_product.py.jinja",
            Grid(split=variant.splits, block=planner.scalar("token_tiles", token_tiles)).when(variant.active),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            name="mhc_post_pre_product" if post else "mhc_pre_product",
            tile=tile,
            post=post and _post_context(post, planner, tile),
            rows=operands.row_block,
            length=length,
            is_short=_is_short(variant),
            steps=steps,
            whole_splits=ix.is_static(steps) and steps * split.size == variant.total,
            load_residual=left.load(element, once=bool(post)),
            multiply=multiply(operands, tile, pieces, right, row, position),
            store_product=result.write(product, "product"),
            store_squares=result.write(squares, "tl.sum(squares, 1, keep_dims=True)"),
        )


def _is_short(variant: _Variant) -> bool:
    return (variant.tile.most_tokens or math.inf) <= tiles.SHORT


def _post_context(post: MhcPost, planner: Planner, tile: tiles.ProductTile) -> dict[str, Any]:
    """The post step runs over a few tokens at a time."""
    token, column = Axis("post_token", post.shape[0]), Axis("post_column", post.shape[2])
    count = min(tile.tokens, max(1, tiles.POST_ELEMENTS // tile.depth))
    wide, tokens = Tile(planner, {token: count, column: tile.depth}), Tile(planner, {token: count})
    return {"tokens": count, "streams": post.shape[1], "code": post.code(token, column, wide, tokens)}
