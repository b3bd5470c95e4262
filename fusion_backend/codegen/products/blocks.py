"""The two ways in which a contraction kernel moves a block: by pointers, or through a tensor descriptor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import decoding, printer
from fusion_backend.codegen.block import Block
from fusion_backend.codegen.plan import Descriptor, Planner
from fusion_backend.codegen.products.product import LONGEST_AXIS, Sums, extent, shape_of, undetached
from fusion_backend.ir import codes, pieces
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

_MOST_DIMENSIONS = 5  # of a descriptor


def lanes(axis: Axis, start: Expr, block: int, down: bool = False) -> str:
    """The statement that defines a block of indices. In 64 bits if the axis needs them."""
    wide = ix.is_static(axis.size) and axis.size >= LONGEST_AXIS
    first = printer.expression(start, lambda s: f"tl.cast({s}, tl.int64)" if wide else str(s))
    spread = "[:, None]" if down else "[None, :]"
    return f"{axis} = {'' if start == 0 else f'{first} + '}tl.arange(0, {block}){spread}"


def loaded(block: Block, name: str, sums: Sums, term: Term) -> str:
    """Statements that load a block of an operand by pointers, and convert it."""
    term, dtype = undetached(term), sums.operand_dtype
    convert = f".to({printer.TRITON_TYPES[dtype]})"
    if term.op == "read":
        through = ".to(tl.float16)" * (term.dtype.itemsize == 1 and dtype != torch.float16)
        code = f"{name} = {block.load(term)}{through}{convert * (term.dtype != dtype)}"
    else:
        value = f"tl.where({block.mask}, {name}, 0.0)" if block.mask else name
        code = block.tile.assign(**{name: term})
        code += f"\n{name} = tl.broadcast_to({value}, {list(block.blocks.values())}){convert}"
    is_widened = any(read.dtype.itemsize < dtype.itemsize for read in tm.reads(term))
    return code + _rounding(name, sums) + _in_order(name, sums) * is_widened


def decoded(
    block: Block, name: str, sums: Sums, term: Term, first: Expr, k_down: Axis, per_thread: int | None = None
) -> str:
    """The same for a quantised weight. Its summed axis begins at `first` and has no padding; `k_down` runs down it."""
    (row, height), (k, depth) = block.blocks.items()
    # Whether the codes of a word are in neighbouring rows.
    is_transposed = bool(
        ix.is_static(row.size)
        and row.size % height == 0
        and not codes.packing(term, k).within
        and (found := codes.packing(term, row)).within
        and found.within[0] != found.digits[0]
    )
    across, start, width = k, first, depth
    if is_transposed:
        across, start, width = row, ix.simplify(Axis("row_tile", row.size // height) * height), height
    lane = Axis(f"{name}_lane", width)
    term = tm.substitute(codes.without_cats(term, across), {k: k_down} | {across: start + lane})
    # Where a word's codes lie many tiles apart, one digit of the tile's number chooses among them.
    tile_axes = ix.by_name(ix.axes_of(start))
    for axis, digits in pieces.digits([term], tile_axes).items():
        split = {axis: ix.flatten(digits, [digit.size for digit in digits])}
        term = tm.substitute(tm.substitute(term, split), ix.flattened(digits, axis))
    term = decoding.in_words(pieces.decided(term), lane, block.tile.planner)
    blocks = ({k_down: depth} if is_transposed else {row: height}) | {lane: width}
    code = decoding.decoded(block.tile, name, term, blocks, sums.operand_dtype, False, per_thread)
    return code + f"\n{name} = {name}.T" * is_transposed + _rounding(name, sums) + _in_order(name, sums)


def _rounding(name: str, sums: Sums) -> str:
    if not sums.first.tf32 or sums.operand_dtype != torch.float32:
        return ""
    rounded = f"(({name}.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)"
    return (
        "\n# The tensor cores would truncate to TF32. Round to nearest, as cuBLAS does."
        f"\n{name} = tl.where({name} == {name}, {rounded}, {name})"
    )


def _in_order(name: str, sums: Sums) -> str:
    """Keeps the order of summation of an operand that is stored narrower than it is multiplied.

    To load such an operand in wide words, Triton deals its elements to the tensor cores' instructions in another
    order, but only in some tiles. It does not look for the load past a reduction, even of one element.
    """
    hidden = (
        f"\n{name} = tl.sum({name}[None, :, :], 0)  # Hides the load, so that every tile adds in one order."
    )
    return hidden * sums.first.invariant


@dataclass(frozen=True)
class Matrices:
    """A buffer as a stack of matrices that TMA can walk."""

    element: Term
    stacked: tuple[Axis, ...]  # pick a matrix
    shape: tuple[Expr, ...]  # of the stack, then of a matrix as it lies in memory
    strides: tuple[Expr, ...]
    transposed: bool  # whether its columns are contiguous

    @staticmethod
    def of(planner: Planner, element: Term, down: Sequence[Axis], across: Sequence[Axis]) -> Matrices | None:
        """None unless `down` and `across` each run together, and just one of them is contiguous."""
        if element.args or not all(isinstance(index, Axis) or index == 0 for index in element.indices):
            return None
        steps: dict[Axis, Expr] = {}
        for axis, stride in zip(element.indices, planner.strides(element.tensor), strict=True):
            if isinstance(axis, Axis) and stride != 0:
                steps[axis] = steps.get(axis, 0) + stride
        for group in (down, across):
            if not group or not steps.keys() >= set(group):
                return None
            if [steps[a] for a in group] != [steps[group[-1]] * n for n in ix.dense_strides(shape_of(group))]:
                return None
        transposed = steps[down[-1]] == 1
        stacked = tuple(axis for axis in steps if axis not in (*down, *across))
        groups = [*([axis] for axis in stacked), *((across, down) if transposed else (down, across))]
        shape, strides = tuple(map(extent, groups)), tuple(steps[group[-1]] for group in groups)
        fits = len(shape) <= _MOST_DIMENSIONS and all(0 < n < LONGEST_AXIS for n in shape if ix.is_static(n))
        if not fits or strides[-1] != 1 or 1 in strides[:-1]:
            return None
        return Matrices(element, stacked, shape, strides, transposed)

    def descriptor(self, size: Sequence[int]) -> Descriptor:
        """For blocks of `size` elements down and across."""
        return Descriptor(self.element.tensor, self.shape, self.strides, self._block(size))

    def load(self, name: str, size: Sequence[int], corner: Sequence[Expr], at: Mapping[Axis, Expr]) -> str:
        flat = f".reshape{self._block(size)[-2:]}" if self.stacked else ""
        return f"{name}.load({self._position(corner, at)}){flat}{'.T' * self.transposed}"

    def store(
        self, name: str, size: Sequence[int], corner: Sequence[Expr], at: Mapping[Axis, Expr], value: str
    ) -> str:
        value += f".to({printer.TRITON_TYPES[self.element.dtype]}){'.T' * self.transposed}"
        stack = f".reshape{self._block(size)}" if self.stacked else ""
        return f"{name}.store({self._position(corner, at)}, {value}{stack})"

    def _block(self, size: Sequence[int]) -> tuple[int, ...]:
        return (1,) * len(self.stacked) + tuple(size[:: -1 if self.transposed else 1])

    def _position(self, corner: Sequence[Expr], at: Mapping[Axis, Expr]) -> str:
        position = [*(at.get(axis, axis) for axis in self.stacked), *corner[:: -1 if self.transposed else 1]]
        return f"[{', '.join(map(printer.expression, position))}]"
