"""Skeletons that give one value in full, as a sum of products of their parts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.pieces import untangled
from fusion_backend.ir.term import Term
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match, Miss, NearMiss
from fusion_backend.matching.skeleton import derived_prefilter, growing, language
from fusion_backend.matching.skeleton.binding import Binder, Bindings
from fusion_backend.matching.skeleton.language import Group, Hole, Index
from fusion_backend.matching.surgery import memory_order
from fusion_backend.matching.symbolic import Generaliser


class ExpressionSkeleton:
    """The result's indices are its `Group`, then the others in the order in which the first form names them."""

    def __init__(self, *forms: Term) -> None:
        for form in forms:
            addends = language.addends(form)
            parts = [part.tensor for part in set(language.parts(form))]
            products = [language.factors(language.summand(addend)) for addend in addends]
            is_squared = any(len(set(factors)) < len(factors) for factors in products)
            is_ambiguous = is_squared or len({part.name for part in parts}) < len(parts)
            if len(addends) < 2 or is_ambiguous or any(part.sums for part in parts):
                raise ValueError(
                    f"{language.spelt(form)} must add two or more products, with each part once in a product "
                    "and always at the same indices"
                )
            if any(
                [type(index) for index in total.detail] != [Index] for total in addends if total.op == "sum"
            ):
                raise ValueError(f"each Sum in {language.spelt(form)} must run over one Index")
            if form.free != forms[0].free:
                raise ValueError("the forms of an Either must have the same indices")
        named = dict.fromkeys(index for read in tm.reads(*forms[:1]) for index in read.indices)
        groups = [index for index in named if isinstance(index, Group)]
        self.forms, self.indices = forms, [i for i in named if i in forms[0].free and i not in groups]
        if [group.max for group in groups] != [None] or not self.indices:
            raise ValueError(
                f"the result must have one Group with no max and at least one Index, not {list(named)}"
            )
        [self.group] = groups

    def search(self, graph: Graph, when: Callable[[Any], bool]) -> Iterator[BoundExpression | Miss]:
        static, generalise = graph.assuming_static(but=()), Generaliser[BoundExpression](graph)
        reported: set[Any] = set()
        found: dict[Any, BoundExpression] = {}  # by node
        for value in graph:
            if not any(derived_prefilter.may_be(form, value) for form in self.forms):
                continue
            if m := next(filter(when, self._bound(static.value(value.node))), None):
                found[value.node] = generalise(m, functools.partial(self._again, m))
            elif reported.isdisjoint(addend.node for addend in derived_prefilter.addends(value)):
                if (miss := self._near_miss(static.value(value.node))) is None:
                    continue
                yield miss
            reported.add(value.node)
        for m in found.values():
            if reason := m.objection():
                yield Miss(m.at, reason)
            elif not any(found[user].takes_in(m.at) for user in found.keys() & m.at.node.users):
                yield m

    def _bound(self, value: Value, order: tuple[int, ...] | None = None) -> Iterator[BoundExpression]:
        for view in self._views(value):
            for form in self.forms if order in (None, view.order) else ():
                binder = view.binder()
                if bindings := binder.bind(form, view.element):
                    yield BoundExpression(value, view, binder.axes, bindings)

    def _again(self, m: BoundExpression, graph: Graph) -> BoundExpression | None:
        """The same match with more symbolic sizes."""
        others = self._bound(graph.value(m.at.node), m.view.order)
        return next((other for other in others if other.bindings.keys() == m.bindings.keys()), None)

    def _near_miss(self, value: Value) -> Miss | None:
        """Only a form with a `Sum` is rare enough to be worth one."""
        for view, form in itertools.product(self._views(value), filter(algebra.reductions, self.forms)):
            if reason := view.binder().near_miss(form, view.element) or view.obstacle(form):
                return NearMiss(value, reason)
        return None

    def _views(self, value: Value) -> Iterator[View]:
        """An index with a `max` may be on any axis. The other indices are on the last of the rest."""
        if (body := algebra.unstacked(value[value.axes]) or value.body) is None:
            return
        addends = [algebra.peel(addend, algebra.is_skippable) for addend in algebra.addends(body)]
        [body, *_], [axes] = untangled([body, *addends], [a for a in value.axes if a != 0])
        sizes, short = tuple(axis.size for axis in axes), [index for index in self.indices if index.max]
        long, leading = [index for index in self.indices if not index.max], len(axes) - len(self.indices)
        likeliest = sorted(range(len(axes)), key=lambda dim: (dim != leading, -dim))
        for chosen in itertools.permutations(likeliest, len(short)) if leading >= 0 else ():
            rest = [dim for dim in range(len(axes)) if dim not in chosen]
            lead, dims = rest[:leading], dict(zip(short + long, [*chosen, *rest[leading:]], strict=True))
            lengths = {index.size: sizes[dim] for index, dim in dims.items()}
            if all(
                index.fits(sizes[dim]) and lengths[index.size] == sizes[dim] for index, dim in dims.items()
            ):
                token = Axis(self.group.name, ix.numel(sizes[dim] for dim in lead)) if lead else ix.ZERO
                ours = {self.group: token} | {i: Axis(i.name, sizes[dims[i]]) for i in self.indices}
                names = ix.flattened([axes[d] for d in lead], token)
                names |= {axes[dim]: ours[index] for index, dim in dims.items()}
                order = *lead, *(dims[index] for index in self.indices)
                yield View(ours, tm.substitute(body, names), sizes, order)


@dataclass(frozen=True)
class View:
    """One way to give a value the indices of a skeleton's result."""

    axes: dict[Index, Expr]
    element: Term
    sizes: tuple[Expr, ...]  # the value's shape, with dimensions that a reshape joined apart again
    order: tuple[int, ...]  # those of the group, then that of each index

    def binder(self) -> Binder:
        """A read that varies with every index of the result is looked into."""
        whole = {axis for index, axis in self.axes.items() if type(index) is Index}
        return Binder(dict(self.axes), lambda term: term.op == "read" and not whole <= term.free)

    def obstacle(self, form: Term) -> str | None:
        """If `form` binds but for a call with no formula, such as dropout, on one of its addends."""
        addends = algebra.addends(self.element)
        for addend in addends:
            read = algebra.peel(addend, algebra.is_skippable)
            value = read.tensor
            if value and value.body is None and [v.shape for v in value.operands] == [value.shape]:
                others = [other for other in addends if other is not addend]
                if self.binder().bind(form, sum(others, value.operands[0][read.indices])):
                    return (
                        f"`{value.name}` ({value.source}) is applied to a part of `{language.spelt(form)}`, and the "
                        "kernels lack it. Apply it to an operand or to the result to fuse."
                    )
        return None

    @property
    def is_in_order(self) -> bool:
        return self.order == tuple(sorted(self.order))


@dataclass(frozen=True)
class BoundExpression:
    at: Value
    view: View
    axes: dict[Index, Expr]
    bindings: Bindings
    inputs: Inputs = field(default_factory=Inputs)

    @functools.cached_property
    def terms(self) -> dict[str, Term]:
        """What each part stands for, by name."""
        return {part.tensor.name: term for part, term in self.bindings.items()}

    def takes_in(self, operand: Value) -> bool:
        """Whether `operand` is a partial sum of this value, which nothing needs once this is fused."""
        is_read = any(read.tensor.node is operand.node for read in tm.reads(*self.terms.values()))
        return not is_read and len(operand.node.users) == 1 and not self.objection()

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        """Each part as an input of the op, by name, with a dimension for each of its indices."""
        [(group, token), *_] = self.axes.items()
        self.inputs.size(getattr(token, "size", 1), f"{group.name}s")
        return {
            (name := part.tensor.name): self.inputs.view(
                name,
                term if isinstance(part.tensor, Hole) else algebra.peel(term),
                [*map(self.axes.get, part.indices)],
            )
            for part, term in self.bindings.items()
        }

    @functools.cached_property
    def result(self) -> Value:
        """The value, or the cast of it to a narrower float that is its only use."""
        for after in growing.consumers(self.at) if growing.sole_use(self.at) else ():
            body = after.body
            if body and body.op == "cast" and algebra.is_skippable(body) and not algebra.is_exact(body):
                element = algebra.peel(body.args[0], lambda cast: False)
                if element.tensor is self.at and algebra.is_reshape(element, after):
                    return after
        return self.at

    def objection(self) -> str | None:
        """Why no kernel can compute it."""
        if others := {self.at.dtype, *(term.dtype for term in self.terms.values())} - set(FLOATS):
            return f"it has {others.pop()} operands. Use bfloat16, float16 or float32 to fuse."
        for part, term in self.bindings.items():
            if isinstance(part.tensor, Hole) and not algebra.may_regroup(term):
                return (
                    "a scale follows one of its products, and might overflow or flush to zero if it came first. "
                    f"Apply it to `{part.tensor.name}` to fuse."
                )
        return None

    @property
    def dims_in_memory(self) -> list[int]:
        """The view's dimensions as they lie in the result's memory, outermost first; none if that is unclear."""
        order, shape = memory_order(self.result.fake), self.result.shape
        if order == sorted(order):
            return list(range(len(self.view.sizes)))
        long = [dim for dim, size in enumerate(shape) if size != 1]
        is_alike = tuple(shape[dim] for dim in long) == self.view.sizes
        return [long.index(dim) for dim in order if dim in long] if is_alike else []

    def replace(self, op: TemplateOp, as_in_memory: bool = False) -> Match:
        """`op` takes `buffers`. It returns `result` with a dimension for each index, or else `as_in_memory`."""

        def build(builder: Builder) -> dict[Value, Any]:
            out, order = self.inputs.call(op, builder)[0], self.view.order
            if as_in_memory:
                return {self.result: builder.shaped_like(self.result, out, memory_order(self.result.fake))}
            if not self.view.is_in_order:
                out = out.reshape([builder.size(self.view.sizes[dim]) for dim in order])
                out = out.permute([order.index(dim) for dim in sorted(order)])
            return {self.result: builder.shaped_like(self.result, out)}

        return Match(self.at, build)
