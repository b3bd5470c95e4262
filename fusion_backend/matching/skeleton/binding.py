"""The binder: finds what each part of a skeleton stands for in a term of the user's graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Value
from fusion_backend.matching.skeleton import language
from fusion_backend.matching.skeleton.language import Group, Hole, Index
from fusion_backend.matching.unfusable import Unfusable

Axes: TypeAlias = dict[Index, tuple[Axis, ...]]  # the user's axes for each index, outermost first
Bindings: TypeAlias = dict[Term, Term]  # from the element of a part to the user's term for it

_MOST_ORDERS = 6  # of the axes of one sum that are tried: all those of three axes


@dataclass(frozen=True, eq=False)
class BoundSum:
    """One sum in the user's code that is the skeleton's `form`. A product that a formula adds is a sum over nothing."""

    form: Term
    terms: Bindings
    axes: Axes
    loose: tuple[Index, ...] = ()  # under `...`: the index of the weight's rows, which the hole may combine
    written: Term | None = None  # under a hole: the sum as the user wrote it

    @property
    def rows(self) -> tuple[Axis, ...]:
        return sum((self.axes[index] for index in self.loose), ())

    @property
    def width(self) -> int:
        return int(ix.extent(self.rows))

    @property
    def by_name(self) -> dict[str, Term]:
        return {part.tensor.name: term for part, term in self.terms.items()}

    @property
    def holes(self) -> Bindings:
        return {part: term for part, term in self.terms.items() if part.tensor.sums}

    @property
    def precision(self) -> tuple[torch.dtype, bool]:
        """The dtype in which the user multiplied, and whether by a matrix product."""
        if (total := self.written) and total.args[0].op == "mul" and not algebra.reductions(total.args[0]):
            return total.dtype, True
        floats = [term.dtype for term in self.terms.values() if term.dtype in FLOATS]
        return functools.reduce(torch.promote_types, floats or [torch.float32]), False


class Scope:
    """How far a binder looks into the user's code. This one sees a term and no more; see `scopes` and `row_scope`."""

    pieces: Index | None = None  # see `Outline`
    names: Mapping[Index, str] = {}  # the op's axes that are not called after their index
    row_inputs: Mapping[Buffer, tuple[Term, tuple[Axis, ...]]] = {}  # see `RowScope`
    nodes: Sequence[object] = ()  # what a match takes from later ones
    near_miss: str | None = None
    repeats_sums = False  # whether one `Sum` may stand for several of the user's, each with parts of its own
    has_optional_holes = False  # whether a hole that gets no factor is 1
    mismatch = ""  # why a reduction that binds to no `Sum` is refused

    def keep(self, term: Term) -> bool:
        """Whether `term` is not looked into."""
        return term.op == "read"

    def factors(self, term: Term) -> algebra.Contraction:
        return algebra.contraction(term, self.keep)

    def follows_sum(self, factor: Term) -> bool:
        """Whether only a called hole can take `factor`."""
        return bool(algebra.reductions(factor))

    def product(self, factors: Sequence[Term]) -> Term:
        """The term of a hole that has these factors."""
        return algebra.product(factors)

    def in_hole(self, term: Term) -> Term | None:
        """What `term` becomes in a hole, or None for itself. Raises `Unfusable` if it cannot be there."""
        if term.op in tm.REDUCTIONS:
            raise Unfusable(self.mismatch)
        return None

    def looks_back(self, hole: Term) -> Iterator[Callable[[Term], Term]]:
        """For each further sum behind what `hole` reads, a function that writes it out."""
        return iter(())

    def admit(self, found: BoundSum) -> None:
        """Hears of each sum that binds under a hole, and may raise `Unfusable`."""

    def refusal(self, near_miss: str | None) -> Unfusable:
        """The error for a sum that is none of a hole's."""
        self.near_miss = near_miss
        return Unfusable(self.mismatch)

    def objection(self, at: Value, sums: Sequence[BoundSum]) -> str | None:
        """Why no kernel can compute a block that has bound."""
        return None


@dataclass(frozen=True)
class Binder:
    """Binds forms whose indices stand for `axes`. A part that is in `terms` must be that term again."""

    axes: Axes  # gains each summed index
    scope: Scope
    terms: Bindings = field(default_factory=dict)
    sums: dict[Buffer, BoundSum] = field(default_factory=dict)  # by the placeholder that holes read
    strays: dict[Term, Term] = field(
        default_factory=dict
    )  # for a product that would bind, the factor too many
    _filled: dict[Term, Term] = field(default_factory=dict)

    def bind(self, form: Term, term: Term) -> Term | None:
        """`term` written as `form`, with its holes filled and a placeholder for each `Sum`."""
        with contextlib.suppress(Unfusable):
            if form.op == "read":
                return self.fill(form, term)
            if (bindings := self.bind_formula(form, term)) is not None:
                self._keep(bindings)
                sums = (BoundSum(own, self._of(own), self.axes) for own in language.addends(form))
                return functools.reduce(operator.add, map(self.placeholder, sums))
        return None

    def fill(self, hole: Term, term: Term) -> Term:
        """`term` as the code in `hole`: each large sum in it is bound to one of the hole's. Raises `Unfusable`."""

        def expand(term: Term) -> Term | None:
            is_large = term.op == "sum" and not self.scope.keep(term)
            return self._bound_sum(hole, term) if is_large else self.scope.in_hole(term)

        [term] = algebra.inline([term], expand, self._filled)
        for opened in self.scope.looks_back(term) if self._unbound(hole) else ():
            with contextlib.suppress(Unfusable):
                [term] = algebra.inline([opened(term)], expand, self._filled)
        return term

    def placeholder(self, found: BoundSum, piece: Expr = ix.ZERO) -> Term:
        """What a hole reads for this sum. Its two indices vary only under `...`."""
        pieces = ix.extent(self.axes.get(self.scope.pieces, ()))
        buffer = Buffer(f"sum{len(self.sums)}", (pieces, found.width), torch.float32)
        self.sums[buffer] = found
        return buffer[piece, ix.position_in(found.rows)]

    def sums_in(self, *terms: Term) -> dict[Buffer, BoundSum]:
        """The sums that `terms` read, also through the holes in other sums."""
        read = {term.tensor for term in tm.reads(*terms)}
        for buffer, own in reversed(self.sums.items()):
            read |= {term.tensor for term in tm.reads(*own.holes.values()) if buffer in read}
        return {buffer: own for buffer, own in self.sums.items() if buffer in read}

    def bind_formula(self, form: Term, term: Term) -> Bindings | None:
        """For a sum of products. A called hole takes its factors as they are."""
        keep, forms = self.scope.keep, sorted(language.addends(form), key=lambda addend: addend.op == "sum")
        term = algebra.peel(term, algebra.is_skippable, keep) if len(forms) > 1 else term
        as_written = self._addends(forms, term.args) if term.op == "add" else None
        return as_written or self._addends(forms, algebra.addends(term, keep))

    def bind_contraction(self, form: Term, found: algebra.Contraction) -> Bindings | None:
        """For a product or a `Sum`. The user may sum over several axes, in any order, where it has one."""
        if form.op != "sum":
            return None if found.axes else self._product(form, [*found.inner, *found.outer])
        axes = self._summed(form, found.axes)
        for order in itertools.islice(itertools.permutations(found.axes), _MOST_ORDERS) if axes else ():
            names = {} if order == axes else ix.flattened(order, ix.position_in(axes))
            factors = [tm.substitute(factor, names) for factor in (*found.inner, *found.outer)]
            if (bindings := self._product(form.args[0], factors)) is not None:
                return bindings
        return None

    def near_miss(self, form: Term, term: Term) -> str | None:
        """If `term` has all the parts of `form`, what else it has."""
        if any(part.tensor.sums for part in language.parts(form)):
            return None if self.bind(form, term) else self.scope.near_miss
        addends, reasons, axes = algebra.addends(term, self.scope.keep), [], dict(self.axes)
        for part in language.addends(form):
            for addend in addends:
                self.strays.clear()
                if self._addends([part], [addend]) or self.strays:
                    reasons += [self._why_stray(part)] if self.strays else []
                    addends.remove(addend)
                    break
            else:
                return Binder(axes, self.scope)._obstacle(form, term)
        reasons += [
            f"{_place(left)} is added to `{language.spelt(form)}`. Add it last to fuse." for left in addends
        ]
        return next(iter(reasons), None)

    def _obstacle(self, form: Term, term: Term) -> str | None:
        """If `form` binds but for a call with no formula, such as dropout, on one of its addends."""
        for addend in (addends := algebra.addends(term)):
            value = (read := algebra.peel(addend, algebra.is_skippable)).tensor
            if value and value.body is None and [v.shape for v in value.operands] == [value.shape]:
                others = [other for other in addends if other is not addend]
                if self._at(None, 0).bind_formula(form, sum(others, value.operands[0][read.indices])):
                    return (
                        f"{_place(read)} is applied to a part of `{language.spelt(form)}`, and the "
                        "kernels lack it. Apply it to an operand or to the result to fuse."
                    )
        return None

    def _why_stray(self, form: Term) -> str:
        stray = self.strays[language.summand(form)]
        indices = " and ".join(index.name for index, own in self.axes.items() if stray.free.intersection(own))
        return (
            f"{_place(stray)} varies with {indices}, and no part of `{language.spelt(form)}` can take it. "
            "Apply it to an operand or to the result to fuse."
        )

    def _keep(self, bindings: Bindings) -> None:
        for part, term in bindings.items():
            own = self.fill(part, term) if part.tensor.sums else term
            if self.terms.setdefault(part, own) is not own:
                raise Unfusable

    def _of(self, form: Term) -> Bindings:
        parts = (own for part in language.factors(language.summand(form)) for own in (part, *part.args))
        return {part: self.terms[part] for part in parts if part in self.terms}

    def _unbound(self, hole: Term) -> list[Term]:
        return [form for form in hole.tensor.sums if all(own.form is not form for own in self.sums.values())]

    def _bound_sum(self, hole: Term, total: Term) -> Term:
        """The placeholder of the `Sum` that `total` binds to, times the factors that move out of `total`."""
        found, unbound, near_miss = self.scope.factors(total), self._unbound(hole), None
        forms = dict.fromkeys([*unbound, *hole.tensor.sums] if self.scope.repeats_sums else unbound)
        for form, piece in itertools.product(forms, self._pieces(found)):
            binder = self._at(self.scope.pieces, piece)
            if (bindings := binder.bind_contraction(form, dataclasses.replace(found, outer=()))) is None:
                near_miss = near_miss or (binder._why_stray(form) if binder.strays else None)
                continue
            free = frozenset().union(*(term.free for term in bindings.values()))
            rows = ix.by_name(free.difference(*binder.axes.values()))
            loose = tuple(form.free - binder.axes.keys())
            if rows and not loose:
                continue
            if not self.scope.repeats_sums:
                self.axes.update(binder.axes)
                self._keep(bindings)
            axes = binder.axes | self.axes | dict.fromkeys(loose, rows)
            own = BoundSum(form, bindings | self._of(form), axes, loose, total)
            self.scope.admit(own)
            return algebra.product([self.placeholder(own, piece), *found.outer])
        raise self.scope.refusal(near_miss)

    def _pieces(self, found: algebra.Contraction) -> list[Expr]:
        """The axes that might say which piece of a row is summed, and then the first piece."""
        free = frozenset().union(*(factor.free for factor in found.inner if self.scope.pieces))
        return [*ix.by_name(free.difference(found.axes, *self.axes.values())), ix.ZERO]

    def _at(self, index: Index | None, position: Expr) -> Binder:
        """A binder of its own, for which `index` is at `position`."""
        names = dict.fromkeys(self.axes[index], position) if index else {}
        terms = {part: tm.substitute(term, names) for part, term in self.terms.items()}
        own = {index: (position,) if isinstance(position, Axis) else ()} if index else {}
        return Binder(self.axes | own, self.scope, terms)

    def _addends(self, forms: Sequence[Term], terms: Sequence[Term]) -> Bindings | None:
        """Each form takes one term. The last may take several, as the turns of a loop."""
        form, *others = forms
        if not others and len(terms) != 1:
            return self._loop(form, terms)
        named = set(self.axes)
        for at, term in enumerate(terms):
            if form.op == "read":
                is_whole = form.tensor.sums or algebra.peel(term).op == "read"
                first = self._product(form, [term]) if is_whole else None
            else:
                first = self.bind_contraction(form, self.scope.factors(term))
            rest = self._addends(others, [*terms[:at], *terms[at + 1 :]]) if first and others else {}
            if first and rest is not None and all(rest.get(part, own) is own for part, own in first.items()):
                return first | rest
            for index in self.axes.keys() - named:  # Another term may give it another size.
                del self.axes[index]
        return None

    def _summed(self, form: Term, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """The axes that a `Sum` runs over, if they can have as many points as the user's `axes`."""
        shares = [axes] if len(form.detail) == 1 else [(axis,) for axis in axes]
        for index, own in zip(form.detail, shares, strict=False):
            size = ix.extent(own)
            alike = (ix.extent(known) for other, known in self.axes.items() if other.size == index.size)
            if index not in self.axes and index.fits(size) and next(alike, size) == size:
                is_new = isinstance(index, Group) and set(own).isdisjoint(sum(self.axes.values(), ()))
                self.axes[index] = own if is_new else (Axis(f"over_{index.name}", size),)
        ours = tuple(axis for index in form.detail for axis in self.axes.get(index, ()))
        return ours if self.axes.keys() >= set(form.detail) and ix.extent(ours) == ix.extent(axes) else ()

    def _loop(self, form: Term, turns: Sequence[Term]) -> Bindings | None:
        """A `Sum` over one `Index` that is spelt out as one addend for each of its values."""
        if form.op != "sum" or [type(index) for index in form.detail] != [Index]:
            return None
        if not (axes := self._summed(form, (Axis("turn", len(turns)),))):
            return None
        bound: dict[int, Bindings] = {}
        for turn in map(self.scope.factors, turns):
            # A known operand says which turn this is. Otherwise the turns come in order.
            for at in [at for at in range(len(turns)) if at not in bound][: None if self.terms else 1]:
                if bindings := self._at(form.detail[0], at).bind_contraction(form.args[0], turn):
                    bound[at] = bindings
                    break
            else:
                return None
        joined = {
            part: self._joined({at: own[part] for at, own in bound.items()}, *axes) for part in bound[0]
        }
        return {part: term for part, term in joined.items() if term} if all(joined.values()) else None

    def _joined(self, turns: dict[int, Term], axis: Axis) -> Term | None:
        if not self.terms:
            return algebra.rolled([algebra.peel(term) for term in turns.values()], axis)
        chosen = (tm.where(tm.apply("eq", tm.index(axis), at), term, 0.0) for at, term in turns.items())
        return functools.reduce(operator.add, chosen)

    def _product(self, form: Term, factors: list[Term]) -> Bindings | None:
        """A known part, an `Exp` and an operand each claim one factor. Any other goes to the smallest hole."""
        parts = language.factors(form)
        if form.op == "square":
            parts, factors = parts[:1], [*filter(None, map(self._root, factors))] * (len(factors) == 1)
        known = [part for part in parts if part in self.terms and not part.tensor.sums]
        parts.sort(key=lambda part: (part not in known, bool(part.tensor.sums), len(self._own(part))))
        shares: dict[Term, list[Term]] = {}
        for part in parts:
            if part in known or part.tensor.is_exponential or not isinstance(part.tensor, Hole):
                if (factor := self._claimed(part, factors, parts)) is None:
                    return None
                factors.remove(factor)
                shares |= {} if part in known else {part: [factor]}
        holes: dict[Term, list[Term]] = {part: [] for part in parts if part not in (*shares, *known)}
        strays: list[Term] = []
        for factor in factors:
            takers = [share for part, share in holes.items() if self._takes(part, factor, parts)]
            unfilled = [share for share in takers if not (share or self.scope.has_optional_holes)]
            [*unfilled, *takers, strays][0].append(factor)
        shares |= holes
        if not known and not all(self._varies(part, own) for part, own in shares.items()):
            return None
        if strays:
            self.strays[form] = strays[0]
        constants = [factor for factor in factors if known and not tm.reads(factor)]
        is_complete = self.scope.has_optional_holes or all(shares.values())
        if strays or not is_complete or not algebra.may_regroup(*constants):
            return None
        bindings = {part: self._filling(part, own) for part, own in shares.items()}
        return bindings if all(self._gather(part, bindings) for part in shares if part.args) else None

    def _claimed(self, part: Term, factors: list[Term], parts: list[Term]) -> Term | None:
        if part.tensor.is_exponential:
            return next((factor for factor in factors if _exponent(factor)), None)
        if part in self.terms:
            element = self._peeled(self.terms[part])
            peeled = zip(factors, map(self._peeled, factors), strict=True)
            return next(
                (f for f, own in peeled if own is element or algebra.same_element(own, element)), None
            )
        # In a batch of one, only its rank tells an activation from a gain.
        fitting = (f for f in factors if self._takes(part, f, parts) and self._varies(part, [f]))
        return max(fitting, key=lambda f: (len(f.free), len(f.indices)), default=None)

    def _peeled(self, term: Term) -> Term:
        return algebra.peel(term, algebra.is_skippable, self.scope.keep)

    def _own(self, part: Term) -> set[Axis]:
        return {axis for index in part.free for axis in self.axes.get(index, ())}

    def _takes(self, part: Term, factor: Term, parts: list[Term]) -> bool:
        if parts[-1].tensor.sums and not part.tensor.sums and self.scope.follows_sum(factor):
            return False
        return all(factor.free.isdisjoint(own) for index, own in self.axes.items() if index not in part.free)

    def _varies(self, part: Term, share: list[Term]) -> bool:
        axes = (axis for index in part.free if type(index) is Index for axis in self.axes.get(index, ()))
        return all(any(axis in factor.free for factor in share) for axis in axes)

    def _filling(self, part: Term, share: list[Term]) -> Term:
        if part.tensor.is_exponential:
            return _exponent(share[0]) or share[0]
        return self.scope.product(share) if isinstance(part.tensor, Hole) else share[0]

    def _root(self, factor: Term) -> Term | None:
        """What `factor` is the square of."""
        square = factor.args[0] if factor.op == "detach" else factor
        if square.op != "square":
            return None
        root = algebra.without_sign(square.args[0])
        return self._peeled(root if square is factor else tm.apply("detach", root))

    def _gather(self, part: Term, bindings: Bindings) -> bool:
        """Cuts the term of a gathered part into the whole tensor and the positions, if it has just one lookup."""
        [ours], [positions], term = tm.lookups(part.indices), part.args, algebra.peel(bindings[part])
        read = term.args[0] if term.op == "detach" else term
        if read.op != "read" or len(read.args) != 1:
            return False
        [theirs] = tm.lookups(read.indices)
        self.axes[ours] = (Axis(f"over_{positions.tensor.name}", theirs.size),)
        whole = read.tensor[tuple(ix.substitute(i, {theirs: self.axes[ours][0]}) for i in read.indices)]
        bindings |= {part: whole if read is term else tm.apply("detach", whole), positions: theirs.term}
        own = {axis for index in part.indices for axis in self.axes[index]}
        return whole.free <= own and theirs.term.free <= self._own(positions)


def _exponent(factor: Term) -> Term | None:
    factor = algebra.peel(factor, algebra.is_skippable, lambda term: term.op == "read")
    return factor.args[0] if factor.op == "exp" else None


def _place(term: Term) -> str:
    values = [read.tensor for read in tm.reads(term)]
    return f"`{values[-1].name}` ({values[-1].source})" if values else "a constant"
