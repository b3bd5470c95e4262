"""The pre step for a token whose product with the weight overflows.

The kernels multiply before they normalise, and they scale the weight to cut it into pieces. Either may overflow where
eager does not. A program that finds such a token takes its product again in plain float32, with the vector divided by
a *unit*, which is about its norm. It then runs the holes in a form that puts the unit back with the user's own norm.

Sums that were taken again have a negative sum of squares, which tells the backward pass that they count in units.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc.operands import Operands

_WIDTH = 256  # elements per step: few, because the program's registers are taken
_LARGEST_UNIT = 2.0**126  # for a sum of squares that is infinite


def _unit(squares: Term) -> Term:
    return tm.apply("minimum", tm.apply("maximum", tm.apply("sqrt", squares), 1.0), _LARGEST_UNIT)


def _is_squares(operands: Operands, term: Term) -> bool:
    first = operands.vectors * operands.weight.shape[0]
    return term.tensor == operands.sums and bool(ix.bounds(term.indices[1])[0] >= first)


def unit_of(operands: Operands, vector: Expr) -> Term:
    """Stands for the unit of one of a token's vectors, until `from_stored` replaces it."""
    return Buffer("units", (operands.token.size, operands.vectors), torch.float32)[operands.token, vector]


def in_units(operands: Operands, holes: Sequence[Term]) -> list[Term]:
    """`holes` for products that count in units. A unit is cancelled against the norm before the two meet."""
    Found = tuple[Term, Term | None, bool]  # a value, the unit that it counts in, and whether it has the norm

    def whole(found: Found) -> Term:
        return found[0] * found[1] if found[1] else found[0]

    def converted(term: Term, args: list[Found]) -> Found:
        if term.tensor == operands.sums:
            if _is_squares(operands, term):
                return term, None, True
            vector = (
                ix.floordiv(term.indices[1], operands.weight.shape[0]) if operands.per_stream else ix.ZERO
            )
            return term, unit_of(operands, vector), False
        has_norm = any(arg[2] for arg in args)
        if term.op in ("mul", "div"):
            (value, unit, _), other = args[::-1] if term.op == "mul" and not args[0][1] else args
            if unit and other[2]:
                return tm.apply(term.op, value, tm.apply(term.op, whole(other), unit)), None, True
            if unit:
                return tm.apply(term.op, value, whole(other)), unit, has_norm
        own = tuple(map(whole, args))
        return term if own == term.args else tm.rebuild(term, own), None, has_norm

    return [*map(whole, tm.fold(holes, converted))]


def from_stored(operands: Operands, terms: Sequence[Term], stored: Buffer) -> list[Term]:
    """`terms`, from `in_units`, over the sums in `stored`."""

    def read(term: Term) -> Term | None:
        if term.tensor == unit_of(operands, ix.ZERO).tensor:
            squares = stored[term.indices[0], operands.vectors * operands.weight.shape[0] + term.indices[1]]
            return tm.where(tm.apply("lt", squares, 0.0), _unit(-squares), 1.0)
        if term.tensor == operands.sums:
            return (
                tm.apply("abs", stored[term.indices]) if _is_squares(operands, term) else stored[term.indices]
            )
        return None

    return tm.rewrite(terms, read)


def products_in(operands: Operands, holes: Sequence[Term]) -> list[Term]:
    return [r for r in tm.reads(*holes) if r.tensor == operands.sums and not _is_squares(operands, r)]


def happened(operands: Operands, holes: Sequence[Term], rule: Callable[[Term], Term | None]) -> Term | None:
    """Whether a token's products in `holes` overflowed, as 1 or 0. `rule` says where the sums are.

    A token that holds a NaN has no better result, and does not count.
    """

    def total(terms: Sequence[Term]) -> Term:
        sums = (tm.reduce("sum", ix.by_name(term.free - {operands.token}), term) for term in terms)
        return functools.reduce(operator.add, sums)

    squares = [read for read in tm.reads(*holes) if _is_squares(operands, read)]
    if not (zeros := [read * 0.0 for read in products_in(operands, holes)]):
        return None
    found = tm.apply("ne", total(zeros), 0.0)
    if squares:
        found = tm.apply("logical_and", found, tm.apply("ge", total(squares), 0.0))
    return tm.rewrite([tm.cast(found, torch.int32)], rule)[0]


def suspects(beside: Tile, partials: Buffer) -> dict[str, Any]:
    """The first argument of `suspects_again` in `overflow.jinja`."""
    part, token, place = map(Axis, ("part", "suspect", "place"), partials.shape)
    width = block_for(place.size)
    load = beside.sibling({place: width}).load(partials[part, token, place])
    return {"parts": part.size, "width": width, "load": load}


def sums_again(operands: Operands, beside: Tile, stored: Buffer) -> dict[str, Any]:
    """The argument of `sum_again` in `overflow.jinja`, which writes a token's sums to `stored`."""
    length = operands.weight.shape[1]
    vector, row = (
        Axis("vector", operands.token.size * operands.vectors),
        Axis("row", operands.weight.shape[0]),
    )
    k, width = Axis("k", length), min(_WIDTH, block_for(length))
    wide, scalars = beside.sibling({k: width}), beside.sibling({})
    scalars.define(squares := Buffer("squares", (), torch.float32)[()], "squares")
    product_place, squares_place = operands.places(vector, row)
    return {
        "vectors": operands.vectors,
        "rows": row.size,
        "length": length,
        "width": width,
        "x": wide.load(operands.of_vector(vector, k)),
        "w": wide.load(operands.weight[row, k]),
        "unit": scalars.assign(unit=_unit(squares)),
        "store_product": scalars.write(stored[product_place], "product"),
        "store_squares": scalars.write(stored[squares_place], "-squares"),
    }
