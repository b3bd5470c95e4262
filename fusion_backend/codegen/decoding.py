"""The decoding hole: writes the code that turns stored codes into a block of an operand, in registers.

A word is loaded once, however many codes it holds, and so is a scale that a group of them shares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen import halves, naming, printer, tables
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import algebra, codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term


def in_words(term: Term, axis: Axis, planner: Planner) -> Term:
    """`term` with wider loads, where the layout allows: of bytes that it joins, and of packed bytes in pairs.

    Shared memory can transpose only 16-bit elements, and one instruction then decodes a code from each of two.
    Other bytes are loaded in pairs if their alignment allows nothing wider.
    """
    term = codes.without_cats(term, axis)
    in_pairs = bool(codes.packing(term, axis).within) or bytes_per_load(term, planner.strides) == 2

    def widened(part: Term) -> Term | None:
        if part.op == "bitcast":
            return _joined(part, planner)
        if not in_pairs or part.op != "read" or part.dtype not in (torch.int8, torch.uint8):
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


def bytes_per_load(term: Term, strides: Callable[[Any], Sequence[Expr]]) -> int:
    """How many bytes of the codes in `term` one instruction can load, up to 16.

    Their tensor, and each symbolic stride of it, is taken to be aligned.
    """

    def run(read: Term) -> int:
        offset = sum((i * step for i, step in zip(read.indices, strides(read.tensor), strict=True)), ix.ZERO)
        addends = ix.addends(ix.simplify(offset))
        fastest = [
            part for part, step in addends.items() if step == 1 and part != 1 and not tm.lookups([part])
        ]
        lengths = [part.args[1] for part in fastest if isinstance(part, ix.Remainder)]
        steps = [step for part, step in addends.items() if part not in fastest]
        elements = math.gcd(16, *map(int, filter(ix.is_static, steps + lengths))) if fastest else 1
        return min(16, elements * read.dtype.itemsize)

    # Scales may be bytes too, but are in a smaller tensor than the codes, or else in shorter runs.
    return max(((_typical_size(read.tensor), run(read)) for read in codes.stored(term)), default=(0, 16))[1]


def _typical_size(tensor: Any) -> int:
    return int(ix.numel(filter(ix.is_static, tensor.shape))) * tensor.dtype.itemsize


def _joined(bitcast: Term, planner: Planner) -> Term | None:
    first, count = bitcast.args[0], len(bitcast.args)
    if first.op != "read" or (view := planner.reinterpreted(first.tensor, bitcast.dtype)) is None:
        return None
    *outer, last = first.indices
    neighbours = tuple(first.tensor[(*outer, last + at)] for at in range(count))
    if neighbours != bitcast.args or ix.mod(last, count) != 0:
        return None
    return view[(*outer, ix.floordiv(last, count))]


@dataclass(frozen=True)
class Decoded:
    """A block of an operand as planes, one for each code that a word holds."""

    statements: str  # that leave each plane in its variable
    planes: tuple[str, ...]
    extents: Mapping[Axis, int]  # of the digits of a position across the block
    within: tuple[Axis, ...]  # the digits that choose a plane

    def joined(self, height: int, variables: Sequence[str] = ()) -> str:
        """The code for the planes, or for `variables` as wide, as one block in order. No data moves."""
        variables = variables or self.planes
        if not self.within:
            return variables[0]
        while half := len(variables) // 2:
            variables = [
                f"tl.join({a}, {b})" for a, b in zip(variables[:half], variables[half:], strict=True)
            ]
        dims = [*(digit for digit in self.extents if digit not in self.within), *self.within]
        code, order = variables[0], [1 + dims.index(digit) for digit in self.extents]
        if order != sorted(order):
            code += f".reshape{(height, *(self.extents[digit] for digit in dims))}.permute{(0, *order)}"
        return f"{code}.reshape({height}, {math.prod(self.extents.values())})"


def decoded(
    beside: Tile, name: str, term: Term, blocks: dict[Axis, int], dtype: torch.dtype, pads_down: bool = True,
    per_thread: int | None = None,
) -> str:  # fmt: skip
    """Statements that leave a block of `term` in `name`. The arguments are those of `in_planes`."""
    found = in_planes(beside, name, term, blocks, dtype, pads_down, per_thread)
    return found.statements + f"\n{name} = {found.joined(next(iter(blocks.values())))}" * bool(found.within)


def in_planes(
    beside: Tile, name: str, term: Term, blocks: dict[Axis, int], dtype: torch.dtype, pads_down: bool,
    per_thread: int | None = None,
) -> Decoded:  # fmt: skip
    """A block of `term` as `dtype`. Its padding is zero, or a bare code.

    `blocks` has the axis that runs down, which the template defines, and then the one across, counted from 0.
    Without `pads_down`, the rows past the end may hold anything. A thread takes `per_thread` codes side by side, if
    that is given, and otherwise as many as one load brings.

    Triton decodes in the tensor cores' own layout only if every input is a block that is loaded from memory.
    A scalar or a mask makes the decoded block go through shared memory.
    """
    (down, height), (across, width) = blocks.items()
    if term.op == "cast" and term.dtype == dtype and term.args[0].dtype.is_floating_point:
        term = term.args[0]  # It is rounded below.
    found = _usable_packing(term, across, width)
    first, *others = found.digits
    extents = {first: width // int(ix.numel(d.size for d in others))} | {d: int(d.size) for d in others}
    kept = {digit: extent for digit, extent in extents.items() if digit not in found.within}
    word = Axis(f"{name}_word", ix.numel(digit.size for digit in kept))
    shape = [height, math.prod(kept.values())]
    tile = beside.sibling({down: height, word: shape[1]})
    lines = [f"{word} = {tile.lanes(word)}"]
    if per_thread:
        run = max(per_thread // len(found.planes), 1)
        lines = [
            f"{word} = tl.max_contiguous(tl.arange(0, {shape[1]}), {run})[None, :]  # to lie as the input does"
        ]
    planes = [tm.substitute(plane, ix.flattened([*kept], word)) for plane in found.planes]
    variables = [f"{name}_plane{at}" for at in range(len(planes))] if found.within else [name]
    lines += _shared_reads(tile, name, found.planes, {down: height}, kept, word)
    mask = tile.mask([word, down] if pads_down else [word])
    scaled = halves.as_scaled(planes, dtype) if found.within else []
    if scaled and all(own.field.word.free >= {down, word} for own in scaled):  # Else it must be broadcast.
        lines += halves.statements(tile, name, dict(zip(variables, scaled, strict=True)), dtype)
        if mask and not found.are_fields:
            lines += [f"{variable} = tl.where({mask}, {variable}, 0.0)" for variable in variables]
        return Decoded("\n".join(lines), tuple(variables), extents, found.within)
    notes: list[str] = []
    planes = algebra.inline(planes, lambda part: _without_conversion(part, notes))
    lines += tables.looked_up(tile, name, planes, shape)
    lines += [*dict.fromkeys(notes), tile.assign(**dict(zip(variables, planes, strict=True)))]
    for variable, plane in zip(variables, planes, strict=True):
        value = f"tl.where({mask}, {variable}, 0.0)" if mask else variable
        value = value if plane.free >= {down, word} else f"tl.broadcast_to({value}, {shape})"
        lines += [f"{variable} = {value}.to({printer.TRITON_TYPES[dtype]})"]
    return Decoded("\n".join(lines), tuple(variables), extents, found.within)


def bytes_beside_codes(term: Term, down: Axis, across: Axis) -> int:
    """What a block of `term` loads for each of its elements, apart from codes: scales that its words do not share."""
    found = _usable_packing(term, across, block_for(across.size))
    innermost = [digit for digit in found.digits if digit not in found.within][-1:]
    reads = [r for r in tm.reads(*found.planes) if r.free >= {down, *innermost} and not tables.is_an_entry(r)]
    word = max((read.dtype.itemsize for read in codes.stored(*found.planes) if read in reads), default=0)
    return math.ceil((sum(read.dtype.itemsize for read in reads) - word) / len(found.planes))


def _usable_packing(term: Term, across: Axis, width: int) -> codes.Packing:
    """The packing of `term`, or a single plane where its digits do not make up a block that is `width` wide."""
    found = codes.packing(term, across)
    first, *others = found.digits
    if any(block_for(d.size) != d.size for d in others) or (first in found.within and width != across.size):
        return codes.Packing(term, (across,), ())
    return found


def _shared_reads(
    tile: Tile, name: str, planes: Sequence[Term], rows: dict[Axis, int], digits: dict[Axis, int], word: Axis
) -> list[str]:
    """Statements that load once what a group of words shares, such as a scale. Tells `tile` where it is."""
    [(down, height)], width = rows.items(), math.prod(digits.values())

    def outer_digits(read: Term) -> list[Axis]:
        return [*digits][: max((at for at, digit in enumerate(digits, 1) if digit in read.free), default=0)]

    def is_shared(term: Term) -> bool:
        return term.op == "read" and len(outer_digits(term)) < len(digits)

    lines = []
    for read in filter(is_shared, tm.walk(planes, lambda t: () if is_shared(t) else t.args)):
        variable, outer = tile.variable(f"{name}_{naming.stem(read)}"), outer_digits(read)
        if outer:
            group = Axis(f"{variable}_group", ix.numel(digit.size for digit in outer))
            count, tall = math.prod(digits[digit] for digit in outer), height if down in read.free else 1
            groups = tile.sibling(rows | {group: count})
            spread = f"tl.broadcast_to({variable}[:, :, None], [{tall}, {count}, {width // count}])"
            lines += [
                f"{group} = {groups.lanes(group)}",
                groups.assign(**{variable: tm.substitute(read, ix.flattened(outer, group))}),
                f"{variable} = {spread}.reshape({tall}, {width})",
            ]
        elif down not in read.free and not read.args and read.dtype.is_floating_point:
            lines += [
                f"{variable} = tl.load({tile.pointer(read)} + tl.zeros([1, 1], tl.int32)).to(tl.float32)"
            ]
        else:
            continue
        tile.define(tm.substitute(read, ix.flattened([*digits], word)), variable)
    return lines


def _without_conversion(term: Term, notes: list[str]) -> Term | None:
    """A code as a float32, by way of its mantissa. The instruction that converts an integer is several times slower.

    `notes` gains the kernel's comments on the constants.
    """
    if not term.dtype.is_floating_point or term.op == "const":
        return None
    if (field := codes.field_of(term)) is None:
        if term.op != "cast" or term.args[0].dtype not in (torch.int8, torch.uint8):
            return None
        if (byte := term.args[0]).op == "read" and byte.dtype == torch.int8:
            bias = 2.0**23 + 128
            notes.append(
                f"# Each byte gains 128 (0x80) in the mantissa of 2**23 (0x4b000000). {bias} is 2**23 + 128."
            )
            return tm.apply("biased_byte", byte, dtype=torch.float32) - bias
        bits, bias = 0x4B400000, 1.5 * 2**23
        notes.append(f"# {bits} has the bits of {bias} = 1.5 * 2**23, where a float32 counts in ones.")
        return tm.apply("bitcast", tm.cast(byte, torch.int32) + bits, dtype=torch.float32) - bias
    moved, field = field.lowered(below=23, by=16)
    word, power = tm.cast(codes.shifted(field.word, moved), torch.int32), 23 - field.shift
    mask, base = field.mask << field.shift, (127 + power) << 23 | field.flip << field.shift
    bias = 2.0**power - field.offset
    notes += [
        "# A code goes into the mantissa of a power of two, which is then subtracted. 0x6a is (a & b) ^ c.",
        f"# Bits {mask:#x}: {base:#x} is 2**{power}{' with a sign bit to flip' * bool(field.flip)}, "
        f"and {bias} is 2**{power} {'-' if field.offset > 0 else '+'} {abs(field.offset)}.",
    ]
    return tm.apply("bitcast", tm.apply("mask_and_flip", word, mask, base), dtype=torch.float32) - bias
