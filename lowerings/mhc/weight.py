"""How the weight reaches the tensor cores with no loss of precision, and a tile that fits it."""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import torch

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.mhc.operands import PIECES, TEMPLATES, Operands
from fusion_backend.lowerings.mhc.tiles import ProductTile, RowsTile

Config = TypeVar("Config", bound=ProductTile | RowsTile)

_NOT_IN_PLACE = """\
# Not `+=`, which Triton folds into the dot: long runs in the tensor cores' accumulator lose
# accuracy, and a dot left in flight races with the next load of `x`."""


def is_presplit(operands: Operands, tile: ProductTile | RowsTile) -> bool:
    """Whether the product's kernel loads the pieces that `cut_weight` wrote."""
    needs_pieces = operands.residual.dtype == torch.bfloat16 != operands.weight.dtype
    return needs_pieces and isinstance(tile, ProductTile) and tile.presplit


def multiply(
    operands: Operands, config: ProductTile, pieces: Buffer | None, tile: Tile, row: Axis, position: Expr
) -> str:
    """Statements that add `x` times the weight's tile to `product`. `overflow.py` deals with an overflow."""
    weight = tile.load(operands.weight[row, position])
    if pieces and is_presplit(operands, config):
        loads = [f"{name} = {tile.load(pieces[at, row, position])}" for at, name in enumerate(PIECES)]
        step = "tl.dot(x, high, tl.dot(x, middle, tl.dot(x, low)))"
        return "\n".join([*loads, _NOT_IN_PLACE, f"product = tl.fma({step}, 2.0**-16, product)"])
    if operands.residual.dtype == operands.weight.dtype == torch.bfloat16:
        return f"w = {weight}\n{_NOT_IN_PLACE}\nproduct = tl.fma(tl.dot(x, w), 1.0, product)"
    return f"w = {weight}\nproduct = fast_dot(x, w, product)"


def cut_weight(planner: Planner, weight: Buffer, active: Expr) -> Buffer:
    """Launches the kernel that cuts a float32 weight into bfloat16 pieces."""
    pieces = planner.workspace("pieces", (len(PIECES), *weight.shape), torch.bfloat16)
    row, k = Axis("row", weight.shape[0]), Axis("k", weight.shape[1])
    width = min(1024, block_for(k.size))
    tile = Tile(planner, {k: width})
    grid = Grid(block=ix.ceildiv(k.size, width), row=row.size)
    planner.launch(
        TEMPLATES / "mhc_cut_weight.py.jinja",
        grid.when(active),
        width=width,
        load=tile.load(weight[row, k]),
        stores=[tile.write(pieces[at, row, k], piece) for at, piece in enumerate(PIECES)],
    )
    return pieces


def fitted(tile: Config, operands: Operands, length: int, device: Device) -> Config:
    """More rows, wider elements or a shorter sum than the table's get a tile that suits them and fits the GPU."""
    residual, rows, longest = operands.residual, operands.row_block, max(16, block_for(length))
    if isinstance(tile, RowsTile):
        depth = min(tile.depth, longest)
        return dataclasses.replace(tile, depth=depth, rows=min(tile.rows * tile.depth // depth, rows))  # type: ignore[return-value]
    is_wide = residual.dtype != torch.bfloat16
    tokens = min(tile.tokens, 64) if rows > 32 or is_wide else tile.tokens
    if device.capability >= 100 and rows > 64 and is_wide:  # The sums of 64 tokens overflow tensor memory.
        tokens = min(tokens, 32)
    depth = min(max(16, tile.depth * 32 // max(rows, 32) // (1 + is_wide)), longest)
    stage = depth * (tokens * residual.dtype.itemsize + rows * 6)
    held = 6 * depth * (rows + tokens * is_wide)
    spare = device.capability >= 100  # There Triton keeps one buffer more.
    stages = max(1, min(tile.num_stages, (device.shared_memory - held) // stage - spare))
    warps = min(tile.num_warps, max(4, tokens // 16))  # A warp takes 16 of a dot's rows.
    return dataclasses.replace(tile, tokens=tokens, depth=depth, num_warps=warps, num_stages=stages)  # type: ignore[return-value]
