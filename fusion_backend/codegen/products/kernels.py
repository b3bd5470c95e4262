"""Turns a product into launches: one tiled kernel, or a split one and the merge of its partial sums."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusion_backend.codegen import decoding, printer
from fusion_backend.codegen.block import Block
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.plan import Buffer, Descriptor, Planner
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.blocks import Matrices, decoded, lanes, loaded
from fusion_backend.codegen.products.places import TilePosition, place
from fusion_backend.codegen.products.product import (
    Product,
    extent,
    is_stored,
    shape_of,
    undetached,
)
from fusion_backend.codegen.products.schedule import Schedule, covering, schedules
from fusion_backend.codegen.products.tiles import Tables, Tiling
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

TEMPLATES = Path(__file__).parent
_RESERVED = 2048  # bytes of shared memory for barriers and alignment
_LARGEST_STORE = 128 * 128  # elements


@dataclass(frozen=True)
class Output:
    element: Term  # of the output, at the product's axes
    result: Term  # its value, in terms of the product's total, which here is the bare sum
    is_aligned: bool  # whether its contiguous runs all begin and end at multiples of 16 bytes
    in_place: bool  # then the result may read it

    @property
    def buffer(self) -> Buffer:
        return self.element.tensor


def plan(planner: Planner, product: Product, output: Output) -> None:
    aligned = all(read.tensor in planner.aligned for read in tm.reads(product.left, product.right))
    if product.decodes:
        aligned = weight_bytes_per_load(product, planner.strides) >= tiles.NARROWEST_PIPELINED_LOAD
    tables = tables_for(product, planner.device, aligned)
    found = list(schedules(product.sizes, tables, planner.device, product.invariant))
    partials = None
    if split := [schedule for schedule in found if schedule.splits is not None]:
        splits = planner.scalar("splits", sum(schedule.active * schedule.splits for schedule in split))
        partials = planner.workspace("partials", (splits, *output.buffer.shape), torch.float32)
    for schedule in found:
        Tiled(planner, product, schedule, output, None if schedule.splits is None else partials).launch()
    if partials is not None:
        _plan_merge(planner, product, partials, output)


def weight_bytes_per_load(product: Product, strides: Callable[[Any], Sequence[Expr]]) -> int:
    """How many bytes of a quantised weight one instruction can load."""
    return decoding.bytes_per_load(codes.without_cats(product.left, *product.summed), strides)


def tables_for(product: Product, device: Device, aligned: bool = True) -> Tables:
    return device.tile(tiles.WHOLE_TABLE, _own_tables(product, device, aligned))


def _own_tables(product: Product, device: Device, aligned: bool = True) -> Tables:
    """Operands that are not `aligned` cannot have descriptors, without which Hopper's tiles spill registers."""
    if product.operand_dtype == torch.float32:
        return tiles.float32(device)
    if product.decodes:
        return tiles.decoded(device, aligned)
    if _adds_steps(product):
        return tiles.WIDENED
    return tiles.half(device) if product.is_direct and aligned else tiles.HALF


def _precision(product: Product) -> str:
    """Of the operands, as the tensor cores take them. Those in "float32" are cut into pieces."""
    if product.operand_dtype != torch.float32:
        return "half"
    return "tf32" if product.tf32 else "float32"


def _adds_steps(product: Product) -> bool:
    """Whether each step's product is added in float32. The tensor cores' accumulator truncates."""
    return product.dtype == torch.float32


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
        cut = max(len(product.summed) - 1, 0) if apart else 0
        return _Sum(product.summed[:cut], product.summed[cut:])


def _fitted(tiling: Tiling, product: Product, planner: Planner) -> Tiling:
    """`tiling` with steps that suit the sum, and no more stages than shared memory holds."""
    is_wide = product.operand_dtype == torch.float32  # Then it is rounded to TF32, or cut into pieces.
    staged = converted = 0  # bytes per unit of depth
    for term, width in ((product.left, tiling.rows), (product.right, tiling.columns)):
        is_packed = product.decodes and term is product.left
        staged += width * (1 if is_packed else max(read.dtype.itemsize for read in tm.reads(term)))
        if not is_stored(term) or term.dtype != product.operand_dtype or is_wide:
            converted += 2 * width * product.operand_dtype.itemsize
    room = planner.device.shared_memory - _RESERVED
    if tiling.persistent:  # A tile's stores then overlap the next one's loads, and need memory of their own.
        room -= 2 * tiling.rows * sum({_stored_width(tiling, width) for width in tiling.panels})

    def stages(depth: int) -> int:
        return (room - converted * depth) // (staged * depth)

    depth = tiling.depth
    if product.invariant and _adds_steps(product):  # Here the length of a step is part of the order.
        depth = tiles.INVARIANT_STEP[product.operand_dtype.itemsize]
    else:
        must_divide = len(product.summed) > 1 or product.decodes
        if must_divide and ix.is_static(last := product.summed[-1].size) and last % 32 == 0:
            depth = min(depth, int(last) & -int(last))
        while depth > 32 and stages(depth) < min(3, tiling.num_stages):
            depth //= 2
    depth = covering(depth, extent(_Sum.of(product, depth).inner))
    return dataclasses.replace(tiling, depth=depth, num_stages=max(1, min(tiling.num_stages, stages(depth))))


def _reads_blocks(product: Product, result: Term) -> bool:
    """Whether the pointwise code loads more than vectors. Beside a pipeline, shared memory has no room for that."""
    return any(
        not (read.free.isdisjoint(product.rows) or read.free.isdisjoint(product.columns))
        for read in tm.reads(result)
        if read is not product.total
    )


def _stored_width(tiling: Tiling, width: int) -> int:
    """A persistent program stores a large panel in halves, which leaves room for one more stage."""
    return width // 2 if tiling.persistent and tiling.rows * width > _LARGEST_STORE else width


class Tiled:
    """The kernel of one schedule. With `partials` it stores a split's sums there, and otherwise the result."""

    def __init__(
        self, planner: Planner, product: Product, schedule: Schedule, output: Output,
        partials: Buffer | None = None, position: TilePosition | None = None,
    ) -> None:  # fmt: skip
        self.planner, self.product, self.schedule = planner, product, schedule
        self.output, self.partials = output, partials
        persistent = schedule.tiling.persistent and not _reads_blocks(product, output.result)
        tiling = _fitted(dataclasses.replace(schedule.tiling, persistent=persistent), product, planner)
        self.loop = _Sum.of(product, tiling.depth)
        self.left = self.right = self.target = None
        if tiling.descriptors:
            self.right = self._stored(product.right, self.loop.inner, product.columns)
        if tiling.descriptors and not tiling.only_right:
            self.left = self._stored(product.left, product.rows, self.loop.inner)
            if partials is None and output.is_aligned and output.buffer.dtype.itemsize == 2:
                self.target = Matrices.of(planner, output.element, product.rows, product.columns)
        persistent &= all((self.left, self.right, self.target))
        self.tiling = dataclasses.replace(tiling, persistent=persistent)
        self.splits = 1 if partials is None else partials.shape[0]
        self.split = ix.ZERO if self.splits == 1 else Axis("split", self.splits)
        self.place = position or place(planner, product, output.buffer, tiling, self.splits)
        self.top, self.lines = self._first_row()
        self.row = Axis("row", product.sizes.rows)
        self.outer = Axis("outer", extent(self.loop.outer))
        self.at = (
            ix.flattened(product.batch, Axis("batch", product.sizes.batch))
            | ix.flattened(product.rows, self.row)
            | ix.flattened(self.loop.outer, self.outer)
        )
        self.tile = Tile(planner, {})
        self.descriptors: dict[str, Descriptor] = {}

    def _first_row(self) -> tuple[Expr, list[str]]:
        """The tile's first row, and the statements that lead to it from the program's number."""
        rows, block = self.product.sizes.rows, self.tiling.rows
        top = self.place.row_tile * block
        is_padded = self.left is not None and top != 0 and ix.exact_quotient(rows, block) is None
        # A transposed block must begin at a multiple of 16 bytes.
        if not is_padded or self.output.in_place or any(m and m.transposed for m in (self.left, self.target)):
            return top, self.place.lines
        return ix.size_symbol("first_row"), [
            *self.place.lines,
            "# TMA pads slowly, so the last tile repeats some rows of the one before it.",
            f"first_row = {printer.expression(ix.least(top, ix.greatest(0, rows - block)))}",
        ]

    def _stored(self, term: Term, down: Sequence[Axis], across: Sequence[Axis]) -> Matrices | None:
        term = undetached(term)
        if term.op != "read" or term.dtype != self.product.operand_dtype:
            return None
        return Matrices.of(self.planner, term, down, across) if term.tensor in self.planner.aligned else None

    def launch(self) -> None:
        product, tiling, schedule = self.product, self.tiling, self.schedule
        k, k_down = (Axis(name, extent(self.loop.inner)) for name in ("k", "k_down"))
        inner_steps = ix.ceildiv(k.size, tiling.depth)
        step = Axis("step", self.outer.size * inner_steps)
        outer, inner = ix.unflatten(step, [self.outer.size, inner_steps])
        depth = inner * tiling.depth
        run = tiles.INVARIANT_RUN // tiling.depth if product.invariant else ix.ceildiv(step.size, self.splits)
        x = Block(self.tile, {self.row: tiling.rows, k: tiling.depth})
        at = self.at | ix.flattened(self.loop.inner, k)
        if product.decodes:
            left = decoded(x, "x", product, tm.substitute(product.left, at), depth, k_down)
        else:
            left = self._operand("x", x, (self.top, depth), at)
        indices = {self.row: lanes(self.row, self.top, tiling.rows, down=True)}
        panels: list[dict[str, object]] = []
        stores: list[str] = []
        for suffix, offset, width in zip(("", "2"), (0, tiling.panels[0]), tiling.panels, strict=False):
            column, total = Axis(f"column{suffix}", product.sizes.columns), f"total{suffix}"
            start = self.place.column_tile * tiling.columns + offset
            here = self.at | ix.flattened(product.columns, column)
            indices[column] = lanes(column, start, width)
            y = Block(self.tile, {k_down: tiling.depth, column: width}, self._ragged(column))
            right = self._operand("y", y, (depth, start), here | ix.flattened(self.loop.inner, k_down))
            panels.append({"total": total, "width": width, "right": right})
            parts, code = self._store_panel(total, column, start, width)
            indices, stores = indices | parts, stores + code
        summing = [left, *(str(panel["right"]) for panel in panels)]
        stepping = {
            self.outer: f"outer = {printer.expression(outer)}",
            k: lanes(k, depth, tiling.depth),
            k_down: lanes(k_down, depth, tiling.depth, down=True),
        }
        before = _mentioned(indices, summing)
        count = self.place.tiles * (schedule.splits or 1)
        programs = self.place.programs if tiling.persistent else None
        self.planner.launch(
            TEMPLATES / "einsum_product.py.jinja",
            [schedule.active * (count if programs is None else ix.least(count, programs))],
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            descriptors=self.descriptors,
            name="einsum_tiled" if self.partials is None else "einsum_split",
            formula=_formula(product),
            aligned=_aligned(product),
            tiles=count,
            whole=self.partials is None,
            programs=programs,
            rows=tiling.rows,
            steps=step.size,
            run=None if self.splits == 1 else run,
            first=self.split * run,
            before=self.lines + before,
            inside=_mentioned(stepping, summing),
            left=left,
            panels=panels,
            after=[line for line in _mentioned(indices, stores) if line not in before] + stores,
            precision=_precision(product),
            adds_steps=_adds_steps(product),
        )

    def _ragged(self, column: Axis) -> list[Axis]:
        return [column] if ix.exact_quotient(column.size, self.tiling.columns) is None else []

    def _block(self, column: Axis, width: int) -> Block:
        return Block(self.tile, {self.row: self.tiling.rows, column: width}, self._ragged(column))

    def _described(self, matrices: Matrices, size: Sequence[int]) -> str:
        """The name of the kernel's descriptor for such blocks."""
        descriptor = matrices.descriptor(size)
        name = f"{descriptor.buffer.name}_blocks"
        while self.descriptors.setdefault(name, descriptor) != descriptor:
            name += "2"
        return name

    def _operand(self, name: str, block: Block, corner: Sequence[Expr], at: dict[Axis, Expr]) -> str:
        """Statements that leave a block of an operand in `name`. Its padding is zero."""
        term, matrices = (self.product.left, self.left) if name == "x" else (self.product.right, self.right)
        if matrices is None:
            return loaded(block, name, self.product, tm.substitute(term, at))
        size = list(block.blocks.values())
        return f"{name} = {matrices.load(self._described(matrices, size), size, corner, at)}"

    def _store_panel(
        self, total: str, column: Axis, start: Expr, width: int
    ) -> tuple[dict[Axis, str], list[str]]:
        """The definitions of any further indices, and the statements that store a panel."""
        half = _stored_width(self.tiling, width)
        if half == width:
            return {}, [self._store(total, column, start, width)]
        halves = f"{total}.reshape({self.tiling.rows}, 2, {half}).permute(0, 2, 1).split()"
        indices, code = {}, [f"{total}_left, {total}_right = {halves}"]
        for side, first in (("left", start), ("right", start + half)):
            part = Axis(f"{column}_{side}", column.size)
            indices[part] = lanes(part, first, half)
            code.append(self._store(f"{total}_{side}", part, first, half))
        return indices, code

    def _store(self, total: str, column: Axis, start: Expr, width: int) -> str:
        product, block = self.product, self._block(column, width)
        at = self.at | ix.flattened(product.columns, column)
        if self.partials is not None:
            return block.store(tm.substitute(self.partials[(self.split, *product.axes)], at), total)
        code, value = _finished(block, product, self.output.result, at, total)
        if self.target is None:
            return code + block.store(tm.substitute(self.output.element, at), value)
        size = (self.tiling.rows, width)
        return code + self.target.store(
            self._described(self.target, size), size, (self.top, start), at, value
        )


def _mentioned(definitions: Mapping[Axis, str], code: Sequence[str]) -> list[str]:
    """The definitions of the variables that `code` uses."""
    words = set(re.findall(r"\w+", " ".join(code)))
    return [line for axis, line in definitions.items() if axis.name in words]


def _finished(
    block: Block, product: Product, result: Term, at: dict[Axis, Expr], total: str
) -> tuple[str, str]:
    """Lines that take the variable `total` through the pointwise code, and the variable to store."""
    if result.op == "cast" and result.dtype.is_floating_point:  # The store converts.
        result = result.args[0]
    if result is product.total:
        return "", total
    block.tile.define(tm.substitute(product.total, at), total)
    return block.tile.assign(result=tm.substitute(result, at)) + "\n", "result"


def _plan_merge(planner: Planner, product: Product, partials: Buffer, output: Output) -> None:
    splits, axes = partials.shape[0], [axis for axis in product.axes if isinstance(axis, Axis)]
    # `tl.sum` picks its order by the block's layout, so an invariant merge adds one split at a time.
    height = min(block_for(splits), tiles.MERGE_SPLITS) if ix.is_static(splits) else tiles.MERGE_SPLITS // 2
    height = 1 if product.invariant else height
    width = min(tiles.MERGE_ELEMENTS // height, 512)
    split, element = Axis("split", splits), Axis("element", extent(axes))
    at = ix.flattened(axes, element)
    kernel = Tile(planner, {})
    sums, merged = Block(kernel, {split: height, element: width}), Block(kernel, {element: width})
    code, value = _finished(merged, product, output.result, at, "total")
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
        store=code + merged.store(tm.substitute(output.element, at), value),
    )


def _formula(product: Product) -> str:
    def indices(axes: Sequence[Expr]) -> str:
        return ", ".join(printer.expression(axis) for axis in axes if axis != 0)

    reads = tm.reads(*product.factors[product.decodes :])
    shown = f"decoded[{indices((*product.batch, *product.rows, *product.summed))}] * " * product.decodes
    shown += " * ".join(f"{read.tensor.name}[{indices(read.indices)}]" for read in reads)
    return (
        f"total[{indices(product.axes)}] = "
        + f"sum over {indices(product.summed)} of " * bool(product.summed)
        + shown
    )


def _aligned(product: Product) -> list[Expr]:
    sizes = shape_of((*product.axes, *product.summed))
    return [size for size in product.aligned if size in sizes]
