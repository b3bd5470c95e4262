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
from fusion_backend.lowerings.einsum.product import (
    LONGEST_AXIS,
    Product,
    extent,
    is_stored,
    shape_of,
    undetached,
)
from fusion_backend.lowerings.einsum.schedule import Schedule, Sizes, covering, schedules
from fusion_backend.lowerings.einsum.tiles import Tables, Tiling

TEMPLATES = Path(__file__).parent
_RESERVED = 2048  # bytes of shared memory for barriers and alignment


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
    rounds = product.tf32 and product.operand_dtype == torch.float32
    loaded = converted = 0  # bytes per unit of depth
    for term, width in ((product.left, tiling.rows), (product.right, tiling.columns)):
        loaded += width * max(read.dtype.itemsize for read in tm.reads(term))
        if not is_stored(term) or term.dtype != product.operand_dtype or rounds:
            converted += 2 * width * product.operand_dtype.itemsize

    def stages(depth: int) -> int:
        return (planner.device.shared_memory - _RESERVED - converted * depth) // (loaded * depth)

    depth = tiling.depth
    if product.invariant and _adds_steps(product):  # Here the length of a step is part of the order.
        depth = min(row.depth for row in tables_for(dataclasses.replace(product, tables=None)).whole)
    else:
        if len(product.summed) > 1 and ix.is_static(last := product.summed[-1].size) and last % 32 == 0:
            depth = min(depth, int(last) & -int(last))
        while depth > 32 and stages(depth) < min(3, tiling.num_stages):
            depth //= 2
    depth = covering(depth, extent(_Sum.of(product, depth).inner))
    return dataclasses.replace(tiling, depth=depth, num_stages=max(1, min(tiling.num_stages, stages(depth))))


def _plan_product(
    planner: Planner, product: Product, schedule: Schedule, out: Buffer, result: Term, partials: Buffer | None
) -> None:
    tiling, sizes = _fitted(schedule.tiling, product, planner), product.sizes
    loop = _Sum.of(product, tiling.depth)
    batch, row, k = Axis("batch", sizes.batch), Axis("row", sizes.rows), Axis("k", extent(loop.inner))
    outer, k_down = Axis("outer", extent(loop.outer)), Axis("k_down", k.size)
    splits = 1 if partials is None else partials.shape[0]
    split = ix.ZERO if splits == 1 else Axis("split", splits)
    at = (
        ix.flattened(product.batch, batch) | ix.flattened(product.rows, row) | ix.flattened(loop.outer, outer)
    )
    inner_steps = ix.ceildiv(k.size, tiling.depth)
    step = Axis("step", outer.size * inner_steps)
    outer_at, inner_at = ix.unflatten(step, [outer.size, inner_steps])
    run = tiles.INVARIANT_RUN // tiling.depth if product.invariant else ix.ceildiv(step.size, splits)
    places, band, row_tile, column_tile = _places(sizes, tiling, splits)
    left = Tile(planner, {row: tiling.rows, k: tiling.depth})

    def panel(suffix: str, offset: int, width: int) -> dict[str, Any]:
        column, total = Axis(f"column{suffix}", sizes.columns), f"total{suffix}"
        here = at | ix.flattened(product.columns, column)
        ragged = [column] if ix.exact_quotient(column.size, tiling.columns) is None else []
        right = _Block(left, {k_down: tiling.depth, column: width}, ragged)
        block = _Block(left, {row: tiling.rows, column: width}, ragged)
        if partials is None:
            store = _finish(block, product, out, result, here, total)
        else:
            store = block.store(tm.substitute(partials[(split, *product.axes)], here), total)
        return {
            "column": column.name,
            "total": total,
            "width": width,
            "start": _start(column_tile * tiling.columns + offset, column),
            "right": _operand(right, "y", product, product.right, here | ix.flattened(loop.inner, k_down)),
            "weight": product.weight and block.tile.assign(weight=tm.substitute(product.weight, here)),
            "store": store,
        }

    main = 1 << (tiling.columns.bit_length() - 1)
    x = _Block(left, {row: tiling.rows, k: tiling.depth})
    planner.launch(
        TEMPLATES / "einsum_product.py.jinja",
        [schedule.active * sizes.tiles(tiling.rows, tiling.columns) * (schedule.splits or 1)],
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        name="einsum_tiled" if partials is None else "einsum_split",
        formula=_formula(product),
        aligned=_aligned(product),
        places=places,
        band=band,
        rows={"start": _start(row_tile * tiling.rows, row), "block": tiling.rows},
        depth={"start": _start(inner_at * tiling.depth, k), "block": tiling.depth},
        outer=outer_at if loop.outer else None,
        steps=step.size,
        run=None if splits == 1 else run,
        first=split * run,
        left=_operand(x, "x", product, product.left, at | ix.flattened(loop.inner, k)),
        panels=[panel("", 0, main)]
        + ([panel("2", main, tiling.columns - main)] if tiling.columns > main else []),
        precision=None if product.operand_dtype != torch.float32 else "tf32" if product.tf32 else "ieee",
        adds_steps=_adds_steps(product),
    )


def _places(sizes: Sizes, tiling: Tiling, splits: Expr) -> tuple[list[tuple[str, Expr]], Any, Expr, Expr]:
    """A program's variables in terms of its number, its band if any, and its tile's row and column."""
    rows, columns = ix.ceildiv(sizes.rows, tiling.rows), ix.ceildiv(sizes.columns, tiling.columns)
    banded = columns != 1 and not (ix.is_static(rows) and rows <= tiles.BAND)
    counts = {"split": splits, "batch": sizes.batch}
    counts |= {"tile": rows * columns} if banded else {"column_tile": columns, "row_tile": rows}
    places: list[tuple[str, Expr]] = []
    position = ix.size_symbol("program")
    names = [name for name, count in counts.items() if count != 1]
    for at, name in enumerate(names):
        inner = ix.numel(counts[later] for later in names[at + 1 :])
        value = position if inner == 1 else ix.Quotient(position, inner)
        places.append((name, ix.Remainder(value, counts[name]) if at else value))
    row_tile, column_tile = (
        ix.size_symbol(name) if banded or name in names else ix.ZERO for name in ("row_tile", "column_tile")
    )
    if not banded:
        return places, None, row_tile, column_tile
    tile, span = ix.size_symbol("tile"), tiles.BAND * columns
    places += [("top", ix.Quotient(tile, span) * tiles.BAND), ("place", ix.Remainder(tile, span))]
    return places, {"row_tiles": rows, "height": tiles.BAND}, row_tile, column_tile


def _start(position: Expr, axis: Axis) -> str:
    """Source for a block's first index, to be followed by its lanes. In 64 bits if the axis needs them."""
    wide = ix.is_static(axis.size) and axis.size >= LONGEST_AXIS
    text = printer.expression(position, lambda s: f"tl.cast({s}, tl.int64)" if wide else str(s))
    return "" if position == 0 else f"{text} + "


class _Block:
    """Loads and stores that span all of a tile's axes, also those that an address ignores."""

    def __init__(self, beside: Tile, blocks: dict[Axis, int], ragged: Sequence[Axis] = ()) -> None:
        self.tile, self.blocks = beside.sibling(blocks), blocks
        self.tile.ragged.update(ragged)
        self.mask = self.tile.mask(blocks)

    def _pointer(self, element: Term) -> str:
        pointer = self.tile.pointer(element)
        return pointer + "".join(f" + 0 * {a}" for a in self.blocks if not re.search(rf"\b{a}\b", pointer))

    def load(self, element: Term) -> str:
        return f"tl.load({self._pointer(element)}" + (f", mask={self.mask}, other=0.0)" if self.mask else ")")

    def store(self, element: Term, value: str) -> str:
        return f"tl.store({self._pointer(element)}, {value}" + (f", mask={self.mask})" if self.mask else ")")


def _operand(block: _Block, name: str, product: Product, term: Term, at: dict[Axis, Expr]) -> str:
    """Statements that leave a block of an operand in `name`. Its padding is zero."""
    term, dtype = undetached(tm.substitute(term, at)), product.operand_dtype
    convert = f".to({printer.TRITON_TYPES[dtype]})"
    if term.op == "read":
        through = ".to(tl.float16)" * (term.dtype.itemsize == 1 and dtype != torch.float16)
        code = f"{name} = {block.load(term)}{through}{convert * (term.dtype != dtype)}"
    else:
        value = f"tl.where({block.mask}, {name}, 0.0)" if block.mask else name
        code = block.tile.assign(**{name: term})
        code += f"\n{name} = tl.broadcast_to({value}, {list(block.blocks.values())}){convert}"
    if product.tf32 and dtype == torch.float32:
        rounded = f"(({name}.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)"
        code += "\n# The tensor cores would truncate to TF32. Round to nearest, as cuBLAS does."
        code += f"\n{name} = tl.where({name} == {name}, {rounded}, {name})"
    return code


def _finish(
    block: _Block, product: Product, out: Buffer, result: Term, at: dict[Axis, Expr], total: str
) -> str:
    """Statements that take the variable `total` through the pointwise code and store it."""
    element = tm.substitute(out[product.axes], at)
    if result.op == "cast" and result.dtype.is_floating_point:  # The store converts.
        result = result.args[0]
    if result is product.total:
        return block.store(element, total)
    block.tile.define(tm.substitute(product.total, at), total)
    return f"{block.tile.assign(result=tm.substitute(result, at))}\n{block.store(element, 'result')}"


def _plan_merge(planner: Planner, product: Product, partials: Buffer, out: Buffer, result: Term) -> None:
    splits, axes = partials.shape[0], [axis for axis in product.axes if isinstance(axis, Axis)]
    # `tl.sum` picks its order by the block's layout, so an invariant merge adds one split at a time.
    height = min(block_for(splits), tiles.MERGE_SPLITS) if ix.is_static(splits) else tiles.MERGE_SPLITS // 2
    height = 1 if product.invariant else height
    width = min(tiles.MERGE_ELEMENTS // height, 512)
    split, element = Axis("split", splits), Axis("element", extent(axes))
    at = ix.flattened(axes, element)
    kernel = Tile(planner, {})
    sums, merged = _Block(kernel, {split: height, element: width}), _Block(kernel, {element: width})
    planner.launch(
        TEMPLATES / "einsum_merge.py.jinja",
        [ix.least(splits, 1) * ix.ceildiv(element.size, width)],
        formula=_formula(product),
        splits=splits,
        aligned=_aligned(product),
        height=height,
        width=width,
        wide=not ix.within(element.size, 0, 2**31 - width),
        load=sums.load(tm.substitute(partials[(split, *product.axes)], at)),
        store=_finish(merged, product, out, result, at, "total"),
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
