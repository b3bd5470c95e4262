"""Writes a block out for one pair of a token and a choice, whichever order its rows are computed in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy
import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import regions
from fusion_backend.matching.graph import Value
from fusion_backend.matching.lifting.array import Array, Indices, fresh, replaced
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.experts import candidates, sorting
from fusion_backend.patterns.experts.calls import last_call, scatter_of
from fusion_backend.patterns.experts.candidates import Chain
from fusion_backend.patterns.experts.counting import Groups, groups_of
from fusion_backend.patterns.experts.positions import INDEX_DTYPES, position_of, settled

_DIVISIONS = {"div": ix.floordiv, "floor_divide": ix.floordiv, "remainder": ix.mod}
_NO_SORT = (
    "its rows do not come from an ascending sort of the experts' ids in this graph. Sort the flattened ids, gather "
    "the tokens and undo the sort in one graph to fuse. `bincount` breaks a graph, and `histc` does not."
)
_OTHER_ENDS = (
    "the ends of its groups are not known to be those of the sorted ids. Count the ids with `histc` and `cumsum`, "
    "or find the ends with `searchsorted`, to fuse."
)
_OTHER_PRODUCT = "{} is no product of one row with one matrix. Write it as `bmm` of two tensors to fuse."


class NotExperts(Unfusable):
    """Products with gathered operands that lack the skeleton, as those of a paged cache or a recurrence do."""


@dataclass(frozen=True)
class PendingProduct:
    """One pair's product with its expert's matrix. `total[column]` stands for `term`, a sum of two factors."""

    total: Buffer
    column: Axis
    term: Term
    is_matmul: bool  # False for a multiplication and a sum, which never use TF32


@dataclass(frozen=True)
class PairTerms:
    """The block's last value is `whole`, in which `total` stands for the sum of `result` over the choices."""

    token_axes: tuple[Axis, ...]
    choice_axes: tuple[Axis, ...]  # one, or none if each token has one choice
    column: Axis
    products: tuple[PendingProduct, ...]  # each after those that it reads
    result: Term
    total: Term
    whole: Term
    # For grouped products: the pair's id, and the group that it gives. Their weights are read at `group_axis`.
    key: Term | None
    groups: Groups | None

    @property
    def terms(self) -> list[Term]:
        return [self.result, *(own.term for own in self.products)]

    @property
    def pair_axes(self) -> set[Axis]:
        return {*self.token_axes, *self.choice_axes}

    def map(self, change: Callable[[Term], Term]) -> PairTerms:
        products = tuple(dataclasses.replace(own, term=change(own.term)) for own in self.products)
        return dataclasses.replace(self, products=products, result=change(self.result))


def group_axis(experts: Expr) -> Axis:
    return Axis("expert", experts)


def located(value: Value) -> str:
    return f"`{value.name}` ({value.source})"


class PairReader:
    """Reads the block that has the products of `chain`, and ends with `end`."""

    def __init__(self, chain: Chain, end: Value) -> None:
        graph, self._end = end.graph, end
        self._second, self._products = chain.second, {*chain.firsts, chain.second}
        self.nodes = regions.descendants(map(graph.value, chain.firsts), end)
        # The gathers by the ids, such as the biases, and what follows from those.
        self._routed = {own.node for own in candidates.cheap_users(map(graph.value, chain.ids))} - chain.ids
        self._sort = sorting.Sort.of(graph.value(chain.sort), self._simplified) if chain.sort else None
        if not self._sort and candidates.is_grouped(graph.value(chain.second)):
            raise Unfusable(_NO_SORT)
        # With one pair, its place is 0, so only the graph shows which tensors are sorted.
        results = graph.values([chain.sort, *graph.value(chain.sort).maker.users]) if chain.sort else []
        self._sorted_alone = regions.descendants((own for own in results if own.count == 1), end)
        self._pair_axes: set[Axis] = set()
        self._found: dict[Term, PendingProduct] = {}
        self._routings: set[tuple[Term, Groups]] = set()
        self._done: dict[bool, dict[Term, Term]] = {False: {}, True: {}}

    def read(self) -> PairTerms:
        """Raises `Unfusable` if the block is more than a function of each pair, summed over each token's pairs."""
        end, axes = self._end, axes_of(self._end)
        *tokens, column = [axis for axis in axes if axis != 0] or [Axis("output", 1)]
        total = Buffer("summed", end.shape, torch.float32)[axes]
        choices, result, whole = self._split(axes, total)
        self._pair_axes = {*tokens, *choices}
        if result.op == "sum":  # The second product sums over the choices too.
            result = self._pending(end, result, column)[column]
        result = self._simplified(result)
        if len(self._routings) > 1:
            raise Unfusable(_OTHER_ENDS)
        key, groups = next(iter(self._routings), (None, None))
        found = tuple(self._found.values())
        terms = PairTerms(tuple(tokens), choices, column, found, result, total, whole, key, groups)
        if self._sort and any(map(self._sort.is_in, terms.terms)):
            raise Unfusable(
                "a part of it is not put in the order of the sort, or back from it. Gather everything by the "
                "sort's permutation, and undo it with `index_copy`, `index_add` or its inverse, to fuse."
            )
        return terms

    def _split(self, axes: Indices, total: Term) -> tuple[tuple[Axis, ...], Term, Term]:
        """The axis of the choices, what each choice adds, and the last value in terms of their `total`."""
        end = self._end
        whole = self._body(end[tuple(axes)])
        while whole is not None and whole.op == "cast":  # The block may end with a cast of its sum.
            whole = self._body(algebra.peel(whole.args[0], lambda cast: False))
        sums = algebra.reductions(whole)
        if whole is None or len(sums) != 1 or sums[0].op != "sum":
            return (), end[tuple(axes)], total
        summed = sums[0].detail
        if end.node in self._products:
            if len(summed) != 2:
                return (), end[tuple(axes)], total
            summed = [self._axis_of_choices(sums[0])]
        choice = Axis("choice", ix.extent(summed))
        result = tm.reduce("sum", [axis for axis in sums[0].detail if axis not in summed], sums[0].args[0])
        [whole] = algebra.inline([whole], lambda term: total if term is sums[0] else None)
        return (choice,), tm.substitute(result, ix.flattened(summed, choice)), whole

    def _axis_of_choices(self, total: Term) -> Axis:
        """Of a product's two summed axes, the one that the experts' ids vary with."""
        weights = (own for own in total.args[0].args if own.tensor and own.tensor.node not in self.nodes)
        gathers = (
            at for own in weights for part in tm.reads(self._simplified(own, True)) for at in part.args
        )
        found = frozenset(total.detail).intersection(*(at.free for at in gathers))
        return next(iter(found)) if len(found) == 1 else total.detail[0]

    def _simplified(self, term: Term, in_weight: bool = False) -> Term:
        expand = functools.partial(self._expanded, in_weight=in_weight)
        return settled(algebra.inline([term], expand, self._done[in_weight])[0])

    def _expanded(self, term: Term, in_weight: bool) -> Term | None:
        if not isinstance(value := term.tensor, Value):
            return None
        if term.args:  # Only a simplified index shows whether it is a place in the sort.
            plain = settled(tm.rebuild(term, [self._simplified(arg, in_weight) for arg in term.args]))
            if plain is not term:
                return plain
        if value.node in self._products:
            return self._product(term)
        if self._sort and (element := self._sort.element(term)):
            return element
        if value.node in self.nodes:
            return self._inside(term)
        columns = term.free - self._pair_axes
        is_sorted = self._sort and (self._sort.is_in(term) or value.node in self._sorted_alone)
        is_routed = value.node in self._routed and (in_weight or columns)
        may_be_inverse = not (value.dtype.is_floating_point or columns) and scatter_of(value)
        if is_sorted or is_routed or may_be_inverse:
            body = self._body(term)
            return None if algebra.reductions(body) else body
        return algebra.opened(term) if self._is_free(value, in_weight and bool(columns)) else None

    def _body(self, read: Term) -> Term | None:
        if isinstance(read.tensor, Value) and (scatter := scatter_of(read.tensor)):
            return sorting.scattered(scatter, read.indices, self._sort, self._simplified)
        return algebra.opened(read) or self._divided(read)

    def _divided(self, read: Term) -> Term | None:
        """A position that is divided as lifting does not take it: by a symbolic size, or towards zero."""
        if read.dtype not in INDEX_DTYPES or not isinstance(read.tensor, Value):
            return None
        if (
            not (call := last_call(read.tensor))
            or call.name not in _DIVISIONS
            or isinstance(call.other, Array)
        ):
            return None
        position, divisor = position_of(self._simplified(call.x(read.indices))), sympy.sympify(call.other)
        is_counted = position is not None and ix.bounds(position)[0].is_nonnegative and divisor.is_positive
        return tm.index(_DIVISIONS[call.name](position, divisor)) if is_counted else None

    def _inside(self, read: Term) -> Term:
        """The body of a value that follows from the first products."""
        if (body := self._body(read)) is None:
            advice = "Undo the sort with its own permutation" if scatter_of(read.tensor) else "Move it out"
            raise Unfusable(
                f"{located(read.tensor)} is inside the block, and the kernels lack it. {advice} to fuse."
            )
        if algebra.reductions(body):
            raise Unfusable(
                f"{located(read.tensor)} reduces inside an expert. The kernels take only elementwise code there."
            )
        return body

    def _is_free(self, value: Value, may_be_codes: bool) -> bool:
        """Whether `value` is a view, a copy or integer arithmetic, of tensors that the op can still read."""
        if not (body := value.body) or algebra.reductions(body) or any(part.args for part in tm.reads(body)):
            return False
        is_move = tm.undetached(body).op == "read"
        is_integer = not may_be_codes and not any(
            own.dtype.is_floating_point for own in (value, *value.sources)
        )
        return (is_move or is_integer) and all(
            own.is_available(self._end) or own.node in self._routed for own in value.sources
        )

    def _product(self, read: Term) -> Term:
        """The element that `read` reads, with a placeholder for the sum."""
        value = read.tensor
        dims = [dim for dim, at in enumerate(read.indices) if tm.index(at).free - self._pair_axes]
        if len(dims) != 1:
            raise Unfusable(_OTHER_PRODUCT.format(located(value)))
        column = Axis("column" if value.node is self._second else "feature", value.shape[dims[0]])
        at = replaced(read.indices, dims[0], column)
        body = self._grouped(value, at) if candidates.is_grouped(value) else value.at(at)
        if body is None or len(sums := algebra.reductions(body)) != 1:
            raise Unfusable(_OTHER_PRODUCT.format(located(value)))
        total = self._pending(value, sums[0], column)[column]
        [body] = algebra.inline([body], lambda term: total if term is sums[0] else None)
        return tm.substitute(body, {column: read.indices[dims[0]]})

    def _pending(self, value: Value, total: Term, column: Axis) -> Buffer:
        summand = total.args[0]
        is_matmul = summand.op == "mul"
        summand = (
            summand if is_matmul else algebra.opened(algebra.peel(summand, algebra.is_skippable)) or summand
        )
        operands: Sequence[Term] = sorted(summand.args, key=lambda own: column in own.free)
        is_product = summand.op == "mul" and all(own.op != "mul" for own in operands)
        if total.op != "sum" or not is_product or [column in own.free for own in operands] != [False, True]:
            raise Unfusable(_OTHER_PRODUCT.format(located(value)))
        if any(read.tensor.node in self.nodes for read in tm.reads(operands[1])):
            raise NotExperts("its second weight is computed from its first product.")
        rows, weight = self._simplified(operands[0]), self._simplified(operands[1], in_weight=True)
        term = tm.reduce("sum", total.detail, tm.apply("mul", rows, weight, dtype=summand.dtype))
        if term.op != "sum":
            raise Unfusable(_OTHER_PRODUCT.format(located(value)))
        placeholder = Buffer(f"total{len(self._found)}", (column.size,), torch.float32)
        return self._found.setdefault(term, PendingProduct(placeholder, column, term, is_matmul)).total

    def _grouped(self, value: Value, at: Indices) -> Term | None:
        """An element of a grouped product, whose row must be the place of a pair."""
        call = last_call(value)
        if (
            not call
            or call.name != "_grouped_mm"
            or (call.x.rank, call.mat2.rank) != (2, 3)
            or call.get("bias")
        ):
            return None
        if not (sort := self._sort) or sort.count != call.x.shape[0]:
            raise Unfusable(_NO_SORT)
        if (pair := sort.pair_at(at[0])) is None:
            raise Unfusable(
                "its results are not put back in the order of the tokens. Undo the sort with `index_copy`, "
                "`index_add` or its inverse permutation to fuse."
            )
        if (groups := groups_of(call.offs, sort)) is None:
            raise Unfusable(_OTHER_ENDS)
        self._routings.add((sort.key(pair), groups))
        [k] = fresh([call.x.shape[1]], at)
        return tm.reduce("sum", [k], call.x([at[0], k]) * call.mat2([group_axis(groups.experts), k, at[1]]))


def axes_of(end: Value) -> tuple[Expr, ...]:
    """The indices of the block's last value. Its last axis is the column, and the others number the tokens."""
    return ix.axes_for(end.shape, "output")
