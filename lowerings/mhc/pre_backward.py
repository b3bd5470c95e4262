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
from collections.abc import Iterable, Sequence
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
from fusion_backend.lowerings.mhc import one_pass, overflow, tiles
from fusion_backend.lowerings.mhc.operands import PIECES, TEMPLATES, gate_tokens, row_tile
from fusion_backend.lowerings.mhc.post import load_as_floats, plan_row_gradient
from fusion_backend.lowerings.mhc.streams import element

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
class Factors:
    """What the holes' kernel leaves for the pass over the residual."""

    mix: Buffer
    squares_grad: Buffer
    product_grad: Buffer
    pieces: Buffer | None  # of `product_grad`, for a bfloat16 residual


def _padding(product_grad: Buffer, token: Axis, vectors: int, rows: Expr, taken: set[Axis]) -> Term:
    """The elements past `rows`, for each of a token's vectors."""
    extra = product_grad.shape[1] - rows
    [at] = ix.fresh_axes([vectors * extra], taken)
    which, row = ix.unflatten(at, (vectors, extra))
    return product_grad[token * vectors + which, rows + row]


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
    def grads(self) -> list[Buffer]:
        return [Buffer(f"{out.name}_grad", out.shape, out.dtype) for out in self.forward.outputs[:-1]]

    @property
    def inputs(self) -> Sequence[Buffer]:
        residual = self.forward.operands.residual
        carried = [Buffer("carried", residual.shape, residual.dtype)] * self.accumulates
        return (*self.forward.inputs, self.forward.operands.sums, *self.grads, *carried)

    @property
    def _token_splits(self) -> Expr:
        """Fixed by the sizes alone, so the weight's gradient has the same bits on every GPU of a kind."""
        operands = self.forward.operands
        programs = int(ix.ceildiv(operands.vectors * operands.weight.shape[1], tiles.GRADIENT.stored.columns))

        def worth(splits: int) -> float:
            waves = programs * splits / tiles.GRADIENT_WAVE
            return waves / math.ceil(waves) * (1 - tiles.GRADIENT_SPLIT_COST * splits)

        best = max(range(1, tiles.GRADIENT_SPLITS + 1), key=worth)
        return ix.least(best, ix.ceildiv(operands.token.size + 1, tiles.GRADIENT_RUN))

    @property
    def weight_shares(self) -> Expr:
        """How many partial sums of the weight's gradient it returns."""
        if one_pass.suits(self.forward):
            return ix.least(self.forward.operands.token.size, tiles.ONE_PASS_SHARES)
        return self._token_splits * self.forward.operands.vectors

    @property
    def outputs(self) -> Sequence[Buffer]:
        operands = self.forward.operands
        residual, width = operands.residual, sum(window.size for window in self.windows)
        return [
            *[Buffer("residual_grad", residual.shape, residual.dtype)] * self.for_residual,
            *[
                Buffer(
                    "weight_grads",
                    (self.weight_shares, *operands.weight.shape),
                    torch.float32,
                )
            ]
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
        inputs, operands = self.forward.inputs, self.forward.operands
        sizes = dict(zip(operands.residual.shape, tensors[0].shape, strict=True))
        tokens, shares = (compute(n, sizes.__getitem__) for n in (operands.token.size, self.weight_shares))
        windowed = [window.buffer for window in self.windows]
        needed = [self.for_residual, self.for_weight, *(buffer in windowed for buffer in inputs[2:])]
        given, grads = tensors[: len(inputs)], tensors[len(inputs) + 1 :][: len(self.grads)]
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
            *[first_of(shares, whole[inputs[1]])] * self.for_weight,
            *([torch.cat(columns, 1)] if columns else []),
        ]

    def plan(self, planner: Planner) -> None:
        operands = self.forward.operands
        tokens, streams = operands.token.size, operands.stream.size
        mix_grad = planner.workspace("mix_grad", (tokens, streams), torch.float32)
        is_cut = operands.residual.dtype == torch.bfloat16 and not one_pass.suits(self.forward)
        shape = tokens * operands.vectors, operands.row_block
        factors = Factors(
            planner.workspace("mix", (streams, tokens), torch.float32),
            planner.workspace("squares_grads", (tokens * operands.vectors,), torch.float32),
            planner.workspace("product_grads", shape, torch.float32),
            planner.workspace("pieces", (len(PIECES), *shape), torch.bfloat16) if is_cut else None,
        )
        stores = self._hole_stores(mix_grad, factors)
        if one_pass.suits(self.forward):
            return one_pass.plan_backward(planner, self, mix_grad, factors, stores)
        if self.forward.mix is not None:
            self._plan_mix(planner, mix_grad)
        self._plan_holes(planner, stores, factors)
        if self.for_residual or self.for_weight:
            self._plan_wide(planner, factors)

    def _plan_mix(self, planner: Planner, mix_grad: Buffer) -> None:
        operands = self.forward.operands
        token, column, n = operands.token, operands.column, range(operands.stream.size)
        config = tiles.MIX_GRADIENT.on(planner.device)
        tile, width = row_tile(planner, operands.residual, config)
        wide = {"g": self.grads[-1][token, column]} | {f"x{i}": operands.element(token, i, column) for i in n}
        plan_row_gradient(
            planner, tile, width, token, column, name="mhc_pre_backward_mix", num_warps=config.num_warps,
            summary="mHC pre, backward: the gradient of each stream's weight in the mix.",
            before="", loads=load_as_floats(tile, wide), stores={},
            dots={mix_grad[token, i]: (f"x{i}", "g") for i in n},
        )  # fmt: skip

    def _hole_stores(self, mix_grad: Buffer, factors: Factors) -> dict[Term, Term]:
        """The holes, run again and differentiated."""
        forward, operands = self.forward, self.forward.operands
        token, stream = operands.token, operands.stream
        seeds = [
            (g.value, grad[(token, *g.axes)], g.axes)
            for g, grad in zip(forward.gates, self.grads, strict=False)
        ]
        if forward.mix is not None:
            seeds.append((forward.mix, mix_grad[token, stream], (stream,)))
        holes = overflow.in_units(operands, [hole for hole, *_ in seeds])
        seeds = [(hole, grad, axes) for hole, (_, grad, axes) in zip(holes, seeds, strict=True)]
        stores = {factors.mix[stream, token]: holes[-1]} if forward.mix is not None else {}
        targets = [operands.sums, *(window.buffer for window in self.windows)]
        found = gradient.of_reads(seeds, lambda read: read.tensor in targets, kept=token)
        taken = {axis for term in tm.walk(found.values()) for axis in term.free}

        def placed(buffer: Buffer, start: int, size: int) -> Iterable[tuple[Expr, Term]]:
            """The gradient of a run of `buffer`, by position in that run."""
            parts = [
                (_position(read, token) - start, g) for read, g in found.items() if read.tensor == buffer
            ]
            inside = [(at, g) for at, g in parts if ix.bounds(at)[0] < size and ix.bounds(at)[1] >= 0]
            return gradient.placed(inside, size, token, taken).items()

        if self.for_residual or self.for_weight:
            rows, vectors = int(operands.weight.shape[0]), operands.vectors
            for at, grad in placed(operands.sums, 0, vectors * rows):
                which, row = ix.unflatten(at, (vectors, rows))
                unit = overflow.unit_of(operands, which)
                stores[factors.product_grad[token * vectors + which, row]] = grad / unit
            if rows < operands.row_block and not one_pass.suits(forward):
                padding = _padding(factors.product_grad, token, vectors, rows, taken)
                stores[padding] = tm.const(0.0, torch.float32)
            for at, grad in placed(operands.sums, vectors * rows, vectors):
                stores[factors.squares_grad[token * vectors + at]] = grad
        offsets = itertools.accumulate((window.size for window in self.windows), initial=0)
        for window, offset in zip(self.windows, offsets, strict=False):
            for at, grad in placed(window.buffer, window.start, window.size):
                stores[self.outputs[-1][token, offset + at]] = grad
        return dict(
            zip(stores, overflow.from_stored(operands, [*stores.values()], operands.sums), strict=True)
        )

    def _plan_holes(self, planner: Planner, stores: dict[Term, Term], factors: Factors) -> None:
        forward, token = self.forward, self.forward.operands.token
        count = gate_tokens(token, [*(gate.value for gate in forward.gates), *filter(None, [forward.mix])])
        tile = Tile(planner, {token: count}, [*stores, *stores.values()])
        lines = [tile.store(stores)]
        for whole, value in stores.items():
            if factors.pieces and whole.tensor == factors.product_grad:
                lines += [tile.assign(product_grad=value), f"{', '.join(PIECES)} = cut_float32(product_grad)"]
                lines += [tile.write(factors.pieces[(at, *whole.indices)], p) for at, p in enumerate(PIECES)]
        planner.launch(
            TEMPLATES / "mhc_pre_backward_gates.py.jinja",
            [ix.ceildiv(token.size, count)],
            tile=tile,
            tokens=count,
            code="\n".join(lines),
        )

    def _plan_wide(self, planner: Planner, factors: Factors) -> None:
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
        outputs = {buffer.name: buffer for buffer in self.outputs}
        own, k = (stream, column) if operands.per_stream else (0, stream * column.size + column)
        vector, share = token * operands.vectors + own, split * operands.vectors + own
        terms = {"x": operands.element(token, stream, column)}
        if self.for_residual:
            terms["squares_grad"] = factors.squares_grad[vector]
            if self.forward.mix is not None:
                terms |= {"mix_weight": factors.mix[stream, token], "g": self.grads[-1][token, column]}
            if self.accumulates:
                terms["other"] = element(self.inputs[-1], token, stream, column)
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
            chunk=planner.scalar(
                "chunk", ix.ceildiv(token.size, self._token_splits * config.tokens) * config.tokens
            ),
            loads={name: wide.load(read) for name, read in terms.items()},
            load_product_grad=small.load(factors.product_grad[vector, padded]),
            load_pieces=factors.pieces
            and {name: small.load(factors.pieces[at, vector, padded]) for at, name in enumerate(PIECES)},
            load_weight=weights.load(operands.weight[row, k]),
            store_residual=self.for_residual
            and wide.write(element(outputs["residual_grad"], token, stream, column), "grad"),
            store_weight=self.for_weight
            and weights.write(outputs["weight_grads"][share, row, k], "tl.trans(weight_grad)"),
        )
