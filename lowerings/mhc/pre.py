"""The pre step: a normalised product, the user's gates on it, and the mix of the streams.

Two launches. The first reads the residual once for the product and the sum of squares, with the
sum split over programs. The second adds the partial sums in a fixed order; some of its programs
then compute the gates while the others mix the streams, so the Sinkhorn rounds cost no time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import tiles

TEMPLATES = Path(__file__).parent
WIDEST = 80  # n (n + 2) rows for n = 8 streams


@dataclass(frozen=True)
class Operands:
    """The residual `[tokens, streams, hidden]` and the weight `[rows, streams * hidden]`."""

    residual: Buffer
    weight: Buffer

    @staticmethod
    def of(
        tokens: Expr, streams: int, hidden: int, rows: int, dtype: torch.dtype, weight_dtype: torch.dtype
    ) -> Operands:
        return Operands(
            Buffer("residual", (tokens, streams, hidden), dtype),
            Buffer("weight", (rows, streams * hidden), weight_dtype),
        )

    @property
    def token(self) -> Axis:
        return Axis("token", self.residual.shape[0])

    @property
    def stream(self) -> Axis:
        return Axis("r0", self.residual.shape[1])

    @property
    def sums(self) -> Buffer:
        """What the holes read: a token's product with each row of the weight, then its sum of squares."""
        return Buffer("sums", (self.token.size, self.weight.shape[0] + 1), torch.float32)

    def product(self, row: Expr) -> Term:
        return self.sums[self.token, row]

    @property
    def squares(self) -> Term:
        return self.sums[self.token, self.weight.shape[0]]

    def element(self, token: Expr, position: Expr) -> Term:
        """An element of a token's flattened residual."""
        return self.residual[(token, *ix.unflatten(position, self.residual.shape[1:]))]


@dataclass(frozen=True)
class Gate:
    """A small output: `value` for each token and each point of `axes`."""

    axes: tuple[Axis, ...]
    value: Term
    dtype: torch.dtype


@dataclass(frozen=True)
class MhcPre(TemplateOp, name="mhc_pre"):
    """Takes the residual, the weight and `parameters`. Returns the gates, then the mix if any."""

    operands: Operands
    parameters: tuple[Buffer, ...]  # what else the holes read
    gates: tuple[Gate, ...]
    mix: Term | None  # a stream's weight, in terms of `operands.token` and `operands.stream`
    mix_dtype: torch.dtype
    splits: int | None = None  # a hint

    @property
    def inputs(self) -> Sequence[Buffer]:
        return (self.operands.residual, self.operands.weight, *self.parameters)

    @property
    def outputs(self) -> Sequence[Buffer]:
        tokens, _, hidden = self.operands.residual.shape
        gates = [
            Buffer(f"gates{at}", (tokens, *(a.size for a in gate.axes)), gate.dtype)
            for at, gate in enumerate(self.gates)
        ]
        return gates if self.mix is None else [*gates, Buffer("mixed", (tokens, hidden), self.mix_dtype)]

    def _mixed(self, mix: Term) -> tuple[Axis, Term]:
        residual, token, stream = self.operands.residual, self.operands.token, self.operands.stream
        column = Axis("column", residual.shape[2])
        return column, tm.reduce("sum", [stream], mix * residual[token, stream, column])

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        flat, weight = tensors[0].flatten(1).float(), tensors[1].float()
        sums = torch.cat([flat @ weight.T, flat.square().sum(1, keepdim=True)], 1)
        evaluate = on_tensors([*self.inputs, self.operands.sums], [*tensors, sums])
        token = self.operands.token
        results = [evaluate(tm.cast(gate.value, gate.dtype), (token, *gate.axes)) for gate in self.gates]
        if self.mix is not None:
            column, mixed = self._mixed(self.mix)
            results.append(evaluate(tm.cast(mixed, self.mix_dtype), (token, column)))
        return results

    def plan(self, planner: Planner) -> None:
        operands = self.operands
        tokens, depth = operands.token.size, operands.weight.shape[1]
        regimes = list(_regimes(operands, planner, self.splits))
        splits = planner.scalar("splits", sum(active * count for _, active, _, count in regimes))
        partials = planner.workspace("partials", (splits, *operands.sums.shape), torch.float32)
        steps = planner.scalar("steps", sum(active * steps for _, active, steps, _ in regimes))
        for tile, active, _, count in regimes:
            _plan_product(
                planner, operands, partials, tile, steps, active * count * ix.ceildiv(tokens, tile.tokens)
            )
        most = (
            splits
            if ix.is_static(splits)
            else max(min(t.most_splits, ix.ceildiv(depth, t.depth)) for t, *_ in regimes)
        )
        self._plan_finish(planner, partials, block_for(most))

    def _plan_finish(self, planner: Planner, partials: Buffer, most_splits: int) -> None:
        token, split = self.operands.token, Axis("split", partials.shape[0])
        config = tiles.FINISH

        def merged(term: Term) -> Term | None:
            if term.tensor != self.operands.sums:
                return None
            return tm.reduce("sum", [split], partials[(split, *term.indices)])

        context = {}
        gate_programs = mix_programs = ix.ZERO
        if self.gates:
            values = tm.rewrite([tm.cast(gate.value, gate.dtype) for gate in self.gates], merged)
            stores = {
                out[(token, *gate.axes)]: v
                for out, gate, v in zip(self.outputs, self.gates, values, strict=False)
            }
            widest = max(
                ix.numel(block_for(a.size) for a in t.free - {token, split}) for t in tm.walk(values)
            )
            count = max(1, min(config.gate_tokens * 16 // int(widest), config.gate_tokens))
            count = min(count, block_for(token.size)) if ix.is_static(token.size) else count
            tile = Tile(planner, {token: count, split: most_splits}, [*stores, *values])
            gate_programs = planner.scalar("gate_programs", ix.ceildiv(token.size, count))
            context["gates"] = {"tile": tile, "tokens": count, "code": tile.store(stores)}
        if self.mix is not None:
            column, mixed = self._mixed(*tm.rewrite([self.mix], merged))
            width = min(block_for(column.size), config.mix_elements // block_for(self.operands.stream.size))
            tile = Tile(planner, {split: most_splits, column: width}, [mixed])
            blocks = ix.ceildiv(column.size, width)
            mix_programs = token.size * blocks
            code = tile.store({self.outputs[-1][token, column]: mixed})
            context["mix"] = {"tile": tile, "width": width, "blocks": blocks, "code": code}
        planner.launch(
            TEMPLATES / "mhc_pre_finish.py.jinja",
            [gate_programs + mix_programs],
            num_warps=config.num_warps,
            gate_programs=gate_programs,
            **{"gates": None, "mix": None, **context},
        )


def _regimes(
    operands: Operands, planner: Planner, hint: int | None
) -> Iterator[tuple[tiles.ProductTile, Expr, Expr, Expr]]:
    """Each tile that some token count takes: with 1 where it does and else 0, steps per split, and splits."""
    tokens, depth = operands.token.size, operands.weight.shape[1]
    covered = ix.ZERO
    for tile in tiles.PRODUCT:
        fits = 1 if tile.most_tokens is None else ix.least(1, ix.greatest(0, tile.most_tokens + 1 - tokens))
        active, covered = fits - covered, fits
        if active != 0:
            tile = _fitted(tile, operands, planner)
            wanted = tile.programs_per_multiprocessor * planner.device.multiprocessors
            total = ix.ceildiv(depth, tile.depth)
            steps = (
                ix.ceildiv(total, hint)
                if hint
                else ix.ceildiv(total * ix.ceildiv(tokens, tile.tokens), wanted)
            )
            steps = ix.greatest(steps, ix.ceildiv(total, tile.most_splits))
            yield tile, active, steps, ix.ceildiv(total, steps)


def _fitted(tile: tiles.ProductTile, operands: Operands, planner: Planner) -> tiles.ProductTile:
    """The table is for 24 rows and a 16-bit residual. Others get a tile that fits registers and shared memory."""
    rows = max(16, block_for(operands.weight.shape[0]))
    size = operands.residual.dtype.itemsize
    tokens = min(tile.tokens, 64) if rows > 32 or operands.residual.dtype != torch.bfloat16 else tile.tokens
    depth = max(16, min(tile.depth * 32 // max(rows, 32), block_for(operands.weight.shape[1])))
    stage = depth * (tokens * size + rows * operands.weight.dtype.itemsize)
    pieces = 3 * depth * (rows + tokens * (operands.residual.dtype != torch.bfloat16)) * 2
    stages = min(tile.num_stages, (planner.device.shared_memory - pieces) // stage)
    return dataclasses.replace(tile, tokens=tokens, depth=depth, num_stages=stages)


def _plan_product(
    planner: Planner,
    operands: Operands,
    partials: Buffer,
    tile: tiles.ProductTile,
    steps: Expr,
    programs: Expr,
) -> None:
    rows, depth = operands.weight.shape
    token, split, k, row = (
        operands.token,
        Axis("split", partials.shape[0]),
        Axis("k", depth),
        Axis("row", rows),
    )
    weight_k = Axis("weight_k", depth)
    block_rows = max(16, block_for(rows))
    left = Tile(planner, {token: tile.tokens, k: tile.depth})
    right = Tile(planner, {weight_k: tile.depth, row: block_rows})
    result = Tile(planner, {token: tile.tokens, row: block_rows})
    planner.launch(
        TEMPLATES / "mhc_pre_product.py.jinja",
        [programs],
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        tile=tile,
        rows=block_rows,
        depth=depth,
        steps=steps,
        token_tiles=planner.scalar("token_tiles", ix.ceildiv(token.size, tile.tokens)),
        whole_splits=ix.is_static(steps) and steps * split.size == ix.ceildiv(depth, tile.depth),
        residual_dtype=operands.residual.dtype,
        weight_dtype=operands.weight.dtype,
        bfloat16=torch.bfloat16,
        load_residual=left.load(operands.element(token, k)),
        load_weight=right.load(operands.weight[row, weight_k]),
        store_product=result.write(partials[split, token, row], "product"),
        store_squares=result.write(partials[split, token, rows], "tl.sum(squares, 1, keep_dims=True)"),
    )
