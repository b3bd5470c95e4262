"""Turns a product into launches: one tiled kernel, or a split one and the merge of its partial sums."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusion_backend.codegen import printer
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.einsum import tiles
from fusion_backend.lowerings.einsum.product import Product, extent, is_stored, shape_of, undetached
from fusion_backend.lowerings.einsum.schedule import Schedule, covering, schedules
from fusion_backend.lowerings.einsum.tiles import Tables, Tiling

TEMPLATES = Path(__file__).parent


def plan(planner: Planner, product: Product, out: Buffer, result: Term) -> None:
    found = list(schedules(product.sizes, tables_for(product), planner.device, product.invariant))
    partials = None
    if split := [schedule for schedule in found if schedule.splits is not None]:
        splits = planner.scalar("splits", sum(schedule.active * schedule.splits for schedule in split))
        partials = planner.workspace("partials", (splits, *out.shape), torch.float32)
    for schedule in found:
        _plan_product(planner, product, schedule, out, result, None if schedule.splits is None else partials)
    if partials is not None:
        _plan_merge(planner, product, partials, out, result)


def tables_for(product: Product) -> Tables:
    if product.tables is not None:
        return product.tables
    if product.operand_dtype == torch.float32:
        return tiles.FLOAT
    return tiles.WIDENED if _adds_steps(product) else tiles.HALF


def _adds_steps(product: Product) -> bool:
    """Whether each step's product is added in float32. The tensor cores' accumulator truncates."""
    return product.dtype == torch.float32 or product.weight is not None


@dataclass(frozen=True)
class _Sum:
    """The loop over the summed axes. Each step takes a block of `inner`, at one point of `outer`."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]

    @staticmethod
    def of(product: Product, depth: int) -> _Sum:
        """Stepping along the last axis alone saves a division per element, but pads that axis."""
        last = extent(product.summed[-1:])
        if ix.is_static(last):
            apart = last % depth == 0 or (last > 4 * depth and not product.invariant)
        else:
            apart = not product.invariant
        if product.weight is not None:
            apart = not product.weight.free.isdisjoint(product.summed) or apart
        cut = max(len(product.summed) - 1, 0) if apart else 0
        return _Sum(product.summed[:cut], product.summed[cut:])


def _fitted(tiling: Tiling, product: Product, planner: Planner) -> Tiling:
    """`tiling` with steps that suit the sum, and no more stages than shared memory holds."""
    depth = tiling.depth
    if product.invariant and _adds_steps(product):  # Here the length of a step is part of the order.
        depth = min(row.depth for row in tables_for(dataclasses.replace(product, tables=None)).whole)
    elif len(product.summed) > 1 and ix.is_static(last := product.summed[-1].size) and last % 32 == 0:
        depth = min(depth, int(last) & -int(last))
    depth = covering(depth, extent(_Sum.of(product, depth).inner))
    stage, converted = 0, 0
    for term, width in ((product.left, tiling.rows), (product.right, tiling.columns)):
        stage += width * depth * max(read.dtype.itemsize for read in tm.reads(term))
        if not is_stored(term) or term.dtype != product.operand_dtype or product.tf32:
            converted += 2 * width * depth * product.operand_dtype.itemsize
    room = planner.device.shared_memory - converted - 4096
    return dataclasses.replace(tiling, depth=depth, num_stages=max(1, min(tiling.num_stages, room // stage)))


def _plan_product(
    planner: Planner, product: Product, schedule: Schedule, out: Buffer, result: Term, partials: Buffer | None
) -> None:
    tiling, sizes = _fitted(schedule.tiling, product, planner), product.sizes
    loop = _Sum.of(product, tiling.depth)
    batch, row, column = Axis("batch", sizes.batch), Axis("row", sizes.rows), Axis("column", sizes.columns)
    outer, k = Axis("outer", extent(loop.outer)), Axis("k", extent(loop.inner))
    at = (
        ix.flattened(product.batch, batch)
        | ix.flattened(product.rows, row)
        | ix.flattened(product.columns, column)
    )
    at |= ix.flattened(loop.outer, outer)
    k_down = Axis("k_down", k.size)
    inner_steps = ix.ceildiv(k.size, tiling.depth)
    steps = outer.size * inner_steps
    block = Tile(planner, {row: tiling.rows, column: tiling.columns})
    context: dict[str, Any] = {"splits": None, "run": None, "weight": None}
    if product.weight is not None:
        context["weight"] = block.assign(weight=tm.substitute(product.weight, at))
    if partials is None:
        store = _finish(block, product, out, result, at, (row, column))
    else:
        run = tiles.INVARIANT_RUN // tiling.depth
        if not product.invariant:
            run = ix.ceildiv(steps, partials.shape[0])
        context |= {"splits": partials.shape[0], "run": run}
        element = tm.substitute(partials[(Axis("split", partials.shape[0]), *product.axes)], at)
        store = f"tl.store({_access(block, element, (row, column), 'total')})"
    count = sizes.tiles(tiling.rows, tiling.columns) * (schedule.splits or 1)
    planner.launch(
        TEMPLATES / "einsum_product.py.jinja",
        [schedule.active * count],
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        name="einsum_tiled" if partials is None else "einsum_split",
        formula=_formula(product),
        tiling=tiling,
        aligned=_aligned(product),
        batches=sizes.batch,
        row_tiles=ix.ceildiv(sizes.rows, tiling.rows),
        column_tiles=ix.ceildiv(sizes.columns, tiling.columns),
        interleaved=tiling.band == 0,
        outers=outer.size,
        inner_steps=inner_steps,
        steps=steps,
        static=ix.is_static,
        factor=_factor,
        wide=lambda size: not ix.within(size, 0, 2**31 - 2**16) and ix.is_static(size),
        sizes=sizes,
        left=_operand(
            block,
            "x",
            product,
            product.left,
            at | ix.flattened(loop.inner, k),
            {row: tiling.rows, k: tiling.depth},
        ),
        right=_operand(
            block,
            "y",
            product,
            product.right,
            at | ix.flattened(loop.inner, k_down),
            {k_down: tiling.depth, column: tiling.columns},
        ),
        precision=None if product.operand_dtype != torch.float32 else "tf32" if product.tf32 else "ieee",
        adds_steps=_adds_steps(product),
        store=store,
        **context,
    )


def _factor(size: Expr) -> str:
    """`size` as source that may follow `*`, `//` or `%`."""
    text = printer.expression(size)
    return text if text.isalnum() or text.isidentifier() else f"({text})"


def _operand(
    block: Tile, name: str, product: Product, term: Term, at: dict[Axis, Expr], blocks: dict[Axis, int]
) -> str:
    """Statements that leave a block of an operand in `name`. Its padding is zero."""
    tile, term, dtype = block.sibling(blocks), undetached(tm.substitute(term, at)), product.operand_dtype
    convert = f".to({printer.TRITON_TYPES[dtype]})"
    if term.op == "read":
        other = ", other=0.0" if tile.mask(blocks) else ""
        through = ".to(tl.float16)" if term.dtype.itemsize == 1 and dtype != torch.float16 else ""
        return f"{name} = tl.load({_access(tile, term, blocks)}{other}){through}{convert * (term.dtype != dtype)}"
    value = f"tl.where({mask}, {name}, 0.0)" if (mask := tile.mask(blocks)) else name
    return (
        f"{tile.assign(**{name: term})}\n{name} = tl.broadcast_to({value}, {list(blocks.values())}){convert}"
    )


def _access(tile: Tile, element: Term, axes: Any, value: str | None = None) -> str:
    """The arguments of a load or store that spans `axes`, also those that the address ignores."""
    pointer, mask = tile.pointer(element), tile.mask(axes)
    pointer += "".join(f" + 0 * {axis.name}" for axis in axes if not re.search(rf"\b{axis.name}\b", pointer))
    return ", ".join(filter(None, [pointer, value, mask and f"mask={mask}"]))


def _finish(
    tile: Tile, product: Product, out: Buffer, result: Term, at: dict[Axis, Expr], axes: Sequence[Axis]
) -> str:
    """Statements that take `total` through the pointwise code and store it."""
    total, element = tm.substitute(product.total, at), tm.substitute(out[product.axes], at)
    if result.op == "cast" and result.dtype.is_floating_point:  # The store converts.
        result = result.args[0]
    if result is product.total:
        return f"tl.store({_access(tile, element, axes, 'total')})"
    tile.define(total, "total")
    return (
        f"{tile.assign(result=tm.substitute(result, at))}\ntl.store({_access(tile, element, axes, 'result')})"
    )


def _plan_merge(planner: Planner, product: Product, partials: Buffer, out: Buffer, result: Term) -> None:
    splits, axes = partials.shape[0], [axis for axis in product.axes if isinstance(axis, Axis)]
    # `tl.sum` picks its order by the block's layout, so an invariant merge adds one split at a time.
    height = min(block_for(splits), tiles.MERGE_SPLITS) if ix.is_static(splits) else tiles.MERGE_SPLITS // 2
    height = 1 if product.invariant else height
    width = min(tiles.MERGE_ELEMENTS // height, 512)
    split, element = Axis("split", splits), Axis("element", extent(axes))
    at = ix.flattened(axes, element)
    tile = Tile(planner, {split: height, element: width})
    partial = tm.substitute(partials[(split, *product.axes)], at)
    planner.launch(
        TEMPLATES / "einsum_merge.py.jinja",
        [ix.least(splits, 1) * ix.ceildiv(element.size, width)],
        formula=_formula(product),
        splits=splits,
        aligned=_aligned(product),
        height=height,
        width=width,
        wide=not ix.within(element.size, 0, 2**31 - width),
        load=f"tl.load({_access(tile, partial, (split, element))}"
        + (", other=0.0)" if tile.mask((split, element)) else ")"),
        store=_finish(tile, product, out, result, at, (element,)),
    )


def _formula(product: Product) -> str:
    def indices(axes: Sequence[Expr]) -> str:
        return ", ".join(axis.name for axis in axes if isinstance(axis, Axis))

    shown = " * ".join(f"{read.tensor.name}[{indices(read.indices)}]" for read in tm.reads(*product.factors))
    return (
        f"total[{indices(product.axes)}] = "
        + f"sum over {indices(product.summed)} of " * bool(product.summed)
        + shown
    )


def _aligned(product: Product) -> list[Expr]:
    sizes = shape_of((*product.axes, *product.summed))
    return [size for size in product.aligned if size in sizes]
