"""Scaled dot-product attention with one order of summation for prefill and decode.

The tokens are cut into splits of a fixed size. Each split is an online softmax of its own, and the
splits are merged first to last. A prefill does both in one program; a decode step gives each split a
program and merges in a second kernel. Tokens that are masked change no bit, so the cache may be longer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value, statically_known_true

from fusion_backend import arguments
from fusion_backend.codegen import printer
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.invariant import tiles

HERE = Path(__file__).parent
SAMPLES, HEADS, QUERIES, TOKENS, STEPS = map(
    ix.size_symbol, ("samples", "heads", "queries", "tokens", "steps")
)
SMALLEST_BLOCK = 16  # of `tl.dot`


@dataclass(frozen=True)
class Sdpa(TemplateOp, name="sdpa"):
    """Takes `[sample, head, position, width]` tensors, and returns `[sample, query, head, channel]`.

    A mask comes padded to whole steps of the tile, with `ends`: one past each row's last token that counts.
    """

    dtype: torch.dtype
    group: int  # query heads per head of keys
    depth: int
    channels: int
    scale: float
    causal: bool
    queries: int | None  # fixed for a decode step, whose splits run side by side
    mask_dtype: torch.dtype | None = None
    mask_varies: tuple[bool, ...] = ()  # with the sample, the head and the query

    @property
    def inputs(self) -> Sequence[Buffer]:
        rows = (SAMPLES, HEADS * self.group, self.queries or QUERIES)
        buffers = [
            Buffer("q", (*rows, self.depth), self.dtype),
            Buffer("k", (SAMPLES, HEADS, TOKENS, self.depth), self.dtype),
            Buffer("v", (SAMPLES, HEADS, TOKENS, self.channels), self.dtype),
        ]
        if self.mask_dtype is None:
            return buffers
        own = tuple(size if varies else 1 for size, varies in zip(rows, self.mask_varies, strict=True))
        mask = Buffer("masks", (*own, STEPS, tile_for(self.dtype, self.depth).tokens), self.mask_dtype)
        return [*buffers, mask, Buffer("ends", own, torch.int32)]

    @property
    def outputs(self) -> Sequence[Buffer]:
        samples, heads, queries, _ = self.inputs[0].shape
        return [Buffer("out", (samples, queries, heads, self.channels), self.dtype)]

    def plan(self, planner: Planner) -> None:
        (_Plan.decode if self.queries else _Plan.prefill)(_Plan(self, planner))

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        q, k, v, *masks = tensors
        k, v = (t.repeat_interleave(self.group, 1) for t in (k, v))
        mask = masks[0].flatten(-2)[..., : k.shape[2]] if masks else None
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal, scale=self.scale)
        return [out.transpose(1, 2)]


def tile_for(dtype: torch.dtype, depth: int) -> tiles.AttentionTile:
    return next(t for t in tiles.ATTENTION if t.itemsize == dtype.itemsize and depth <= t.widest)


class _Plan:
    """A row is one query of one head. The heads that share keys lie side by side, and read them once."""

    def __init__(self, op: Sdpa, planner: Planner) -> None:
        self.op, self.planner, self.tile = op, planner, tile_for(op.dtype, op.depth)
        self.sample, self.head = Axis("sample", SAMPLES), Axis("head", HEADS)
        self.row = Axis("row", (op.queries or QUERIES) * op.group)
        self.channel = Axis("channel", op.channels)
        self.channels = min(self.tile.channels, max(SMALLEST_BLOCK, block_for(op.channels)))
        sample, query_head, position = self._query(self.row)
        self.out = op.outputs[0][sample, position, query_head, self.channel]
        self.results = Tile(planner, {self.row: self.tile.rows, self.channel: self.channels})

    def prefill(self) -> None:
        blocks = self.planner.scalar("blocks", ix.ceildiv(self.row.size, self.tile.rows))
        clamped = Axis("row", blocks * self.tile.rows)  # The template keeps it in range: loads need no mask.
        store = self.results.write(self.out, "result")
        counts = {"head": HEADS, "block": blocks}
        self._attend(counts, clamped, rows=self.row.size, blocks=blocks, stores=None, store=store)

    def decode(self) -> None:
        split = Axis("split", self.planner.scalar("splits", ix.ceildiv(TOKENS, tiles.ATTENTION_SPLIT)))
        axes = (self.sample, self.head, self.row, split)
        partials = {
            "peak": self._workspace("split_peak", axes),
            "mass": self._workspace("split_mass", axes),
            "mixed": self._workspace("split_mixed", (*axes, self.channel)),
        }
        stores = [self.results.write(at, name) for name, at in partials.items()]
        self._attend({"split": split.size, "head": HEADS}, self.row, stores=stores)
        channels = block_for(self.op.channels)
        one_row = Tile(self.planner, {self.row: 1, self.channel: channels})
        self._launch(
            "sdpa_merge",
            {"block": self.row.size, "head": HEADS},
            num_warps=1,
            channels=channels,
            unroll=tiles.MERGE_UNROLL,
            loads={name: one_row.load(at) for name, at in partials.items()},
            store=one_row.write(self.out, "result"),
        )

    def _query(self, row: Axis) -> tuple[Expr, Expr, Expr]:
        """The sample, head and position of `row`."""
        group = self.op.group
        return self.sample, self.head * group + ix.mod(row, group), ix.floordiv(row, group)

    def _workspace(self, name: str, axes: tuple[Axis, ...]) -> Term:
        return self.planner.workspace(name, [axis.size for axis in axes], torch.float32)[axes]

    def _attend(self, counts: Mapping[str, Expr], row: Axis, **context: Any) -> None:
        op, tile = self.op, self.tile
        strips = ix.ceildiv(op.channels, self.channels)
        depths = max(SMALLEST_BLOCK, block_for(op.depth))
        self._launch(
            "sdpa",
            {**({} if strips == 1 else {"strip": strips}), **counts},
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            tile=tile,
            depths=depths,
            channels=self.channels,
            split_tokens=tiles.ATTENTION_SPLIT,
            load=self._loads(row, depths),
            position="row" if op.group == 1 else f"row // {op.group}",
            causal=op.causal,
            scale=printer.number(op.scale),
            **context,
        )

    def _loads(self, row: Axis, depths: int) -> dict[str, str]:
        step = self.tile.tokens
        depth, start = Axis("depth", self.op.depth), Axis("start", STEPS * step)
        # Counted from the step's start, so that the addresses of a tile differ by constants.
        token, cached = Axis("token", step), Axis("cached", ix.size_symbol("left"))
        blocks = {row: self.tile.rows, depth: depths, self.channel: self.channels}
        blocks |= dict.fromkeys((token, cached), step)

        def load(element: Term, *axes: Axis) -> str:
            return Tile(self.planner, {axis: blocks[axis] for axis in axes}).load(element)

        q, k, v, *masks = self.op.inputs
        query = self._query(row)
        loads = {"bias": "", "allowed": "", "end": "tokens"}
        loads["query"] = load(q[(*query, depth)], row, depth)
        loads["key"] = load(k[self.sample, self.head, start + cached, depth], cached, depth)
        loads["value"] = load(v[self.sample, self.head, start + cached, self.channel], cached, self.channel)
        if masks:
            own = tuple(
                i if varies else ix.ZERO for i, varies in zip(query, self.op.mask_varies, strict=True)
            )
            kind = "allowed" if self.op.mask_dtype == torch.bool else "bias"
            loads[kind] = load(masks[0][(*own, ix.floordiv(start, step), token)], row, token)
            ends = load(masks[1][own], row)
            loads["end"] = f"tl.max({ends})" if row in masks[1][own].free else ends
        return loads

    def _launch(self, template: str, counts: Mapping[str, Expr], **context: Any) -> None:
        """One program for each sample and each value of the indices in `counts`. The first runs fastest."""
        program, rest, programs = {}, sympy.Symbol("program"), 1
        for name, count in counts.items():
            program[name] = 0 if count == 1 else ix.Remainder(rest, count)
            rest, programs = rest if count == 1 else ix.Quotient(rest, count), programs * count
        grid = [programs * SAMPLES]
        self.planner.launch(
            HERE / f"{template}.py.jinja", grid, program=program | {"sample": rest}, **context
        )


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float
) -> torch.Tensor:
    """SDPA of four-dimensional tensors. `k` and `v` may have fewer heads than `q`; only `mask` broadcasts."""
    sizes = q.shape[1] // k.shape[1], q.shape[3], v.shape[3]
    group, depth, channels = map(arguments.static, sizes)
    decodes = has_static_value(q.shape[2]) and q.shape[2] * group <= tile_for(q.dtype, depth).rows
    constants = q.dtype, group, depth, channels, scale, causal, int(q.shape[2]) if decodes else None
    if mask is None:
        return _op(*constants)(q, k, v)[0].transpose(1, 2)
    mask, ends = _in_steps(mask.expand(-1, -1, -1, k.shape[2]), tile_for(q.dtype, depth).tokens)
    varies = tuple(not guard_or_false(size == 1) for size in ends.shape)
    return _op(*constants, mask.dtype, varies)(q, k, v, mask, ends)[0].transpose(1, 2)


def _in_steps(mask: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask and its `ends`, as `Sdpa` takes them. Whole steps load as vectors, which saves registers."""
    for dim in range(3):
        if guard_or_false(mask.stride(dim) == 0) and not mask.requires_grad:
            mask = mask.narrow(dim, 0, 1)
    tokens, hidden = mask.shape[3], False if mask.dtype == torch.bool else -math.inf
    numbers = torch.arange(1, tokens + 1, dtype=torch.int32, device=mask.device)
    ends = torch.where(mask != hidden, numbers, 0).amax(-1)
    steps = (tokens + step - 1) // step
    if not statically_known_true(tokens % step == 0):
        mask = F.pad(mask, (0, steps * step - tokens), value=hidden)
    return mask.contiguous().view(*mask.shape[:3], steps, step), ends


_op = arguments.op_factory(Sdpa)
