"""Cuts a group's results into pieces, and joins the pieces that need the same rows of a weight into branches.

A rotary's result is a `cat`. Each of its halves reads two rows of the weight for each element, and the same two.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.loop import numbered
from fusion_backend.ir import index as ix
from fusion_backend.ir import pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.projection.group import PLACE, Branch, WeightRows
from fusion_backend.patterns.projection.linears import Linear

_MOST_PIECES = 8  # of one result
_MOST_PRODUCTS = 8  # of one branch

# Rows of a weight: the product, each run's base row, and a fixed distance from it, or None for a range of rows.
Rows: TypeAlias = tuple[Linear, Expr, Expr | None]


@dataclass(frozen=True)
class Piece:
    """`element` gets `value`. Both are over the token, `run` and axes of their own."""

    run: Axis
    element: Term
    value: Term
    # For each read of a total: the weight's rows that it reads, and its distance from the first of them.
    reads: dict[Term, tuple[Rows, Expr]]

    @property
    def own_rows(self) -> set[tuple[Axis, Rows]]:
        """The rows of weights that this piece reads, except the rows that all runs share."""
        return {(self.run, rows) for rows, _ in self.reads.values() if rows[1] != 0 or self.run.size == 1}


def cut(element: Term, value: Term, products: Mapping[Buffer, Linear]) -> list[Piece] | None:
    """None unless each element of the result needs the products of one token, in places that no data decides."""
    token = next(iter(products.values())).token
    [element, value], [axes] = pieces.untangled([element, value], ix.by_name(element.free))
    rows = {read.indices[0] for read in tm.reads(value) if read.tensor in products}
    orders = itertools.permutations([axis for axis in axes if axis in ix.axes_of(*rows)])
    tokens = next((own for own in orders if rows == {ix.position_in(own)}), None)
    columns = [axis for axis in axes if axis not in (tokens or ())]
    if tokens is None or ix.extent(tokens) != token.size or not ix.is_static(ix.extent(columns)):
        return None
    # An axis that a sum lacks is one within a head, and a program takes all of it.
    inner = [axis for axis in columns if any(axis not in total.free for total in tm.sums(value))]
    names = ix.flattened(tokens, token) | dict(
        zip(inner, ix.fresh_axes([a.size for a in inner]), strict=True)
    )
    terms = [tm.substitute(term, names) for term in (element, value)]
    cases = pieces.cases(terms, [axis for axis in columns if axis not in inner])
    found = [_piece(own[0], own[1], token, products) for own in itertools.islice(cases, _MOST_PIECES + 1)]
    return [*filter(None, found)] if all(found) and len(found) <= _MOST_PIECES else None


def _piece(element: Term, value: Term, token: Axis, products: Mapping[Buffer, Linear]) -> Piece | None:
    totals = [read for read in tm.reads(value) if read.tensor in products]
    steps = {part: step for read in totals for part, step in ix.addends(read.indices[1]).items()}
    axes = [axis for axis in ix.by_name(element.free) if axis != token and not ix.is_fresh(axis)]
    axes.sort(key=lambda axis: -abs(steps.get(axis, 0)))
    run = Axis("run", ix.extent(axes))
    at, places = ix.flattened(axes, run), {}
    element, value = tm.substitute(element, at), tm.substitute(value, at)
    for read in (read for read in tm.reads(value) if read.tensor in products):
        addends = ix.addends(read.indices[1]).items()
        first = sum((part * step for part, step in addends if ix.axes_of(part * step) == {run}), ix.ZERO)
        distance = ix.simplify(read.indices[1] - first)
        if tm.reads(*read.args) or not all(map(ix.is_fresh, tm.index(distance).free)):
            return None
        places[read] = (products[read.tensor], first), distance
    several = {start for start, distance in places.values() if not ix.is_static(distance)}
    reads = {
        read: ((*start, None if start in several else own), own) for read, (start, own) in places.items()
    }
    return Piece(run, element, value, reads) if reads else None


def joined(all_pieces: Iterable[Piece], size: Callable[[Expr], Expr]) -> list[Branch] | None:
    """None if they would read a weight's rows twice. `size` gives the op's name for a symbolic size."""
    groups: list[list[Piece]] = []
    for piece in all_pieces:
        sharing = [own for own in groups if any(piece.own_rows & other.own_rows for other in own)]
        groups = [own for own in groups if all(own is not other for other in sharing)]
        groups.append([*itertools.chain(*sharing), piece])
    branches, left = [], dict[Linear, Expr]()
    for group in groups:
        if len(spans := _spans(group)) > _MOST_PRODUCTS:
            return None
        branches.append(_branch(group, spans, size))
        for run, rows in set().union(*(piece.own_rows for piece in group)):
            left[rows[0]] = left.get(rows[0], rows[0].column.size) - run.size * len(spans[rows])
    return branches if min(left.values(), default=0) >= 0 else None


def _spans(group: Sequence[Piece]) -> dict[Rows, range]:
    """The distances from the first row that the code may read at."""
    ends: dict[Rows, list[int]] = {}
    for rows, distance in (own for piece in group for own in piece.reads.values()):
        ends.setdefault(rows, []).extend(map(int, ix.bounds(distance)))
    return {rows: range(min(own), max(own) + 1) for rows, own in ends.items()}


def _branch(group: Sequence[Piece], spans: Mapping[Rows, range], size: Callable[[Expr], Expr]) -> Branch:
    run, products = group[0].run, dict[Rows, WeightRows]()
    for number, (rows, span) in enumerate(spans.items()):
        linear, first, _ = rows
        shape = (size(linear.token.size), 1 if first == 0 else run.size, len(span))
        row = first + span.start + (Axis(PLACE, len(span)) if len(span) > 1 else 0)
        weight = pieces.decided(tm.substitute(linear.weight, {linear.column: row}))
        products[rows] = WeightRows(
            Buffer(numbered("total", number), shape, torch.float32), weight, linear.dtype
        )
    results = []
    for piece in group:
        totals = {
            read: products[rows].total[rows[0].token, run, ix.simplify(distance - spans[rows].start)]
            for read, (rows, distance) in piece.reads.items()
        }
        results.append((piece.element, tm.rewrite([piece.value], totals.get)[0]))
    return Branch(run, tuple(products.values()), tuple(results))
