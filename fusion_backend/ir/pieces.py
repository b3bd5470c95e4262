"""Cuts axes where a term tells their parts apart: into digits at a division, into segments at a `cat`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import intervals
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.pointwise import on_integers
from fusion_backend.ir.term import Term

_DIVISIONS = {"floor_divide": ix.floordiv, "remainder": ix.mod}


def digits(terms: Iterable[Term], axes: Sequence[Axis]) -> dict[Axis, list[Axis]]:
    """Each axis as row-major digits, split wherever an index of `terms` divides it evenly."""
    found = {axis: [axis] for axis in axes}
    indices = {index for term in tm.walk(terms) for index in term.indices}
    while True:
        ours = {digit for own in found.values() for digit in own}
        divisions = sorted({d for index in indices for d in index.atoms(ix.Quotient, ix.Remainder)}, key=str)
        divisions.sort(key=lambda d: -d.args[1] if ix.is_static(d.args[1]) else 0)  # The highest digit first.
        for axis, divisor in (division.args for division in divisions if division.args[0] in ours):
            if (count := ix.exact_quotient(axis.size, divisor)) is not None:
                high, low = Axis(f"{axis.name}h", count), Axis(f"{axis.name}l", divisor)
                indices = {ix.substitute(index, {axis: high * divisor + low}) for index in indices}
                found = {
                    a: [d for old in own for d in ([high, low] if old == axis else [old])]
                    for a, own in found.items()
                }
                break
        else:
            return found


def untangled(terms: Sequence[Term], *groups: Sequence[Axis]) -> tuple[list[Term], list[list[Axis]]]:
    """Splits each axis of `groups` that an index of `terms` divides, as reading through a reshape does."""
    found = digits(terms, [axis for group in groups for axis in group])
    split = {axis: ix.flatten(own, [digit.size for digit in own]) for axis, own in found.items()}
    return [tm.substitute(term, split) for term in terms], [
        [d for axis in group for d in found[axis]] for group in groups
    ]


def cat_boundaries(term: Term, axis: Axis, most: int) -> set[Expr]:
    """The positions inside `axis` at which `term` passes from one piece of a `cat` to the next.

    It looks into the pieces too, unless there are more than `most`.
    """
    found = _outer_boundaries(term, axis)
    for start, length in segments(axis.size, found) if 0 < len(found) < most else ():
        inner = Axis(axis.name, length)
        if length not in (1, axis.size):
            piece = decided(tm.substitute(term, {axis: start + inner}))
            found |= {sympy.expand(start + boundary) for boundary in cat_boundaries(piece, inner, most)}
    return found


def _outer_boundaries(term: Term, axis: Axis) -> set[Expr]:
    found = set()
    for lookup in (lookup for part in tm.walk([term]) for lookup in tm.lookups(part.indices)):
        clamp = lookup.term
        if clamp.op == "minimum" and clamp.args[0].op == "maximum" and clamp.args[0].args[0].op == "index":
            start = sympy.expand(axis - clamp.args[0].args[0].detail)
            found |= set() if ix.axes_of(start) else {start, start + lookup.size}
    return {boundary for boundary in found if _is_less(0, boundary) and _is_less(boundary, axis.size)}


def segments(size: Expr, boundaries: Iterable[Expr]) -> list[tuple[Expr, Expr]]:
    """The start and the length of each segment between boundaries."""
    edges = [ix.ZERO, size]
    for boundary in sorted(boundaries, key=str):
        places = [
            at
            for at in range(1, len(edges))
            if _is_less(edges[at - 1], boundary) and _is_less(boundary, edges[at])
        ]
        for at in places:
            edges.insert(at, boundary)
    return [(start, sympy.expand(end - start)) for start, end in itertools.pairwise(edges)]


def cases(terms: Sequence[Term], axes: Sequence[Axis]) -> Iterator[Sequence[Term]]:
    """`terms` on each part of `axes` in which no comparison of one position with a size changes its answer."""
    terms, [axes] = untangled(terms, axes)
    terms = [decided(term) for term in terms]
    for part in tm.walk(terms):
        if (
            part.op == "lt"
            and all(map(_is_position, part.args))
            and len(part.free) == 1
            and part.free <= {*axes}
        ):
            [axis], gap = part.free, sympy.expand(part.args[1].detail - part.args[0].detail)
            # `axis < boundary`, or `axis >= boundary`
            for boundary in (b for b in (gap + axis, axis - gap + 1) if not ix.axes_of(b)):
                if len(found := segments(axis.size, [boundary])) == 2:
                    for start, length in found:
                        inner = [Axis(axis.name, length)] * (length != 1)
                        moved = [tm.substitute(term, {axis: start + sum(inner)}) for term in terms]
                        yield from cases(moved, [*(own for own in axes if own != axis), *inner])
                    return
    yield terms


def decided(term: Term) -> Term:
    """`term` without the choices that the ranges of its axes settle."""

    def settle(part: Term) -> Term | None:
        if part.op == "where" and part.args[0].op == "const":
            return tm.cast(part.args[1 if part.args[0].detail else 2], part.dtype)
        is_constant = part.args and all(
            arg.op == "const" and not arg.dtype.is_floating_point for arg in part.args
        )
        if is_constant and (value := on_integers(part, [arg.detail for arg in part.args])) is not None:
            return tm.const(value, part.dtype)
        if part.op == "cast" and part.dtype == torch.int64 and (narrow := part.args[0]).op == "cast":
            position = narrow.args[0]
            is_kept = (
                position.op == "index"
                and narrow.dtype == torch.int32
                and ix.within(position.detail, 0, 2**31)
            )
            return position if is_kept else None
        if part.op in ("read", "index") and part.args:
            plain = {at: at.term.detail for at in tm.lookups(part.indices) if at.term.op == "index"}
            plain = {at: position for at, position in plain.items() if ix.within(position, 0, at.size)}
            indices = [ix.substitute(i, plain) for i in part.indices]
            return tm.read(part.tensor, indices) if part.op == "read" else tm.index(indices[0])
        if part.op in ("add", "sub") and all(map(_is_position, part.args)):
            a, b = (sympy.sympify(arg.detail) for arg in part.args)
            position = ix.simplify(a + b if part.op == "add" else a - b)
            if not any(arg.args for arg in part.args) and not _may_wrap(position):
                return tm.index(position)
        if part.op in _DIVISIONS and part.args[0].op == "index" and part.args[1].op == "const":
            position, divisor = (sympy.sympify(arg.detail) for arg in part.args)
            if ix.bounds(position)[0].is_nonnegative:
                return tm.index(_DIVISIONS[part.op](position, divisor))
        if part.op in ("lt", "maximum", "minimum") and all(map(_is_position, part.args)):
            least, most = ix.bounds(sympy.sympify(part.args[0].detail - part.args[1].detail))
            if part.op == "lt":
                return (
                    tm.const(bool(most.is_negative), torch.bool)
                    if most.is_negative or least.is_nonnegative
                    else None
                )
            if least.is_nonnegative or most.is_nonpositive:
                return part.args[0 if bool(least.is_nonnegative) == (part.op == "maximum") else 1]
        return None

    return tm.rewrite([term], settle)[0]


def _may_wrap(position: Expr) -> bool:
    """Whether its constants take it past int64, as `sys.maxsize` may."""
    return not intervals.of_dtype(torch.int64).holds(intervals.of_index(position, position.free_symbols))


def _is_position(term: Term) -> bool:
    return term.op in ("index", "const") and term.dtype == torch.int64


def _is_less(a: Expr, b: Expr) -> bool:
    return bool(sympy.expand(b - a).is_positive)
