"""The one main loop: it walks along the summed axes, and leaves a tile of each sum in an accumulator.

A kernel finds its tile, renders `main_loop.jinja` with a `LoopCode`, and does what it likes with the accumulators.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import naming, printer
from fusion_backend.codegen.block import Block
from fusion_backend.codegen.plan import Buffer, Descriptor, Planner
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.blocks import Matrices, decoded, lanes, loaded
from fusion_backend.codegen.products.norms import Norms
from fusion_backend.codegen.products.product import (
    Product,
    Sums,
    VectorSum,
    extent,
    holds,
    is_stored,
    shape_of,
    undetached,
)
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

_RESERVED = 2048  # bytes of shared memory for barriers and alignment
_PER_THREAD = 8  # elements of a 16-bit operand that one load brings


@dataclass(frozen=True)
class Panel:
    """Some of a tile's columns, a power of two of them. Its accumulators' names end in `suffix`."""

    suffix: str
    column: Axis
    start: Expr
    width: int


@dataclass(frozen=True)
class Dot:
    loads: list[str]  # statements for those of `x` and `y` that no earlier dot has loaded
    x: str
    y: str
    total: str


@dataclass(frozen=True)
class LoopCode:
    """What `main_loop.jinja` takes, and what the kernel must put before it."""

    indices: dict[Axis, str]  # the definitions of the tile's rows and columns
    needs: list[str]  # those of the definitions that the loop and `held` use
    held: list[str]  # statements that load the operands which a program loads only once
    norms: list[str]  # statements that take the sums inside the other operands
    panels: list[Panel]
    accumulators: dict[str, list[int]]  # their shapes
    steps: Expr
    stepping: list[str]
    dots: list[Dot]
    vectors: list[str]
    precision: str  # of the operands, as the tensor cores take them. Those in "float32" are cut into pieces.
    adds_steps: bool


def adds_steps(sums: Sums) -> bool:
    """Whether each step's product is added in float32, and not in the tensor cores' accumulator, which truncates."""
    return sums.first.dtype == torch.float32 or bool(sums.vectors)


def numbered(stem: str, number: int) -> str:
    """`x`, `x_b`, `x_c` and so on. A hole's variables end in digits."""
    return f"{stem}_{string.ascii_lowercase[number]}" if number else stem


def mentioned(definitions: Mapping[Axis, str], code: Sequence[str]) -> list[str]:
    """The definitions of the variables that `code` uses."""
    words = set(re.findall(r"\w+", " ".join(code)))
    return [line for axis, line in definitions.items() if axis.name in words]


@dataclass(frozen=True)
class _Steps:
    """The summed axes. Each step takes a block of `inner`, at one point of `outer`."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]

    @staticmethod
    def of(product: Product, depth: int) -> _Steps:
        """Stepping along the last axis alone saves a division per element, but pads that axis."""
        last = extent(product.summed[-1:])
        if ix.is_static(last):
            apart = last % depth == 0 or (last > 4 * depth and not product.invariant)
        else:
            apart = not product.invariant
        cut = max(len(product.summed) - 1, 0) if apart else 0
        return _Steps(product.summed[:cut], product.summed[cut:])


def fitted(tiling: Tiling, sums: Sums, shared_memory: int, walks: bool = False) -> Tiling:
    """`tiling` with steps that suit the sum, and no more stages than shared memory holds.

    A program that `walks` along the rows loads its right operands only once, if one step takes the whole sum.
    """
    product, dtype = sums.first, sums.operand_dtype
    is_wide = dtype == torch.float32  # Then it is rounded to TF32, or cut into pieces.
    staged, converted = [0, 0], 0  # bytes per unit of depth
    for side, (terms, width) in enumerate(((sums.lefts, tiling.rows), (sums.rights, tiling.columns))):
        for term in terms:
            is_packed = product.decodes and side == 0
            staged[side] += width * (1 if is_packed else max(read.dtype.itemsize for read in tm.reads(term)))
            if not is_stored(term) or term.dtype != dtype or is_wide:
                converted += 2 * width * dtype.itemsize
    for vector in sums.vectors:
        others = tm.reads(*(f for f in vector.factors if not _is_loaded(f, sums, vector.of_rows)))
        staged[0] += (tiling.rows if vector.of_rows else tiling.columns) * sum(
            r.dtype.itemsize for r in others
        )

    def stages(depth: int) -> int:
        held = staged[1] if walks and ix.ceildiv(product.sizes.depth, depth) == 1 else 0
        return (shared_memory - _RESERVED - (converted + held) * depth) // ((sum(staged) - held) * depth)

    depth = tiling.depth
    if product.invariant and adds_steps(sums):  # Here the length of a step is part of the order.
        depth = (tiles.INVARIANT_STEP_WITH_SMALL_INDEX if sums.small else tiles.INVARIANT_STEP)[
            dtype.itemsize
        ]
    else:
        must_divide = len(product.summed) > 1 or product.decodes
        if must_divide and ix.is_static(last := product.summed[-1].size) and last % 32 == 0:
            depth = min(depth, int(last) & -int(last))
        while depth > 32 and stages(depth) < min(3, tiling.num_stages):
            depth //= 2
    if not (product.invariant and sums.vectors):  # Their tree of additions is as wide as a step.
        depth = covering(depth, extent(_Steps.of(product, depth).inner))
    return dataclasses.replace(tiling, depth=depth, num_stages=max(1, min(tiling.num_stages, stages(depth))))


def _is_loaded(factor: Term, sums: Sums, of_rows: bool) -> bool:
    """Whether a dot's operand holds the values of `factor`, unrounded."""
    is_rounded = sums.first.tf32 and sums.operand_dtype == torch.float32
    operands = sums.lefts if of_rows else sums.rights
    return (
        factor in operands
        and is_stored(factor)
        and holds(sums.operand_dtype, factor.dtype)
        and not is_rounded
    )


def _ahead(block: Block, operand: Term, buffers: Collection[Buffer]) -> list[str]:
    """Statements that load what `operand` reads of `buffers`, outside any sum. The block then knows where that is."""
    parts = tm.walk([operand], lambda term: () if term.op == "sum" else term.args)
    names = {
        block.tile.variable(naming.stem(read)): read
        for read in parts
        if read.tensor in buffers and read is not operand
    }
    lines = [block.tile.assign(**names)] if names else []
    for name, read in names.items():
        block.tile.define(read, name)
    return lines


class MainLoop:
    """The loop for a `fitted` tiling. The kernel defines `batch`, and whatever else `code` is given."""

    def __init__(self, planner: Planner, sums: Sums, tiling: Tiling, tile: Tile | None = None) -> None:
        self.planner, self.sums, self.tiling = planner, sums, tiling
        self.tile = tile or Tile(planner, {})  # The kernel's other tiles are its siblings.
        product = sums.first
        self.row = Axis("row", product.sizes.rows)
        self.descriptors: dict[str, Descriptor] = {}
        self._steps = _Steps.of(product, tiling.depth)
        self._outer = Axis("outer", extent(self._steps.outer))
        self._k, self._k_down = (Axis(name, extent(self._steps.inner)) for name in ("k", "k_down"))
        self.at = (
            ix.flattened(product.batch, Axis("batch", product.sizes.batch))
            | ix.flattened(product.rows, self.row)
            | ix.flattened(self._steps.outer, self._outer)
        )
        # For each operand, its view for TMA or else None.
        describes_left = tiling.descriptors and not tiling.only_right
        describes_right = tiling.descriptors and not sums.pads_small
        self.lefts = {
            term: self._matrices(term, product.rows, self._steps.inner) if describes_left else None
            for term in sums.lefts
        }
        self.rights = {
            term: self._matrices(term, self._steps.inner, product.columns) if describes_right else None
            for term in sums.rights
        }

    def _matrices(self, term: Term, down: Sequence[Axis], across: Sequence[Axis]) -> Matrices | None:
        term = undetached(term)
        if term.op != "read" or term.dtype != self.sums.operand_dtype:
            return None
        return Matrices.of(self.planner, term, down, across) if term.tensor in self.planner.aligned else None

    def described(self, matrices: Matrices, size: Sequence[int]) -> str:
        """The name of the kernel's descriptor for such blocks."""
        descriptor = matrices.descriptor(size)
        name = f"{descriptor.buffer.name}_blocks"
        while self.descriptors.setdefault(name, descriptor) != descriptor:
            name += "2"
        return name

    def ragged(self, column: Axis) -> list[Axis]:
        return [column] if ix.exact_quotient(column.size, self.tiling.columns) is None else []

    def code(
        self, top: Expr, start: Expr, walks: bool = False, norms: Norms | None = None,
        ahead: Collection[Buffer] | None = None,
    ) -> LoopCode:  # fmt: skip
        """For the tile whose first row is `top` and whose first column is `start`. Loops may share their `norms`.

        With `ahead`, a loop of one step has its left operands in `held`, and those buffers of its right ones.
        """
        sums, tiling, k = self.sums, self.tiling, self._k
        inner_steps = ix.ceildiv(k.size, tiling.depth)
        step = Axis("step", self._outer.size * inner_steps)
        outer, inner = ix.unflatten(step, [self._outer.size, inner_steps])
        depth = inner * tiling.depth
        panels = [
            Panel(suffix, Axis(f"column{suffix}", sums.sizes.columns), start + offset, width)
            for suffix, offset, width in zip(("", "2"), (0, tiling.panels[0]), tiling.panels, strict=False)
        ]
        indices = {self.row: lanes(self.row, top, tiling.rows, down=True)}
        indices |= {panel.column: lanes(panel.column, panel.start, panel.width) for panel in panels}
        stepping = {
            self._outer: f"outer = {printer.expression(outer)}",
            k: lanes(k, depth, tiling.depth),
            self._k_down: lanes(self._k_down, depth, tiling.depth, down=True),
        }
        holds_right = walks and step.size == 1 and len(panels) == 1
        holds_left = ahead is not None and step.size == 1
        held: list[str] = []
        norms = norms or Norms(self.tile, tiling.num_warps, sums.first.invariant)
        dots, pending_lefts, first = [], set(sums.lefts), list[str]()
        for panel in panels:
            pending_rights = set(sums.rights)
            for product in sums.products:
                x, y = self._name(product.left, is_left=True), self._name(product.right, is_left=False)
                loads: list[str] = []
                if product.left in pending_lefts:
                    (held if holds_left else loads).append(self._left(x, product.left, top, depth, norms))
                    first += norms.define_in(self.tile)
                if product.right in pending_rights:
                    block, at = self._right_block(panel)
                    held += (
                        _ahead(block, tm.substitute(product.right, at), ahead) if ahead and holds_left else []
                    )
                    corner, matrices = (depth, panel.start), self.rights[product.right]
                    load = self._operand(y, product.right, matrices, block, corner, at, norms)
                    (held if holds_right else first).extend(norms.define_in(self.tile))
                    (held if holds_right else loads).append(load)
                pending_lefts.discard(product.left)
                pending_rights.discard(product.right)
                dots.append(Dot(loads, x, y, product.name + panel.suffix))
        accumulators = {
            p.name + own.suffix: [tiling.rows, own.width] for own in panels for p in sums.products
        }
        for vector in sums.vectors:
            accumulators[vector.total.tensor.name] = (
                [tiling.rows, 1] if vector.of_rows else [1, tiling.columns]
            )
        vectors = [line for vector in sums.vectors for line in self._vector_sum(vector, panels[0])]
        inside = [*(line for dot in dots for line in dot.loads), *vectors]
        is_one_dot = holds_right and not sums.vectors and not sums.first.invariant
        return LoopCode(
            indices, mentioned(indices, held + first + inside), mentioned(stepping, held) + held, first,
            panels, accumulators, step.size, mentioned(stepping, inside), dots, vectors, self._precision,
            adds_steps(sums) and not is_one_dot,
        )  # fmt: skip

    @property
    def _precision(self) -> str:
        if self.tiling.columns == 1:
            return "no dot"
        if self.sums.operand_dtype != torch.float32:
            return "half"
        return "tf32" if self.sums.first.tf32 else "float32"

    def _name(self, operand: Term, is_left: bool) -> str:
        stem, operands = ("x", self.sums.lefts) if is_left else ("y", self.sums.rights)
        return numbered(stem, operands.index(operand))

    def _left_block(self) -> tuple[Block, dict[Axis, Expr]]:
        block = Block(self.tile, {self.row: self.tiling.rows, self._k: self.tiling.depth})
        return block, self.at | ix.flattened(self._steps.inner, self._k)

    def _right_block(self, panel: Panel) -> tuple[Block, dict[Axis, Expr]]:
        k, blocks = self._k_down, {self._k_down: self.tiling.depth, panel.column: panel.width}
        if panel.width == 1:  # A lone column is laid out as a row, to multiply each row of the left operand.
            k, blocks = self._k, {panel.column: 1, self._k: self.tiling.depth}
        at = self.at | self.sums.at_column(panel.column) | ix.flattened(self._steps.inner, k)
        return Block(self.tile, blocks, self.ragged(panel.column)), at

    def _left(self, name: str, term: Term, top: Expr, depth: Expr, norms: Norms) -> str:
        block, at = self._left_block()
        if self.sums.first.decodes:
            per_thread = _PER_THREAD if self.tiling.columns == 1 else None
            return decoded(block, name, self.sums, tm.substitute(term, at), depth, self._k_down, per_thread)
        return self._operand(name, term, self.lefts[term], block, (top, depth), at, norms)

    def _operand(
        self, name: str, term: Term, matrices: Matrices | None, block: Block, corner: Sequence[Expr],
        at: dict[Axis, Expr], norms: Norms,
    ) -> str:  # fmt: skip
        """Statements that leave a block of an operand in `name`. Its padding is zero."""
        if matrices is None:
            return loaded(
                block, name, self.sums, norms.taken(tm.substitute(term, at), block, (self._k, self._k_down))
            )
        size = list(block.blocks.values())
        return f"{name} = {matrices.load(self.described(matrices, size), size, corner, at)}"

    def _vector_sum(self, vector: VectorSum, panel: Panel) -> Iterator[str]:
        """Statements that add one step's share of `vector`. They reuse the dots' operands where they can."""
        block, at = self._left_block() if vector.of_rows else self._right_block(panel)
        factors: list[Term] = []
        for factor in dict.fromkeys(vector.factors):
            if _is_loaded(factor, self.sums, vector.of_rows):
                code = self._name(factor, vector.of_rows)
            else:
                code = block.tile.variable("factor")
                yield block.tile.assign(**{code: tm.substitute(factor, at)})
                code = f"tl.where({block.mask}, {code}, 0)" if block.mask else code
                code = f"tl.broadcast_to({code}, {list(block.blocks.values())})"
            axes = tuple(block.blocks)
            element = Buffer(numbered("factor", len(factors)), shape_of(axes), torch.float32)[axes]
            block.tile.define(element, f"{code}.to(tl.float32)")
            factors += [element] * vector.factors.count(factor)
        along = self._k if vector.of_rows else self._k_down
        share = block.tile.variable("share")
        yield block.tile.assign(**{share: tm.reduce("sum", [along], functools.reduce(operator.mul, factors))})
        yield f"{vector.total.tensor.name} += {share}"
