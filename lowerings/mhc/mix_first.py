"""Post then pre for many tokens, in two passes over the new residual where the steps apart take three.

The mix needs only a few rows of the product, and the sum of squares. The post step's kernel takes
those as it writes, with its columns of those rows in registers. One more pass then serves both the
mix and the whole product. Giving the first kernel the whole product costs more than it saves.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.lowerings.mhc.operands import TEMPLATES, Operands
from fusion_backend.lowerings.mhc.post import MhcPost, load_as_floats
from fusion_backend.lowerings.mhc.weight import weight_loads

_MOST_HELD = 16  # streams times rows, for each of a thread's columns
_SLOTS = 32


@dataclass(frozen=True)
class MixFirst:
    operands: Operands
    post: MhcPost
    weights: tuple[Term, ...]  # each stream's, in the mix
    rows: tuple[int, ...]  # of the product, that those read
    mixed: Buffer

    @staticmethod
    def of(operands: Operands, post: MhcPost, weights: list[Term], mixed: Buffer) -> MixFirst | None:
        """None if the first kernel's registers would not hold its share."""
        places = {read.indices[1] for read in tm.reads(*weights) if read.tensor == operands.sums}
        if {post.streams_dtype, post.layer_dtype, post.dtype} != {torch.bfloat16} or operands.row_block > 32:
            return None
        if not all(place.is_Integer for place in places):
            return None
        rows = tuple(sorted(map(int, places - {operands.weight.shape[0]})))
        fits = 0 < len(rows) * len(weights) <= _MOST_HELD
        return MixFirst(operands, post, tuple(weights), rows, mixed) if fits else None

    def plan_post(self, planner: Planner, active: Expr) -> Buffer:
        """Returns the partial sums `[parts, tokens, slots]`: the squares, then `rows`."""
        operands, config = self.operands, tiles.MIX_SUMS.on(planner.device)
        token, column, n = operands.token, operands.column, range(len(self.weights))
        split = Axis("split", ix.ceildiv(column.size, config.columns))
        slot = Axis("slot", block_for(len(self.rows) + 1))
        early = planner.workspace("mix_sums", (split.size, token.size, slot.size), torch.float32)
        wide = Tile(planner, {column: config.columns})
        held = {f"w{row}_{j}": operands.weight[row, j * column.size + column] for row in self.rows for j in n}
        grid = Grid(block=ix.ceildiv(token.size, config.tokens), split=split.size)
        planner.launch(
            TEMPLATES / "mhc_post_mix_sums.py.jinja",
            grid.when(active),
            num_warps=1,
            num_stages=config.num_stages,
            tile=config,
            tokens=token.size,
            weights=load_as_floats(wide, held),
            post=self.post.code(token, column, wide, wide, once=False),
            coefficients=self.post.code(Axis("ahead", token.size), column, wide, wide).before,
            real=wide.mask([column]),
            stores=[wide.write(operands.element(token, j, column), f"new{j}") for j in n],
            sums=[
                " + ".join(f"{factor}{j} * z{j}" for j in n)
                for factor in ("z", *(f"w{row}_" for row in self.rows))
            ],
            store_sums=Tile(planner, {slot: _SLOTS}).write(early[split, token, slot], "shares"),
        )
        return early

    def plan_product(
        self, planner: Planner, config: tiles.ProductTile, active: Expr, early: Buffer, partials: Buffer,
        pieces: Buffer | None,
    ) -> None:  # fmt: skip
        operands, streams = self.operands, len(self.weights)
        token, column, stream = operands.token, operands.column, Axis("stream", streams)
        split, part = Axis("split", partials.shape[0]), Axis("part", early.shape[0])
        row, k = Axis("row", operands.weight.shape[0]), Axis("k", column.size)
        slots = [int(row.size), *self.rows]

        def merged(term: Term) -> Term | None:
            if term.tensor != operands.sums:
                return None
            return tm.reduce("sum", [part], early[part, token, slots.index(int(term.indices[1]))])

        weights = planner.workspace("mix_weights", (split.size, streams, token.size), torch.float32)
        squares, *values = tm.rewrite([operands.squares, *self.weights], merged)
        stores = {weights[split, i, token]: value for i, value in enumerate(values)}
        stores[partials[split, token, row.size]] = tm.where(tm.apply("eq", tm.index(split), 0), squares, 0.0)
        gates = Tile(planner, {token: config.tokens, part: block_for(part.size)}, stores.values())
        left = Tile(planner, {token: config.tokens, column: config.depth})
        right = Tile(planner, {k: config.depth, row: operands.row_block})
        result = Tile(planner, {token: config.tokens, row: operands.row_block})
        grid = Grid(block=ix.ceildiv(token.size, config.tokens), split=split.size)
        planner.launch(
            TEMPLATES / "mhc_mixing_product.py.jinja",
            grid.when(active),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            tile=config,
            splits=split.size,
            streams=streams,
            rows=operands.row_block,
            blocks=ix.ceildiv(column.size, config.depth),
            gates=gates,
            store_weights=gates.store(stores),
            load_residual=left.load(operands.element(token, stream, column)),
            weight=weight_loads(operands, config, pieces, right, row, stream * column.size + k),
            load_mix_weight=left.load(weights[split, stream, token]),
            store_mixed=left.write(self.mixed[token, column], "total"),
            store_product=result.write(partials[split, token, row], "product"),
        )
