"""Which tile a program takes. Programs with neighbouring numbers run at the same time, and share L2."""

from __future__ import annotations

from dataclasses import dataclass

from fusion_backend.codegen import printer
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.product import Product
from fusion_backend.codegen.products.schedule import Sizes
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term


@dataclass(frozen=True)
class TilePosition:
    lines: list[str]  # define `split`, `batch` and the two tiles below, from `program`
    row_tile: Expr
    column_tile: Expr
    tiles: Expr  # how many there are, for each split
    programs: int  # in a persistent grid


def place(
    planner: Planner, product: Product, out: Term, tiling: Tiling, splits: Expr, sizes: Sizes | None = None
) -> TilePosition:
    """`out` is an element of the output. The tiles cover `sizes`, which are the product's unless they are given."""
    sizes, programs = sizes or product.sizes, planner.device.multiprocessors * tiling.resident
    rows, columns = ix.ceildiv(sizes.rows, tiling.rows), ix.ceildiv(sizes.columns, tiling.columns)
    height = ix.size_symbol("height")
    per_head = _is_per_head(planner, product, out)
    if per_head and programs > tiles.HEADS:  # With whole bands, a program keeps its weight for a while.
        programs -= programs % tiles.HEADS
    if per_head and rows != 1:
        lines = [Grid(split=splits, tile=sizes.batch * rows * columns).decode("program")]
        lines += ["# A band of heads runs together: they lie side by side, and L2 holds their weights."]
        lines += _band(sizes.batch, tiles.HEADS, rows * columns)
        lines += [Grid(row_tile=rows, head=height, column_tile=columns).decode("place")]
        lines += ["batch = top + head"]
    elif columns != 1 and not (ix.is_static(rows) and rows <= tiles.BAND):
        lines = [Grid(split=splits, batch=sizes.batch, tile=rows * columns).decode("program")]
        lines += ["# A band of rows runs together, so that its tiles find their columns in L2."]
        lines += _band(rows, tiles.BAND, columns)
        lines += ["row_tile, column_tile = top + place % height, place // height"]
    else:
        lines = [Grid(split=splits, batch=sizes.batch, column_tile=columns, row_tile=rows).decode("program")]
    row_tile, column_tile = (
        ix.ZERO if count == 1 else ix.size_symbol(name)
        for name, count in (("row_tile", rows), ("column_tile", columns))
    )
    return TilePosition(lines, row_tile, column_tile, sizes.tiles(tiling.rows, tiling.columns), programs)


def _is_per_head(planner: Planner, product: Product, out: Term) -> bool:
    """Whether the heads have small weights, and lie side by side in the left operand or `out`, whichever is larger."""
    weight = product.sizes.columns * product.sizes.depth
    if not (product.rows and product.batch and ix.is_static(weight) and weight <= tiles.LARGEST_HEAD):
        return False
    reads_more = product.sizes.depth >= product.sizes.columns
    for element in tm.reads(product.left) if reads_more else [out]:
        steps = dict(zip(element.indices, planner.strides(element.tensor), strict=True))
        row, head = steps.get(product.rows[-1]), steps.get(product.batch[-1])
        if row and head and ix.exact_quotient(row, head) is not None:
            return True
    return False


def _band(count: Expr, height: int, tiles_each: Expr) -> list[str]:
    """Statements for the band that `tile` is in: the first of the `count` that it has, how many, and where."""
    tile, span = ix.size_symbol("tile"), height * tiles_each
    return [
        f"top = {printer.expression(ix.Quotient(tile, span) * height)}",
        f"height = min({printer.expression(count)} - top, {height})",
        f"place = {printer.expression(ix.Remainder(tile, span))}",
    ]
