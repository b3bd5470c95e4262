"""Tensors as rows, one for each token, and how to find those whose rows are normalised."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Unfusable
from fusion_backend.matching.skeleton import derived_prefilter
from fusion_backend.matching.surgery import memory_order


@dataclass(frozen=True)
class Rows:
    """A tensor as a matrix: `element` is its entry at (`row`, `column`). A single row has the index 0.

    With a `part` axis, a row is several vectors along `column`, each of which is normalised by itself.
    """

    element: Term
    row: Expr
    column: Axis
    part: Expr = ix.ZERO
    norm: Value | None = None  # whose body has the sum of squares

    @property
    def source(self) -> Value:
        return tm.reads(self.element)[-1].tensor

    @property
    def count(self) -> Expr:
        return self.row.size if isinstance(self.row, Axis) else 1

    @property
    def parts(self) -> int:
        return int(self.part.size) if isinstance(self.part, Axis) else 1

    def at(self, position: Expr) -> Term:
        """The element at a position along the whole row."""
        axes = [self.part, self.column] if self.parts > 1 else [self.column]
        return tm.substitute(self.element, ix.flattened(axes, position))

    def inner_rows(self, element: Term, axis: Axis) -> Expr | None:
        """How many rows lie in memory between one value of `axis` and the next in `element`, if there are several."""
        read = tm.reads(element)[-1]
        dims = [(read.indices[dim], self.source.shape[dim]) for dim in memory_order(self.source.fake)]
        last = max((at for at, (index, _) in enumerate(dims) if index.has(axis)), default=len(dims))
        inner = ix.numel(size for index, size in dims[last + 1 :] if self.row in ix.axes_of(index))
        return inner if inner != 1 and ix.exact_quotient(self.count, inner) is not None else None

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
        for order in dict.fromkeys([tuple(stored), *rotations, *inner]):
            sizes, left = [], self.per_row(value) or 0
            for size in reversed([value.shape[dim] for dim in order]):
                if left > 1 and size != 1:
                    sizes.append(int(size) if ix.is_static(size) and left % size == 0 else left)
                    left //= sizes[-1]
            if left == 1:
                yield Layout(value, order, ix.fresh_axes(sizes[::-1]), self.row)
        count, first = self.per_row(value) or 0, next((size for size in value.shape if size != 1), 1)
        if count > 1 and self.count != 1 and first != count and ix.exact_quotient(first, count) is not None:
            # As in `[n * batch, length]`.
            yield Layout(value, tuple(dims), ix.fresh_axes([count]), self.row, rows_last=True)


@dataclass(frozen=True)
class Layout:
    """With its dimensions in `order`, `value` is `[rows, *axes]`, or else `[*axes, rows]`."""

    value: Value
    order: tuple[int, ...]
    axes: tuple[Axis, ...]
    row: Expr
    rows_last: bool = False

    @property
    def _sizes(self) -> list[Expr]:
        return [axis.size for axis in self.axes]

    @property
    def _shape(self) -> list[Expr]:
        return [self.value.shape[dim] for dim in self.order]

    def element(self, position: Expr | None = None) -> Term:
        """The read of a row's element at `position`; by default, at `axes`."""
        position = ix.flatten(self.axes, self._sizes) if position is None else position
        flat = self.row * ix.numel(self._sizes) + position
        if self.rows_last:
            flat = position * self.row.size + self.row
        indices = ix.unflatten(flat, self._shape)
        return self.value[tuple(indices[self.order.index(dim)] for dim in sorted(self.order))]

    def locate(self, element: Term) -> dict[Axis, Expr]:
        """Where in the row a read of `value` is."""
        position = ix.flatten([element.indices[dim] for dim in self.order], self._shape)
        if self.rows_last:
            position, row = ix.unflatten(position, [ix.numel(self._sizes), self.row.size])
            position += (row - self.row) * ix.numel(self._sizes)
        else:
            position -= self.row * ix.numel(self._sizes)
        position = ix.simplify(position)
        if self.row in ix.axes_of(position) or not ix.within(position, 0, ix.numel(self._sizes)):
            raise Unfusable("it mixes different tokens.")
        return dict(zip(self.axes, ix.unflatten(position, self._sizes), strict=True))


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


def in_parts(rows: Rows, most: int) -> Iterator[Rows]:
    """`rows` with each axis of 2 to `most` rows in turn, last first, as the parts of one."""
    assert rows.norm is not None
    graph, node = rows.norm.graph, rows.norm.node
    for dim, size in reversed([*enumerate(rows.norm.traced_shape)]):
        others = [*rows.norm.shape[:dim], *rows.norm.shape[dim + 1 :]]
        tokens = ix.numel(others).free_symbols - rows.norm.shape[dim].free_symbols
        value = graph.assuming_static(but=tokens).value(node) if 2 <= size <= most else None
        for own in summed_squares(value, value.axes[dim]) if value else ():
            if own.source.node is rows.source.node and own.column.size == rows.column.size:
                yield own


def summed_squares(value: Value, part: Axis | None = None) -> list[Rows]:
    """The tensors whose rows' sums of squares are in the body of `value`. One of its axes may number a row's parts."""
    if not derived_prefilter.may_sum_squares(value):
        return []
    found = []
    for total in tm.walk([value.body] if value.body else []):
        if total.op == "sum" and total.free <= set(value.axes) and (square := _sum_of_squares(total)):
            element, columns = square
            tokens = ix.by_name(total.free - {part})
            row = Axis("token", ix.numel(axis.size for axis in tokens)) if tokens else ix.ZERO
            column = Axis("k", ix.numel(axis.size for axis in columns))
            own = {part: Axis("part", part.size)} if part else {}
            element = tm.substitute(element, ix.flattened(tokens, row) | ix.flattened(columns, column) | own)
            if part is None or part in total.free:
                found.append(Rows(element, row, column, own[part] if part else ix.ZERO, value))
    return found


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
