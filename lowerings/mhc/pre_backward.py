"""The pre step's gradient, in three launches.

1. Per token, the gradient of each stream's weight in the mix: a dot product with the stream.
2. The holes, run again in registers and differentiated. This gives the gradients of the sums and of the
   small parameters, per token.
3. One pass over the residual for its own gradient and the weight's. Tokens are split over programs;
   PyTorch adds their partial sums, which it does in a fixed order.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.op import TemplateOp, recomputed_gradients
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import gradient
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.lowerings.mhc.operands import PIECES, TEMPLATES, gate_tokens, row_tile
from fusion_backend.lowerings.mhc.post import load_as_floats, plan_row_gradient

if TYPE_CHECKING:
    from fusion_backend.lowerings.mhc.pre import MhcPre

_WIDEST_WINDOW = 256


@dataclass(frozen=True)
class Window:
    """The run of a parameter's flattened elements that the holes read; of a token's, if it has one per token."""

    buffer: Buffer
    per_token: bool
    start: int
    size: int


@dataclass(frozen=True)
class _Factors:
    """What the holes' kernel leaves for the pass over the residual."""

    mix: Buffer
    squares_grad: Buffer
    product_grad: Buffer  # in three bfloat16 pieces for a bfloat16 residual, else whole


def _pieces(value: Term, count: int) -> list[Term]:
    """Terms that add up to `value`, all but the last rounded to bfloat16."""
    if count == 1:
        return [value]
    high = tm.cast(tm.cast(value, torch.bfloat16), torch.float32)
    rest = tm.where(tm.apply("eq", value, high), 0.0, value - high)  # inf - inf would be NaN
    return [high, *_pieces(rest, count - 1)]


def _position(read: Term, token: Axis) -> Expr:
    skip = int(token in read.free)
    return ix.flatten(read.indices[skip:], read.tensor.shape[skip:])


@functools.cache
def gradient_op(forward: MhcPre, needed: tuple[bool, ...], accumulates: bool) -> MhcPreBackward | None:
    """None if a parameter is too large for its gradient to be gathered in registers."""
    token, windows = forward.operands.token, []
    reads = tm.reads(*(gate.value for gate in forward.gates), *filter(None, [forward.mix]))
    for buffer in itertools.compress(forward.parameters, needed[2:]):
        own = [read for read in reads if read.tensor == buffer]
        limits = [limit for read in own for limit in ix.bounds(_position(read, token))]
        if not ix.is_static(*limits) or max(limits) - min(limits) >= _WIDEST_WINDOW:
            return None
        windows.append(
            Window(buffer, token in own[0].free, int(min(limits)), int(max(limits) - min(limits)) + 1)
        )
    return MhcPreBackward(forward, needed[0], needed[1], tuple(windows), accumulates)


@dataclass(frozen=True)
class MhcPreBackward(TemplateOp, name="mhc_pre_backward"):
    """Takes the pre step's inputs, its `sums`, its results' gradients and, if it `accumulates`, one to add to."""

    forward: MhcPre
    for_residual: bool
    for_weight: bool
    windows: tuple[Window, ...]
    accumulates: bool

    @property
    def _grads(self) -> list[Buffer]:
        return [Buffer(f"{out.name}_grad", out.shape, out.dtype) for out in self.forward.outputs[:-1]]

    @property
    def inputs(self) -> Sequence[Buffer]:
        residual = self.forward.operands.residual
        carried = [Buffer("carried", residual.shape, residual.dtype)] * self.accumulates
        return (*self.forward.inputs, self.forward.operands.sums, *self._grads, *carried)

    @property
    def _token_splits(self) -> Expr:
        """Fixed by the sizes alone, so the weight's gradient has the same bits on every GPU of a kind."""
        operands = self.forward.operands
        programs = int(ix.ceildiv(operands.weight.shape[1], tiles.GRADIENT.stored.columns))

        def worth(splits: int) -> float:
            waves = programs * splits / tiles.GRADIENT_WAVE
            return waves / math.ceil(waves) * (1 - tiles.GRADIENT_SPLIT_COST * splits)

        best = max(range(1, tiles.GRADIENT_SPLITS + 1), key=worth)
        return ix.least(best, ix.ceildiv(operands.token.size + 1, tiles.GRADIENT_RUN))

    @property
    def outputs(self) -> Sequence[Buffer]:
        operands = self.forward.operands
        residual, width = operands.residual, sum(window.size for window in self.windows)
        return [
            *[Buffer("residual_grad", residual.shape, residual.dtype)] * self.for_residual,
            *[Buffer("weight_grads", (self._token_splits, *operands.weight.shape), torch.float32)]
            * self.for_weight,
            *[Buffer("parameter_grads", (operands.token.size, width), torch.float32)] * bool(width),
        ]

    def accumulating(self, output: int) -> MhcPreBackward | None:
        can = output == 0 and self.for_residual and not self.accumulates
        return dataclasses.replace(self, accumulates=True) if can else None

    def gradients(
        self,
        tensors: Sequence[torch.Tensor],
        sums: torch.Tensor,
        grads: Sequence[torch.Tensor],
        carried: torch.Tensor | None,
    ) -> list[torch.Tensor | None]:
        """Calls the op, and turns its results into a gradient for each input of the pre step."""
        results = iter(self(*tensors, sums, *grads, *[carried] * self.accumulates))
        found = dict.fromkeys(self.forward.inputs)
        residual, weight = self.forward.inputs[:2]
        found[residual] = next(results) if self.for_residual else None
        found[weight] = next(results).sum(0).to(weight.dtype) if self.for_weight else None
        if self.windows:
            per_token, sizes = next(results), [window.size for window in self.windows]
            parts = zip(self.windows, per_token.split(sizes, 1), per_token.sum(0).split(sizes), strict=True)
            for window, own, shared in parts:
                shape = tensors[self.forward.inputs.index(window.buffer)].shape
                after = shape[window.per_token :].numel() - window.start - window.size
                padded = torch.nn.functional.pad(own if window.per_token else shared, (window.start, after))
                found[window.buffer] = padded.reshape(shape).to(window.buffer.dtype)
        return list(found.values())

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Of parts that are summed afterwards, the first holds the whole sum."""
        inputs, tokens = self.forward.inputs, tensors[0].shape[0]
        windowed = [window.buffer for window in self.windows]
        needed = [self.for_residual, self.for_weight, *(buffer in windowed for buffer in inputs[2:])]
        given, grads = tensors[: len(inputs)], tensors[len(inputs) + 1 :][: len(self._grads)]
        found = recomputed_gradients(lambda *own: self.forward.reference(*own)[:-1], given, grads, needed)
        whole = {
            b: torch.zeros_like(t) if g is None else g for b, t, g in zip(inputs, given, found, strict=True)
        }

        def first_of(count: int, total: torch.Tensor) -> torch.Tensor:
            is_first = torch.arange(count, device=total.device).view(-1, *[1] * total.dim()) == 0
            return torch.where(is_first, total.float(), 0.0)

        columns = [
            (whole[w.buffer].float() if w.per_token else first_of(tokens, whole[w.buffer]))[..., None]
            .flatten(1)
            .narrow(1, w.start, w.size)
            for w in self.windows
        ]
        residual = whole[inputs[0]] + tensors[-1] if self.accumulates else whole[inputs[0]]
        return [
            *[residual] * self.for_residual,
            *[first_of(compute(self._token_splits, lambda _: tokens), whole[inputs[1]])] * self.for_weight,
            *([torch.cat(columns, 1)] if columns else []),
        ]

    def plan(self, planner: Planner) -> None:
        operands = self.forward.operands
        tokens, streams = operands.token.size, operands.stream.size
        mix_grad = planner.workspace("mix_grad", (tokens, streams), torch.float32)
        pieces, dtype = (
            (len(PIECES), torch.bfloat16) if operands.residual.dtype == torch.bfloat16 else (1, torch.float32)
        )
        factors = _Factors(
            planner.workspace("mix", (streams, tokens), torch.float32),
            planner.workspace("squares_grads", (tokens,), torch.float32),
            planner.workspace("product_grads", (pieces, tokens, operands.row_block), dtype),
        )
        if self.forward.mix is not None:
            self._plan_mix(planner, mix_grad)
        self._plan_holes(planner, mix_grad, factors)
        if self.for_residual or self.for_weight:
            self._plan_wide(planner, factors)

    def _plan_mix(self, planner: Planner, mix_grad: Buffer) -> None:
        operands = self.forward.operands
        token, column, n = operands.token, operands.column, range(operands.stream.size)
        config = tiles.MIX_GRADIENT.on(planner.device)
        tile, width = row_tile(planner, operands.residual, config)
        wide = {"g": self._grads[-1][token, column]} | {
            f"x{i}": operands.residual[token, i, column] for i in n
        }
        plan_row_gradient(
            planner, tile, width, token, column, name="mhc_pre_backward_mix", num_warps=config.num_warps,
            summary="mHC pre, backward: the gradient of each stream's weight in the mix.",
            before="", loads=load_as_floats(tile, wide), stores={},
            dots={mix_grad[token, i]: (f"x{i}", "g") for i in n},
        )  # fmt: skip

    def _plan_holes(self, planner: Planner, mix_grad: Buffer, factors: _Factors) -> None:
        forward, operands = self.forward, self.forward.operands
        token, stream = operands.token, operands.stream
        seeds = [
            (g.value, grad[(token, *g.axes)], g.axes)
            for g, grad in zip(forward.gates, self._grads, strict=False)
        ]
        stores = {}
        if forward.mix is not None:
            seeds.append((forward.mix, mix_grad[token, stream], (stream,)))
            stores[factors.mix[stream, token]] = forward.mix
        targets = [operands.sums, *(window.buffer for window in self.windows)]
        found = gradient.of_reads(seeds, lambda read: read.tensor in targets, kept=token)
        taken = {axis for term in tm.walk(found.values()) for axis in term.free}

        def parts(buffer: Buffer, start: int, size: int) -> list[tuple[Expr, Term]]:
            """The reads of `buffer` that may lie in this run, each with its gradient."""
            placed = [(_position(read, token), grad) for read, grad in found.items() if read.tensor == buffer]
            limits = [ix.bounds(position) for position, _ in placed]
            return [
                part
                for part, (low, high) in zip(placed, limits, strict=True)
                if low < start + size and high >= start
            ]

        if self.for_residual or self.for_weight:
            last, [at] = operands.weight.shape[0], ix.fresh_axes([operands.row_block], taken)
            grad = gradient.scattered(parts(operands.sums, 0, last), at, kept=token)  # 0 in the rows that pad
            for piece, value in enumerate(_pieces(grad, int(factors.product_grad.shape[0]))):
                stores[factors.product_grad[piece, token, at]] = value
            stores[factors.squares_grad[token]] = gradient.scattered(
                parts(operands.sums, last, 1), last, kept=token
            )
        for window, offset in zip(
            self.windows, itertools.accumulate((w.size for w in self.windows), initial=0), strict=False
        ):
            [at] = ix.fresh_axes([window.size], taken)
            grad = gradient.scattered(
                parts(window.buffer, window.start, window.size), window.start + at, kept=token
            )
            stores[self.outputs[-1][token, offset + at]] = grad
        count = gate_tokens(token, [value for value, *_ in seeds])
        tile = Tile(planner, {token: count}, [*stores, *stores.values()])
        planner.launch(
            TEMPLATES / "mhc_pre_backward_gates.py.jinja",
            [ix.ceildiv(token.size, count)],
            tile=tile,
            tokens=count,
            code=tile.store(stores),
        )

    def _plan_wide(self, planner: Planner, factors: _Factors) -> None:
        operands, config = self.forward.operands, tiles.GRADIENT.on(planner.device)
        token, column, stream = operands.token, operands.column, Axis("stream", operands.stream.size)
        row, split = (
            Axis("row", operands.weight.shape[0]),
            Axis("split", planner.scalar("splits", self._token_splits)),
        )
        exact = operands.residual.dtype == torch.bfloat16
        width = max(
            16, min(config.columns * 32 // max(operands.row_block, 32) // (2 - exact), block_for(column.size))
        )
        wide = Tile(planner, {token: config.tokens, column: width})
        padded = Axis("row", operands.row_block)
        small = Tile(planner, {token: config.tokens, padded: operands.row_block})
        weights = Tile(planner, {row: operands.row_block, column: width})
        outputs, k = {buffer.name: buffer for buffer in self.outputs}, stream * column.size + column
        terms = {"x": operands.residual[token, stream, column]}
        if self.for_residual:
            terms["squares_grad"] = factors.squares_grad[token]
            if self.forward.mix is not None:
                terms |= {"mix_weight": factors.mix[stream, token], "g": self._grads[-1][token, column]}
            if self.accumulates:
                terms["other"] = self.inputs[-1][token, stream, column]
        grid = Grid(split=split.size, block=ix.ceildiv(column.size, width), stream=stream.size)
        stages = config.num_stages if planner.device.shared_memory > 2**17 else 2
        planner.launch(
            TEMPLATES / "mhc_pre_backward.py.jinja",
            grid,
            num_warps=config.num_warps,
            num_stages=stages,
            stages=stages,
            tile=config,
            tokens=token.size,
            width=width,
            rows=operands.row_block,
            exact=exact,
            chunk=planner.scalar(
                "chunk", ix.ceildiv(token.size, self._token_splits * config.tokens) * config.tokens
            ),
            loads={name: wide.load(read) for name, read in terms.items()},
            load_product_grad={
                name: small.load(factors.product_grad[piece, token, padded])
                for piece, name in enumerate(PIECES if exact else ["product_grad"])
            },
            load_weight=weights.load(operands.weight[row, k]),
            store_residual=self.for_residual
            and wide.write(outputs["residual_grad"][token, stream, column], "grad"),
            store_weight=self.for_weight
            and weights.write(outputs["weight_grads"][split, row, k], "tl.trans(weight_grad)"),
        )
