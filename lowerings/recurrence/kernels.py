"""The launches of the forward and the backward pass. `docs/architecture.md` has their algebra."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fusion_backend.codegen import printer, variants
from fusion_backend.codegen.block import SMALLEST_BLOCK
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr
from fusion_backend.lowerings.recurrence import tiles
from fusion_backend.lowerings.recurrence.blocks import Blocks, Lanes
from fusion_backend.lowerings.recurrence.layer import BATCH, LENGTH, Layer

HERE = Path(__file__).parent


class Kernels:
    """Adds kernels to a plan. They pass their results on in workspaces, of which only those in use are allocated."""

    def __init__(
        self, planner: Planner, layer: Layer, inputs: Sequence[Buffer], outputs: Sequence[Buffer], active: Expr = 1
    ) -> None:  # fmt: skip
        """The kernels that work in chunks run only where `active` is 1."""
        self._planner, self._layer, self._active = planner, layer, active
        self._chunk = tiles.chunk_length(layer, planner.device)
        self._levels = self._chunk.bit_length() - 1  # of halving, from a chunk down to a token
        # A wider precision than the inputs' has workspaces of its own, which are empty unless it runs.
        self._is_widened = [*inputs[: len(layer.dtypes)]] != [*layer.inputs.values()]
        chunks = ix.ceildiv(LENGTH, self._chunk) * (active if self._is_widened else 1)
        self._chunks = planner.scalar("chunks", chunks)
        self._buffers = {buffer.name: buffer for buffer in (*inputs, *outputs)} | self._workspaces()
        self._unaligned = {buffer.name for buffer in inputs if buffer not in planner.aligned}

    def chunks(self, for_backward: bool = False) -> None:
        """Reduces each chunk to the few matrices that the scans need. All chunks run side by side."""
        if self._layer.channel_decay:
            self._launch("levels", tiles.LEVELS, Grid(level=self._levels).when(self._active))
        name = "channel_chunks" if self._layer.channel_decay else "head_chunks"
        self._launch(name, self._tiling(name), self._over_chunks(self._active), for_backward=for_backward)

    def scan(self, for_backward: bool = False) -> None:
        """Carries the state from chunk to chunk. It writes the results, or what the backward pass needs."""
        tiling = self._tiling("scan")
        name = "recurrence_states" if for_backward else "recurrence_scan"
        self._launch(
            "scan", tiling, self._over_states(tiling, self._active), name=name, for_backward=for_backward
        )

    def steps(self, only_repairs: Expr = 0, last: str = "last_state") -> None:
        """Goes token by token, and leaves the state in the buffer `last`.

        Where `only_repairs` is 1, it only redoes what a scan left not finite.
        """
        candidates = tiles.step_tilings(self._layer, self._planner.device, may_be_long=only_repairs == 0)
        only_repairs = self._planner.scalar("only_repairs", only_repairs)
        layer = self._layer
        has_factors = "beta" in layer.inputs or (layer.query_epsilon, layer.key_epsilon) != (None, None)
        for (tiling, is_long), active in variants.first_fitting(candidates):
            if is_long and has_factors:
                self._launch("factors", dataclasses.replace(tiling, num_warps=4), self._over_chunks(active))
            grid = self._over_states(tiling, active)
            self._launch("steps", tiling, grid, only_repairs=only_repairs, last=last, is_long=is_long)

    def reverse_scan(self) -> None:
        """Carries the state's gradient from the last chunk to the first, and writes the values' gradient."""
        tiling = self._tiling("scan")
        self._launch("reverse_scan", tiling, self._over_states(tiling, self._active))

    def gradients(self) -> None:
        """The other gradients. All chunks run side by side."""
        name = "channel_gradients" if self._layer.channel_decay else "head_gradients"
        self._launch(name, self._tiling(name), self._over_chunks(self._active))

    def _tiling(self, kernel: str) -> tiles.RecurrenceTile:
        return tiles.tiling(kernel, self._layer, self._planner.device)

    def _over_chunks(self, active: Expr) -> Grid:
        return Grid(batch=BATCH, chunk=self._chunks, head=self._layer.heads).when(active)

    def _over_states(self, tiling: tiles.RecurrenceTile, active: Expr) -> Grid:
        parts = ix.ceildiv(self._layer.value_size, tiling.values)
        return Grid(batch=BATCH, head=self._layer.heads, value_block=parts).when(active)

    def _workspaces(self) -> dict[str, Buffer]:
        layer, chunk, operand = self._layer, self._chunk, tiles.operand_dtype(self._layer)
        # Rows are aligned, and no wider than the blocks that write them.
        keys, values = (
            SMALLEST_BLOCK * ix.ceildiv(n, SMALLEST_BLOCK) for n in (layer.key_size, layer.value_size)
        )
        kinds: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "mixes": ((chunk, chunk), operand),
            "solvers": ((chunk, chunk), operand),
            "write_keys": ((chunk, keys), operand),
            "read_keys": ((chunk, keys), operand),
            "read_queries": ((chunk, keys), operand),
            "write_factors": ((chunk,), torch.float32),
            "key_factors": ((chunk,), torch.float32),
            "query_factors": ((chunk,), torch.float32),
            "retentions": ((keys,) if layer.channel_decay else (), torch.float32),
            "errors": ((chunk, values), operand),
            "grad_errors": ((chunk, values), operand),  # only where `grad_v` is too narrow to serve
            "states": ((values, keys), operand),
            "grad_states": ((values, keys), operand),
        }
        masks = {
            "pairs": operand,
            "spanned": operand,
            "spans": torch.float16 if operand == torch.bfloat16 else operand,
        }
        every = {
            name: ((BATCH, layer.heads, self._chunks, *own), dtype) for name, (own, dtype) in kinds.items()
        }
        every |= {name: ((self._levels, chunk, chunk), dtype) for name, dtype in masks.items()}
        factors = ("query_scales", "key_scales", "strengths")
        every |= dict.fromkeys(factors, ((BATCH, LENGTH, layer.heads), torch.float32))
        prefix = "wide_" if self._is_widened else ""
        return {name: self._planner.workspace(prefix + name, *kind) for name, kind in every.items()}

    def _launch(self, template: str, tiling: tiles.RecurrenceTile, grid: Grid, **context: Any) -> None:
        layer, keys = self._layer, tiles.padded(self._layer.key_size)
        chunk, key_block, value_block = map(ix.size_symbol, ("chunk", "key_block", "value_block"))
        lanes = {
            "tokens": Lanes(chunk * self._chunk, self._chunk),
            "rows": Lanes(0, self._chunk),
            "others": Lanes(0, self._chunk),
            "channels": Lanes(0, keys),
            "some_channels": Lanes(key_block * tiling.keys, tiling.keys),
            "columns": Lanes(value_block * tiling.values, tiling.values),
        }
        movable = frozenset(self._buffers.keys() - self._unaligned if tiling.descriptors else ())
        blocks = Blocks(self._planner, self._buffers, lanes, movable)
        self._planner.launch(
            HERE / f"recurrence_{template}.py.jinja",
            grid,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            varying=[self._chunks, BATCH, context.get("only_repairs")],
            descriptors=blocks.descriptors,
            layer=layer,
            has=layer.inputs,
            precision=tiles.precision(layer),
            operand=tiles.operand_dtype(layer),
            dtypes={name: buffer.dtype for name, buffer in self._buffers.items()},
            tiling=tiling,
            chunk_length=self._chunk,
            levels=self._levels,
            key_blocks=ix.ceildiv(layer.key_size, tiling.keys),
            value_blocks=ix.ceildiv(layer.value_size, tiling.values),
            number=printer.number,
            blocks=blocks,
            **context,
        )
