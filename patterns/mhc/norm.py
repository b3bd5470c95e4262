"""Finds a row reduction, such as an RMSNorm, that is the only consumer of the mix."""

from __future__ import annotations

import contextlib

from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import regions
from fusion_backend.matching.skeleton.layouts import Layout
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.skeleton import Bound


def after_mix(m: Bound, mix: Layout, column: Axis, placeholder: Term) -> tuple[Layout, Term] | None:
    """The norm's value, and its term over `column`, which has `placeholder` for the mix's element."""
    rows = m.scope.rows

    def expand(term: Term) -> Term | None:
        if term.op in tm.REDUCTIONS and term.detail != (column,):
            if term.op != "sum" or column in term.free or [a.size for a in term.detail] != [column.size]:
                raise Unfusable
            return tm.reduce("sum", [column], tm.substitute(term.args[0], {term.detail[0]: column}))
        if algebra.same_element(term, mix.element(column)):
            return placeholder
        if term.op != "read" or term is placeholder:
            return None
        value = (peeled := algebra.peel(term)).tensor
        if value is None or not value.is_available(m.at) or regions.may_be_one_sample(value):
            raise Unfusable
        if term.tensor is mix.value or not (peeled.free <= {column} and ix.is_static(*value.shape)):
            raise Unfusable
        return None if peeled is term else peeled

    found = regions.epilogues(mix.value, lambda value: rows.per_row(value) in (1, column.size), any_mode=True)
    for epilogue in reversed([own for own in found if own.sums and rows.per_row(own.end) == column.size]):
        for layout in rows.layouts(epilogue.end):
            with contextlib.suppress(Unfusable):
                element = epilogue.opened(layout.element(column), but=mix.value)
                for term in algebra.inline([element] if element else [], expand):
                    if term.free <= {column} and algebra.reductions(term) and not unsupported(term):
                        return layout, term
    return None
