"""Decodes packed codes in float16 or bfloat16, where one instruction serves two elements."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import printer
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import algebra, codes
from fusion_backend.ir import term as tm
from fusion_backend.ir.codes import Field
from fusion_backend.ir.term import Term

_MANTISSA_BITS = {torch.float16: 10, torch.bfloat16: 7}
_FMA = {torch.float16: "fma.rn.f16x2", torch.bfloat16: "fma.rn.bf16x2"}


@dataclass(frozen=True)
class ScaledField:
    """`field * scale + offset`. A plane may end after the field, or after the scale."""

    field: Field
    operands: tuple[Term, ...]  # the scale and the offset


def as_scaled(planes: Sequence[Term], dtype: torch.dtype) -> list[ScaledField]:
    """The planes, if `dtype` holds all their operands, so that only the result is rounded. Otherwise nothing."""
    found = [own for plane in planes if dtype in _FMA and (own := _scaled(plane, dtype))]
    return found if len(found) == len(planes) else []


def _scaled(plane: Term, dtype: torch.dtype) -> ScaledField | None:
    if field := codes.field_of(plane):
        return ScaledField(field, ())
    for product, offset in [(plane, None), *_sides(plane, "add", dtype)]:
        for code, scale in _sides(product, "mul", dtype):
            if field := codes.field_of(code):
                return ScaledField(field, (scale, offset) if offset else (scale,))
    return None


def _sides(term: Term, op: str, dtype: torch.dtype) -> list[tuple[Term, Term]]:
    """If `term` is an `op`, each order of its arguments in which the second is a tensor of `dtype`.

    A Python number will not do, because PyTorch applies it unrounded.
    """
    term = algebra.peel(term)
    orders = [(term.args[at], term.args[1 - at]) for at in range(2 * (term.op == op))]
    return [(a, b) for a, b in orders if (own := algebra.peel(b)).op == "read" and own.dtype == dtype]


def statements(tile: Tile, name: str, planes: dict[str, ScaledField], dtype: torch.dtype) -> list[str]:
    """Statements that leave each plane in the variable named for it."""
    variables: dict[Term, str] = {}

    def variable(term: Term, stem: str) -> str:
        return variables.get(term) or variables.setdefault(term, tile.variable(f"{name}_{stem}"))

    kind, lines = printer.TRITON_TYPES[dtype], []
    for plane, scaled in planes.items():
        skipped, field = scaled.field.lowered(below=16, by=16)
        arguments = [variable(tm.cast(codes.shifted(field.word, skipped), torch.int16), "words")]
        for operand, stem in zip(scaled.operands, ("scales", "offsets"), strict=False):
            arguments.append(f"{variable(operand, stem)}.to({kind})")
        assembly = "\n".join(f'    "{line}"' for line in _assembly(field, len(scaled.operands), dtype))
        lines += [
            f"{plane} = tl.inline_asm_elementwise(",
            f"{assembly},",
            f'    "=r{",r" * len(arguments)}", [{", ".join(arguments)}], {kind}, is_pure=True, pack=2,',
            ")",
        ]
    note = (
        "# A code goes into the mantissa of a power of two, which is then subtracted. 0x6a is (a & b) ^ c.",
        f"# Each constant is two {kind.removeprefix('tl.')} numbers, of which {_twice(1.0, dtype)} is 1.",
    )
    return [tile.assign(**{own: term for term, own in variables.items()}), *note, *lines]


def _assembly(field: Field, operands: int, dtype: torch.dtype) -> list[str]:
    """Reads the words from `$1`, and any scales and offsets from `$2` and `$3`. sm_80 has no `sub` for bfloat16."""
    mantissa, fma = _MANTISSA_BITS[dtype], _FMA[dtype]
    moved, field = field.lowered(below=mantissa, by=8)
    power = 2 ** (mantissa - field.shift)
    mask, flip = (0x10001 * (bits << field.shift) for bits in (field.mask, field.flip))
    base = hex(int(_twice(power, dtype), 16) | flip)
    is_exact = abs(field.offset - power) <= 2 << mantissa  # Up to there, `dtype` holds every integer.
    addends = [field.offset - power] if is_exact else [-power, field.offset]
    steps = [f"mov.b32 c, {_twice(addend, dtype)}; {fma} n, n, one, c;" for addend in addends]
    if operands:
        steps.append(f"mov.b32 c, {'$3' if operands == 2 else _twice(-0.0, dtype)}; {fma} n, n, $2, c;")
    return [
        f"{{ .reg .b32 n, c, one; mov.b32 one, {_twice(1.0, dtype)};",
        f" shr.b32 n, $1, {moved}; lop3.b32 n, n, {mask:#x}, {base}, 0x6a;",
        f" {' '.join(steps)} mov.b32 $0, n; }}",
    ]


def _twice(number: float, dtype: torch.dtype) -> str:
    """The bits of a register that holds `number` in both halves."""
    half = struct.pack("<e", number) if dtype == torch.float16 else struct.pack("<f", number)[2:]
    return hex(int.from_bytes(2 * half, "little"))
