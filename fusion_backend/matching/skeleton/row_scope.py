"""Grows a hole that ends with `...`: all the code that works, token by token, on the sums over one tensor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Sequence

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import block_for, unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits, regions
from fusion_backend.matching.graph import Value
from fusion_backend.matching.size_hints import traced
from fusion_backend.matching.skeleton.binding import Axes, Binder, BoundSum, Scope
from fusion_backend.matching.skeleton.derived_prefilter import Reach
from fusion_backend.matching.skeleton.layouts import Layout
from fusion_backend.matching.skeleton.outline import Outline
from fusion_backend.matching.skeleton.rows import OperandRows, summed_squares
from fusion_backend.matching.unfusable import Unfusable

_LARGEST_TILE = 4096  # elements of one intermediate, padded
_FARTHEST = 32  # wide values between a small one and what it comes from
_CARRYING = {"read", "cast", "detach", "mul", "div", "neg", "abs", "square", "sum", "add"}
_NO_BODY = "it is an operation that the kernels lack, or it modifies a tensor that is still in use."
_OTHER_SUM = "it is not a product of the tensor that is normalised. Normalise the same tensor to fuse."


class RowScope(Scope):
    """The hole on the skeleton's sums over `rows`. Its `small` values have at most `most` elements for each row.

    Their terms read three things: the placeholders of the sums, values of the graph that all rows share, and a
    placeholder from `row_inputs` for each value that differs by row. The products in `left_alone` do not bind.
    """

    repeats_sums = True  # Several products are rows of one weight.

    def __init__(self, outline: Outline, rows: OperandRows, left_alone: Collection[Value] = ()) -> None:
        self.outline, self.rows, self.pieces, self._left_alone = outline, rows, outline.pieces, left_alone
        self.most = outline.width.max or _LARGEST_TILE
        self.traced_rows = int(traced(rows.source.graph, rows.count))
        self.anchor: Value | None = None  # the first product: the fused code will go before it
        self.products: dict[BoundSum, Value] = {}
        self.small: dict[Value, tuple[Layout, Term]] = {}
        self.wide: set[Value] = set()  # large multiples and sums of the rows or of small values
        self._shuffled: set[Value] = set()  # views and copies of small values, with the rows in another order
        self.reasons: dict[Value, str] = {}  # why a value is not in `small`
        self.refused: list[Value] = []  # products that were rejected for their weight: near misses
        self.row_inputs: dict[Buffer, tuple[Term, tuple[Axis, ...]]] = {}
        self._source = self._current = rows.source
        self._summing: set[Value] = set()
        self._distance = {self._source: 0}  # from the nearest small value
        (token, *columns), heads = outline.operand.indices, outline.indices[1:]
        ours = {token: rows.row, columns[0]: rows.part, columns[-1]: rows.column}
        ours |= dict.fromkeys(heads, rows.head)
        axes: Axes = {index: (axis,) if isinstance(axis, Axis) else () for index, axis in ours.items()}
        self.names = {token: "token"} | ({columns[0]: "r0"} if outline.further else {})
        self.binder = Binder(axes, self, {outline.operand: rows.element})

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach.of(self._source, self.traced_rows * self.most, summed_squares)

    def may_bind(self) -> bool:
        has_hole = bool(self.reach.values) or self.reach.is_cut_short
        return has_hole and (self.outline.is_optional or self.reach.may_weigh_operand())

    def grown(self) -> RowScope:
        """Grows the hole, the first time that it is called."""
        is_new = len(self._distance) == 1
        for _ in regions.forward(self._source, self._users, self._joins) if is_new else ():
            if self.is_too_large:
                break
        return self

    @property
    def is_too_large(self) -> bool:
        """Whether the hole stopped growing at the limit."""
        return len(self.small) + len(self.wide) + len(self._shuffled) > limits.MOST_VALUES

    def products_in(self, *terms: Term) -> list[BoundSum]:
        return [own for own in self.binder.sums_in(*terms).values() if own in self.products]

    @functools.cached_property
    def results(self) -> list[tuple[Layout, Term]]:
        """The small values that depend on a product, and that the graph still needs once the block is fused."""
        replaced = [layout.value for layout, _ in self.further[:1]]
        inside = [*self.small, *replaced]
        for value in sorted(self.wide | self._shuffled, key=lambda value: -value.position):
            if not value.outside_uses(inside, replaced):
                inside.append(value)
        needed = (self.small[value] for value in regions.escaping(self.small, inside))
        return [(layout, term) for layout, term in needed if self.products_in(term)]

    @functools.cached_property
    def further(self) -> list[tuple[Layout, Term]]:
        """The values that bind to the skeleton's second result, each taken past a cast or copy that is its only use."""
        found: dict[Value, tuple[Layout, Term]] = {}
        if (form := self.outline.further) is None or not self.products or self.is_too_large:
            return []
        for value in sorted(self.wide, key=lambda value: value.position):
            if (own := self._as_further(form, value)) and self.products_in(own[1]):
                before = [other for other in found if other.outside_uses([]) == [value.node]]
                if not before or value.dtype.itemsize <= before[0].dtype.itemsize:
                    found = {other: found[other] for other in found if other not in before} | {value: own}
        return [*found.values()]

    def width(self, sums: Iterable[BoundSum]) -> int:
        """How many numbers the products among `sums` give for each row."""
        return self.rows.parts * sum(own.width for own in sums if own in self.products)

    def objection(self, at: Value, sums: Sequence[BoundSum]) -> str | None:
        if self.is_too_large or self.width(sums) <= self.most:
            return limits.TOO_LARGE if self.is_too_large else None
        return f"its products are {self.width(sums)} wide together, and at most {self.most} fit."

    def keep(self, term: Term) -> bool:
        """Whether `term` reads no wide value, and reads the rows only if it is that very read."""
        read = {own.tensor for own in tm.reads(term)}
        return read.isdisjoint(self.wide) and (term.op == "read" or self._source not in read)

    def factors(self, term: Term) -> algebra.Contraction:
        found = algebra.contraction(term, self.keep)
        if not algebra.may_regroup(*(factor for factor in found.outer if not tm.reads(factor))):
            raise Unfusable("its sum might overflow or flush to zero without the constant inside it.")
        return found

    def admit(self, found: BoundSum) -> None:
        for weight in (term for part, term in found.terms.items() if part is not self.outline.operand):
            if (reason := self._why_no_weight(weight)) or not self._may_be_product():
                raise self.refusal(reason)
            self.products[found], self.anchor = self._current, self.anchor or self._current
        self._summing.add(self._current)

    def refusal(self, near_miss: str | None) -> Unfusable:
        if not (near_miss and self._may_be_product()):
            return Unfusable(_OTHER_SUM)
        self.refused.append(self._current)
        self.reasons[self._current] = near_miss
        return Unfusable(near_miss)

    def in_hole(self, term: Term) -> Term | None:
        if term.op == "add" and not self.keep(term) and (whole := self._as_one_sum(term)):
            return whole
        sizes = [axis.size for axis in term.free.difference(self.rows.leading)]
        if not ix.is_static(*sizes) or ix.numel(map(block_for, sizes)) > _LARGEST_TILE:
            raise Unfusable("it sums over too many values, or over tokens.")
        if self._source.dtype != torch.float64 and (reason := unsupported(term, deep=False)):
            raise Unfusable(f"{reason}.")
        if not isinstance(value := term.tensor, Value):
            return None
        if value is self._source or value in self.wide:
            raise Unfusable("it reads the normalised tensor other than through the norm and the product.")
        if value not in self.small and value not in self._shuffled:
            return self._side_input(term)
        if value not in self._summing or value in self._shuffled:
            return algebra.opened(term)
        layout, result = self.small[value]
        return tm.substitute(result, layout.locate(term))

    def _filled(self, term: Term) -> Term:
        if self.rows.row in (filled := self.binder.fill(self.outline.forms[0], term)).free:
            raise Unfusable("it depends on a token's position.")
        return filled

    def _users(self, value: Value) -> list[Value]:
        steps = 0 if value in self.small else self._distance[value] + 1
        users = value.users if steps <= _FARTHEST else []
        self._distance |= {user: min(steps, self._distance.get(user, steps)) for user in users}
        return users

    def _joins(self, value: Value) -> bool:
        if (body := value.body) is None:
            self.reasons[value] = _NO_BODY
        return body is not None and (self._is_small(value, body) or self._carries(value, body))

    def _is_small(self, value: Value, body: Term) -> bool:
        if (count := self.rows.per_row(value)) is None or count > self.most:
            self.reasons[value] = (
                f"it has more than {self.most} values per token, or no fixed number of them."
            )
            return False
        self._current = value
        for layout in self.rows.layouts(value):
            try:
                self.small[value] = layout, self._filled(algebra.opened(layout.element()) or body)
                self.reasons.pop(value, None)
                return True
            except Unfusable as reason:
                self.reasons.setdefault(value, str(reason))
            sums = any(term.op in ("sum", "add") for term in tm.walk([body]))
            if not (sums or self.keep(body)):  # In any layout, only a sum may read a wide value.
                break
        return False

    def _carries(self, value: Value, body: Term) -> bool:
        """Whether the hole grows on through `value`, which is not small. If so, it is noted as wide or shuffled."""
        is_moved = body.op == "read" and not body.args and value.count == body.tensor.count
        if is_moved and (body.tensor in self.small or body.tensor in self._shuffled):
            self._shuffled.add(value)
            return True
        is_residual = body.op == "add" and (self.rows.per_row(value) or 0) >= self.rows.column.size
        if not is_residual and (body.op in _CARRYING or algebra.unstacked(value[value.axes])):
            self.wide.add(value)
        return value in self.wide

    def _as_further(self, form: Term, value: Value) -> tuple[Layout, Term] | None:
        rows, length, operand = self.rows, self.rows.per_row(value), self.outline.operand
        count, rest = divmod(rows.parts * int(rows.column.size), length or 1)
        is_whole = not rest and form.detail[0].fits(count) and rows.parts in (1, count)
        if not (length and is_whole) or (value.is_view and not value.is_slice):
            return None
        piece, columns = Axis("r0", count), (Axis("column", length),) * (length > 1)
        axes = dict(zip(operand.indices, [rows.leading, (piece,), columns], strict=True))
        binder = Binder(axes, self, {operand: rows.at(ix.position_in([piece, *columns]))})
        for layout in rows.layouts(value):
            with contextlib.suppress(Unfusable):
                for part, weight in (binder.bind_formula(form, layout.element(*columns)) or {}).items():
                    found = BoundSum(form, binder.terms | {part: self._filled(weight)}, axes)
                    return layout, self.binder.placeholder(found)
        return None

    def _may_be_product(self) -> bool:
        """With one `Sum`, each product of the rows is a block of its own."""
        is_ours = len(self.outline.sums) > 1 or self._current is self.rows.found_in
        return is_ours and self._current not in self._left_alone

    def _why_no_weight(self, weight: Term) -> str | None:
        reads = tm.reads(weight)
        if any(read.tensor in self.wide or read.tensor in self._shuffled for read in reads):
            return "its weight differs from token to token."
        if any(regions.may_be_one_sample(read.tensor) for read in tm.reads(*map(algebra.peel, reads))):
            return "its weight has a dimension of size 1, which may be the batch. Squeeze that to fuse."
        if not all(read.tensor.is_available(self.anchor or self._current) for read in reads):
            return "its weight is computed or modified inside the block. Move that before it."
        return None

    def _as_one_sum(self, total: Term) -> Term | None:
        """Rewrites the partial sums that a loop adds up in `total`, one for each part of the row, as one sum."""
        addends = algebra.addends(total, self.keep)
        parts = [addend for addend in addends if not self.keep(addend)]
        if len(parts) < 2 or any(read.tensor is self._source for read in tm.reads(*parts)):
            return None
        body = algebra.rolled(parts, turn := Axis("turn", len(parts)))
        return body and sum((own for own in addends if own not in parts), tm.reduce("sum", [turn], body))

    def _side_input(self, term: Term) -> Term | None:
        """What the hole has for a read from outside it: the read's body, a placeholder, or None for the read itself."""
        value, body = term.tensor, algebra.opened(term)
        if body is not None and not tm.reads(body) and self.rows.row not in body.free:
            return body  # a constant, even if it took its shape or its device from something here
        is_shared = self.rows.row not in term.free and all(size.is_Atom for size in value.shape)
        is_shared &= all(isinstance(s, Axis) for index in term.indices for s in index.free_symbols)
        is_cheap = body and not (algebra.reductions(body) or unsupported(body))
        if is_cheap and is_shared and not (value in self.reasons or regions.may_be_one_sample(value)):
            return body
        if self.anchor is not None and not value.is_available(self.anchor):
            raise Unfusable(
                f"it needs `{value.name}`, which is computed or modified in place after the product."
            )
        if is_shared:
            return None
        axes = ix.by_name(term.free - {self.rows.row})
        buffer = Buffer(f"row_input{len(self.row_inputs)}", tuple(axis.size for axis in axes), term.dtype)
        self.row_inputs[buffer] = term, axes
        return buffer[axes]
