"""Writes the code that looks codes up in a small table of floats, such as the 16 values of a 4-bit float.

A plain load of each entry would be pipelined, with a buffer of the block's size for every stage.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import algebra, codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term

_MOST_SHUFFLED, _MOST_GATHERED = 16, 256  # entries


def looked_up(tile: Tile, name: str, terms: Sequence[Term], shape: list[int]) -> list[str]:
    """Statements that find the entries that `terms` read, in blocks of `shape`. Tells `tile` where they are."""
    reads = [read for read in tm.reads(*terms) if is_an_entry(read)]
    lines = []
    for table in dict.fromkeys(read.tensor for read in reads):
        own = [read for read in reads if read.tensor == table]
        variable = tile.variable(f"{name}_table")
        entries = {tile.variable(f"{name}_entry"): read for read in own}
        lines += (_shuffled if table.shape[0] <= _MOST_SHUFFLED else _gathered)(
            tile, variable, entries, shape
        )
        for entry, read in entries.items():
            tile.define(read, entry)
    return lines


def is_an_entry(read: Term) -> bool:
    """Whether `read` looks a code up in a small table of floats."""
    if len(read.indices) != 1 or not isinstance(read.indices[0], tm.Lookup) or not codes.stored(*read.args):
        return False
    [size] = read.tensor.shape
    return read.dtype.is_floating_point and ix.is_static(size) and size <= _MOST_GATHERED


def _shuffled(tile: Tile, variable: str, entries: dict[str, Term], shape: list[int]) -> list[str]:
    """Each lookup is one warp shuffle, and is elementwise to Triton, so it works in any layout."""
    table = next(iter(entries.values())).tensor
    size = block_for(table.shape[0])
    places = tuple(min(place, table.shape[0] - 1) for place in range(size))
    place = Axis(f"{variable}_at", table.shape[0])  # Triton lets a comprehension's variable leak.
    load = f"tl.load({tile.pointer(table[place])} + tl.zeros([1, 1], tl.int32)).to(tl.float32)"
    held, asm = (
        [f"${2 + at}" for at in range(size)],
        [f".reg .b32 lane, bit, e<{size}>; mov.u32 lane, %laneid;"],
    )
    for bit in range(size.bit_length() - 1):
        chosen = [f"e{at}" for at in range(len(held) // 2)]
        asm += [f"bfe.s32 bit, lane, {bit}, 1;"]
        asm += [
            f"lop3.b32 {e}, bit, {held[2 * at + 1]}, {held[2 * at]}, 0xca;" for at, e in enumerate(chosen)
        ]
        held = chosen
    asm += [f"shfl.sync.idx.b32 $0, {held[0]}, $1, 31, -1;"]
    pieces = [" ".join(asm[at : at + 3]) for at in range(0, len(asm), 3)]
    pieces[0] = "{ " + pieces[0]
    pieces[-1] += " }"
    names, code = f"({', '.join(entries)}{',' * (len(entries) == 1)})", f"{variable}_code"
    # The assembly has no name, because a second pass repeats these lines, and Triton defines a constant only once.
    return [
        f"{variable} = [\n    {load}\n    for {place} in {places}\n]",
        f"# Lane i of a warp picks entry i % {size} (0xca is a ? b : c), and a code names the lane to read.",
        f"# So only a code's lowest {size.bit_length() - 1} bits count, and the others need no mask.",
        tile.assign(
            **{entry: tm.cast(_position(read, size), torch.int32) for entry, read in entries.items()}
        ),
        f"{names} = [",
        "    tl.inline_asm_elementwise(",
        "\n".join(f'        " {piece}"' for piece in pieces) + ",",
        f'        "=r" + ",r" * {size + 1}, [{code}] + {variable}, tl.float32, is_pure=True, pack=1,',
        "    )",
        f"    for {code} in {names}",
        "]",
    ]


def _gathered(tile: Tile, variable: str, entries: dict[str, Term], shape: list[int]) -> list[str]:
    """Each lookup reads a copy of the table in shared memory."""
    table = next(iter(entries.values())).tensor
    lane = Axis(f"{variable}_lane", table.shape[0])
    row = tile.sibling({lane: block_for(lane.size)})
    lines = [f"{lane} = {row.lanes(lane)}", row.assign(**{variable: table[lane]})]
    lines += [tile.assign(**{entry: _position(read) for entry, read in entries.items()})]
    for entry in entries:
        flat = f"tl.broadcast_to({entry}, {shape}).to(tl.int32).reshape({math.prod(shape)})"
        lines += [f"{entry} = tl.gather({variable}, {flat}, 0).reshape({shape})"]
    return lines


def _position(read: Term, modulo: int = 0) -> Term:
    """Where `read` looks, up to a multiple of `modulo`. A field needs no wrapping and no clamping."""

    def bare(term: Term) -> Term | None:
        field = codes.field_of(term) if term.op == "minimum" else None
        if field is None or field.flipped or field.offset:
            return None
        word = field.word if field.word.dtype == torch.int64 else tm.cast(field.word, torch.int32)
        word = codes.shifted(word, field.shift)  # A narrower shift would take a second instruction.
        is_whole = term is read.args[0] and field.mask + 1 == modulo
        return word if is_whole else tm.apply("bitwise_and", word, field.mask)

    return algebra.inline(read.args, bare)[0]
