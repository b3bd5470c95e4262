"""Finds code that needs nothing but whole rows of one value, such as a norm that follows it."""

from __future__ import annotations

import itertools

from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Unfusable
from fusion_backend.matching.skeleton import growing
from fusion_backend.matching.skeleton.row_hole import may_be_one_sample
from fusion_backend.matching.skeleton.rows import Layout, Rows


def row_epilogue(
    rows: Rows, source: Layout, column: Axis, placeholder: Term, at: Value
) -> tuple[Layout, Term] | None:
    """The one value through which `source` is used, if it is computed row by row with a sum.

    The term is over `column`, and has `placeholder` for the source's element. What else it reads is
    the same for all rows and available before `at`.
    """
    found: dict[Value, tuple[Layout, Term]] = {}
    done: dict[Term, Term] = {}

    def expand(term: Term) -> Term | None:
        if term.op in tm.REDUCTIONS and term.detail != (column,):
            if term.op != "sum" or column in term.free or [a.size for a in term.detail] != [column.size]:
                raise Unfusable
            return tm.reduce("sum", [column], tm.substitute(term.args[0], {term.detail[0]: column}))
        if term.tensor is source.value and algebra.same_element(term, source.element(column)):
            return placeholder
        if term.tensor in found:
            return algebra.opened(term)
        if isinstance(term.tensor, Value):
            peeled = algebra.peel(term)
            if term.tensor is source.value or peeled.op != "read" or not peeled.tensor.is_available(at):
                raise Unfusable
            if not (peeled.free <= {column} and ix.is_static(*peeled.tensor.shape)) or may_be_one_sample(
                peeled.tensor
            ):
                raise Unfusable
            return None if peeled is term else peeled
        return None

    def joins(value: Value) -> bool:
        width = rows.per_row(value)
        for layout in rows.layouts(value) if value.body and width in (1, column.size) else ():
            try:
                element = value.at(layout.element(column if width != 1 else ix.ZERO).indices)
                [term] = algebra.inline([element], expand, done)  # type: ignore[list-item]
            except Unfusable:
                continue
            if term.free <= {column} and not unsupported(term):
                found[value] = layout, term
                return True
        return False

    grown = list(
        itertools.islice(growing.forward(source.value, lambda v: v.users, joins), limits.LONGEST_EPILOGUE)
    )
    used = [
        value
        for value in (source.value, *grown)
        if (value is source.value or not value.is_view) and value.outside_uses(found)
    ]
    if len(used) != 1 or used[0] not in found or rows.per_row(used[0]) != column.size:
        return None
    layout, term = found[used[0]]
    return (layout, term) if any(part.op == "sum" for part in tm.walk([term])) else None
