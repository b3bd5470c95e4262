"""The hole on a product's results: the user's code from the accumulators to the stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import naming, printer
from fusion_backend.codegen.block import Block
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.loop import MainLoop, numbered
from fusion_backend.codegen.products.product import extent
from fusion_backend.codegen.tile import block_for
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


class HoleOverSmallIndex:
    """Code that reads the sums anywhere along the small index, and may reduce over it.

    Its tile has a dimension for each of the code's own axes, then the rows, then the runs of the small index.
    """

    def __init__(
        self, loop: MainLoop, outputs: Sequence[ProductOutput], top: Expr, column_tile: Expr
    ) -> None:
        sums = self._sums = loop.sums
        self._row = Axis("result_row", sums.sizes.rows)
        self._column = Axis("result_column", extent(sums.outer_columns))
        self._rows, self._runs = loop.tiling.rows, loop.tiling.columns // sums.small_block
        self._starts = {self._row: top, self._column: column_tile * self._runs}
        at = (
            loop.at
            | ix.flattened(sums.first.rows, self._row)
            | ix.flattened(sums.outer_columns, self._column)
        )
        self._totals = {total.tensor: total for total in sums.totals}
        self._elements = [tm.substitute(output.element, at) for output in outputs]
        # A tile takes a bare read's padding to be zero, and a sum's is not.
        self._values = tm.rewrite(
            [tm.substitute(output.unconverted, at) for output in outputs],
            lambda term: tm.apply("detach", term) if term.tensor in self._totals else None,
        )
        blocks = {self._row: self._rows, self._column: self._runs}
        self._block = Block(loop.tile, blocks, terms=[*self._elements, *self._values])
        self._loaded: set[Term] = set()

    def for_columns(self) -> list[str]:
        """Statements for all that does not vary with the rows. They may come before a loop over those."""
        lines = [self._lanes(self._column), *self._block.tile.inner_lanes()]
        return lines + self._early_loads(lambda term: self._row in term.free)

    def for_rows(self) -> list[str]:
        """The same for all but the sums. Before a short main loop, these loads wait beside it."""
        return [self._lanes(self._row), *self._early_loads(lambda term: False)]

    def _early_loads(self, is_late: Callable[[Term], bool]) -> list[str]:
        """Statements for the largest parts of the code that load something, and need no sum nor anything late."""
        tile, late = self._block.tile, set[Term]()
        for term in tm.walk(self._values):
            if is_late(term) or term.tensor in self._totals or not late.isdisjoint(term.args):
                late.add(term)
        parts = dict.fromkeys(
            _unwidened(arg) for term in tm.walk(self._values) if term in late for arg in term.args
        )
        early = [part for part in parts if part not in late and part not in self._loaded and tm.reads(part)]
        names = {tile.variable(naming.stem(part)): part for part in early}
        lines = [tile.assign(**names)] if names else []
        for name, part in names.items():
            tile.define(part, name)
        self._loaded.update(early)
        return lines

    def after_sums(self) -> list[str]:
        tile, lines = self._block.tile, []
        for read in tm.reads(*self._values):
            if read.tensor in self._totals:
                lines += self._laid_out(read)
        values = {numbered("result", number): value for number, value in enumerate(self._values)}
        stores = map(self._block.store, self._elements, values)
        return [*lines, tile.assign(**values), *stores]

    def _lanes(self, axis: Axis) -> str:
        first = "" if self._starts[axis] == 0 else f"{printer.expression(self._starts[axis])} + "
        return f"{axis} = {first}{self._block.tile.lanes(axis)}"

    def _laid_out(self, read: Term) -> list[str]:
        """Statements that bring an accumulator to the tile's dimensions, as `read` indexes it."""
        sums, tile, total = self._sums, self._block.tile, self._totals[read.tensor]
        vector = next((own for own in sums.vectors if own.total is total), None)
        name, variable, lines = total.tensor.name, tile.variable(total.tensor.name), []
        if vector and vector.of_rows:
            code = f"{name}.reshape({tile.shape([self._row])})"
        else:
            rows = 1 if vector else self._rows
            outer = [self._column] if vector else [self._row, self._column]
            position = read.indices[total.indices.index(sums.small)]
            shape = tile.shape([*tm.index(position).free, *outer])
            code = f"{name}.reshape({rows}, {self._runs}, {sums.small_block}).permute(2, 0, 1)"
            if not (ix.is_fresh(position) and block_for(position.size) == sums.small_block):
                wanted = tile.variable("wanted")
                lines.append(tile.assign(**{wanted: tm.index(position)}))
                # Masked lanes may point anywhere, so the position wraps around.
                index = f"({wanted} + tl.zeros({shape}, tl.int32)).to(tl.int32) & {sums.small_block - 1}"
                lines.append(f"{wanted}_lanes = {index}")
                count = ix.numel(shape) // (rows * self._runs)
                code = f"tl.gather({code}, {wanted}_lanes.reshape({count}, {rows}, {self._runs}), 0)"
            code += f".reshape({shape})"
        tile.define(read, variable)
        return [*lines, f"{variable} = {code}"]
