"""The pass over the logits. It leaves a summary of each part of each token's row, for `Statistics` to merge."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products.loop import MainLoop
from fusion_backend.codegen.products.product import Product, Sums
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.invariant.tiles import MOST_WARPS
from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.lowerings.linear_log_softmax.head import Head

HERE = Path(__file__).parent


def summary_buffer(head: Head, parts: int) -> Buffer:
    return Buffer("summaries", (parts, len(head.summaries), head.token.size), torch.float32)


@dataclass(frozen=True)
class Summaries(TemplateOp, name="logit_summaries"):
    """It has no gradient: `Statistics` has that of both."""

    head: Head
    width: int  # words in a part: a power of two
    first: int  # the number of its first word, if the head is a slab

    @property
    def parts(self) -> int:
        return int(ix.ceildiv(self.head.word.size, self.width))

    @property
    def inputs(self) -> Sequence[Buffer]:
        return self.head.inputs

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [summary_buffer(self.head, self.parts)]

    def as_batch_invariant(self) -> Summaries | None:
        return self if self.head.invariant else None

    def plan(self, planner: Planner) -> None:
        if self.head.depth is None:
            self._plan_stored(planner)
        else:
            self._plan_product(planner, self.head.depth)

    def _plan_stored(self, planner: Planner) -> None:
        head, rows = self.head, max(tiles.FEWEST_ELEMENTS // self.width, 1)
        planner.launch(
            HERE / "logit_summaries.py.jinja",
            Grid(block=ix.ceildiv(head.token.size, rows), part=self.parts),
            num_warps=min(max(rows * self.width // tiles.ELEMENTS_PER_WARP, 1), MOST_WARPS),
            **self._context(Tile(planner, {head.token: rows, head.word: self.width}), rows),
        )

    def _plan_product(self, planner: Planner, depth: Axis) -> None:
        head, tiling = self.head, tiles.product(planner.device, self.head.dtype.itemsize)
        rows, step = covering(tiling.rows, head.token.size), covering(tiling.depth, depth.size)
        tile = Tile(planner, {head.token: rows, head.word: self.width})
        tile.define(head.source, "total")
        hidden, weight = head.operands
        sums = Sums((Product(hidden, weight, (head.token, head.word), (depth,), head.dtype),))
        loop = MainLoop(planner, sums, dataclasses.replace(tiling, rows=rows, columns=self.width, depth=step))
        row_tiles = ix.ceildiv(head.token.size, rows)
        planner.launch(
            HERE / "linear_logit_summaries.py.jinja",
            [row_tiles * self.parts],
            num_warps=tiling.num_warps if rows * self.width >= 128 * 128 else 4,
            num_stages=tiling.num_stages,
            code=loop.code(ix.size_symbol("first_token"), ix.size_symbol("first_word")),
            descriptors=loop.descriptors,
            row_tiles=row_tiles,
            parts=self.parts,
            band=tiles.BAND,
            **self._context(tile, rows),
        )

    def _context(self, tile: Tile, rows: int) -> dict[str, Any]:
        """What `summarise.jinja` takes."""
        head, part = self.head, Axis("part", self.parts)
        tile.contracts = not head.invariant
        return {
            "head": head,
            "tile": tile,
            "rows": rows,
            "width": self.width,
            "logit": head.logit_from(head.source),
            "ranked": head.ranked_from(head.source),
            "first": self.first,
            "most_words": tiles.MOST_WORDS,
            "labels": [head.label_table[at, head.token] for at in range(head.labels)],
            "out": {name: self.outputs[0][part, at, head.token] for at, name in enumerate(head.summaries)},
        }
