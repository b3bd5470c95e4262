"""Quantised codes: which reads of a term are codes, and how they are packed into bytes or wider words.

No format is listed. A term is cut into *planes*, one for each code that a word holds, and a plane is
evaluated at every value of the bits that it reads.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.pointwise import on_integers
from fusion_backend.ir.term import Term

CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
WORDS = (torch.int16, torch.int32, torch.int64)  # These hold codes where bits are taken out of them.
_MOST_PLANES = 32


def stored(*terms: Term) -> list[Term]:
    """The reads of codes in `terms`: of 8-bit tensors, and of wider integers that are masked or shifted."""
    # A position in a table may be a code. One in a matrix, such as a page's number, is none.
    parts = tm.walk(terms, lambda t: () if t.op == "read" and len(t.indices) > 1 else t.args)
    masked = (part.args[0] for part in parts if part.op in ("bitwise_and", "shift_right"))
    unpacked = set(tm.walk(masked, lambda t: () if t.op == "read" else t.args))
    return [r for r in tm.reads(*terms) if r.dtype in CODES or (r.dtype in WORDS and r in unpacked)]


@dataclass(frozen=True)
class Field:
    """`offset` plus the `width` bits of `word` from `shift` on, whose highest is inverted if `flipped`.

    A signed code has its highest bit flipped, and minus that bit's value as its offset.
    """

    word: Term
    shift: int
    width: int
    flipped: bool
    offset: int

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1

    @property
    def flip(self) -> int:
        return self.flipped << self.width - 1

    def lowered(self, below: int, by: int) -> tuple[int, Field]:
        """How far to shift the word so that the field lies `below` a bit, and the field then.

        That is a multiple of `by` where one will do, so that the fields of a word share shifts.
        """
        shifts = (0, self.shift // by * by, self.shift)
        moved = next(n for n in shifts if self.shift - n + self.width <= below)
        return moved, replace(self, shift=self.shift - moved)


def shifted(word: Term, bits: int) -> Term:
    return tm.apply("shift_right", word, bits) if bits else word


def field_of(term: Term) -> Field | None:
    """`term` as a field of fewer than eight bits, if it is one for every value of its word, and within ±256."""
    parts = list(tm.walk([term], lambda t: () if t.op == "read" else t.args))
    words = [part for part in parts if part.op in ("read", "index")]
    if len(words) != 1 or words[0].op != "read" or words[0].dtype not in (torch.int8, torch.uint8, *WORDS):
        return None
    [word], used = words, _bits_used(parts)
    if not used or max(used) - (low := min(used)) >= 8:
        return None
    table = []
    for code in range(2 << max(used) - low):
        values: dict[Term, int | None] = {word: tm.const(code << low, word.dtype).detail}
        for part in parts:
            values.setdefault(part, on_integers(part, [] if part is word else [values[a] for a in part.args]))
        if (value := values[term]) is None or abs(value) > 256:
            return None
        table.append(value)
    for shift, width, flipped in itertools.product(range(8), range(1, 8), (False, True)):
        field = Field(word, low + shift, width, flipped, min(table))
        if all(v == ((n >> shift & field.mask) ^ field.flip) + field.offset for n, v in enumerate(table)):
            return field if 1 << shift + width <= len(table) else None
    return None


def _bits_used(parts: Sequence[Term]) -> frozenset[int]:
    """The bits of the one word in `parts` that the last of them may depend on."""
    none = frozenset[int]()
    found: dict[Term, list[frozenset[int]]] = {}  # for each of a value's 64 bits
    for part in parts:
        args = [] if part.op == "read" else [found[arg] for arg in part.args]
        number = part.args[-1].detail if args and part.args[-1].op == "const" else None
        is_integer = not any(t.dtype.is_floating_point or t.dtype == torch.bool for t in (part, *part.args))
        if part.op == "read":
            bits = [frozenset([at]) for at in range(64)]
        elif is_integer and part.op == "cast":
            bits = args[0]
        elif part.op == "bitwise_and" and number is not None:
            bits = [own if number >> at & 1 else none for at, own in enumerate(args[0])]
        elif part.op == "shift_right" and number is not None:
            bits = (args[0] + args[0][-1:] * 64)[number : number + 64]
        elif part.op == "shift_left" and number is not None:
            bits = ([none] * number + args[0])[:64]
        else:
            bits = [none.union(*itertools.chain(*args))] * 64
        if not part.dtype.is_floating_point and part.dtype != torch.bool:
            size = 8 * part.dtype.itemsize
            bits = bits[:size] + [bits[size - 1] if part.dtype.is_signed else none] * (64 - size)
        found[part] = bits
    return none.union(*found[parts[-1]])


@dataclass(frozen=True)
class Packing:
    """`term` over the row-major `digits` of an axis. The digits `within` choose a code within a word."""

    term: Term
    digits: tuple[Axis, ...]
    within: tuple[Axis, ...]

    @functools.cached_property
    def planes(self) -> list[Term]:
        """`term` at each value of the digits `within`."""
        if not self.within:
            return [self.term]
        places = itertools.product(*(range(digit.size) for digit in self.within))
        return [_fixed(self.term, dict(zip(self.within, place, strict=True))) for place in places]

    @functools.cached_property
    def are_fields(self) -> bool:
        """Whether each element is a small integer that only the bits of its word decide."""
        return bool(self.within) and all(map(field_of, self.planes))

    def planes_first(self, axis: Axis) -> Expr:
        """The position of the element that comes at `axis`, if they are sorted by plane."""
        place = ix.flattened(sorted(self.digits, key=lambda digit: digit not in self.within), axis)
        return ix.flatten([place[digit] for digit in self.digits], [digit.size for digit in self.digits])


@functools.lru_cache(maxsize=256)  # A plan asks often, and only of an op's terms, which hold no graph.
def packing(term: Term, axis: Axis) -> Packing:
    """How the codes that `term` reads are laid out along `axis`, whose size is static."""
    if not stored(term):
        return Packing(term, (axis,), ())
    term = without_cats(term, axis)
    [term], [digits] = pieces.untangled([term], [axis])
    within: list[Axis] = []
    for digit in reversed(digits):
        count = digit.size * ix.numel(other.size for other in within)
        if count <= _MOST_PLANES and not count & count - 1 and len(digits) > 1:
            words = {frozenset(stored(_fixed(term, {digit: at}))) for at in range(digit.size)}
            within = [digit, *within] if len(words) == 1 and all(words) else within
    return Packing(term, tuple(digits), tuple(within))


def without_cats(term: Term, axis: Axis) -> Term:
    """`term` with each `cat` of equal pieces along `axis` as a choice by one digit of the position."""
    term = _without_cat(term, axis)  # A piece may span several groups, whose digits would hide where it ends.
    [split], [digits] = pieces.untangled([term], [axis])
    changed = functools.reduce(_without_cat, digits, split)
    return term if changed is split else tm.substitute(changed, ix.flattened(digits, axis))


def _without_cat(term: Term, digit: Axis) -> Term:
    found = pieces.segments(digit.size, pieces.cat_boundaries(term, digit, _MOST_PLANES))
    if not 1 < len(found) <= _MOST_PLANES or len(sizes := {size for _, size in found}) > 1:
        return term
    inner = Axis(f"{digit.name}p", size := sizes.pop())
    *parts, choice = [_fixed(term, {digit: start + (inner if size != 1 else 0)}) for start, _ in found]
    for at, part in reversed(list(enumerate(parts, 1))):
        choice = tm.where(tm.apply("lt", tm.index(ix.floordiv(digit, size)), at), part, choice)
    return tm.substitute(choice, {inner: ix.mod(digit, size)})


def _fixed(term: Term, place: Mapping[Axis, Expr]) -> Term:
    return pieces.decided(tm.substitute(term, place))
