"""Statements that ask the caches for what a tile will read, so that it does not wait for memory then."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_backend.codegen import printer
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.routed_tile import RoutedTile

_SECTOR = 32  # bytes
_PIPELINED = 4  # The least bytes of a row that a main loop loads ahead.


def of_weights(tile: RoutedTile) -> Iterator[str]:
    """To L2: the tile's weights, if their rows are contiguous. To L1: the scales, which are not pipelined."""
    loop, product = tile.loop, tile.loop.sums.first
    [column], [summed] = product.rows if tile.tile.across else product.columns, product.summed
    width = loop.tiling.rows if tile.tile.across else loop.tiling.columns
    for read in tm.reads(*(loop.sums.lefts if tile.tile.across else loop.sums.rights)):
        size = _row_bytes(loop.tile, read, summed, summed.size)
        is_scale = size * loop.tiling.depth <= _PIPELINED * summed.size
        if size and (tile.tile.scales if is_scale else tile.tile.prefetches):
            ahead = Axis(loop.tile.variable("ahead"), column.size)
            first = printer.expression(tile.feature_tile * width)
            yield f"{ahead} = tl.minimum({first} + tl.arange(0, {block_for(width)})[:, None], {column.size - 1})"
            read = tm.substitute(read, {column: ahead})
            level, grain = (tile.tile.scales, _SECTOR) if is_scale else (2, tile.tile.prefetches)
            yield from _rows(loop.tile, read, summed, 0, summed.size, size, level, grain)


def of_hole(tile: RoutedTile) -> Iterator[str]:
    """To L2: the blocks that the hole reads, such as the saved sums."""
    routes, feature = tile.layer.routes, tile.step.feature
    for read in tm.reads(*tile.step.values) if tile.tile.prefetches and not tile.tile.across else ():
        if routes.place in read.free and (size := _row_bytes(tile.loop.tile, read, feature, tile.features)):
            yield from _rows(
                tile.loop.tile, read, feature, tile.start, tile.features, size, 2, tile.tile.prefetches
            )


def _row_bytes(tile: Tile, read: Term, axis: Axis, length: Expr) -> int:
    """The bytes that `read` takes for the first `length` of `axis`, if they lie together. Else 0."""
    if read.args or axis not in read.free:
        return 0
    offset = sum(i * step for i, step in zip(read.indices, tile.planner.strides(read.tensor), strict=True))
    span = ix.simplify(ix.substitute(offset, {axis: length - 1}) - ix.substitute(offset, {axis: ix.ZERO})) + 1
    return int(span) * read.dtype.itemsize if ix.is_static(span) and 1 < span <= length else 0


def _rows(
    tile: Tile, read: Term, axis: Axis, start: Expr, length: Expr, size: int, level: int, grain: int
) -> Iterator[str]:
    line, step = Axis(tile.variable("line"), axis.size), max(length * grain // size, 1)
    count = block_for(ix.ceildiv(size, grain) + bool(size % grain))
    first = "" if start == 0 else f"{printer.expression(start)} + "
    yield f"{line} = tl.minimum({first}tl.arange(0, {count})[None, :] * {step}, {axis.size - 1})"
    wanted = tile.pointer(tm.substitute(read, {axis: line}))
    yield f"wanted = {wanted}"
    request = f'"prefetch.global.L{level} [$1];", "=r,l", [wanted]'
    yield f"tl.inline_asm_elementwise({request}, tl.int32, is_pure=False, pack=1)"
