"""Plans the pre step's last kernel, which adds the partial sums in a fixed order.

Programs that compute the gates are spread among those that mix the streams, so that memory stays
busy during the Sinkhorn rounds.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import overflow, tiles
from fusion_backend.lowerings.mhc.operands import TEMPLATES, gate_tokens
from fusion_backend.lowerings.mhc.product import PartialProducts

if TYPE_CHECKING:
    from fusion_backend.lowerings.mhc.pre import MhcPre

Splits = dict[Axis, int]


def plan(planner: Planner, op: MhcPre, partials: PartialProducts, written: bool) -> None:
    """`written` says that the kernel before may write the residual."""
    splits = {Axis("split", partials.sums.shape[0]): block_for(partials.most_splits)}
    config = (tiles.SHORT_FINISH if partials.is_short else tiles.FINISH).on(planner.device)
    config = tiles.INVARIANT_FINISH if op.batch_invariant else config

    def merged(term: tm.Term) -> tm.Term | None:
        is_sum = term.tensor == op.operands.sums
        return tm.reduce("sum", splits, partials.sums[(*splits, *term.indices)]) if is_sum else None

    gates = _gate_programs(planner, op, config, splits, merged, partials.sums)
    mix = _mix_programs(planner, op, config, splits, merged) if partials.unmixed != 0 else None
    if gates or mix:
        planner.launch(
            TEMPLATES / "mhc_pre_finish.py.jinja",
            [
                (partials.active * gates["programs"] if gates else 0)
                + (partials.unmixed * mix["grid"].size if mix else 0)
            ],
            num_warps=config.num_warps * (2 if mix and mix["width"] > 4096 else 1),
            gates=gates,
            mix=mix,
            period=gates and mix and _period(planner, partials, gates["tokens"] * mix["blocks"]),
            early=not written,
        )


def _period(planner: Planner, partials: PartialProducts, mixers: int) -> Expr:
    """The programs in a group."""
    return (
        1 + mixers
        if partials.unmixed == partials.active
        else planner.scalar("period", 1 + partials.unmixed * mixers)
    )


def _gate_programs(
    planner: Planner, op: MhcPre, config: tiles.FinishTile, splits: Splits, merged: Any, partials: Buffer
) -> dict[str, Any] | None:
    operands, token, sums = op.operands, op.operands.token, op.operands.sums
    stores = {
        out[(token, *gate.axes)]: tm.cast(gate.value, gate.dtype)
        for out, gate in zip(op.gate_outputs, op.gates, strict=True)
    }
    holes, stored = [*stores.values()], planner.workspace("gate_sums", sums.shape, sums.dtype)
    again = dict(
        zip(stores, overflow.from_stored(operands, overflow.in_units(operands, holes), stored), strict=True)
    )
    if op.trains:
        saved = sums[token, Axis("r0", sums.shape[1])]
        stores[saved], again[saved] = saved, stored[saved.indices]
        holes += filter(None, [op.mix])  # The backward pass runs the mix's weights on the saved sums too.
    if not stores:
        return None
    count = config.gate_tokens
    count = count if op.batch_invariant else gate_tokens(token, [gate.value for gate in op.gates], count)
    values = tm.rewrite(list(stores.values()), merged)
    may_overflow, terms = bool(overflow.products_in(operands, holes)), [*stores, *values]
    tile = Tile(planner, {token: count, **splits}, terms)
    masked = tile.sibling({token: count, **splits}, terms)
    masked.ragged.add(token)
    return {
        "tile": tile,
        "tokens": count,
        "programs": ix.ceildiv(token.size, count),
        "all_tokens": token.size,
        "code": tile.store(dict(zip(stores, values, strict=True))),
        "suspects": may_overflow and overflow.suspects(tile, partials),
        "sums_again": may_overflow and overflow.sums_again(operands, tile, stored),
        "code_again": may_overflow and masked.store(again),
    }


def _mix_programs(
    planner: Planner, op: MhcPre, config: tiles.FinishTile, splits: Splits, merged: Any
) -> dict[str, Any] | None:
    if op.mix is None:
        return None
    column, weights = op.operands.column, tm.rewrite(op.mix_weights, merged)
    stored = planner.workspace("mix_sums", op.operands.sums.shape, torch.float32)
    width = block_for(column.size)
    width = width if op.after_mix else min(width, config.elements // block_for(op.operands.stream.size))
    sums, blocks = Tile(planner, splits, weights), ix.ceildiv(column.size, width)
    return {
        "code": Mix.of(op, merged, stored, sums, width),
        "sums": sums,
        "width": width,
        "blocks": blocks,
        "grid": Grid(token=op.operands.token.size, block=blocks),
    }


@dataclass(frozen=True)
class Mix:
    """The code that mixes some columns of one token's streams."""

    tile: Tile
    loads: (
        str  # of the streams. `store` widens them, so they take few registers while the weights are computed.
    )
    weights: str  # They end as scalars. Else Triton may lay the streams out like the sums, and spill.
    sums_again: dict[str, Any] | None  # for a product that overflowed
    weights_again: str
    store: str

    @staticmethod
    def of(op: MhcPre, merged: Callable[[Term], Term | None], stored: Buffer, sums: Tile, width: int) -> Mix:
        """`merged` says where the sums are. Those that are taken again go to `stored`."""
        token, column, weights = op.operands.token, op.operands.column, tm.rewrite(op.mix_weights, merged)
        named = {f"pre{i}": weight for i, weight in enumerate(weights)}
        streams = {f"x{i}": op.operands.element(token, i, column) for i in range(len(weights))}
        scalars = {name: Buffer(name, (), torch.float32)[()] for name in named}
        mixed = op.mixed_from(
            functools.reduce(operator.add, map(operator.mul, scalars.values(), streams.values()))
        )
        tile = sums.sibling({column: width}, [mixed])
        for name, term in (scalars | streams).items():
            tile.define(term, name)
        overflowed = overflow.happened(op.operands, op.mix_weights, merged)
        again = overflow.from_stored(op.operands, overflow.in_units(op.operands, op.mix_weights), stored)
        widened = (f"{name} = {name}.to(tl.float32)" for name in streams)
        return Mix(
            tile,
            "\n".join(f"{name} = {tile.load(element)}" for name, element in streams.items()),
            _as_scalars(sums, named | ({"overflowed": overflowed} if overflowed else {})),
            overflow.sums_again(op.operands, sums, stored) if overflowed else None,
            _as_scalars(sums, dict(zip(named, again, strict=True))),
            "\n".join([*widened, tile.store({op.mixed[token, column]: mixed})]),
        )


def _as_scalars(tile: Tile, named: dict[str, Term]) -> str:
    """Statements that leave each term in its variable, as a scalar."""
    blocks = [name for name, term in named.items() if any(t.op in tm.REDUCTIONS for t in tm.walk([term]))]
    return "\n".join([tile.assign(**named), *(f"{name} = tl.sum({name})" for name in blocks)])
