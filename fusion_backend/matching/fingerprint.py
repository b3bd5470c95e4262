"""A number that equal formulas share, whatever their shapes, indices and constants.

It only proposes: what it lets through is checked exactly.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable

from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term

_PRIME = 2**61 - 1
_TRANSPARENT = {"cast", "neg", "detach", "sum", "whole"}
_ROOTS = {"sqrt": 1, "norm_root": 1, "rsqrt": -1}
_SYNONYMS = {
    "max": "amax",
    "min": "amin",
    "peak": "amax",
    "sigmoid": "exp",
    "rsqrt": "sqrt",
    "norm_root": "sqrt",
}
_ARITHMETIC = _TRANSPARENT | {"read", "const", "index", "add", "sub", "mul", "div", "square"}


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


def fingerprint(root: Term, leaf: Callable[[Term], int | None]) -> int | None:
    """Evaluates `root` modulo a prime, with `leaf` for reads. Numbers and signs are dropped: they are None."""
    done: dict[Term, int | None] = {}
    for term in tm.walk([root], _operands):
        args = [done[arg] for arg in _operands(term)]
        done[term] = leaf(term) if term.op == "read" else _combine(term, args)
    return done[root]


def _operands(term: Term) -> tuple[Term, ...]:
    if term.op == "call":
        return tuple(arg for arg in term.args if arg.op == "whole")
    return () if term.op in ("read", "index") else term.args


def _name(term: Term) -> str:
    return term.detail[0] if term.op == "call" else _SYNONYMS.get(term.op, term.op)


def _hashed(name: str, *args: int) -> int:
    return hash((zlib.crc32(name.encode()), *sorted(args))) % _PRIME or 1


def _combine(term: Term, args: list[int | None]) -> int | None:
    known = [arg for arg in args if arg is not None]
    if not known or term.op in _TRANSPARENT:
        return known[0] if known else None
    if term.op in ("add", "sub"):
        return sum(known) % _PRIME or 1
    if term.op in ("mul", "square", "div"):
        a, b = (arg or 1 for arg in (args * 2)[:2])
        return a * pow(b, -1 if term.op == "div" else 1, _PRIME) % _PRIME
    if term.op == "sigmoid":
        return pow(_hashed("exp", *known), -1, _PRIME)
    return pow(_hashed(_name(term), *known), _ROOTS.get(term.op, 1), _PRIME)
