"""The decoding hole: writes the code that turns stored codes into a block of an operand, in registers.

A word is loaded once, however many codes it holds, and so is a scale that a group of them shares.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusion_backend.codegen import naming, printer
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import algebra, codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.codes import Field
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term

_LARGEST_TABLE = 256  # entries


def in_words(term: Term, axis: Axis, planner: Planner) -> Term:
    """`term` with wider loads, where the layout allows: of bytes that it joins, and of packed bytes in pairs.

    Shared memory can transpose only 16-bit elements, and one instruction then decodes a code from each of two.
    """
    term = codes.without_cats(term, axis)
    is_packed = bool(codes.packing(term, axis).within)

    def widened(part: Term) -> Term | None:
        if part.op == "bitcast":
            return _joined(part, planner)
        if not is_packed or part.op != "read" or part.dtype not in (torch.int8, torch.uint8):
            return None
        *outer, last = part.indices
        pairs = planner.reinterpreted(part.tensor, torch.int16)
        # Of a scale, one byte serves many codes: a pair of them would only make more planes.
        span = ix.simplify(ix.substitute(last, {axis: axis.size - 1}) - ix.substitute(last, {axis: ix.ZERO}))
        if pairs is None or tm.lookups([last]) or not ix.is_static(span) or span < max(axis.size // 8 - 1, 1):
            return None
        if axis in ix.axes_of(byte := ix.mod(last, 2)) and ix.axes_of(byte) == {axis}:
            shift = tm.cast(tm.index(8 * byte), torch.int16)
            return tm.cast(tm.apply("shift_right", pairs[(*outer, ix.floordiv(last, 2))], shift), part.dtype)
        return None

    return tm.rewrite([term], widened)[0]


def _joined(bitcast: Term, planner: Planner) -> Term | None:
    first, count = bitcast.args[0], len(bitcast.args)
    if first.op != "read" or (view := planner.reinterpreted(first.tensor, bitcast.dtype)) is None:
        return None
    *outer, last = first.indices
    neighbours = tuple(first.tensor[(*outer, last + at)] for at in range(count))
    if neighbours != bitcast.args or ix.mod(last, count) != 0:
        return None
    return view[(*outer, ix.floordiv(last, count))]


def decoded(
    beside: Tile, name: str, term: Term, blocks: dict[Axis, int], dtype: torch.dtype, pads_down: bool = True
) -> str:
    """Statements that leave a block of `term` in `name`, as `dtype`. Its padding is zero, or a bare code.

    `blocks` has the axis that runs down, which the template defines, and then the one across, counted from 0.
    Without `pads_down`, the rows past the end may hold anything.
    """
    (down, height), (across, width) = blocks.items()
    if term.op == "cast" and term.dtype == dtype and term.args[0].dtype.is_floating_point:
        term = term.args[0]  # It is rounded below.
    found = codes.packing(term, across)
    if any(block_for(digit.size) != digit.size for digit in found.digits[1:]):
        found = codes.Packing(term, (across,), ())
    first, *others = found.digits
    extents = {first: width // int(ix.numel(d.size for d in others))} | {d: int(d.size) for d in others}
    kept = {digit: extent for digit, extent in extents.items() if digit not in found.within}
    names = {down: down if len(kept) == 1 else Axis(f"{name}_down", down.size)}
    names |= {digit: Axis(f"{name}_at{at}", digit.size) for at, digit in enumerate(kept)}
    shape = [height, *kept.values()]
    tile = beside.sibling(dict(zip(names.values(), shape, strict=True)))
    lines = [f"{names[down]} = tl.reshape({down}, {[height] + [1] * len(kept)})"] * (names[down] != down)
    lines += [f"{names[digit]} = {tile.lanes(names[digit])}" for digit in kept]
    planes = [tm.substitute(plane, names) for plane in found.planes]
    variables = [f"{name}_plane{at}" for at in range(len(planes))] if found.within else [name]
    whole = _assembled(variables, found) + f".reshape({height}, {width})" * (len(found.digits) > 1)
    is_whole = all(plane.free >= set(names.values()) for plane in planes)  # Else it must be broadcast.
    if dtype == torch.float16 and found.are_fields and is_whole:
        fields = [*filter(None, map(codes.field_of, planes))]
        return "\n".join([*lines, *_as_halves(tile, name, variables, fields), f"{name} = {whole}"])
    planes = algebra.inline(planes, _without_conversion)
    lines += _looked_up(tile, name, planes, shape)
    lines += [tile.assign(**dict(zip(variables, planes, strict=True)))]
    mask = tile.mask(own for axis, own in names.items() if pads_down or axis != down)
    for variable, plane in zip(variables, planes, strict=True):
        value = f"tl.where({mask}, {variable}, 0.0)" if mask else variable
        value = value if plane.free >= set(names.values()) else f"tl.broadcast_to({value}, {shape})"
        lines += [f"{variable} = {value}"] * (value != variable)
    return "\n".join([*lines, f"{name} = {whole}.to({printer.TRITON_TYPES[dtype]})"])


def _assembled(variables: Sequence[str], found: codes.Packing) -> str:
    """The code for the planes as one tensor, with its elements in the order of the digits. No data moves."""
    dims = [digit for digit in found.digits if digit not in found.within]
    for digit in found.within:
        for _ in range(int(digit.size).bit_length() - 1):
            half = len(variables) // 2
            pairs = zip(variables[:half], variables[half:], strict=True)
            variables, dims = [f"tl.join({a}, {b})" for a, b in pairs], [*dims, digit]
    order = sorted(range(len(dims)), key=lambda dim: found.digits.index(dims[dim]))
    return variables[0] + f".permute{(0, *(dim + 1 for dim in order))}" * (order != sorted(order))


def _looked_up(tile: Tile, name: str, planes: Sequence[Term], shape: list[int]) -> list[str]:
    """Statements that take the entries of small tables from shared memory. Tells `tile` where they are.

    Triton would pipeline a load of each entry, with a buffer of the block's size for every stage.
    """
    reads = [read for read in tm.reads(*planes) if _is_an_entry(read)]
    entries = {f"{name}_entry{at}": read for at, read in enumerate(reads)}
    tables = {read.tensor: f"{name}_{naming.stem(read)}" for read in reads}
    lines = []
    for table, variable in tables.items():
        lane = Axis(f"{variable}_lane", table.shape[0])
        row = tile.sibling({lane: block_for(lane.size)})
        lines += [f"{lane} = {row.lanes(lane)}", row.assign(**{variable: table[lane]})]
    positions = algebra.inline([read.args[0] for read in reads], _bare_code)
    lines += [tile.assign(**dict(zip(entries, positions, strict=True)))] * bool(reads)
    for entry, read in entries.items():
        flat = f"tl.broadcast_to({entry}, {shape}).to(tl.int32).reshape({math.prod(shape)})"
        lines += [f"{entry} = tl.gather({tables[read.tensor]}, {flat}, 0).reshape({shape})"]
        tile.define(read, entry)
    return lines


def _is_an_entry(read: Term) -> bool:
    """Whether `read` looks a code up in a small table of floats."""
    if len(read.indices) != 1 or not isinstance(read.indices[0], tm.Lookup) or not codes.stored(*read.args):
        return False
    [size] = read.tensor.shape
    return read.dtype.is_floating_point and ix.is_static(size) and size <= _LARGEST_TABLE


def _bare_code(term: Term) -> Term | None:
    """A position that is a field, without the wrapping and clamping that can never apply to it."""
    field = codes.field_of(term) if term.op == "minimum" else None
    if field is None or field.flipped or field.offset:
        return None
    return tm.apply("bitwise_and", _shifted(field.word, field.shift), field.mask)


def _as_halves(tile: Tile, name: str, variables: Sequence[str], fields: Sequence[Field]) -> list[str]:
    """Statements that leave each field in its variable as float16, two elements to an instruction."""
    halves: dict[Term, str] = {}
    lines = [
        "# A code n, put under a float16's exponent, reads as a power of two plus n. 0x6a is (a & b) ^ c."
    ]
    for variable, field in zip(variables, fields, strict=True):
        skipped, field = field.lowered(below=16, by=16)
        half = tm.cast(_shifted(field.word, skipped), torch.int16)
        word = halves.setdefault(half, f"{name}_words{len(halves) or ''}")
        moved, field = field.lowered(below=10, by=8)
        exponent = (25 - field.shift) << 10
        folded = field.offset if 0 <= -field.offset << field.shift < 1024 else 0  # into the same subtraction
        mask, base, bias = (
            hex(0x10001 * (above | n << field.shift))
            for above, n in ((0, field.mask), (exponent, field.flip), (exponent, -folded))
        )
        lines += [
            f"{variable} = tl.inline_asm_elementwise(",
            f'    "{{ .reg .b32 n, bias; shr.b32 n, $1, {moved}; lop3.b32 n, n, {mask}, {base}, 0x6a;"',
            f'    " mov.b32 bias, {bias}; sub.f16x2 $0, n, bias; }}",',
            f'    "=r,r", [{word}], tl.float16, is_pure=True, pack=2,',
            ")" + f" + {field.offset}" * (folded != field.offset),
        ]
    return [tile.assign(**{variable: half for half, variable in halves.items()}), *lines]


def _without_conversion(term: Term) -> Term | None:
    """A code as a float32, in the same way. The instruction that converts an integer is several times slower."""
    if not term.dtype.is_floating_point or term.op == "const":
        return None
    if (field := codes.field_of(term)) is None:
        if term.op != "cast" or term.args[0].dtype not in (torch.int8, torch.uint8):
            return None
        bits = tm.cast(term.args[0], torch.int32) + 0x4B400000  # 1.5 · 2²³, where a float32 counts in ones
        return tm.apply("bitcast", bits, dtype=torch.float32) - 1.5 * 2**23
    moved, field = field.lowered(below=23, by=16)
    bits = tm.apply(
        "bitwise_and", tm.cast(_shifted(field.word, moved), torch.int32), field.mask << field.shift
    )
    bits = tm.apply("bitwise_xor", bits, (150 - field.shift) << 23 | field.flip << field.shift)
    return tm.apply("bitcast", bits, dtype=torch.float32) - (2.0 ** (23 - field.shift) - field.offset)


def _shifted(word: Term, bits: int) -> Term:
    return tm.apply("shift_right", word, bits) if bits else word
