"""Tensors as rows, one for each token, and how to find the operand of a hole over rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.skeleton import derived_prefilter, language
from fusion_backend.matching.skeleton.language import Index
from fusion_backend.matching.skeleton.layouts import Layout
from fusion_backend.matching.skeleton.outline import Outline
from fusion_backend.matching.skeleton.scopes import product_in
from fusion_backend.matching.surgery import memory_order


@dataclass(frozen=True)
class OperandRows:
    """A tensor as a matrix: `element` is its entry at (`row`, `column`). A single row has the index 0.

    With a `part` axis, a row is several vectors along `column`, each of which is normalised by itself.
    With a `head` axis, a hole takes each row once for each head.
    """

    element: Term
    row: Expr
    column: Axis
    found_in: Value  # the value that computes the sum of squares, or else the product
    part: Expr = ix.ZERO
    head: Expr = ix.ZERO

    @property
    def source(self) -> Value:
        return tm.reads(self.element)[-1].tensor

    @property
    def leading(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in (self.row, self.head) if isinstance(axis, Axis))

    @property
    def count(self) -> Expr:
        return ix.extent(self.leading)

    @property
    def parts(self) -> int:
        return int(self.part.size) if isinstance(self.part, Axis) else 1

    def at(self, position: Expr) -> Term:
        """The element at a position along the whole row."""
        axes = [self.part, self.column] if self.parts > 1 else [self.column]
        return tm.substitute(self.element, ix.flattened(axes, position))

    def per_row(self, value: Value) -> int | None:
        """How many elements `value` has for each row, if that is a fixed number."""
        count = ix.exact_quotient(ix.numel(value.shape), self.count)
        return int(count) if count is not None and count.is_Integer else None

    def layouts(self, value: Value) -> Iterator[Layout]:
        """The ways in which `value` might hold its elements row by row, likeliest first."""
        dims = list(range(len(value.shape)))
        stored = memory_order(value.fake)
        rotations = [tuple(own[at:] + own[:at]) for own in (dims, stored) for at in dims]
        # A run of dimensions in the middle may be a row's too, as in `[batch, width, length]`.
        inner = [
            tuple(dims[:start] + dims[end:] + dims[start:end])
            for start, end in itertools.combinations(dims[1:], 2)
            if ix.numel(value.shape[start:end]) == self.per_row(value)
        ]
        # With heads, the leading dimensions may be in any order, as in `[batch, head, token, width]`.
        heads = [(*own, *dims[-1:]) for own in itertools.permutations(dims[:-1])] if self.head != 0 else []
        for order in dict.fromkeys([tuple(stored), *rotations, *inner, *heads]):
            sizes, left = [], self.per_row(value) or 0
            for size in reversed([value.shape[dim] for dim in order]):
                if left > 1 and size != 1:
                    sizes.append(int(size) if ix.is_static(size) and left % size == 0 else left)
                    left //= sizes[-1]
            if left == 1:
                yield Layout(value, value.shape, order, self.leading, ix.fresh_axes(sizes[::-1]))
        count, first = self.per_row(value) or 0, next((size for size in value.shape if size != 1), 1)
        if count > 1 and self.count != 1 and first != count and ix.exact_quotient(first, count) is not None:
            # As in `[n * batch, length]`.
            yield Layout(value, (count, self.count), (1, 0), self.leading, ix.fresh_axes([count]))


def operands(outline: Outline, graph: Graph) -> Iterator[OperandRows]:
    """Each tensor that may be the operand of a hole over rows, with all sizes static but the tokens'."""
    find = summed_squares if any(map(language.is_squares, outline.sums)) else _multiplied
    found: dict[object, OperandRows] = {}
    for value in graph:
        for at, rows in enumerate(find(value)):
            tokens = rows.count.free_symbols - rows.column.size.free_symbols
            for rows in find(graph.assuming_static(but=tokens).value(value.node))[at : at + 1]:
                if ix.is_static(rows.column.size):
                    found.setdefault(rows.element if outline.sums[1:] else value, rows)
    heads = outline.indices[1:]
    return itertools.chain(*(_with_heads(rows, *heads) if heads else [rows] for rows in found.values()))


def in_parts(rows: OperandRows, most: int) -> Iterator[OperandRows]:
    """Each way to take a short axis of the tokens, of 2 to `most`, as the parts of a row. The last comes first."""
    norm = rows.found_in
    for dim, size in reversed([*enumerate(norm.traced_shape)]):
        others = ix.numel([*norm.shape[:dim], *norm.shape[dim + 1 :]])
        tokens = others.free_symbols - norm.shape[dim].free_symbols
        value = norm.graph.assuming_static(but=tokens).value(norm.node) if 2 <= size <= most else None
        for own in summed_squares(value, value.axes[dim]) if value else ():
            if own.source.node is rows.source.node and own.column.size == rows.column.size:
                yield own


def summed_squares(value: Value, part: Axis | None = None) -> list[OperandRows]:
    """The tensors whose rows `value` squares and sums. `part`, an axis of `value`, numbers the parts of a row."""
    if not (derived_prefilter.may_sum_squares(value) and value.body):
        return []
    totals = (total for total in tm.sums(value.body) if total.free <= {*value.axes})
    squares = (_sum_of_squares(total) for total in totals if part is None or part in total.free)
    return [_as_rows(value, *square, part) for square in squares if square]


def _multiplied(value: Value) -> list[OperandRows]:
    """The activation of the product that `value` computes: the operand that is less like a weight."""
    if not (total := prefilter.may_multiply_and_sum(value) and product_in(value)):
        return []
    sides = [algebra.peel(side, algebra.is_skippable) for side in _body(total.args[0]).args]
    element = min(sides, key=lambda side: (_is_parameter(side), not side.free.isdisjoint(value.axes[-1:])))
    return [_as_rows(value, element, total.detail)] if len(tm.reads(element)) == 1 else []


def _is_parameter(term: Term) -> bool:
    return any(read.tensor.is_parameter for read in tm.reads(term))


def _with_heads(rows: OperandRows, index: Index) -> list[OperandRows]:
    """`rows` with a head axis, if the product or a later value of its size ends with `[heads, width]`."""
    after = prefilter.nearby([rows.found_in], lambda own: (u for u in own.users if u.count == own.count))
    ends = (value.shape[-2:] for value in after if len(value.shape) > 1)
    heads = (n for n, width in ends if n * width == rows.per_row(rows.found_in) and index.fits(n))
    return [dataclasses.replace(rows, head=Axis("head", n)) for n in itertools.islice(heads, 1)]


def _as_rows(value: Value, element: Term, columns: Sequence[Axis], part: Axis | None = None) -> OperandRows:
    tokens = ix.by_name(element.free - {*columns, part})
    row, column = Axis("token", ix.extent(tokens)) if tokens else ix.ZERO, Axis("k", ix.extent(columns))
    own = {part: Axis("part", part.size)} if part else {}
    element = tm.substitute(element, ix.flattened(tokens, row) | ix.flattened(columns, column) | own)
    return OperandRows(element, row, column, value, own[part] if part else ix.ZERO)


def _sum_of_squares(total: Term) -> tuple[Term, tuple[Axis, ...]] | None:
    """If `total` sums `x²`, in one step or several: the read `x`, and the axes, outermost first."""
    body = _body(_unscaled(total.args[0]))
    if body.op == "sum" and (inner := _sum_of_squares(body)):
        return inner[0], (*total.detail, *inner[1])
    if body.op not in ("square", "mul"):
        return None
    for factors in (map(algebra.without_sign, body.args), map(_unscaled, body.args)):
        first, *others = map(algebra.peel, factors)
        is_read = tm.undetached(first).op == "read"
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
