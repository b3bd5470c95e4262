"""The kernel that adds up a token's pairs, or a pair's shares, one after the other."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusion_backend.codegen.block import Block
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.products.blocks import lanes
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts import tiles

_FEW_ROWS, _NARROW = 64, 256  # So few rows take blocks of this many elements, to spread over the GPU.
_MOST_UNROLLED = 16


def add_up(
    planner: Planner, name: str, formula: str, element: Term, axes: Sequence[Axis], over: Axis, value: Term,
    exact: bool = False,
) -> None:  # fmt: skip
    """Stores the sum of `value` in `element`, which is at `axes`. If `exact`, every tile gives the same bits."""
    row, column, addend = (
        Axis("row", ix.extent(axes[:-1])),
        Axis("column", axes[-1].size),
        Axis("addend", over.size),
    )
    at = ix.flattened(axes[:-1], row) | {axes[-1]: column}
    size = _NARROW if ix.is_static(row.size) and row.size <= _FEW_ROWS else tiles.ADDED_ELEMENTS
    width = min(block_for(column.size), size)
    kernel, height = Tile(planner, {}), size // width
    kernel.contracts = not exact
    block = Block(kernel, {row: height, column: width})
    grid = Grid(row_block=ix.ceildiv(row.size, height), column_block=ix.ceildiv(column.size, width))
    planner.launch(
        Path(__file__).with_name("experts_sum.py.jinja"),
        grid,
        num_warps=4 if size > _NARROW else 1,
        name=name,
        formula=formula,
        indices=[
            lanes(row, ix.size_symbol("row_block") * height, height, down=True),
            lanes(column, ix.size_symbol("column_block") * width, width),
        ],
        shape=[height, width],
        addends=over.size,
        unrolls=ix.is_static(over.size) and over.size <= _MOST_UNROLLED,
        value=block.tile.assign(value=tm.substitute(value, at | {over: addend})),
        store=block.store(tm.substitute(element, at), "total"),
    )
