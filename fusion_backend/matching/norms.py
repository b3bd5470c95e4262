"""Finds the tensors whose rows are normalised, however the sum of squares is spelt."""

from __future__ import annotations

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra, outline
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.rowwise import Rows


def normalised_tensors(graph: Graph) -> list[Rows]:
    """Each tensor whose rows' sums of squares the graph takes."""
    found: dict[Term, Rows] = {}
    for value in graph:
        for at, rows in enumerate(summed_squares(value)):
            tokens = ix.numel([rows.count]).free_symbols - rows.column.size.free_symbols
            static = graph.assuming_static(but=tokens).value(value.node)
            for rows in summed_squares(static)[at : at + 1]:
                if ix.is_static(rows.column.size):
                    found.setdefault(rows.element, rows)
    return list(found.values())


def summed_squares(value: Value) -> list[Rows]:
    """The tensors whose rows' sums of squares are in the body of `value`."""
    if not _may_sum_squares(value):
        return []
    found = []
    for total in tm.walk([value.body] if value.body else []):
        if total.op == "sum" and total.free <= set(value.axes) and (square := _sum_of_squares(total)):
            element, columns = square
            tokens = ix.by_name(total.free)
            row = Axis("token", ix.numel(axis.size for axis in tokens)) if tokens else ix.ZERO
            column = Axis("k", ix.numel(axis.size for axis in columns))
            found.append(
                Rows(
                    tm.substitute(element, ix.flattened(tokens, row) | ix.flattened(columns, column)),
                    row,
                    column,
                )
            )
    return found


def _may_sum_squares(value: Value) -> bool:
    if value.operations & outline.PRODUCTS and not value.operations & outline.NORMS:
        counts = [operand.count for operand in value.operands]
        return outline.SDPA not in value.operations and len(set(counts)) < max(len(counts), 2)
    if not value.operations & outline.TOTALS:
        return bool(value.operations & outline.NORMS)
    before = outline.origins(value, outline.TOTALS | {"div"})
    return any(
        other.operations & (outline.SCALINGS - {"div"} | outline.PRODUCTS | outline.NORMS) for other in before
    )


def _sum_of_squares(total: Term) -> tuple[Term, tuple[Axis, ...]] | None:
    """If `total` sums `x²`, in one step or several: the read `x`, and the axes, outermost first."""
    body = _body(_unscaled(total.args[0]))
    if body.op == "sum" and (inner := _sum_of_squares(body)):
        return inner[0], (*total.detail, *inner[1])
    if body.op not in ("square", "mul"):
        return None
    for factors in (map(algebra.without_sign, body.args), map(_unscaled, body.args)):
        first, *others = map(algebra.peel, factors)
        is_read = (first.args[0] if first.op == "detach" else first).op == "read"
        if is_read and first.dtype.is_floating_point and all(other is first for other in others):
            return first, total.detail
    return None


def _body(term: Term) -> Term:
    peeled = algebra.peel(term, algebra.is_skippable)
    return algebra.opened(peeled) or peeled


def _unscaled(term: Term) -> Term:
    while (body := _body(term)).op in ("div", "mul") and body.args[1].op == "const":
        term = body.args[0]
    return term
