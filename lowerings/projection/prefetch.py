"""Asks L2 for the start of a program's weights, which a pipelined loop cannot load before it waits.

That cannot race: L2 also sees whatever a running kernel writes.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusion_backend.codegen import printer
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

_LINE = 128  # bytes


def prefetched(
    beside: Tile, read: Term, rows: Mapping[Axis, int], first: Expr, k: Axis, row_bytes: int, share: float
) -> list[str]:
    """Statements for that `share` of each row of `read` in a block of `rows`, which begins at `first`."""
    [(given, height)], name = rows.items(), beside.variable("ahead")
    row, line = Axis(f"{name}_row", given.size), Axis(f"{name}_line", max(int(row_bytes * share) // _LINE, 1))
    tile = beside.sibling({row: height, line: block_for(line.size)})
    starts = {row: first} | ({line: ix.ZERO} if line.size > 1 else {})
    code = []
    for axis, start in starts.items():
        lanes = f"{printer.expression(start)} + " * (start != 0) + tile.lanes(axis)
        code.append(
            f"{axis} = tl.minimum({lanes}, {axis.size - 1})" if tile.mask([axis]) else f"{axis} = {lanes}"
        )
    position = line * int(k.size * _LINE // row_bytes) if line in starts else ix.ZERO
    return [*code, printer.prefetch(tile.pointer(tm.substitute(read, {given: row, k: position})))]
