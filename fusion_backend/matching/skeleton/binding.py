"""The matcher: finds what each part of a form stands for in a term of the user's graph."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.skeleton import language
from fusion_backend.matching.skeleton.language import Hole, Index

Bindings: TypeAlias = dict[Term, Term]  # from the element of a part to the user's term for it


@dataclass(frozen=True)
class Binder:
    """Binds forms whose indices stand for `axes`. A term for which `keep` holds is not looked into.

    `known` has the elements of the operands that were found earlier. They tell the axes apart. Without one,
    each part must vary with each `Index` that it has.
    """

    axes: dict[Index, Expr]  # gains each summed index when its size is found
    keep: Callable[[Term], bool]
    known: Mapping[str, Term] = field(default_factory=dict)
    # For a product that would bind, the factor too many.
    strays: dict[Term, Term] = field(default_factory=dict)

    def bind(self, form: Term, term: Term) -> Bindings | None:
        forms = sorted(language.addends(form), key=lambda addend: addend.op == "sum")
        term = algebra.peel(term, algebra.is_skippable, self.keep) if len(forms) > 1 else term
        as_written = self._addends(forms, term.args) if term.op == "add" else None
        return as_written or self._addends(forms, algebra.addends(term, self.keep))

    def bind_contraction(self, form: Term, found: algebra.Contraction) -> Bindings | None:
        """For a product or a `Sum`. The user may sum over several axes, in any order, where it has one."""
        if form.op != "sum":
            return None if found.axes else self._product(form, [*found.inner, *found.outer])
        if (axis := self._summed(form, ix.numel(own.size for own in found.axes))) is None:
            return None
        for order in itertools.islice(itertools.permutations(found.axes), 6):
            factors = [tm.substitute(f, ix.flattened(order, axis)) for f in (*found.inner, *found.outer)]
            if (bindings := self._product(form.args[0], factors)) is not None:
                return bindings
        return None

    def near_miss(self, form: Term, term: Term) -> str | None:
        """If `term` has all the parts of `form`, what else it has."""
        addends, reasons = algebra.addends(term, self.keep), []
        for part in language.addends(form):
            for addend in addends:
                self.strays.clear()
                if self._addends([part], [addend]) or self.strays:
                    reasons += [self.why_stray(part)] if self.strays else []
                    addends.remove(addend)
                    break
            else:
                return None
        reasons += [
            f"{_place(left)} is added to `{language.spelt(form)}`. Add it last to fuse." for left in addends
        ]
        return next(iter(reasons), None)

    def why_stray(self, form: Term) -> str:
        stray = self.strays[language.summand(form)]
        indices = " and ".join(index.name for index, axis in self.axes.items() if axis in stray.free)
        return (
            f"{_place(stray)} varies with {indices}, and no part of `{language.spelt(form)}` can take it. "
            "Apply it to an operand or to the result to fuse."
        )

    def _addends(self, forms: Sequence[Term], terms: Sequence[Term]) -> Bindings | None:
        """Each form takes one term. The last may take several, as the turns of a loop."""
        form, *others = forms
        if not others and len(terms) != 1:
            return self._loop(form, [algebra.contraction(term, self.keep) for term in terms])
        named = set(self.axes)
        for at, term in enumerate(terms):
            if form.op == "read":
                first = self._product(form, [term]) if algebra.peel(term).op == "read" else None
            else:
                first = self.bind_contraction(form, algebra.contraction(term, self.keep))
            rest = self._addends(others, [*terms[:at], *terms[at + 1 :]]) if first and others else {}
            if first and rest is not None and all(rest.get(part, own) is own for part, own in first.items()):
                return first | rest
            for index in self.axes.keys() - named:  # Another term may give it another size.
                del self.axes[index]
        return None

    def _summed(self, form: Term, size: Expr) -> Axis | None:
        """The axis that a `Sum` runs over, if it can have this size."""
        index = form.detail[0]
        alike = (axis.size for other, axis in self.axes.items() if other.size == index.size)
        if index not in self.axes and index.fits(size) and next(alike, size) == size:
            self.axes[index] = Axis(index.name, size)
        return axis if isinstance(axis := self.axes.get(index), Axis) and axis.size == size else None

    def _loop(self, form: Term, turns: Sequence[algebra.Contraction]) -> Bindings | None:
        """A `Sum` that is spelt out as one addend for each value of its index."""
        if form.op != "sum" or (axis := self._summed(form, len(turns))) is None:
            return None
        bound: dict[int, Bindings] = {}
        for turn in turns:
            # A known operand says which turn this is. Otherwise the turns come in order.
            for at in [at for at in range(len(turns)) if at not in bound][: None if self.known else 1]:
                known = {name: tm.substitute(element, {axis: at}) for name, element in self.known.items()}
                binder = dataclasses.replace(self, axes=self.axes | {form.detail[0]: at}, known=known)
                if bindings := binder.bind_contraction(form.args[0], turn):
                    bound[at] = bindings
                    break
            else:
                return None
        joined = {part: self._joined({at: own[part] for at, own in bound.items()}, axis) for part in bound[0]}
        return {part: term for part, term in joined.items() if term} if all(joined.values()) else None

    def _joined(self, turns: dict[int, Term], axis: Axis) -> Term | None:
        if not self.known:
            return algebra.rolled([algebra.peel(term) for term in turns.values()], axis)
        chosen = (tm.where(tm.apply("eq", tm.index(axis), at), term, 0.0) for at, term in turns.items())
        return functools.reduce(operator.add, chosen)

    def _product(self, form: Term, factors: list[Term]) -> Bindings | None:
        """Each factor goes to the smallest hole that has its axes, or else to an operand that has none yet."""
        shares: dict[Term, list[Term]] = {}
        parts = language.factors(form)
        if form.op == "square":
            parts, factors = parts[:1], [_root(factors[0])] if len(factors) == 1 else []
        for part in sorted(parts, key=lambda part: (not isinstance(part.tensor, Hole), len(part.indices))):
            if (element := self.known.get(part.tensor.name)) is None:
                shares[part] = []
                continue
            peeled = (algebra.peel(factor, algebra.is_skippable, self.keep) for factor in factors)
            at = next((at for at, own in enumerate(peeled) if algebra.same_element(own, element)), None)
            if at is None:
                return None
            factors = factors[:at] + factors[at + 1 :]
        strays: list[Term] = []
        for factor in factors:
            takers = (own for part, own in shares.items() if self._takes(part, own, factor))
            next(takers, strays).append(factor)
        if not self.known and not all(self._varies(part, own) for part, own in shares.items()):
            return None
        if strays:
            self.strays[form] = strays[0]
        constants = [factor for factor in factors if self.known and not tm.reads(factor)]
        if strays or not all(shares.values()) or not algebra.may_regroup(*constants):
            return None
        return {part: self._filling(part, own) for part, own in shares.items()}

    def _takes(self, part: Term, share: list[Term], factor: Term) -> bool:
        others = {axis for index, axis in self.axes.items() if index not in part.indices}
        is_free = isinstance(part.tensor, Hole) or (not share and self._varies(part, [factor]))
        return is_free and factor.free.isdisjoint(others)

    def _varies(self, part: Term, share: list[Term]) -> bool:
        axes = [self.axes[index] for index in part.indices if type(index) is Index]
        return all(any(axis in factor.free for factor in share) for axis in axes if isinstance(axis, Axis))

    def _filling(self, part: Term, share: list[Term]) -> Term:
        if self.known or not isinstance(part.tensor, Hole):
            return algebra.product(share)
        term = algebra.product([algebra.peel(factor, algebra.is_skippable) for factor in share])
        # Several factors are multiplied in float32: float16 might not hold them.
        return tm.cast(term, torch.promote_types(term.dtype, torch.float32)) if share[1:] else term


def _root(factor: Term) -> Term:
    """What `factor` is the square of. If it is none, a term that equals no operand."""
    square = factor.args[0] if factor.op == "detach" else factor
    if square.op != "square":
        return tm.const(0, torch.float32)
    root = algebra.without_sign(square.args[0])
    return root if square is factor else tm.apply("detach", root)


def _place(term: Term) -> str:
    values = [read.tensor for read in tm.reads(term)]
    return f"`{values[-1].name}` ({values[-1].source})" if values else "a constant"
