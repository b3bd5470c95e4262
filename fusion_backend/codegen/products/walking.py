"""The kernel for short sums whose results have no small index left, such as an indexer's.

A program keeps a few runs of the small index, as the right operand, and walks along the rows. It leaves out the rows
at either end whose results are all masked.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.block import Block
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.blocks import lanes
from fusion_backend.codegen.products.loop import MainLoop, fitted, numbered
from fusion_backend.codegen.products.product import Sums, extent
from fusion_backend.codegen.products.results import HoleOverSmallIndex, ProductOutput, widest_hole
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir import index_checks, masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term


def walks(sums: Sums, outputs: Sequence[ProductOutput]) -> bool:
    depth = sums.sizes.depth
    is_short = ix.is_static(depth) and depth <= tiles.LONGEST_WALKED_SUM
    is_reduced = not any(ix.is_fresh(axis) for output in outputs for axis in output.element.free)
    is_narrow = len(sums.products) == 1 and widest_hole(outputs) <= sums.small_block
    return bool(sums.small is not None and is_short and is_reduced and is_narrow)


def tiling_for(sums: Sums, device: Device) -> Tiling:
    tiling = tiles.walking(device, sums.operand_dtype.itemsize)
    columns = covering(max(tiling.columns, sums.small_block), sums.sizes.columns)
    warps = tiling.num_warps * (2 if columns > tiling.columns else 1)
    return fitted(
        dataclasses.replace(tiling, columns=columns, num_warps=warps), sums, device.shared_memory, True
    )


@dataclass(frozen=True)
class SumsMask:
    """Where `live` is false, the results are `fills`, whatever the sums are."""

    live: Term
    fills: list[Term]


def mask_of(sums: Sums, outputs: Sequence[ProductOutput]) -> SumsMask | None:
    """Finds the `where`s that hide all the sums from all the results."""
    totals, results = {total.tensor for total in sums.totals}, [output.unconverted for output in outputs]
    if index_checks.need(results):  # A skipped tile would skip its asserts.
        return None

    def can_scan(*terms: Term) -> bool:
        """Whether `terms` need neither a sum nor the small index."""
        return not any(
            term.tensor in totals or term.op in tm.REDUCTIONS or any(map(ix.is_fresh, term.free))
            for term in tm.walk(terms)
        )

    def settled(condition: Term, holds: bool) -> list[Term]:
        def choose(term: Term) -> Term | None:
            is_choice = term.op == "where" and term.args[0] is condition
            return tm.cast(term.args[1 if holds else 2], term.dtype) if is_choice else None

        return tm.rewrite(results, choose)

    conditions = dict.fromkeys(term.args[0] for term in tm.walk(results) if term.op == "where")
    lives: list[Term] = []
    fills: list[Term] = []
    for condition in filter(can_scan, conditions):
        for holds in (True, False):
            if can_scan(*(own := settled(condition, holds))):
                lives.append(tm.apply("logical_not", condition) if holds else condition)
                fills = [tm.where(lives[-1], a, b) for a, b in zip(fills, own, strict=True)] if fills else own
                break
    return SumsMask(masks.all_of(lives), fills) if lives else None


@dataclass(frozen=True)
class _Scan:
    """The pass over the mask, for the template. `code` defines `live`, and stores the fills."""

    shape: list[int]
    column: str
    row: str
    code: str


def launch(
    planner: Planner, sums: Sums, outputs: Sequence[ProductOutput], tile: Tile, name: str, formula: str
) -> None:
    tiling, sizes = tiling_for(sums, planner.device), sums.sizes
    row_tiles, column_tiles = ix.ceildiv(sizes.rows, tiling.rows), ix.ceildiv(sizes.columns, tiling.columns)
    # With few columns, as in decoding, several programs share one walk.
    wanted = ix.ceildiv(tiling.resident * planner.device.multiprocessors, sizes.batch * column_tiles)
    run = planner.scalar("run", ix.ceildiv(row_tiles, wanted))
    row_tile, column_tile = ix.size_symbol("row_tile"), ix.size_symbol("column_tile")
    loop = MainLoop(planner, sums, tiling, tile)
    code = loop.code(row_tile * tiling.rows, column_tile * tiling.columns, walks=True)
    hole = HoleOverSmallIndex(loop, outputs, row_tile * tiling.rows, column_tile)
    mask, of_rows = mask_of(sums, outputs), code.indices[loop.row]
    planner.launch(
        Path(__file__).with_name("walking.py.jinja"),
        Grid(batch=sizes.batch, column_tile=column_tiles, part=ix.ceildiv(row_tiles, run)),
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        varying=[run],
        descriptors=loop.descriptors,
        name=f"{name}_walking",
        formula=formula,
        rows=tiling.rows,
        run=run,
        row_tiles=row_tiles,
        column_tiles=column_tiles,
        scan=mask and _scan(loop, outputs, mask, column_tile),
        before=[line for line in code.needs if line != of_rows] + code.held + hole.for_columns(),
        inside=[line for line in code.needs if line == of_rows] + hole.for_rows(),
        code=code,
        after=hole.after_sums(),
    )


def _scan(loop: MainLoop, outputs: Sequence[ProductOutput], mask: SumsMask, column_tile: Expr) -> _Scan:
    sums, runs = loop.sums, loop.tiling.columns // loop.sums.small_block
    row, column = Axis("scanned_row", sums.sizes.rows), Axis("scanned_column", extent(sums.outer_columns))
    width = covering(max(tiles.SCANNED // runs, loop.tiling.rows), row.size)
    at = loop.at | ix.flattened(sums.first.rows, row) | ix.flattened(sums.outer_columns, column)
    block = Block(loop.tile, {column: runs, row: width}, ragged=[row])
    fills = {numbered("fill", number): tm.substitute(fill, at) for number, fill in enumerate(mask.fills)}
    lines = [block.tile.assign(is_live=tm.substitute(mask.live, at), **fills)]
    is_ours = f"(is_live == 0) & ({row} < end_tile * {loop.tiling.rows})"
    lines += [
        block.store(tm.substitute(output.element, at), fill, only=is_ours)
        for output, fill in zip(outputs, fills, strict=True)
    ]
    return _Scan(
        [runs, width],
        lanes(column, column_tile * runs, runs, down=True),
        lanes(row, ix.size_symbol("start"), width),
        "\n".join([*lines, f"live = is_live & ({block.mask})"]),
    )
