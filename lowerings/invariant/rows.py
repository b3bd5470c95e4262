"""Sums and softmaxes over the middle dimension of `x[outer, length, inner]`.

A row is cut into chunks of a fixed size. A chunk is summed by adding its upper half to its lower
half until one element is left, and the chunks' sums likewise. Zeros at the end change nothing in
that order, so neither the tile nor the bound on the length that it was chosen for affects the bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile
from fusion_backend.codegen.tuning import Tuned
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.invariant import tiles

HERE = Path(__file__).parent
OUTER, LENGTH, INNER = map(ix.size_symbol, ("outer", "length", "inner"))


@dataclass(frozen=True)
class RowLayout:
    dtype: torch.dtype
    bound: int  # a power of two that the length does not exceed
    has_inner: bool

    def buffer(self, name: str, length: Expr, dtype: torch.dtype) -> Buffer:
        return Buffer(name, (OUTER, length, INNER if self.has_inner else 1), dtype)

    @property
    def x(self) -> Buffer:
        return self.buffer("x", LENGTH, self.dtype)


class RowProgram:
    """`rows` rows of `source` by `width` of their elements: what one program takes."""

    def __init__(
        self, planner: Planner, source: Buffer, bound: int, chunk: int, row: Tuned[tiles.RowShape]
    ) -> None:
        self._planner, self.bound, self.shape = planner, bound, row.on(planner.device)
        outer, self.length, self._inner = source.shape
        self.count, self.width, self.chunked = outer * self._inner, min(bound, chunk), bound > chunk
        self.chunks = ix.Quotient(self.length - 1, chunk) + 1 if self.chunked else 1  # no sum to overflow
        fewest = 1 if planner.strides(source)[1] == 1 else self.shape.strided_bytes // source.dtype.itemsize
        fewest = max(self.shape.fewest_elements // self.width, fewest)
        self.rows = min(fewest, tiles.MOST_ELEMENTS // self.width)
        self.grid = Grid(block=ix.ceildiv(self.count, self.rows), chunk=self.chunks)
        self.warps = max(self.rows * self.width // self.shape.elements_per_warp, 1)
        if source not in planner.aligned or source.dtype.itemsize < 4:
            self.warps = min(self.warps, tiles.MOST_WARPS)

    def at(self, buffer: Buffer, position: str = "", row: str = "row") -> str:
        """The address of an element. `row` and `position` name variables; a buffer of length 1 needs no position."""
        outer, inner = ix.unflatten(Axis(row, self.count), (OUTER, self._inner))
        along = Axis(position, buffer.shape[1]) if position else ix.ZERO
        return Tile(self._planner, {}).pointer(buffer[outer, along, inner])

    def partials(self, name: str, dtype: torch.dtype = torch.float32) -> Buffer:
        """A workspace with one element per chunk."""
        return self._planner.workspace(name, (OUTER, self.chunks, self._inner), dtype)

    def launch(self, template: str, **context: Any) -> None:
        self._planner.launch(
            HERE / f"{template}.py.jinja", self.grid, num_warps=self.warps, tile=self, **context
        )


@dataclass(frozen=True)
class RowSum(TemplateOp, name="row_sum"):
    """`Σ x`, `Σ x²` or `Σ (x − centre)²`; with a `correction`, divided by `length − correction`."""

    rows: RowLayout
    dtype: torch.dtype
    correction: float | None = None
    squared: bool = False
    centred: bool = False

    @property
    def inputs(self) -> Sequence[Buffer]:
        return [self.rows.x, *([self.rows.buffer("centre", 1, torch.float32)] if self.centred else [])]

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [self.rows.buffer("out", 1, self.dtype)]

    def as_batch_invariant(self) -> RowSum:
        return self

    def plan(self, planner: Planner) -> None:
        source, bound, level = self.rows.x, self.rows.bound, 0
        summand: dict[str, Any] = {
            "squared": self.squared,
            "centre": self.inputs[1] if self.centred else None,
        }
        while (tile := RowProgram(planner, source, bound, tiles.SUM_CHUNK, tiles.SUM)).chunked:
            target = tile.partials(f"partial{level}")
            tile.launch("row_sum", source=source, target=target, divisor=None, **summand)
            source, bound, level = target, bound // tiles.SUM_CHUNK, level + 1
            summand = {"squared": False, "centre": None}
        tile.launch("row_sum", source=source, target=self.outputs[0], divisor=self._divisor, **summand)

    @property
    def _divisor(self) -> str | None:
        if self.correction is None:
            return None
        count = "tl.cast(length, tl.float32)"
        return f"tl.maximum({count} - {self.correction}, 0.0)" if self.correction else count

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        x, grad = tensors[0], grads[0].float()
        if self.correction is not None:
            grad = grad / torch.sym_max(x.shape[1] - self.correction, 0.0)
        if self.squared:
            grad = 2 * grad * (x - tensors[1] if self.centred else x)
        centre = [-_sum(self.rows, grad)] if self.centred else []
        return [grad.to(x.dtype).expand_as(x), *centre]


def _sum(rows: RowLayout, x: torch.Tensor) -> torch.Tensor:
    return RowSum(RowLayout(x.dtype, rows.bound, rows.has_inner), torch.float32)(x)[0]


@dataclass(frozen=True)
class Softmax(TemplateOp, name="softmax"):
    rows: RowLayout
    dtype: torch.dtype
    log: bool
    saves_as_eager_does = True

    @property
    def inputs(self) -> Sequence[Buffer]:
        return [self.rows.x]

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [self.rows.buffer("out", LENGTH, self.dtype)]

    def as_batch_invariant(self) -> Softmax:
        return self

    def plan(self, planner: Planner) -> None:
        x, bound = self.rows.x, self.rows.bound
        context: dict[str, Any] = {"x": x, "polls": 0}
        if bound <= tiles.WHOLE_SOFTMAX:
            row = tiles.SOFTMAX_WIDEST if bound == tiles.MOST_ELEMENTS else tiles.SOFTMAX
            tile = RowProgram(planner, x, bound, bound, row)
        else:
            tile = RowProgram(planner, x, bound, tiles.SOFTMAX_CHUNK, tiles.SOFTMAX_CHUNKS)
            context |= {"summaries": tile.partials("summaries", torch.int64), "parts": bound // tile.width}
            if bound <= tiles.LONGEST_READ_ONCE:
                _clear(planner, context["summaries"])
                # A lane for each thread: warps that each held a copy could disagree on whether to go on waiting.
                context |= {"polls": tiles.POLLS, "parts": max(context["parts"], 32 * tile.warps)}
            else:
                tile.launch("softmax_chunks", **context)
        ahead = tile.shape.prefetch_bytes // (tile.width * x.dtype.itemsize)
        tile.launch(
            "softmax",
            name="log_softmax" if self.log else "softmax",
            out=self.outputs[0],
            later=Grid(later_row=tile.count, later_chunk=tile.chunks),
            ahead=ahead if tile.chunked else min(ahead, planner.device.multiprocessors),
            line=tiles.CACHE_LINE // x.dtype.itemsize,
            **context,
        )

    def saved(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return outputs

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        y, grad = outputs[0].float(), grads[0]
        if self.log:
            return [(grad - y.exp() * _sum(self.rows, grad)).to(self.rows.dtype)]
        return [(y * (grad - _sum(self.rows, y * grad))).to(self.rows.dtype)]


def _clear(planner: Planner, summaries: Buffer) -> None:
    count, block = planner.scalar("count", ix.numel(summaries.shape)), tiles.CLEARED_PER_PROGRAM
    planner.launch(HERE / "softmax_clear.py.jinja", [ix.ceildiv(count, block)], count=count, block=block)
