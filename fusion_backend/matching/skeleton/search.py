"""Finds the blocks of a graph that have a skeleton: where a region starts, where it ends, and the near misses."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from torch import fx

from fusion_backend.ir import algebra, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import regions
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss, NearMiss
from fusion_backend.matching.regions import Epilogue
from fusion_backend.matching.skeleton import derived_prefilter, language, layouts, rows, scopes
from fusion_backend.matching.skeleton.binding import Axes, Binder
from fusion_backend.matching.skeleton.bound import Bound
from fusion_backend.matching.skeleton.language import Index
from fusion_backend.matching.skeleton.layouts import Layout
from fusion_backend.matching.skeleton.outline import Outline
from fusion_backend.matching.skeleton.row_scope import RowScope
from fusion_backend.matching.symbolic import Generaliser
from fusion_backend.matching.unfusable import Unfusable

When: TypeAlias = Callable[[Any], bool]
Reading: TypeAlias = tuple[Term, Layout, Term, Binder]  # a form, and a value's layout and element for it


class Search:
    """One skeleton's turn on one graph. Unless it `grows`, an elementwise hole is found empty."""

    def __init__(self, outline: Outline, graph: Graph, grows: bool = True) -> None:
        self.outline, self.graph, self._grows = outline, graph, grows
        self.taken: set[fx.Node] = set()  # by the matches so far
        self._generalise = Generaliser[Bound](graph)
        has_index = any(type(index) is Index or index.max for index in outline.all_indices)
        self._static = graph.assuming_static(but=()) if has_index else graph

    def blocks(self, when: When, may_start: When) -> Iterator[Bound | Miss]:
        """Each block that binds and passes `when`, and the near misses."""
        find = self._with_any_results if self.outline.is_over_rows else self._with_one_result
        return find(when, may_start)

    def row_scopes(self) -> list[RowScope]:
        found = [RowScope(self.outline, own) for own in rows.operands(self.outline, self.graph)]
        if index := self.outline.pieces:
            parts = (rows.in_parts(scope.rows, index.max) for scope in found if scope.may_bind())
            return [RowScope(self.outline, own) for own in itertools.chain(*parts)]
        return found

    def over_rows(self, scope: RowScope) -> Bound:
        """The block that `scope` grows to. It may lack a `Sum`: see `is_complete`."""
        at = scope.grown().anchor or scope.rows.found_in
        return Bound(self, at, scope.binder, scope.results + scope.further[:1])

    def is_complete(self, m: Bound) -> bool:
        return m.has(self.outline.required)

    def epilogues(self, start: Value, joins: Callable[[Value], bool] = bool) -> list[Epilogue]:
        """The epilogues of `start`, longest first.

        An epilogue may sum again, as `bmm(a, b).sum(0)` does. It may broadcast only if the skeleton's result has an
        index that its first product lacks.
        """
        first, is_nested = self.outline.start(self.outline.forms[0]), scopes.has_nested(self.outline.sums)

        def fits(value: Value) -> bool:
            sums = algebra.reductions(value.body)
            if is_nested or any(total.op != "sum" for total in sums):
                return all(total.op == "sum" for total in sums)
            if sums:
                return all(map(scopes.is_spelt_out, sums)) and value.count < start.count
            return value.count <= start.count or not first.free.issuperset(self.outline.indices)

        found = regions.epilogues(start, lambda v: v.node not in self.taken and fits(v) and joins(v))
        return [Epilogue((start,))] if self.outline.is_formula else list(found)[::-1]

    def bindings(self, epilogue: Epilogue, scales: bool = False, casts: bool = True) -> Iterator[Bound]:
        """Each way in which the end of `epilogue` is the skeleton's result."""
        for form, layout, element, binder in self._readings(epilogue, scales, casts):
            if term := binder.bind(form, element):
                m = Bound(self, epilogue.values[0], binder, [(layout, term)])
                if m.has(form):
                    yield m

    def _with_any_results(self, when: When, may_start: When) -> Iterator[Bound | Miss]:
        """For a hole that ends with `...`. Its results are all the values that escape it."""
        for scope in self.row_scopes():
            if not (scope.may_bind() and may_start(scope)):
                continue
            if self.is_complete(m := self.over_rows(scope)) or (scope.is_too_large and scope.products):
                yield from filter(when, [m])
            elif refused := next((value for value in scope.refused if value in scope.reasons), None):
                yield NearMiss(refused, scope.reasons[refused])

    def _with_one_result(self, when: When, may_start: When) -> Iterator[Bound | Miss]:
        outline, reported = self.outline, set[fx.Node]()
        first_sums = [*map(outline.start, outline.forms)]

        @functools.cache
        def block_at(value: Value) -> Bound | None:
            """The first layout of a formula that passes `when`, or else the longest epilogue if that passes."""
            ends = self.epilogues(self._static.value(value.node), lambda _: self._grows)
            found = itertools.chain.from_iterable(map(self.bindings, ends))
            m = next(filter(when, found if outline.is_formula else itertools.islice(found, 1)), None)
            if m is None or self._static is self.graph:
                return m
            return self._generalise(m, functools.partial(self._again, m))

        def may_be(value: Value) -> bool:
            starts = [own for own in first_sums if derived_prefilter.may_be(own, value)]
            is_product = not outline.is_formula and all(own.args[0].op == "mul" for own in starts)
            return bool(starts and may_start(value) and (not is_product or scopes.product_in(value)))

        for value in (value for value in self.graph if value.node not in self.taken and may_be(value)):
            if not (m := block_at(value)):
                before = derived_prefilter.addends(value) if outline.is_formula else []
                if reported.isdisjoint(own.node for own in before) and (miss := self._near_miss(value)):
                    reported.add(value.node)
                    yield miss
            elif outline.is_formula:
                reported.add(value.node)
                if reason := m.objection():
                    yield Miss(m.at, reason)
                elif not any(may_be(user) and _takes_in(block_at(user), value) for user in value.users):
                    yield m
            elif m.result.node not in reported or not outline.sums[1:]:
                reported.add(m.result.node)  # Each of the block's sums leads to it again.
                yield m

    def _again(self, m: Bound, graph: Graph) -> Bound | None:
        """The same block with more symbolic sizes."""
        nodes, order = m.scope.nodes or [m.at.node], m.results[0][0].order
        others = self.bindings(Epilogue(tuple(map(graph.value, nodes))))
        alike = (own for own in others if own.results[0][0].order == order)
        return next((own for own in alike if own.terms.keys() == m.terms.keys()), None)

    def _near_miss(self, value: Value) -> Miss | None:
        """Only for a formula with a `Sum`, or for a norm: other code resembles a skeleton too often."""
        start = self._static.value(value.node)
        for epilogue in self.epilogues(start)[:1] if self.outline.is_formula or self._squared else ():
            for form, _, element, binder in self._readings(epilogue, False, True):
                if reason := language.sums(form) and binder.near_miss(form, element):
                    return NearMiss(start, reason)
        return None

    @functools.cached_property
    def _squared(self) -> set[fx.Node]:
        has_norm = any(map(language.is_squares, self.outline.sums))
        return {own.source.node for value in self.graph if has_norm for own in rows.summed_squares(value)}

    def _readings(self, epilogue: Epilogue, scales: bool, casts: bool) -> Iterator[Reading]:
        end = epilogue.end
        if self.outline.is_formula:
            yield from self._as_formula(end)
        elif end.dtype.is_floating_point and end.body and (element := epilogue.opened(end.body)):
            sums = self.outline.sums
            scope = scopes.EpilogueScope(epilogue, sums, self.taken, self._squared, scales, casts)
            with contextlib.suppress(Unfusable):
                yield from self._after_sums(element, scope)

    def _as_formula(self, value: Value) -> Iterator[Reading]:
        if (body := algebra.unstacked(value[value.axes]) or value.body) is None:
            return
        addends = [algebra.peel(addend, algebra.is_skippable) for addend in algebra.addends(body)]
        [body, *_], [digits] = pieces.untangled([body, *addends], [a for a in value.axes if a != 0])
        for axes in layouts.by_size(self.outline.indices, digits):
            whole = [own for index, own in axes.items() if type(index) is Index] or axes.values()
            scope = scopes.FormulaScope(frozenset().union(*whole))
            layout = _layout(_narrowed(value), digits, axes)
            yield from ((form, layout, body, Binder(dict(axes), scope)) for form in self.outline.forms)

    def _after_sums(self, element: Term, scope: scopes.EpilogueScope) -> Iterator[Reading]:
        """The operands of the first sum tell the axes apart, and show where a reshape has joined two."""
        outline, end = self.outline, scope.epilogue.end
        factors = [factor for total in tm.sums(element)[:1] for factor in scope.factors(total).inner]
        factors = [*map(algebra.peel, factors)] if any(part.args for part in outline.parts) else factors
        split, scope.axes, logical = layouts.digits(end, [element, *factors])
        element, *factors = (tm.substitute(term, split) for term in (element, *factors))
        for form in outline.forms:
            for axes in layouts.by_operands(outline.indices, scope.axes, outline.start(form), factors):
                yield form, _layout(end, logical, axes), element, Binder(axes, scope)


def _layout(value: Value, digits: Sequence[Axis], axes: Axes) -> Layout:
    leading = sum(axes.values(), ())
    return Layout(value, tuple(digit.size for digit in digits), tuple(map(digits.index, leading)), leading)


def _takes_in(m: Bound | None, operand: Value) -> bool:
    """Whether the formula `m` computes its `operand` too, so that `operand` need not be fused by itself."""
    if m is None or len(operand.node.users) > 1 or m.objection():
        return False
    return all(read.tensor.node is not operand.node for read in tm.reads(*m.terms.values()))


def _narrowed(value: Value) -> Value:
    """`value`, or the cast of it to a narrower float that is its only use."""
    for after in regions.consumers(value) if regions.sole_use(value) else ():
        body = after.body
        if body and body.op == "cast" and algebra.is_skippable(body) and not algebra.is_exact(body):
            element = algebra.peel(body.args[0], lambda cast: False)
            if element.tensor is value and algebra.is_reshape(element, after):
                return after
    return value
