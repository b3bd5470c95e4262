"""Grows a hole through all that a graph computes, row by row, from sums over the rows of one wide tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import block_for, unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Unfusable
from fusion_backend.matching.skeleton import growing, language
from fusion_backend.matching.skeleton.binding import Binder
from fusion_backend.matching.skeleton.rows import Layout, Rows

_LARGEST_TILE = 4096  # elements of one intermediate, padded
_FARTHEST = 32  # wide values between a small one and what it comes from
_CARRYING = {"read", "cast", "detach", "mul", "div", "neg", "abs", "square", "sum", "add"}


def may_be_one_sample(value: Value) -> bool:
    """Under batch invariance, whether `value` might differ from row to row in a larger batch.

    In a batch of one it looks the same for all rows, and must not be fused as if it were.
    """
    return value.graph.options.batch_invariant and 1 in value.traced_shape


@dataclass(frozen=True)
class Projection:
    """`Σ_k operand[k] · weight`, for each point of `axes`: some rows of the skeleton's weight."""

    value: Value
    weight: Term
    axes: tuple[Axis, ...]

    @property
    def width(self) -> int:
        return int(ix.numel(axis.size for axis in self.axes))


class RowHole:
    """The values, of at most `most` elements per row, that follow from the sums `squares` and `product` of `rows`.

    Their terms read the placeholders of those sums, values of the graph that are the same for all rows, and
    the placeholders in `row_inputs` for values that are not. The products in `without` are left alone.
    """

    def __init__(
        self, rows: Rows, squares: Term, product: Term, most: int, without: Collection[Value]
    ) -> None:
        self.rows, self._squares, self._product = rows, squares, product
        self._most, self._without = most, without
        self.squares = Buffer("squares", (rows.parts,), torch.float32)  # the placeholder of those sums
        self.anchor: Value | None = None  # the first product: the fused code will go before it
        self.projections: dict[Buffer, Projection] = {}  # by placeholder
        self.small: dict[Value, tuple[Layout, Term]] = {}
        self.wide: set[Value] = set()  # multiples and sums, of the rows or of small values, that are large
        self._shuffled: set[Value] = set()  # views and copies of small values, with the rows in another order
        self.reasons: dict[Value, str] = {}  # why the others are not in `small`
        self.refused: list[Value] = []  # those of them that would be products but for their weight
        self.row_inputs: dict[Buffer, tuple[Term, tuple[Axis, ...]]] = {}
        self._source = self._current = rows.source
        self._summing: set[Value] = set()
        self._done: dict[Term, Term] = {}
        self._distance = {self._source: 0}  # from the nearest small value
        for _ in growing.forward(self._source, self._users, self._joins):
            if self.is_too_large:
                break

    @property
    def is_too_large(self) -> bool:
        """Whether it stopped growing at the limit."""
        return len(self.small) + len(self.wide) + len(self._shuffled) > limits.MOST_VALUES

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
        for value in sorted(self.wide | self._shuffled, key=lambda value: -value.position):
            if not value.outside_uses(inside, replaced):
                inside.append(value)
        return [value for value in self.small if not value.is_view and value.outside_uses(inside)]

    def _users(self, value: Value) -> list[Value]:
        steps = 0 if value in self.small else self._distance[value] + 1
        users = value.users if steps <= _FARTHEST else []
        self._distance |= {user: min(steps, self._distance.get(user, steps)) for user in users}
        return users

    def _joins(self, value: Value) -> bool:
        return self._admit(value) or self._shuffles(value) or self._carries(value)

    def _shuffles(self, value: Value) -> bool:
        """Whether `value` only rearranges a small value. It needs no layout: its users read through it."""
        if value.body is None or value.body.op != "read" or value.body.args:
            return False
        source = value.body.tensor
        if value.count != source.count or not (source in self.small or source in self._shuffled):
            return False
        self._shuffled.add(value)
        return True

    def _admit(self, value: Value) -> bool:
        count = self.rows.per_row(value)
        if value.body is None:
            self.reasons[value] = (
                "it is an operation that the kernels lack, or it modifies a tensor that is still in use."
            )
        elif count is None or count > self._most:
            self.reasons[value] = (
                f"it has more than {self._most} values per token, or no fixed number of them."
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
                sums = any(term.op in ("sum", "add") for term in tm.walk([value.body]))
                if not (sums or self.is_leaf(value.body)):  # In any layout, only a sum may read a wide value.
                    break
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
            return algebra.product([self._summed(dataclasses.replace(found, outer=())), *found.outer])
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
            raise Unfusable("it reads the normalised tensor other than through the norm and the product.")
        if value in self._shuffled:
            return algebra.opened(term)
        if value not in self.small:
            return self._side_input(term)
        if value not in self._summing:
            return algebra.opened(term)
        layout, result = self.small[value]
        return tm.substitute(result, layout.locate(term))

    def _summed(self, found: algebra.Contraction) -> Term:
        """The placeholder for a sum over the rows, which must be one of the skeleton's."""
        operand = self._squares.args[0].args[0]
        part, element = self._part_in(found), self.rows.element
        own = [part, self.rows.column] if self.rows.parts > 1 else [self.rows.column, ix.ZERO]
        axes = dict(zip(operand.indices, [self.rows.row, *own], strict=False))
        element = tm.substitute(element, {self.rows.part: part}) if self.rows.parts > 1 else element
        binder = Binder(axes, self.is_leaf, {operand.tensor.name: element})
        if binder.bind_contraction(self._squares, found) is not None:
            return self.squares[part]
        bindings = None if self._current in self._without else binder.bind_contraction(self._product, found)
        if not bindings and language.summand(self._product) not in binder.strays:
            raise Unfusable(
                "it is not a product of the tensor that is normalised. Normalise the same tensor to fuse."
            )
        if reason := self._objection(*bindings.values()) if bindings else binder.why_stray(self._product):
            self.refused.append(self._current)
            self.reasons[self._current] = reason
            raise Unfusable(reason)
        [weight], self.anchor = (bindings or {}).values(), self.anchor or self._current
        projection = Projection(self._current, weight, ix.by_name(weight.free - {self.rows.column}))
        placeholder = Buffer(
            f"product{len(self.projections)}", (self.rows.parts, projection.width), torch.float32
        )
        self.projections[placeholder] = projection
        return placeholder[part, ix.flatten(projection.axes, [axis.size for axis in projection.axes])]

    def _part_in(self, found: algebra.Contraction) -> Expr:
        """The axis that says which of a row's parts a sum runs over. The binder checks it."""
        peeled = (
            algebra.peel(f.args[0] if f.op == "square" else f, algebra.is_skippable, self.is_leaf)
            for f in found.inner
        )
        reads = [read for read in tm.reads(*map(algebra.without_sign, peeled)) if read.tensor is self._source]
        axes = frozenset().union(*(read.free for read in reads)) - {self.rows.row, *found.axes}
        return next(iter(axes)) if self.rows.parts > 1 and len(axes) == 1 else ix.ZERO

    def _objection(self, weight: Term) -> str | None:
        reads = tm.reads(weight)
        if any(read.tensor in self.wide or read.tensor in self._shuffled for read in reads):
            return "its weight differs from token to token."
        if any(may_be_one_sample(read.tensor) for own in reads for read in tm.reads(algebra.peel(own))):
            return "its weight has a dimension of size 1, which may be the batch. Squeeze that to fuse."
        if not all(read.tensor.is_available(self.anchor or self._current) for read in reads):
            return "its weight is computed or modified inside the block. Move that before it."
        return None

    def _as_one_sum(self, total: Term) -> Term | None:
        """`total` with the partial sums that a loop added up, one for each part of the row, as one sum."""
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
