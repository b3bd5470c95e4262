"""Finds all that a graph computes, row by row, from sums over the rows of one wide tensor."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import block_for, unsupported
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra, limits
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Unfusable
from fusion_backend.matching.surgery import memory_order

MOST_PER_ROW = 128  # elements of one value
_LARGEST_TILE = 4096  # elements of one intermediate, padded
_FARTHEST = 32  # wide values between a small one and what it comes from
_CARRYING = {"read", "cast", "detach", "mul", "div", "neg", "abs", "square", "sum", "add"}


def may_be_one_sample(value: Value) -> bool:
    """Under batch invariance, whether `value` might differ from row to row in a larger batch.

    In a batch of one it looks the same for all rows, and must not be fused as if it were.
    """
    return value.graph.options.batch_invariant and 1 in value.traced_shape


@dataclass(frozen=True)
class Rows:
    """A tensor as a matrix: `element` is its entry at (`row`, `column`). A single row has the index 0."""

    element: Term
    row: Expr
    column: Axis

    @property
    def source(self) -> Value:
        return tm.reads(self.element)[-1].tensor

    @property
    def count(self) -> Expr:
        return self.row.size if isinstance(self.row, Axis) else 1

    def at(self, column: Expr) -> Term:
        return tm.substitute(self.element, {self.column: column})

    def per_row(self, value: Value) -> int | None:
        """How many elements `value` has for each row, if that is a fixed number."""
        count = ix.exact_quotient(ix.numel(value.shape), self.count)
        return int(count) if count is not None and count.is_Integer else None

    def layouts(self, value: Value) -> Iterator[Layout]:
        """The ways in which `value` might hold its elements row by row, likeliest first."""
        dims = list(range(len(value.shape)))
        rotations = [tuple(dims[at:] + dims[:at]) for at in dims]
        # A run of dimensions in the middle may be a row's too, as in `[batch, width, length]`.
        inner = [
            tuple(dims[:start] + dims[end:] + dims[start:end])
            for start, end in itertools.combinations(dims[1:], 2)
            if ix.numel(value.shape[start:end]) == self.per_row(value)
        ]
        for order in dict.fromkeys([tuple(memory_order(value.fake)), *rotations, *inner]):
            sizes, left = [], self.per_row(value) or 0
            for size in reversed([value.shape[dim] for dim in order]):
                if left > 1 and size != 1:
                    sizes.append(int(size) if ix.is_static(size) and left % size == 0 else left)
                    left //= sizes[-1]
            if left == 1:
                yield Layout(value, order, ix.fresh_axes(sizes[::-1]), self.row)


@dataclass(frozen=True)
class Layout:
    """With its dimensions in `order`, `value` is `[rows, *axes]`."""

    value: Value
    order: tuple[int, ...]
    axes: tuple[Axis, ...]
    row: Expr

    @property
    def _sizes(self) -> list[Expr]:
        return [axis.size for axis in self.axes]

    @property
    def _shape(self) -> list[Expr]:
        return [self.value.shape[dim] for dim in self.order]

    def element(self, position: Expr | None = None) -> Term:
        """The read of a row's element at `position`; by default, at `axes`."""
        position = ix.flatten(self.axes, self._sizes) if position is None else position
        indices = ix.unflatten(self.row * ix.numel(self._sizes) + position, self._shape)
        return self.value[tuple(indices[self.order.index(dim)] for dim in sorted(self.order))]

    def locate(self, element: Term) -> dict[Axis, Expr]:
        """Where in the row a read of `value` is."""
        position = ix.flatten([element.indices[dim] for dim in self.order], self._shape)
        position = ix.simplify(position - self.row * ix.numel(self._sizes))
        if self.row in ix.axes_of(position) or not ix.within(position, 0, ix.numel(self._sizes)):
            raise Unfusable("it mixes different tokens.")
        return dict(zip(self.axes, ix.unflatten(position, self._sizes), strict=True))


class Region:
    """The small per-row values that follow from `rows`, each as a term for a hole.

    The pattern supplies the skeleton: `summed(contraction, value)` gets each sum over the wide data,
    and returns a term that stands for it, or raises `Unfusable`. It sets `anchor`, before which
    the fused code will go. Terms then read the skeleton's stand-ins, values of the graph that are
    the same for all rows, and the stand-ins in `row_inputs` for values that are not.
    """

    def __init__(self, rows: Rows, summed: Callable[[algebra.Contraction, Value], Term]) -> None:
        self.rows = rows
        self.anchor: Value | None = None
        self.small: dict[Value, tuple[Layout, Term]] = {}
        self.wide: set[Value] = (
            set()
        )  # products and sums of the wide data, or of small values, that are not small
        self.reasons: dict[Value, str] = {}  # why the others are not in `small`
        self.row_inputs: dict[Buffer, tuple[Term, tuple[Axis, ...]]] = {}
        self._summed = summed
        self._source = rows.source
        self._summing: set[Value] = set()
        self._done: dict[Term, Term] = {}
        self._current = self._source

    def grow(self) -> None:
        distance = {self._source: 0}
        queue = [(self._source.position, self._source)]
        while queue and not self.is_too_large:
            _, value = heapq.heappop(queue)
            if value is not self._source and not self._admit(value) and not self._carries(value):
                continue
            steps = 0 if value in self.small else distance[value] + 1
            for user in value.users if steps <= _FARTHEST else ():
                if user not in distance:
                    heapq.heappush(queue, (user.position, user))
                distance[user] = min(steps, distance.get(user, steps))

    @property
    def is_too_large(self) -> bool:
        """Whether it stopped growing at the limit."""
        return len(self.small) + len(self.wide) > limits.MOST_VALUES

    def is_leaf(self, term: Term) -> bool:
        """For `contraction`'s `keep`: whether `term` owes nothing to a wide value, other than as the rows."""
        return not any(read.tensor in self.wide for read in tm.reads(term)) and (
            term.op == "read" or not any(read.tensor is self._source for read in tm.reads(term))
        )

    def express(self, term: Term) -> Term:
        """A term of the graph as a term for a hole."""
        [result] = algebra.inline([term], self._expand, self._done)
        if self.rows.row in result.free:
            raise Unfusable("it depends on a token's position.")
        return result

    def outputs(self, replaced: list[Value]) -> list[Value]:
        """The small values that something else still needs once they, and `replaced`, are fused."""
        inside = [*self.small, *replaced]
        for value in sorted(self.wide, key=lambda value: -value.position):
            if not value.outside_uses(inside):
                inside.append(value)
        return [value for value in self.small if not value.is_view and value.outside_uses(inside)]

    def _admit(self, value: Value) -> bool:
        count = self.rows.per_row(value)
        if value.body is None:
            self.reasons[value] = (
                "it is an operation that the kernels lack, or it modifies a tensor that is still in use."
            )
        elif count is None or count > MOST_PER_ROW:
            self.reasons[value] = (
                f"it has more than {MOST_PER_ROW} values per token, or no fixed number of them."
            )
        else:
            self._current = value
            for layout in self.rows.layouts(value):
                try:
                    self.small[value] = layout, self.express(value.at(layout.element().indices))  # type: ignore[arg-type]
                    self.reasons.pop(value, None)
                    return True
                except Unfusable as reason:
                    self.reasons.setdefault(value, str(reason))
        return False

    def _carries(self, value: Value) -> bool:
        if value.body is None or (
            value.body.op not in _CARRYING and not algebra.unstacked(value[value.axes])
        ):
            return False
        if value.body.op == "add" and (self.rows.per_row(value) or 0) >= self.rows.column.size:
            return False
        self.wide.add(value)
        return True

    def _expand(self, term: Term) -> Term | None:
        if term.op == "add" and not self.is_leaf(term) and (whole := self._as_one_sum(term)):
            return whole
        if term.op == "sum" and not self.is_leaf(term):
            self._summing.add(self._current)
            found = algebra.contraction(term, self.is_leaf)
            if not algebra.may_regroup(*(factor for factor in found.outer if not tm.reads(factor))):
                raise Unfusable("its sum might overflow or flush to zero without the constant inside it.")
            return algebra.product([self._summed(found, self._current), *found.outer])
        axes = term.free - {self.rows.row}
        if (
            not ix.is_static(*(a.size for a in axes))
            or ix.numel(block_for(a.size) for a in axes) > _LARGEST_TILE
        ):
            raise Unfusable("it sums over too many values, or over tokens.")
        if self._source.dtype != torch.float64 and (reason := unsupported(term, deep=False)):
            raise Unfusable(f"{reason}.")
        value = term.tensor
        if not isinstance(value, Value):
            return None
        if value is self._source or value in self.wide:
            raise Unfusable("it reads the residual other than through the norm and the product.")
        if value not in self.small:
            return self._side_input(term)
        if value not in self._summing:
            return algebra.opened(term)
        layout, result = self.small[value]
        return tm.substitute(result, layout.locate(term))

    def _as_one_sum(self, total: Term) -> Term | None:
        """`total` with the partial sums that a loop added up, one for each stretch of the row, as one sum."""
        addends = algebra.addends(total, self.is_leaf)
        parts = [addend for addend in addends if not self.is_leaf(addend)]
        if len(parts) < 2 or any(read.tensor is self._source for read in tm.reads(*parts)):
            return None
        turn = Axis("turn", len(parts))
        if (body := algebra.rolled(parts, turn)) is None:
            return None
        whole = tm.reduce("sum", [turn], body)
        return sum((addend for addend in addends if addend not in parts), whole)

    def _side_input(self, term: Term) -> Term | None:
        value, body = term.tensor, algebra.opened(term)
        if body is not None and not tm.reads(body) and self.rows.row not in body.free:
            return body  # a constant, even if it took its shape or its device from something here
        shared = self.rows.row not in term.free
        cheap = body is not None and not any(part.op in tm.REDUCTIONS for part in tm.walk([body]))
        shared &= all(size.is_Atom for size in value.shape) and all(
            isinstance(s, Axis) for i in term.indices for s in i.free_symbols
        )
        cheap &= not may_be_one_sample(value)
        if cheap and shared and value not in self.reasons and not unsupported(body):  # type: ignore[arg-type]
            return body
        if self.anchor is not None and not value.is_available(self.anchor):
            raise Unfusable(
                f"it needs `{value.name}`, which is computed or modified in place after the product."
            )
        if shared:
            return None
        axes = ix.by_name(term.free - {self.rows.row})
        buffer = Buffer(f"row_input{len(self.row_inputs)}", tuple(axis.size for axis in axes), term.dtype)
        self.row_inputs[buffer] = term, axes
        return buffer[axes]
