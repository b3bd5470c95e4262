"""Skeletons whose hole is called on a row's sum of squares and on its product with a weight."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match, Miss, NearMiss, Unfusable
from fusion_backend.matching.skeleton import derived_prefilter, language
from fusion_backend.matching.skeleton.binding import Binder
from fusion_backend.matching.skeleton.language import Group, Hole, Operand, Optional
from fusion_backend.matching.skeleton.row_hole import RowHole
from fusion_backend.matching.skeleton.rows import Layout, Rows, in_parts, normalised_tensors, summed_squares
from fusion_backend.matching.traced import traced


class RowSkeleton:
    """`hole(Sum(h, x[t, h] * x[t, h]), Sum(h, weight[e, h] * x[t, h]))[t, ...]`, and perhaps a weighted sum.

    An operand `x[t, i, h]` is summed over both `i` and `h`, or over `h` alone: each `i` then has sums of its own.
    """

    def __init__(self, form: Term, further: Term | Optional | None = None) -> None:
        sums = sorted(form.tensor.sums, key=lambda total: total.args[0].op != "square")
        if [total.args[0].op for total in sums] != ["square", "mul"]:
            raise ValueError(
                "a hole over rows takes two Sums: an Operand's squares, and its product with a Hole"
            )
        self.squares, self.product = sums
        self.operand = self.squares.args[0].args[0]
        token, *columns = self.operand.indices
        if not isinstance(self.operand.tensor, Operand) or form.indices != (token,) or len(columns) > 2:
            raise ValueError(
                f"{self.operand} must be an Operand with the hole's index first, and one or two more"
            )
        if token.max or columns[-1].max:
            raise ValueError(f"the first and last index of {self.operand} take no max. Check sizes in `when`")
        if not list(self.squares.detail) == list(self.product.detail) in (columns, columns[-1:]):
            raise ValueError(
                f"both Sums must run over {columns}, the rest of {self.operand}, or over the last alone"
            )
        self.most_parts = columns[0].max if len(self.squares.detail) < len(columns) else 1
        if not self.most_parts:
            raise ValueError(f"{columns[0]}, which no Sum runs over, must have a max")
        self.weight = self._hole_beside(self.product, ())
        rest = self.weight.free - set(columns)
        if len(rest) != 1 or token in rest or not (most := next(iter(rest)).max):
            raise ValueError(f"{self.weight} must have one index that is not summed, with a max")
        self.most, self.is_optional = most, further is None or isinstance(further, Optional)
        self.further = further.form if isinstance(further, Optional) else further
        if self.further is not None:
            weights = self._hole_beside(self.further, form.tensor.sums)
            is_mix = self.further.detail == (columns[0],) and weights.indices == (token, columns[0])
            if len(columns) != 2 or not is_mix:
                raise ValueError(
                    f"a further result must sum a hole times {self.operand} over its second index"
                )
            if isinstance(columns[0], Group) or not columns[0].max:
                raise ValueError(
                    f"{columns[0]}, which a further result sums over, must be an Index with a max"
                )

    def _hole_beside(self, total: Term, sums: tuple[Term, ...]) -> Term:
        others = [part for part in language.factors(language.summand(total)) if part is not self.operand]
        if total.op != "sum" or [type(part.tensor) for part in others] != [Hole] or total.args[0].op != "mul":
            raise ValueError(f"{language.spelt(total)} must be a Sum of one Hole times {self.operand}")
        if others[0].tensor != Hole(others[0].tensor.name, sums):
            raise ValueError(f"{others[0]} must be called on {'the same Sums' if sums else 'nothing'}")
        return others[0]

    def all_rows(self, graph: Graph) -> list[BoundRows]:
        found = [BoundRows(self, rows) for rows in normalised_tensors(graph)]
        if self.most_parts == 1:
            return found
        return [
            BoundRows(self, own) for m in found if m.may_bind() for own in in_parts(m.rows, self.most_parts)
        ]

    def search(self, graph: Graph, when: Callable[[Any], bool]) -> Iterator[BoundRows | Miss]:
        for m in self.all_rows(graph):
            if not (m.may_bind() and when(m)):
                continue
            if m.is_complete or (m.hole.is_too_large and m.hole.projections):
                yield m
            elif refused := next((value for value in m.hole.refused if value in m.hole.reasons), None):
                yield NearMiss(refused, m.hole.reasons[refused])


@dataclass(frozen=True)
class WeightedSum:
    """`Σ_i weight · operand[i, :]`, where `i` is `axis`."""

    layout: Layout
    axis: Axis
    weight: Term


@dataclass(frozen=True)
class RowTerms:
    """A match in terms of an op's buffers. The terms read `sums` and those of `inputs` past the first two."""

    inputs: tuple[Buffer, ...]  # the operand, the weight `[rows, columns]`, and what else the hole reads
    sums: Buffer  # for each token, each part's product with each row of the weight, then each one's sum of squares
    results: tuple[tuple[Term, Term], ...]  # an element of each output, and its value
    weight: Term | None  # that of the weighted sum


@dataclass(frozen=True)
class BoundRows:
    """A row skeleton on one normalised tensor. Its hole grows when it is first asked for."""

    skeleton: RowSkeleton
    rows: Rows
    left_alone: Collection[Value] = ()
    inputs: Inputs = dataclasses.field(default_factory=lambda: Inputs(by_role=True))

    @functools.cached_property
    def traced_rows(self) -> int:
        return int(traced(self.rows.source.graph, self.rows.count))

    @functools.cached_property
    def reach(self) -> derived_prefilter.Reach:
        return derived_prefilter.Reach.of(
            self.rows.source, self.traced_rows * self.skeleton.most, summed_squares
        )

    def may_bind(self) -> bool:
        has_hole = bool(self.reach.values) or self.reach.is_cut_short
        return has_hole and (self.skeleton.is_optional or self.reach.may_weigh_operand())

    @functools.cached_property
    def hole(self) -> RowHole:
        return RowHole(
            self.rows, self.skeleton.squares, self.skeleton.product, self.skeleton.most, self.left_alone
        )

    @property
    def at(self) -> Value:
        assert self.hole.anchor is not None
        return self.hole.anchor

    @functools.cached_property
    def weighted_sums(self) -> list[WeightedSum]:
        """Each value that is the further result, taken past the casts and copies that alone use it."""
        found: list[WeightedSum] = []
        if (form := self.skeleton.further) is None or not self.hole.projections or self.hole.is_too_large:
            return found
        for value in sorted(self.hole.wide, key=lambda value: value.position):
            length = self.rows.per_row(value)
            count, rest = divmod(self.rows.parts * int(self.rows.column.size), length or 1)
            is_whole = not rest and form.detail[0].fits(count) and self.rows.parts in (1, count)
            if not (length and is_whole) or (value.is_view and not value.is_slice):
                continue
            sums = (
                self._weighted_sum(form, to, Axis("r0", count), length) for to in self.rows.layouts(value)
            )
            if (total := next(filter(None, sums), None)) and self.projections_in(total.weight):
                before = [own for own in found if own.layout.value.outside_uses([]) == [value.node]]
                if not before or value.dtype.itemsize <= before[0].layout.value.dtype.itemsize:
                    found = [*(own for own in found if own not in before), total]
        return found

    def _weighted_sum(self, form: Term, layout: Layout, axis: Axis, length: int) -> WeightedSum | None:
        column, operand = Axis("column", length) if length > 1 else ix.ZERO, self.skeleton.operand
        axes = dict(zip(operand.indices, [self.rows.row, axis, column], strict=True))
        binder = Binder(axes, self.hole.is_leaf, {operand.tensor.name: self.rows.at(axis * length + column)})
        try:
            bindings = binder.bind(form, layout.element(column))
            return WeightedSum(layout, axis, self.hole.express(*bindings.values())) if bindings else None
        except Unfusable:
            return None

    def projections_in(self, *terms: Term) -> list[Buffer]:
        read = {term.tensor for term in tm.reads(*terms)}
        return [placeholder for placeholder in self.hole.projections if placeholder in read]

    @functools.cached_property
    def results(self) -> list[tuple[Layout, Term]]:
        """The hole's values that depend on a product and are needed outside."""
        needed = self.hole.outputs([total.layout.value for total in self.weighted_sums[:1]])
        return [self.hole.small[value] for value in needed if self.projections_in(self.hole.small[value][1])]

    @property
    def terms(self) -> list[Term]:
        """The results, then the weight of the first weighted sum."""
        return [term for _, term in self.results] + [total.weight for total in self.weighted_sums[:1]]

    @property
    def is_complete(self) -> bool:
        has_norm = any(term.tensor == self.hole.squares for term in tm.reads(*self.terms))
        return has_norm and (self.skeleton.is_optional or bool(self.weighted_sums))

    @property
    def width(self) -> int:
        """How many rows the weight has."""
        return sum(self.hole.projections[own].width for own in self.projections_in(*self.terms))

    def objection(self) -> str | None:
        """Why no kernel can compute it."""
        if self.hole.is_too_large:
            return limits.TOO_LARGE
        if (width := self.rows.parts * self.width) > self.skeleton.most:
            return f"its products are {width} wide together, and at most {self.skeleton.most} fit."
        weights = [self.hole.projections[own].weight for own in self.projections_in(*self.terms)]
        reason = unsupported(self.rows.element, *weights, *self.terms)
        return reason and f"{reason}. Use bfloat16, float16 or float32 to fuse."

    def for_op(self, around: bool = False) -> RowTerms:
        """With `around`, an operand whose second index lies among its rows in memory is `[outer, i, inner, h]`."""
        if reason := self.objection():
            raise Unfusable(reason)
        rows, inputs, projections = self.rows, self.inputs, self.projections_in(*self.terms)
        token = Axis("token", inputs.size(rows.count, "tokens"))
        part = self.weighted_sums[0].axis if self.weighted_sums else rows.part
        column = Axis("column", rows.parts * rows.column.size // getattr(part, "size", 1))
        axes = [rows.row, part, column] if len(self.skeleton.operand.indices) == 3 else [rows.row, column]
        name, element = self.skeleton.operand.tensor.name, rows.at(part * column.size + column)
        if around and part != 0 and (inner := rows.inner_rows(element, part)):
            token = Axis("token", ix.numel(inputs.view_around(name, element, axes, inner).shape[::2]))
        else:
            inputs.view(name, element, axes)
        self._add_weight(projections)
        sums = Buffer("sums", (token.size, rows.parts * (self.width + 1)), torch.float32)
        widths = (self.hole.projections[own].width for own in projections)
        first_row = dict(zip(projections, itertools.accumulate(widths, initial=0), strict=False))

        def renamed(term: Term) -> Term | None:
            if term.tensor in first_row:
                return sums[token, term.indices[0] * self.width + first_row[term.tensor] + term.indices[1]]
            if term.tensor in self.hole.row_inputs:
                read, axes = self.hole.row_inputs[term.tensor]
                return inputs.view(term.tensor.name, read, [rows.row, *axes])[(token, *term.indices)]
            if term.tensor == self.hole.squares:
                return sums[token, rows.parts * self.width + term.indices[0]]
            return None

        terms = inputs.take(*tm.rewrite(self.terms, renamed))
        live = {term.tensor for term in tm.walk(terms, lambda term: () if term.op == "detach" else term.args)}
        for frozen in set(inputs.buffers[2:]) - live:
            inputs.detach(frozen)
        outputs = [
            Buffer(f"result{at}", (token.size, *(a.size for a in to.axes)), to.value.dtype)[(token, *to.axes)]
            for at, (to, _) in enumerate(self.results)
        ]
        weight = terms.pop() if self.weighted_sums else None
        return RowTerms(inputs.buffers, sums, tuple(zip(outputs, terms, strict=True)), weight)

    def _add_weight(self, placeholders: list[Buffer]) -> None:
        """All the rows as one matrix. A weight that is only widened, or cast by autocast, is read as stored."""
        column, projections = self.rows.column, [self.hole.projections[own] for own in placeholders]
        weights = [projection.weight for projection in projections]
        terms = [
            algebra.peel(w.args[0] if w.op == "cast" and algebra.is_skippable(w) else w) for w in weights
        ]
        dtypes = (term.dtype if term.op in ("read", "cast") else torch.float32 for term in terms)
        dtype = functools.reduce(torch.promote_types, dtypes)

        def make(builder: Builder) -> Any:
            blocks = [
                builder.tensor(tm.cast(term, dtype), [*own.axes, column]).reshape(own.width, int(column.size))
                for term, own in zip(terms, projections, strict=True)
            ]
            return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

        self.inputs.add(Buffer(self.skeleton.weight.tensor.name, (self.width, column.size), dtype), make)

    def replace(self, op: TemplateOp, layouts: Sequence[Layout] | None = None) -> Match:
        """`op` returns the values of `layouts`, each as `[tokens, *axes]`; by default, those of `terms`."""
        layouts = layouts or [to for to, _ in self.results] + [own.layout for own in self.weighted_sums[:1]]

        def build(builder: Builder) -> dict[Value, Any]:
            outputs = self.inputs.call(op, builder)
            return {
                to.value: builder.shaped_like(
                    to.value, outputs[at].flatten(1).T if to.rows_last else outputs[at], to.order
                )
                for at, to in enumerate(layouts)
            }

        return Match(self.at, build)
