"""Chooses a contraction's tile, and whether its sum is split."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from fusion_backend.codegen.block import SMALLEST_BLOCK
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.tiles import Tables, Tiling
from fusion_backend.codegen.tile import block_for
from fusion_backend.codegen.variants import ALWAYS, all_of, at_least, first_fitting
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr

_WARPGROUP_ROWS = 64  # Hopper multiplies this many rows, half of them padding, faster than 32
_SAMPLED_ROWS = (16, 32, *range(64, 512, 64), *range(512, 2048, 128), 2048, 3072, 4096, 2**14, 2**20)


@dataclass(frozen=True)
class Sizes:
    """A contraction as a batch of matrix products."""

    batch: Expr
    rows: Expr
    columns: Expr
    depth: Expr

    def tiles(self, rows: int, columns: int) -> Expr:
        return self.batch * ix.ceildiv(self.rows, rows) * ix.ceildiv(self.columns, columns)


@dataclass(frozen=True)
class Schedule:
    tiling: Tiling
    active: Expr  # 1 for the sizes that use this schedule, else 0
    splits: Expr | None  # None if the sum is not split


def schedules(sizes: Sizes, tables: Tables, device: Device, invariant: bool) -> Iterator[Schedule]:
    """The schedules that some sizes use. Exactly one is active.

    Every tile adds its products in the order of the summed index, so only a split changes the order of
    summation. An invariant split therefore looks at nothing but the length of the sum.
    """
    if not ix.is_static(sizes.rows) and ix.is_static(sizes.batch, sizes.columns, sizes.depth):
        tables = _in_use(dataclasses.replace(sizes, rows=0), tables, device, invariant)
    return (schedule for _, schedule in _first_fits(sizes, tables, device, invariant))


@functools.lru_cache(maxsize=256)
def _in_use(sizes: Sizes, tables: Tables, device: Device, invariant: bool) -> Tables:
    """`tables` without the tiles that no sampled row count takes. Each would be compiled, and cost every call."""
    samples = (dataclasses.replace(sizes, rows=ix.numel([rows])) for rows in _SAMPLED_ROWS)
    found = {
        (row, schedule.splits is None)
        for sample in samples
        for row, schedule in _first_fits(sample, tables, device, invariant)
    }
    whole = tuple(row for row in tables.whole if (row, True) in found)
    split = tuple(row for row in tables.split if (row, False) in found)
    return dataclasses.replace(tables, whole=whole, split=split)


def _first_fits(
    sizes: Sizes, tables: Tables, device: Device, invariant: bool
) -> Iterator[tuple[Tiling, Schedule]]:
    if not (tables.whole and tables.split):
        split: Expr = 1 if tables.split else 0
    elif invariant:
        split = sizes.depth - tiles.INVARIANT_RUN
    else:
        count = sizes.tiles(128, 128)
        split = all_of(
            at_least(sizes.depth, tiles.SHORTEST_SPLIT_SUM),
            at_least(sizes.depth, count * tables.sum_per_split_tile),
            at_least(device.multiprocessors // 2, count),
        )

    def splits(tiling: Tiling) -> Expr:
        if invariant:
            return ix.ceildiv(sizes.depth, tiles.INVARIANT_RUN)
        count = ix.greatest(1, sizes.tiles(tiling.rows, tiling.columns))
        wanted = _floor(tiling.resident * device.multiprocessors, count)
        return ix.greatest(1, ix.least(wanted, _floor(sizes.depth, tiles.SHORTEST_RUN)))

    def candidates(table: tuple[Tiling, ...]) -> Iterator[tuple[tuple[Tiling, Tiling, Expr | None], Expr]]:
        for at, row in enumerate(table, 1):
            tiling = clamped(row, sizes, device)
            parts = splits(tiling) if table is tables.split else None
            yield (
                (row, tiling, parts),
                ALWAYS if at == len(table) else _fits(tiling, parts or 1, sizes, device),
            )

    for table, when in ((tables.whole, 1 - split), (tables.split, split)):
        for (row, tiling, parts), active in first_fitting(candidates(table), when):
            yield row, Schedule(tiling, active, parts)


def _fits(tiling: Tiling, splits: Expr, sizes: Sizes, device: Device) -> Expr:
    waves = ix.ceildiv(sizes.tiles(tiling.rows, tiling.columns) * splits, device.multiprocessors)
    busy = sizes.tiles(tiling.rows, 1) * splits  # in columns, so that a tile's padding counts as idle
    return all_of(
        at_least(tiling.most_waves, waves) if tiling.most_waves else 1,
        at_least(tiling.most_depth * splits, sizes.depth) if tiling.most_depth else 1,
        at_least(tiling.most_columns, sizes.columns) if tiling.most_columns else 1,
        at_least(sizes.rows, tiling.least_rows),
        at_least(sizes.columns, tiling.least_columns),
        at_least(sizes.depth, tiling.least_depth * splits),
        at_least(100 * busy, tiling.least_fill * waves * device.multiprocessors * tiling.columns),
    )


def clamped(tiling: Tiling, sizes: Sizes, device: Device) -> Tiling:
    """`tiling` without the part that would only ever hold padding."""
    rows, columns = covering(tiling.rows, sizes.rows), covering(tiling.columns, sizes.columns)
    if tiling.rows >= _WARPGROUP_ROWS > rows > SMALLEST_BLOCK and device.capability == 90:
        rows = _WARPGROUP_ROWS
    warps = tiling.num_warps if rows * columns >= min(128 * 128, tiling.rows * tiling.columns) else 4
    return dataclasses.replace(tiling, rows=rows, columns=columns, num_warps=min(warps, tiling.num_warps))


def covering(block: int, size: Expr) -> int:
    """`block`, or a smaller one that covers `size`."""
    return min(block, max(SMALLEST_BLOCK, block_for(size))) if ix.is_static(size) else block


def _floor(a: Expr, b: Expr) -> Expr:
    return a // b if ix.is_static(a, b) else ix.Quotient(a, b)
