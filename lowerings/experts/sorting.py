"""A stable counting sort of the pairs by expert, and the table of tiles, both on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.experts import tiles
from fusion_backend.lowerings.experts.layer import Routes
from fusion_backend.lowerings.experts.tiles import Regime

TEMPLATES = Path(__file__).parent
_WARP = 32  # `tl.histogram` has a bin for each lane at the least
_COUNTS_AT_ONCE = 8192


@dataclass(frozen=True)
class SortedPairs:
    """What the sort leaves for later ops."""

    routes: Routes

    @property
    def order(self) -> Buffer:
        """The pair at each place. Past the routed pairs it is not written."""
        return Buffer("order", (self.routes.pairs,), torch.int32)

    @property
    def groups(self) -> Buffer:
        """Each expert's first place, and its number of pairs."""
        return Buffer("groups", (self.routes.expert.size, 2), torch.int32)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.order, self.groups


def most_tiles(routes: Routes, height: int) -> Expr:
    """However the pairs are routed. Each expert has at most one tile that is not full."""
    return ix.least(routes.pairs, ix.ceildiv(routes.pairs, height) + routes.expert.size - 1)


def sort(planner: Planner, routes: Routes, regimes: Sequence[tuple[Regime, Expr]]) -> None:
    """Fills `SortedPairs`, and for the regime that is active, `tile_count` rows of `tile_table`.

    A row has a tile's expert, its first place and its number of pairs.
    """
    if not (sorting := [(regime, active) for regime, active in regimes if regime.sorts]):
        return
    block, experts, found = tiles.SORTED_BLOCK, routes.expert.size, SortedPairs(routes)
    span = block * ix.ceildiv(routes.pairs, block * tiles.SORTING_PROGRAMS)
    programs, bins = ix.ceildiv(routes.pairs, span), max(block_for(experts), _WARP)
    for buffer in found.buffers:
        planner.workspace(buffer.name, buffer.shape, buffer.dtype)
    planner.workspace(
        "counts", (ix.least(tiles.SORTING_PROGRAMS, ix.ceildiv(routes.pairs, block)), bins), torch.int32
    )
    planner.workspace("tile_count", (1,), torch.int32)
    planner.workspace("tile_table", (most_tiles(routes, min(r.height for r, _ in sorting)), 3), torch.int32)
    tile = Tile(planner, {Axis("pair", routes.pairs): block})
    heights = {regime.height for regime, _ in sorting}
    height = heights.pop() if len(heights) == 1 else sum(r.height * active for r, active in sorting)
    context = {
        "span": planner.scalar("span", span),
        "height": planner.scalar("height", height),
        "chosen": tile.assign(expert=routes.at_pair(routes.expert_or(-1))),
        "rows": min(_COUNTS_AT_ONCE // bins, block_for(programs) if ix.is_static(programs) else block),
    }
    for name in "experts_count", "experts_sort":
        planner.launch(
            TEMPLATES / f"{name}.py.jinja", [programs * sum(active for _, active in sorting)],
            varying=[context["span"], context["height"]], pairs=routes.pairs, experts=experts, block=block, bins=bins,
            **context,
        )  # fmt: skip
