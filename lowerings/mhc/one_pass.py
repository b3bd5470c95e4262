"""The pre step and its gradient for so narrow a product that plain multiplies keep up with memory.

A program then has a whole token. It reads the streams for the sums, and finds them in its registers or in the cache for
the mix. Attention residuals, whose product is one row wide, take this way.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import streams, tiles
from fusion_backend.lowerings.mhc.finish import Mix
from fusion_backend.lowerings.mhc.operands import TEMPLATES, Operands, row_tile
from fusion_backend.lowerings.mhc.post import load_as_floats, stored_dots

if TYPE_CHECKING:
    from fusion_backend.lowerings.mhc.pre import MhcPre
    from fusion_backend.lowerings.mhc.pre_backward import Factors, MhcPreBackward


def suits(op: MhcPre) -> bool:
    narrow = op.operands.per_stream and op.operands.weight.shape[0] <= tiles.ONE_PASS_ROWS
    return bool(narrow and op.mix and not (op.gates or op.batch_invariant))


def plan(planner: Planner, op: MhcPre) -> None:
    operands, config = op.operands, tiles.ONE_PASS.on(planner.device)
    token, column, sums = operands.token, operands.column, operands.sums
    if not op.trains:
        planner.workspace(sums.name, sums.shape, sums.dtype)
    # A norm after the mix needs the whole row at once.
    width = block_for(column.size) if op.after_mix else row_tile(planner, operands.residual, config)[1]
    xs, ws = _streams(operands), _weight(operands)
    dots: dict[Term, tuple[str, str]] = {}
    for i, x in enumerate(xs):
        for row, w in enumerate(ws):
            product, squares = operands.places(token * operands.vectors + i, row)
            dots |= {sums[product]: (x, w), sums[squares]: (x, x)}
    mix = Mix.of(op, lambda _: None, sums, Tile(planner, {}, op.mix_weights), width)
    planner.launch(
        TEMPLATES / "mhc_pre_one_pass.py.jinja",
        [token.size],
        num_warps=config.num_warps,
        hidden=column.size,
        width=width,
        loads=load_as_floats(mix.tile, xs | ws),
        dots=stored_dots(planner, dots),
        mix=mix,
        reloads=load_as_floats(mix.tile, xs, once=True) if width < column.size else "",
    )


def plan_backward(
    planner: Planner, op: MhcPreBackward, mix_grad: Buffer, factors: Factors, holes: Mapping[Term, Term]
) -> None:
    """`holes` are the stores that lead from `mix_grad` to `factors`. Each program sums a share of the weight's."""
    operands, config = op.forward.operands, tiles.ONE_PASS_GRADIENT.on(planner.device)
    token, column, outputs = operands.token, operands.column, {buffer.name: buffer for buffer in op.outputs}
    (tile, width), xs, ws = (
        row_tile(planner, operands.residual, config),
        _streams(operands),
        _weight(operands),
    )
    wide = xs | {"g": op.grads[-1][token, column]}
    scalars: dict[str, Term] = {}
    for i in range(operands.vectors):
        vector = token * operands.vectors + i
        scalars |= {f"pre{i}": factors.mix[i, token], f"squares_grad{i}": factors.squares_grad[vector]}
        scalars |= {f"{w}_grad{i}": factors.product_grad[vector, row] for row, w in enumerate(ws)}
    stores = []
    for i, x in enumerate(xs) if op.for_residual else ():
        addends = [f"pre{i} * g", f"2.0 * squares_grad{i} * {x}", *(f"{w}_grad{i} * {w}" for w in ws)]
        if op.accumulates:
            addends.append(tile.load(streams.element(op.inputs[-1], token, i, column), once=True))
        stores.append(
            tile.write(streams.element(outputs["residual_grad"], token, i, column), " + ".join(addends))
        )
    share = Axis("share", planner.scalar("shares", op.weight_shares))
    for row, w in enumerate(ws) if op.for_weight else ():
        element = outputs["weight_grads"][share, row, column]
        own = " + ".join(f"{w}_grad{i} * {x}" for i, x in enumerate(xs))
        stores += [f"{w}_grad = {own}", "if token != share:", f"    {w}_grad += {tile.load(element)}"]
        stores.append(tile.write(element, f"{w}_grad"))
    planner.launch(
        TEMPLATES / "mhc_pre_backward_one_pass.py.jinja",
        [share.size],
        num_warps=config.num_warps,
        tokens=token.size,
        shares=share.size,
        hidden=column.size,
        width=width,
        loads=load_as_floats(tile, wide),
        dots=stored_dots(planner, {mix_grad[token, i]: (x, "g") for i, x in enumerate(xs)}),
        holes=Tile(planner, {}, [*holes, *holes.values()]).store(holes),
        factors=load_as_floats(Tile(planner, {}), scalars),
        reloads="\n".join(
            [load_as_floats(tile, ws), *[load_as_floats(tile, wide, once=True)] * bool(width < column.size)]
        ),
        stores="\n".join(stores),
    )


def _streams(operands: Operands) -> dict[str, Term]:
    return {f"x{i}": operands.element(operands.token, i, operands.column) for i in range(operands.vectors)}


def _weight(operands: Operands) -> dict[str, Term]:
    return {f"w{row}": operands.weight[row, operands.column] for row in range(operands.weight.shape[0])}
