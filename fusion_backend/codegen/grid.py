"""A flat grid of programs, and the code by which a program finds its own place in it."""

from __future__ import annotations

from collections.abc import Iterable

import sympy

from fusion_backend.codegen import printer
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr


class Grid:
    """`Grid(token=n, block=4)` has `4 n` programs, and its last index runs fastest.

    It is launched along one axis, because CUDA allows only 65535 programs along the others.
    """

    def __init__(self, /, **counts: Expr) -> None:
        self.counts = {name: sympy.sympify(count) for name, count in counts.items()}
        self.size = ix.numel(self.counts.values())

    @staticmethod
    def over(axes: Iterable[Axis]) -> Grid:
        return Grid(**{axis.name: axis.size for axis in axes})

    def when(self, active: Expr) -> Grid:
        """This grid where `active` is 1, and no programs where it is 0: see `variants.py`."""
        grid = Grid(**self.counts)
        grid.size = active * self.size
        return grid

    def decode(self, number: str = "tl.program_id(0)") -> str:
        """Statements that give each index its value in program `number`. The planner drops an unused `index = 0`."""
        lines, counts, program = [], list(self.counts.values()), ix.size_symbol(number)
        for at, (name, count) in enumerate(self.counts.items()):
            slower, faster = ix.numel(counts[:at]), ix.numel(counts[at + 1 :])
            index = program if faster == 1 else ix.Quotient(program, faster)
            index = 0 if count == 1 else index if slower == 1 else ix.Remainder(index, count)
            lines.append(f"{name} = {printer.expression(index)}")
        return "\n".join(lines)

    def offset(self, name: str, block: int) -> str:
        """What to put before a `tl.arange` over the block that the index `name` picks."""
        return "" if self.counts[name] == 1 else f"{name} + " if block == 1 else f"{name} * {block} + "
