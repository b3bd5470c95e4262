"""The hole on a product's results: the user's code from the accumulators to the stores."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import naming, printer
from fusion_backend.codegen.block import Block
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.loop import MainLoop, numbered
from fusion_backend.codegen.products.product import extent
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term


@dataclass(frozen=True)
class ProductOutput:
    element: Term  # of the output, at the product's axes and at any axes named by `fresh_axes`
    result: Term  # its value, in terms of the totals, which here are the bare sums
    is_aligned: bool = False  # whether its contiguous runs all begin and end at multiples of 16 bytes
    in_place: bool = False  # then the result may read it

    @property
    def buffer(self) -> Buffer:
        return self.element.tensor

    @property
    def unconverted(self) -> Term:
        """`result` without a last cast between floats, which a store makes anyway."""
        is_cast = self.result.op == "cast" and self.result.dtype.is_floating_point
        return self.result.args[0] if is_cast and self.result.dtype == self.buffer.dtype else self.result


def elementwise(
    block: Block, outputs: Sequence[ProductOutput], totals: dict[Term, str], at: dict[Axis, Expr]
) -> tuple[str, list[str]]:
    """Lines that take the variables of `totals` through the pointwise code, and each output's variable."""
    for total, variable in totals.items():
        block.tile.define(tm.substitute(total, at), variable)
    names = [totals.get(out.unconverted) or numbered("result", number) for number, out in enumerate(outputs)]
    pending = {
        name: tm.substitute(output.unconverted, at)
        for name, output in zip(names, outputs, strict=True)
        if output.unconverted not in totals
    }
    return block.tile.assign(**pending) + "\n" if pending else "", names


def widest_hole(outputs: Sequence[ProductOutput]) -> int:
    """The most elements that the code holds for one row and one run of the small index."""
    terms = tm.walk(term for output in outputs for term in (output.element, output.result))
    return max(int(ix.numel(block_for(a.size) for a in term.free if ix.is_fresh(a))) for term in terms)


def _unwidened(term: Term) -> Term:
    """A tile holds every float in float32, so a cast to that is no statement."""
    is_widening = term.op == "cast" and term.dtype == torch.float32 and term.args[0].dtype.is_floating_point
    return term.args[0] if is_widening else term


class ResultCode:
    """Code that may read sums anywhere along a small index, and reduce over it.

    Its tile has a dimension for each of the code's own axes, and then for each of `blocks`, which begin at `starts`.
    """

    def __init__(
        self, beside: Tile, blocks: dict[Axis, int], starts: Mapping[Axis, Expr], outputs: Sequence[ProductOutput],
        totals: Collection[Buffer],
    ) -> None:  # fmt: skip
        self._starts, self._totals = starts, totals
        self._elements = [output.element for output in outputs]
        # A tile takes a bare read's padding to be zero, and a sum's is not.
        self._values = tm.rewrite(
            [output.unconverted for output in outputs],
            lambda term: tm.apply("detach", term) if term.tensor in totals else None,
        )
        self._block = Block(beside, blocks, terms=[*self._elements, *self._values])
        self.tile = self._block.tile
        self._loaded: set[Term] = set()

    @property
    def total_reads(self) -> list[Term]:
        """The tile must be told where each of these is, before `stores`."""
        return [read for read in tm.reads(*self._values) if read.tensor in self._totals]

    def lanes(self, axis: Axis) -> str:
        first = "" if self._starts[axis] == 0 else f"{printer.expression(self._starts[axis])} + "
        return f"{axis} = {first}{self.tile.lanes(axis)}"

    def early_loads(self, is_late: Callable[[Term], bool] = lambda term: False) -> list[str]:
        """Statements for the largest parts of the code that load something, and need no sum nor anything late."""
        tile, late = self.tile, set[Term]()
        for term in tm.walk(self._values):
            if is_late(term) or term.tensor in self._totals or not late.isdisjoint(term.args):
                late.add(term)
        parts = dict.fromkeys(
            _unwidened(arg) for term in tm.walk(self._values) if term in late for arg in term.args
        )
        early = [part for part in parts if part not in late and part not in self._loaded and tm.reads(part)]
        # An output may be indexed by data.
        early += dict.fromkeys(at for element in self._elements for at in element.args if at not in early)
        names = {tile.variable(naming.stem(part)): part for part in early}
        lines = [tile.assign(**names)] if names else []
        for name, part in names.items():
            tile.define(part, name)
        self._loaded.update(early)
        return lines

    def along_small_index(
        self, read: Term, code: str, position: Expr, sizes: Sequence[int], outer: Sequence[Axis]
    ) -> list[str]:
        """Statements that define `read`, which is at `position` along the first of the three `sizes` of `code`."""
        tile, (block, *others), lines = self.tile, sizes, []
        variable, shape = tile.variable(read.tensor.name), tile.shape([*tm.index(position).free, *outer])
        if not (ix.is_fresh(position) and block_for(position.size) == block):
            wanted = tile.variable("wanted")
            lines.append(tile.assign(**{wanted: tm.index(position)}))
            # Masked lanes may point anywhere, so the position wraps around.
            lines.append(
                f"{wanted}_lanes = ({wanted} + tl.zeros({shape}, tl.int32)).to(tl.int32) & {block - 1}"
            )
            count = ix.numel(shape) // ix.numel(others)
            code = f"tl.gather({code}, {wanted}_lanes.reshape{(count, *others)}, 0)"
        tile.define(read, variable)
        return [*lines, f"{variable} = {code}.reshape({shape})"]

    def stores(self) -> list[str]:
        values = {numbered("result", number): value for number, value in enumerate(self._values)}
        return [self.tile.assign(**values), *map(self._block.store, self._elements, values)]


class HoleOverSmallIndex:
    """The `ResultCode` of a main loop's tile. Its blocks are the rows, and then the runs of the small index."""

    def __init__(
        self, loop: MainLoop, outputs: Sequence[ProductOutput], top: Expr, column_tile: Expr
    ) -> None:
        sums = self._sums = loop.sums
        self._row = Axis("result_row", sums.sizes.rows)
        self._column = Axis("result_column", extent(sums.outer_columns))
        self._rows, self._runs = loop.tiling.rows, loop.tiling.columns // sums.small_block
        at = (
            loop.at
            | ix.flattened(sums.first.rows, self._row)
            | ix.flattened(sums.outer_columns, self._column)
        )
        self._totals = {total.tensor: total for total in sums.totals}
        self._code = ResultCode(
            loop.tile,
            {self._row: self._rows, self._column: self._runs},
            {self._row: top, self._column: column_tile * self._runs},
            [ProductOutput(tm.substitute(own.element, at), tm.substitute(own.result, at)) for own in outputs],
            self._totals,
        )

    def for_columns(self) -> list[str]:
        """Statements for all that does not vary with the rows. They may come before a loop over those."""
        lines = [self._code.lanes(self._column), *self._code.tile.inner_lanes()]
        return lines + self._code.early_loads(lambda term: self._row in term.free)

    def for_rows(self) -> list[str]:
        """Statements for all but the sums. Before a short main loop, these loads wait beside it."""
        return [self._code.lanes(self._row), *self._code.early_loads()]

    def after_sums(self) -> list[str]:
        return [
            line for read in self._code.total_reads for line in self._laid_out(read)
        ] + self._code.stores()

    def _laid_out(self, read: Term) -> list[str]:
        """Statements that bring an accumulator to the tile's dimensions, as `read` indexes it."""
        sums, tile, total = self._sums, self._code.tile, self._totals[read.tensor]
        vector, name = next((own for own in sums.vectors if own.total is total), None), total.tensor.name
        if vector and vector.of_rows:
            tile.define(read, variable := tile.variable(name))
            return [f"{variable} = {name}.reshape({tile.shape([self._row])})"]
        rows, outer = (1, [self._column]) if vector else (self._rows, [self._row, self._column])
        code = f"{name}.reshape({rows}, {self._runs}, {sums.small_block}).permute(2, 0, 1)"
        position = read.indices[total.indices.index(sums.small)]
        return self._code.along_small_index(read, code, position, (sums.small_block, rows, self._runs), outer)
