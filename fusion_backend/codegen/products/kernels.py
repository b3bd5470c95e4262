"""Turns sums into launches: one tiled kernel, a walking one, or a split one and the merge of its partial sums."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fusion_backend.codegen import decoding, printer
from fusion_backend.codegen.block import SMALLEST_BLOCK, Block
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products import tiles, walking
from fusion_backend.codegen.products.blocks import Matrices, lanes
from fusion_backend.codegen.products.loop import MainLoop, Panel, adds_steps, fitted, mentioned
from fusion_backend.codegen.products.places import place
from fusion_backend.codegen.products.product import Product, Sums, extent
from fusion_backend.codegen.products.results import (
    HoleOverSmallIndex,
    ProductOutput,
    elementwise,
    widest_hole,
)
from fusion_backend.codegen.products.schedule import Schedule, schedules
from fusion_backend.codegen.products.tiles import Tables, Tiling
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import codes, pieces
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr

TEMPLATES = Path(__file__).parent
_LARGEST_STORE = 128 * 128  # elements
_SHORT_STEP = 64  # A tile that was widened takes shorter steps, down to this.


def plan(
    planner: Planner, sums: Sums, outputs: Sequence[ProductOutput], name: str = "einsum", exact: bool = False
) -> None:
    """The kernels' names begin with `name`. If they are `exact`, the holes give the same bits in every tile."""

    def new_tile() -> Tile:
        tile = Tile(planner, {})
        tile.contracts, tile.adds_in_order = not exact, exact
        return tile

    if walking.walks(sums, outputs):
        walking.launch(planner, sums, outputs, new_tile(), name, _formula(sums))
        return
    product = sums.first
    aligned = all(read.tensor in planner.aligned for read in tm.reads(*sums.lefts, *sums.rights))
    if product.decodes:
        aligned = weight_bytes_per_load(product, planner.strides) >= tiles.NARROWEST_PIPELINED_LOAD
    tables = tables_for_sums(sums, outputs, planner.device, aligned)
    found = list(schedules(sums.sizes, tables, planner.device, product.invariant))
    partials = None
    if split := [schedule for schedule in found if schedule.splits is not None]:
        splits = planner.scalar("splits", sum(schedule.active * schedule.splits for schedule in split))
        partials = planner.workspace("partials", (splits, *outputs[0].buffer.shape), torch.float32)
    for schedule in found:
        own = None if schedule.splits is None else partials
        Tiled(planner, sums, schedule, outputs, own, tile=new_tile()).launch(name)
    if partials is not None:
        _plan_merge(new_tile(), product, partials, outputs[0], name)


def weight_bytes_per_load(product: Product, strides: Callable[[Any], Sequence[Expr]]) -> int:
    """How many bytes of a quantised weight one instruction can load."""
    return decoding.bytes_per_load(codes.without_cats(product.left, *product.summed), strides)


def tables_for(product: Product, device: Device, aligned: bool = True) -> Tables:
    return _tables(Sums((product,)), device, aligned)


def tables_for_sums(
    sums: Sums, outputs: Sequence[ProductOutput], device: Device, aligned: bool = True
) -> Tables:
    """Only one product with one result is ever split. Other sums share the registers of one product's tile."""
    tables = _tables(sums, device, aligned)
    if sums.is_one_product and [output.element.indices for output in outputs] == [sums.first.axes]:
        return _deepened(tables, sums.first) if aligned and sums.first.decodes else tables
    whole = (_shared(row, sums, widest_hole(outputs)) for row in tables.whole if len(row.panels) == 1)
    return Tables(tuple(whole), ())


def _tables(sums: Sums, device: Device, aligned: bool) -> Tables:
    """Operands that are not `aligned` cannot have descriptors, without which Hopper's tiles spill registers."""
    if sums.operand_dtype == torch.float32:
        tables = tiles.float32(device)
    elif sums.first.decodes:
        tables = tiles.decoded(device, aligned)
    elif adds_steps(sums):
        tables = tiles.WIDENED
    else:
        is_direct = aligned and not sums.pads_small and all(product.is_direct for product in sums.products)
        tables = tiles.half(device) if is_direct else tiles.HALF
    return device.tile(tiles.WHOLE_TABLE, tables)


def _deepened(tables: Tables, product: Product) -> Tables:
    """Doubles the step where a thread would load a single 16-bit scale, since Triton pipelines no load of two bytes."""
    k, (*others, smallest) = product.summed[-1], tables.whole
    scales = [r for r in tm.reads(product.left) if r.dtype == product.operand_dtype and k in r.free]
    if not scales or product.operand_dtype.itemsize != 2 or k.size % (2 * smallest.depth):
        return tables
    group, threads = pieces.digits(scales, [k])[k][-1].size, 32 * smallest.num_warps
    if smallest.rows * smallest.depth != group * threads or not codes.packing(product.left, k).within:
        return tables
    # One stage less leaves shared memory for four programs on a multiprocessor.
    deep = dataclasses.replace(smallest, depth=2 * smallest.depth, num_stages=smallest.num_stages - 1)
    return dataclasses.replace(tables, whole=(*others, deep))


def _shared(tiling: Tiling, sums: Sums, widest: int) -> Tiling:
    """A tile of one product, cut down for several, and for a hole of `widest` elements to a run."""
    down = block_for(len(sums.lefts)) if len(sums.rights) == 1 else 1
    across = block_for(len(sums.products)) // down
    rows = max(tiling.rows // down, SMALLEST_BLOCK)
    columns = max(tiling.columns // across, SMALLEST_BLOCK, sums.small_block)
    warps, depth = tiling.num_warps, tiling.depth
    if sums.small is not None:
        depth = min(depth, max(depth * tiling.columns // columns, _SHORT_STEP))
        each_row = columns // sums.small_block * max(widest, sums.small_block * len(sums.products))
        room = tiles.HOLE_ELEMENTS // (2 if adds_steps(sums) else 1)
        warps = 8 if rows * each_row > warps * room else warps
        while rows > SMALLEST_BLOCK and rows * each_row > warps * room:
            rows //= 2
    return dataclasses.replace(
        tiling, rows=rows, columns=columns, depth=depth, num_warps=warps, least_rows=tiling.least_rows // down,
        least_columns=tiling.least_columns // across,
    )  # fmt: skip


def _reads_blocks(sums: Sums, outputs: Sequence[ProductOutput]) -> bool:
    """Whether the pointwise code loads more than vectors. Beside a pipeline, shared memory has no room for that."""
    return any(
        not (read.free.isdisjoint(sums.first.rows) or read.free.isdisjoint(sums.first.columns))
        for read in tm.reads(*(output.result for output in outputs))
        if read not in sums.totals
    )


def _stored_width(tiling: Tiling, width: int) -> int:
    """A persistent program stores a large panel in halves, which leaves room for one more stage."""
    return width // 2 if tiling.persistent and tiling.rows * width > _LARGEST_STORE else width


class Tiled:
    """The kernel of one schedule. With `partials` it stores a split's sums there, and otherwise the results."""

    def __init__(
        self, planner: Planner, sums: Sums, schedule: Schedule, outputs: Sequence[ProductOutput],
        partials: Buffer | None = None, tile: Tile | None = None,
    ) -> None:  # fmt: skip
        self.planner, self.sums, self.schedule = planner, sums, schedule
        self.outputs, self.partials = outputs, partials
        product, [output, *others] = sums.first, outputs
        is_one_block = not others and sums.small is None and not sums.vectors
        persistent = schedule.tiling.persistent and is_one_block and not _reads_blocks(sums, outputs)
        tiling, room = (
            dataclasses.replace(schedule.tiling, persistent=persistent),
            planner.device.shared_memory,
        )
        if persistent:  # A tile's stores then overlap the next one's loads, and need memory of their own.
            room -= 2 * tiling.rows * sum({_stored_width(tiling, width) for width in tiling.panels})
        tiling = fitted(tiling, sums, room)
        self.loop = MainLoop(planner, sums, tiling, tile)
        self.target = None
        is_described = tiling.descriptors and not tiling.only_right and is_one_block and partials is None
        if is_described and output.is_aligned and output.buffer.dtype.itemsize == 2:
            self.target = Matrices.of(planner, output.element, product.rows, product.columns)
        persistent &= all((*self.loop.lefts.values(), *self.loop.rights.values(), self.target))
        self.tiling = dataclasses.replace(tiling, persistent=persistent)
        self.splits = 1 if partials is None else partials.shape[0]
        self.split = ix.ZERO if self.splits == 1 else Axis("split", self.splits)
        self.place = place(planner, product, output.element, tiling, self.splits, sums.sizes)
        self.top, self.lines = self._first_row()

    def _first_row(self) -> tuple[Expr, list[str]]:
        """The tile's first row, and the statements that lead to it from the program's number."""
        rows, block, lefts = self.sums.sizes.rows, self.tiling.rows, self.loop.lefts.values()
        top = self.place.row_tile * block
        is_padded = any(lefts) and top != 0 and ix.exact_quotient(rows, block) is None
        # A transposed block must begin at a multiple of 16 bytes.
        is_transposed = any(own and own.transposed for own in (*lefts, self.target))
        if not is_padded or self.outputs[0].in_place or is_transposed:
            return top, self.place.lines
        return ix.size_symbol("first_row"), [
            *self.place.lines,
            "# TMA pads slowly, so the last tile repeats some rows of the one before it.",
            f"first_row = {printer.expression(ix.least(top, ix.greatest(0, rows - block)))}",
        ]

    def launch(self, name: str = "einsum") -> None:
        tiling, schedule = self.tiling, self.schedule
        code = self.loop.code(self.top, self.place.column_tile * tiling.columns)
        run = ix.ceildiv(code.steps, self.splits)
        run = tiles.INVARIANT_RUN // tiling.depth if self.sums.first.invariant else run
        indices: dict[Axis, str] = {self.loop.row: code.indices[self.loop.row]}
        stores: list[str] = []
        if self.sums.small is None:
            for panel in code.panels:
                parts, lines = self._store_panel(panel)
                indices, stores = indices | {panel.column: code.indices[panel.column]} | parts, stores + lines
        else:
            hole = HoleOverSmallIndex(self.loop, self.outputs, self.top, self.place.column_tile)
            stores = hole.for_columns() + hole.for_rows() + hole.after_sums()
        count = self.place.tiles * (schedule.splits or 1)
        programs = self.place.programs if tiling.persistent else None
        self.planner.launch(
            TEMPLATES / "tiled.py.jinja",
            [schedule.active * (count if programs is None else ix.least(count, programs))],
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            descriptors=self.loop.descriptors,
            name=f"{name}_tiled" if self.partials is None else f"{name}_split",
            formula=_formula(self.sums),
            tiles=count,
            whole=self.partials is None,
            programs=programs,
            run=None if self.splits == 1 else run,
            first=self.split * run,
            before=self.lines + code.needs,
            code=code,
            after=[line for line in mentioned(indices, stores) if line not in code.needs] + stores,
        )

    def _store_panel(self, panel: Panel) -> tuple[dict[Axis, str], list[str]]:
        """The definitions of any further indices, and the statements that store a panel."""
        half = _stored_width(self.tiling, panel.width)
        if half == panel.width:
            return {}, [self._store(panel)]
        indices, code = {}, []
        for total in (product.name + panel.suffix for product in self.sums.products):
            halves = f"{total}.reshape({self.tiling.rows}, 2, {half}).permute(0, 2, 1).split()"
            code.append(f"{total}_left, {total}_right = {halves}")
        for side, first in (("left", panel.start), ("right", panel.start + half)):
            part = Axis(f"{panel.column}_{side}", panel.column.size)
            indices[part] = lanes(part, first, half)
            code.append(self._store(Panel(f"{panel.suffix}_{side}", part, first, half)))
        return indices, code

    def _store(self, panel: Panel) -> str:
        product, loop, size = self.sums.first, self.loop, (self.tiling.rows, panel.width)
        block = Block(loop.tile, {loop.row: size[0], panel.column: size[1]}, loop.ragged(panel.column))
        at = loop.at | self.sums.at_column(panel.column)
        totals = {total: total.tensor.name + panel.suffix for total in self.sums.totals}
        if self.partials is not None:
            element = self.partials[(self.split, *product.axes)]
            return block.store(tm.substitute(element, at), totals[product.total])
        code, values = elementwise(block, self.outputs, totals, at)
        if self.target is None:
            elements = (tm.substitute(output.element, at) for output in self.outputs)
            return code + "\n".join(map(block.store, elements, values))
        name = loop.described(self.target, size)
        return code + self.target.store(name, size, (self.top, panel.start), at, values[0])


def _plan_merge(kernel: Tile, product: Product, partials: Buffer, output: ProductOutput, name: str) -> None:
    splits, axes = partials.shape[0], [axis for axis in product.axes if isinstance(axis, Axis)]
    # `tl.sum` picks its order by the block's layout, so an invariant merge adds one split at a time.
    height = min(block_for(splits), tiles.MERGE_SPLITS) if ix.is_static(splits) else tiles.MERGE_SPLITS // 2
    height = 1 if product.invariant else height
    width = min(tiles.MERGE_ELEMENTS // height, 512)
    split, element = Axis("split", splits), Axis("element", extent(axes))
    at = ix.flattened(axes, element)
    sums, merged = Block(kernel, {split: height, element: width}), Block(kernel, {element: width})
    code, [value] = elementwise(merged, [output], {product.total: "total"}, at)
    kernel.planner.launch(
        TEMPLATES / "merge.py.jinja",
        [ix.least(splits, 1) * ix.ceildiv(element.size, width)],
        name=f"{name}_merge",
        formula=_formula(Sums((product,))),
        splits=splits,
        height=height,
        width=width,
        wide=not ix.within(element.size, 0, 2**31 - width),
        load=sums.load(tm.substitute(partials[(split, *product.axes)], at)),
        store=code + merged.store(tm.substitute(output.element, at), value),
    )


def _formula(sums: Sums) -> str:
    first = sums.first

    def indices(axes: Sequence[Expr]) -> str:
        return ", ".join(printer.expression(axis) for axis in axes if axis != 0)

    def shown(total: tm.Term, factors: Sequence[tm.Term], decodes: bool = False) -> str:
        reads = [
            r for factor in factors[decodes:] for r in tm.reads(factor) if not any(map(ix.is_fresh, r.free))
        ]
        parts = [f"decoded[{indices((*first.batch, *first.rows, *first.summed))}]"] * decodes
        parts += [f"{read.tensor.name}[{indices(read.indices)}]" for read in reads]
        over = f"sum over {indices(first.summed)} of " * bool(first.summed)
        return f"{total.tensor.name}[{indices(total.indices)}] = {over}{' * '.join(parts)}"

    products = (shown(own.total, own.factors, own.decodes) for own in sums.products)
    return "; ".join([*products, *(shown(own.total, own.factors) for own in sums.vectors)])
