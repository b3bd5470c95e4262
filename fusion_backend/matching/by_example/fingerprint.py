"""Numbers that equal formulas share, whatever their shapes, their indices and the values of their constants.

They only propose: what they let through is checked exactly.
"""

from __future__ import annotations

import collections
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching.by_example.canonical import SYNONYMS

_PRIME = 2**61 - 1
_TRANSPARENT = {"cast", "neg", "detach", "sum", "whole"}
_ROOTS = {"sqrt": 1, "norm_root": 1, "rsqrt": -1}
_SYNONYMS = SYNONYMS | {"sigmoid": "exp", "rsqrt": "sqrt", "norm_root": "sqrt"}
_ARITHMETIC = _TRANSPARENT | {"read", "const", "index", "add", "sub", "mul", "div", "square"}
# A `cat` and an assignment to a slice choose differently.
_ARITHMETIC |= {"where", "lt", "bitwise_and", "unset"}


def functions(term: Term) -> set[str]:
    """What `term` applies beyond arithmetic."""
    return {_name(part) for part in tm.walk([term], _operands) if part.op not in _ARITHMETIC}


def is_total(term: Term) -> bool:
    """Whether `term` is an addition or a subtraction, but for casts and constant factors."""
    while term.op in ("cast", "neg", "detach", "mul", "div"):
        varying = [arg for arg in term.args if tm.reads(arg)]
        if len(varying) != 1 or (term.op == "div" and varying[0] is not term.args[0]):
            return False
        [term] = varying
    return term.op in ("add", "sub")


def occurrences(root: Term) -> collections.Counter[Any]:
    """How often each tensor appears when `root` is written out, with `x²` as `x · x`. Nothing cancels."""

    def count(term: Term, args: list[collections.Counter[Any]]) -> collections.Counter[Any]:
        own = collections.Counter([term.tensor] if term.op == "read" else [])
        return sum(args * (1 + (term.op == "square")), own)

    return tm.fold([root], count, _operands)[0]


def summed_addends(root: Term, counts: Mapping[Any, int]) -> int:
    """How many of `root`'s addends have a sum in them. `counts` has that number for tensors that it reads."""

    def count(term: Term, args: list[int]) -> int:
        return (
            sum(args)
            if term.op in ("add", "sub")
            else max([counts.get(term.tensor, term.op == "sum"), *args])
        )

    return tm.fold([root], count, _operands)[0]


class Print(NamedTuple):
    """A formula's value modulo a prime. Signs and constant factors are dropped, and all added constants are one."""

    tensors: int | None  # None for a constant
    constant: bool = False  # whether one other than 0 is added

    @property
    def value(self) -> int | None:
        return None if self.tensors is None else (self.tensors + _hashed("constant") * self.constant) % _PRIME


def argument(place: int) -> Print:
    return Print(_hashed("argument", place))


def fingerprint(root: Term, prints: Mapping[Any, Print]) -> Print:
    """`prints` has that of each tensor that `root` reads."""
    return tm.fold(
        [root], lambda t, args: prints[t.tensor] if t.op == "read" else _combine(t, args), _operands
    )[0]


def _operands(term: Term) -> tuple[Term, ...]:
    if term.op == "call":
        return tuple(arg for arg in term.args if arg.op == "whole")
    return () if term.op in ("read", "index") else term.args


def _name(term: Term) -> str:
    return term.detail[0] if term.op == "call" else _SYNONYMS.get(term.op, term.op)


def _hashed(name: str, *args: int) -> int:
    return hash((zlib.crc32(name.encode()), *sorted(args))) % _PRIME or 1


def _combine(term: Term, args: list[Print]) -> Print:
    known = [arg for arg in args if arg.tensors is not None]
    if term.op in ("add", "sub"):
        total = (sum(arg.tensors or 0 for arg in known) % _PRIME or 1) if known else None
        return Print(total, any(arg.constant for arg in args))
    if term.op == "where" and args[0].tensors is None and known:
        # Pieces count alike in any order and grouping, so they multiply; the shift tells them from a product.
        shift = _hashed("piece")
        return Print((math.prod((arg.value or 0) + shift for arg in known) - shift) % _PRIME or 1)
    if term.op in _TRANSPARENT:
        return args[0]
    if not known:
        is_zero = term.detail == 0 if term.op == "const" else term.op == "mul" and Print(None) in args
        return Print(None, not is_zero)
    if len(known) == 1 and (term.op == "mul" or (term.op == "div" and known[0] is args[0])):
        return known[0]
    if term.op in ("mul", "square", "div"):
        a, b = (arg.value or 1 for arg in (args * 2)[:2])
        return Print(a * pow(b, -1 if term.op == "div" else 1, _PRIME) % _PRIME)
    applied = _hashed(_name(term), *(arg.value or 0 for arg in known))
    if term.op == "sigmoid":
        return Print(pow(Print(applied, True).value or 1, -1, _PRIME))
    return Print(pow(applied, _ROOTS.get(term.op, 1), _PRIME))
