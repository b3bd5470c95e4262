"""The scopes for a formula, for the sums before an elementwise hole, and for the sums of a softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fusion_backend.arguments import FLOATS
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, prefilter, regions
from fusion_backend.matching.graph import Value
from fusion_backend.matching.regions import Epilogue
from fusion_backend.matching.skeleton import derived_prefilter, language
from fusion_backend.matching.skeleton.binding import Axes, Binder, BoundSum, Scope
from fusion_backend.matching.skeleton.language import Hole
from fusion_backend.matching.unfusable import Unfusable

_FARTHEST_BACK = 24  # values between a hole and a sum that does not follow from the first
_MULTIPLES = prefilter.SCALINGS | prefilter.TOTALS | prefilter.NORMS | {"clamp_min"}  # as in `normalize`


@dataclass
class FormulaScope(Scope):
    """Looks into each read that varies with all of `axes`, as the addends and products of a formula do."""

    axes: frozenset[Axis]

    def keep(self, term: Term) -> bool:
        return term.op == "read" and not self.axes <= term.free

    def product(self, factors: Sequence[Term]) -> Term:
        term = algebra.product([algebra.peel(factor, algebra.is_skippable) for factor in factors])
        # Several factors are multiplied in float32: float16 might not hold them.
        return tm.cast(term, torch.promote_types(term.dtype, torch.float32)) if factors[1:] else term

    def objection(self, at: Value, sums: Sequence[BoundSum]) -> str | None:
        terms = {part: term for own in sums for part, term in own.terms.items()}
        positions = [position for part in terms for position in part.args]
        dtypes = {at.dtype, *(term.dtype for part, term in terms.items() if part not in positions)}
        if others := dtypes.difference(FLOATS):
            return f"it has {others.pop()} operands. Use bfloat16, float16 or float32 to fuse."
        for part, term in terms.items():
            if isinstance(part.tensor, Hole) and not algebra.may_regroup(term):
                return (
                    "a scale follows one of its products, and might overflow or flush to zero if it came first. "
                    f"Apply it to `{part.tensor.name}` to fuse."
                )
        return None


@dataclass
class EpilogueScope(Scope):
    """Looks into an epilogue and the views and copies before its sums; if asked, also into `scales` and `casts`."""

    epilogue: Epilogue
    sums: Sequence[Term]  # the skeleton's
    taken: Collection[fx.Node]  # by earlier matches
    squared: Collection[fx.Node]  # the normalised tensors, if the skeleton has a sum of squares
    scales: bool
    casts: bool
    axes: Sequence[Axis] = ()  # of the epilogue's end, outermost in memory first
    _found: dict[Term, algebra.Contraction] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.nodes = [value.node for value in self.epilogue.values]

    def keep(self, term: Term) -> bool:
        """A multiple of a normalised tensor is looked into, so that its product and its norm come apart."""
        if not (self.squared and isinstance(value := term.tensor, Value)) or value.node in self.squared:
            return term.op == "read"
        return all(origin.node not in self.squared for origin in prefilter.origins(value, _MULTIPLES))

    def factors(self, term: Term) -> algebra.Contraction:
        if term in self._found:
            return self._found[term]
        sums = tm.sums(term)
        is_nested = len(sums) > 1 and has_nested(self.sums)
        whole = [own for own in _operands(sums[-1]) if algebra.reductions(own)] if is_nested else []
        if self.squared or not sums:
            found = algebra.contraction(term, lambda own: own in whole or self.keep(own))
        else:
            found = self._with_scales_in_place(term, sums[-1] if is_nested else sums[0], whole)
        if sums and term.op != "sum" and (tm.reads(*found.outer) or not algebra.may_regroup(*found.outer)):
            raise Unfusable  # A scale after a sum may not move before it.
        return self._found.setdefault(term, found)

    def looks_back(self, hole: Term) -> Iterator[Callable[[Term], Term]]:
        def earlier(value: Value) -> list[Value]:
            return [] if value.operations & prefilter.SUMS - prefilter.TOTALS else value.operands

        read = [term.tensor for term in tm.reads(hole) if isinstance(term.tensor, Value)]
        behind = prefilter.nearby(read, earlier, _FARTHEST_BACK)
        for start in behind:
            forms = [form for form in self.sums if derived_prefilter.may_be(form, start)]
            if forms and start.node not in self.taken and algebra.reductions(start.body):
                after = regions.forward(start, lambda v: set(v.users) & set(behind), inlining.is_pointwise)
                values = [start, *after]
                is_shared = regions.escaping(values, [*values, *self.epilogue.values])
                if not is_shared or any(map(language.is_squares, forms)):  # No product is computed twice.
                    yield functools.partial(_written_out, values=values)

    def _with_scales_in_place(self, total: Term, own: Term, whole: Sequence[Term]) -> algebra.Contraction:
        """The factors of `total`, which is the product `own` or a sum over it. Those in `whole` are not looked into.

        A scale stays on its operand, as the user wrote it: without it the product might overflow or flush to zero.
        """
        root, multiplying, overwritten = self.epilogue.values[0], multiplications(own), set[Value]()

        def is_reachable(value: Value) -> bool:
            """A value that was overwritten, as `a * b` is in `(a * b).mul_(s).sum()`, must be opened in turn."""
            is_overwritten = value.position < root.position and not value.is_available(root)
            if is_overwritten and is_spelt_out(own) and opens(value):
                overwritten.add(value)
            return value in overwritten or value.is_available(root)

        def opens(value: Value) -> bool:
            body = value.body
            if not body or value.node in self.taken or not all(map(is_reachable, value.sources)):
                return False
            if body.op in ("mul", "div") and regions.sole_use(value):
                is_summand = is_spelt_out(own) and value.count > root.count
                return is_summand or (self.scales and _only_scales(body))
            return _only_moves(body) or (self.casts and body.op == "cast" and _is_read(body.args[0]))

        def is_operand(term: Term) -> bool:
            if term.op != "read" or not opens(term.tensor):
                return term.op == "read" or term in whole
            return term.tensor.body.op in ("mul", "div") and term.tensor not in multiplying

        def is_harmlessly_computed(term: Term) -> bool:
            body = algebra.opened(term) if term.op == "read" and opens(term.tensor) else None
            return body is not None and (body.op != "cast" or _is_harmless(body))

        found = algebra.contraction(total, is_operand)
        peeled = (algebra.peel(factor, _is_harmless, is_operand) for factor in found.inner)
        inner = tuple(f if f in whole else regions.backward(f, is_harmlessly_computed) for f in peeled)
        # The user's order of several scales is lost here, and `einsum` may apply a scale to an operand.
        is_reordered = len(found.outer) > 1 or (not whole and algebra.contraction(own, self.keep).outer)
        if is_reordered or any(read.tensor in overwritten for read in tm.reads(*inner, *found.outer)):
            raise Unfusable
        return algebra.Contraction(found.axes, inner, found.outer)


@dataclass
class SoftmaxScope(Scope):
    """For the sums over a row of `score`s, once `ir/softmax.py` has taken the shifts out of their exponentials."""

    score: Term
    repeats_sums = has_optional_holes = True

    def follows_sum(self, factor: Term) -> bool:
        return self.score in tm.walk([factor])

    def bind(self, hole: Term, axes: Axes, along: Axis, factors: Sequence[Term]) -> dict[str, Term] | None:
        """Binds the sum of `factors` `along` the row to the first `Sum` of `hole` that fits. Returns its parts."""
        total = algebra.Contraction((along,), tuple(factors), ())
        for form in hole.tensor.sums:
            bindings = Binder(dict(axes), self).bind_contraction(form, total)
            if bindings and all(term is self.score for part, term in bindings.items() if part.tensor.sums):
                return {part.tensor.name: term for part, term in bindings.items()}
        return None


def has_nested(sums: Sequence[Term]) -> bool:
    """Whether one of the `Sum`s has a called hole among its factors, as an indexer's outer sum has."""
    return any(part.tensor.sums for total in sums for part in language.factors(total.args[0]))


def product_in(value: Value) -> Term | None:
    """The one sum of products in the body of `value`: a matrix product, or a summed multiplication."""
    found = algebra.reductions(value.body)
    if value.is_view or len(found) != 1 or found[0].op != "sum" or not value.dtype.is_floating_point:
        return None
    summand = algebra.peel(found[0].args[0], algebra.is_skippable)
    body = algebra.opened(summand) or summand
    is_product = body.op == "mul" and not algebra.reductions(body)
    return found[0] if is_product and (summand.op != "read" or regions.sole_use(summand.tensor)) else None


def is_spelt_out(total: Term) -> bool:
    """Whether the user multiplied elementwise and then summed."""
    return total.args[0].op != "mul"


def _written_out(term: Term, values: Collection[Value]) -> Term:
    return regions.backward(term, lambda own: own.tensor in values)


def _is_read(term: Term) -> bool:
    return term.op in ("read", "detach")


def _is_harmless(cast: Term) -> bool:
    is_byte = cast.args[0].dtype in (torch.int8, torch.uint8)
    return algebra.is_skippable(cast) or (is_byte and cast.dtype.is_floating_point)


def _only_moves(body: Term) -> bool:
    """Whether `body` is a view or a copy that strides can express."""
    if body.op == "detach":
        return _only_moves(body.args[0])
    forward = all(step.is_positive or part == 1 for i in body.indices for part, step in ix.addends(i).items())
    return body.op == "read" and not body.args and forward


def _only_scales(body: Term) -> bool:
    """Whether `body` multiplies or divides floats by something smaller."""
    if body.op not in ("mul", "div") or algebra.reductions(body) or not body.dtype.is_floating_point:
        return False
    first, second = (algebra.peel(arg).free for arg in body.args)
    return second < first or (body.op == "mul" and first < second)


def multiplications(total: Term) -> set[Value]:
    """The value that multiplies the operands of a spelt-out product, and those that scale it before the sum."""
    found, varying = set(), list(total.args)
    while len(varying) == 1:
        read = algebra.peel(varying[0], algebra.is_skippable)
        if (body := algebra.opened(read)) is None or body.op not in ("mul", "div"):
            break
        found.add(read.tensor)
        varying = [arg for arg in body.args if not algebra.peel(arg).free.isdisjoint(total.detail)]
    return found


def _operands(total: Term) -> list[Term]:
    """The operands of a sum whose reads are all opened, past any scales."""
    varying = list(total.args)
    while len(varying) == 1 and varying[0].op in ("mul", "div", "neg", "cast"):
        varying = [arg for arg in varying[0].args if not arg.free.isdisjoint(total.detail)]
    return varying
