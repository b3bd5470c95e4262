"""What both kernels do: a program walks along a span of tokens, and keeps the last few of them in registers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusion_backend.codegen import printer
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.short_convolution.tiles import ConvolutionTile, spans

if TYPE_CHECKING:
    from fusion_backend.lowerings.short_convolution.op import ShortConvolution


class TokenWalk:
    """Writes a template's loads and stores. A row is the channels of one token, at `token` plus an offset."""

    def __init__(self, planner: Planner, op: ShortConvolution, tiling: ConvolutionTile) -> None:
        batch, tokens, channels = op.x.shape
        self.planner, self.op, self.tiling = planner, op, tiling
        self.width = min(tiling.width, block_for(channels))
        self.grid = Grid(
            sample=batch, span=spans(tokens, tiling.span), block=ix.ceildiv(channels, self.width)
        )
        self.sample = ix.ZERO if batch == 1 else Axis("sample", batch)  # Its stride may not fit in 32 bits.
        self.span = Axis("span", self.grid.counts["span"])
        # The last programs walk past the last token.
        self.token, self.channel = Axis("token", tokens + 2 * tiling.span), Axis("channel", channels)
        self.tile = Tile(planner, {self.channel: self.width})

    def define(self, name: str, result: Term, *parameters: Term) -> None:
        """A function that the template may call on rows. It has the same bits in every kernel."""
        tile = Tile(self.planner, {})
        tile.contracts = False
        for parameter in parameters:
            tile.define(parameter, parameter.tensor.name)
        names = [parameter.tensor.name for parameter in parameters]
        self.planner.define(name, names, f"{tile.assign(result=result)}\nreturn result")

    def launch(self, name: str, **buffers: Any) -> None:
        template = Path(__file__).with_name(f"{name}.py.jinja")
        context: dict[str, Any] = {"walk": self, "op": self.op, "tile": self.tile, "tiling": self.tiling}
        self.planner.launch(template, self.grid, num_warps=self.tiling.num_warps, **context | buffers)

    def inside(self, buffer: Buffer, offset: Expr) -> str:
        """Whether `buffer` has the row."""
        row = printer.expression(self.token + offset)
        return f"({row} >= 0) & " * bool(offset < 0) + f"({row} < {printer.expression(buffer.shape[1])})"

    def load(self, buffer: Buffer, offset: Expr) -> str:
        """The row in float32, or zeros outside `buffer`."""
        return f"tl.load({self._pointer(buffer, offset)}, mask={self._mask(buffer, offset)}, other=0.0).to(tl.float32)"

    def store(self, buffer: Buffer, offset: Expr, value: str, condition: str = "") -> str:
        return f"tl.store({self._pointer(buffer, offset)}, {value}, mask={self._mask(buffer, offset, condition)})"

    def _pointer(self, buffer: Buffer, offset: Expr) -> str:
        # With a stride of 0, the address alone would not be a block.
        pointer = self.tile.pointer(buffer[self.sample, self.token + offset, self.channel])
        return pointer + " + 0 * channel" * (self.planner.strides(buffer)[2] == 0)

    def _mask(self, buffer: Buffer, offset: Expr, condition: str = "") -> str:
        others = (f"({test})" for test in (condition, self.tile.mask([self.channel])) if test)
        return " & ".join([self.inside(buffer, offset), *others])
