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
from fusion_backend.ir import algebra, softmax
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

_MOST_ORDERS = 6  # orders of a sum's axes that are tried: enough for three axes


@dataclass(frozen=True, eq=False)
class BoundSum:
    """A sum in the user's code, bound to the skeleton's `form`. A formula's plain product is a sum over no axes."""

    form: Term
    terms: Bindings
    axes: Axes
    loose: tuple[Index, ...] = ()  # under `...`: the index of the weight's rows, which the hole may combine
    written: Term | None = None  # under a hole: the sum as the user wrote it
    moved: int = 0  # how many factors came out of `written`, and follow its placeholder
    # What is multiplied in place of a part. See `grouping.py`.
    computed: Bindings = field(default_factory=dict)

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
    """Tells a binder how far to look into the user's code. The base class looks into no value of the graph."""

    pieces: Index | None = None  # see `Outline`
    names: Mapping[Index, str] = {}  # the op's name for an index, where it is not the skeleton's
    row_inputs: Mapping[Buffer, tuple[Term, tuple[Axis, ...]]] = {}  # see `RowScope`
    nodes: Sequence[object] = ()  # the graph's nodes that a match uses up
    near_miss: str | None = None
    repeats_sums = False  # whether one `Sum` may stand for several of the user's, each with parts of its own
    has_optional_holes = False  # whether a hole that gets no factor is 1
    mismatch = ""  # why a reduction that binds to no `Sum` is refused

    def keep(self, term: Term) -> bool:
        """Whether the binder takes `term` as it is, without looking inside."""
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
        """Finds sums before the values that `hole` reads. Yields a function for each, which writes it into a term."""
        return iter(())

    def admit(self, found: BoundSum) -> None:
        """Called with each sum that binds under a hole. Raises `Unfusable` to refuse it."""

    def refusal(self, near_miss: str | None) -> Unfusable:
        """The error for a sum that binds to none of its hole's `Sum`s."""
        self.near_miss = near_miss
        return Unfusable(self.mismatch)

    def objection(self, at: Value, sums: Sequence[BoundSum]) -> str | None:
        """Why no kernel can compute a block that has bound."""
        return None


@dataclass(frozen=True)
class Binder:
    """Binds forms to the user's terms. `axes` and `terms` hold what is bound so far, and later forms must agree."""

    axes: Axes  # gains each summed index
    scope: Scope
    terms: Bindings = field(default_factory=dict)
    sums: dict[Buffer, BoundSum] = field(default_factory=dict)  # by the placeholder that holes read
    strays: dict[Term, Term] = field(default_factory=dict)  # for each product, a factor that no part takes
    _filled: dict[Term, Term] = field(default_factory=dict)

    def bind(self, form: Term, term: Term) -> Term | None:
        """`term` written as `form`, with its holes filled and a placeholder for each `Sum`."""
        with contextlib.suppress(Unfusable):
            if form.op == "read":
                return self.fill(form, term)
            if (bindings := self.bind_formula(form, term)) is not None:
                self._record(bindings)
                sums = (BoundSum(own, self._bindings_of(own), self.axes) for own in language.addends(form))
                return functools.reduce(operator.add, map(self.placeholder, sums))
        return None

    def fill(self, hole: Term, term: Term) -> Term:
        """`term` with a placeholder for each large sum, which must bind to a `Sum` of `hole`. Raises `Unfusable`."""

        def expand(term: Term) -> Term | None:
            is_large = term.op == "sum" and not self.scope.keep(term)
            return self._bound_sum(hole, term) if is_large else self.scope.in_hole(term)

        [term] = algebra.inline([term], expand, self._filled)
        for opened in self.scope.looks_back(term) if self._unbound(hole) else ():
            with contextlib.suppress(Unfusable):
                [term] = algebra.inline([opened(term)], expand, self._filled)
        return term

    def placeholder(self, found: BoundSum, piece: Expr = ix.ZERO) -> Term:
        """The read that stands for `found` in a hole. Its indices, a piece and a row, vary only under `...`."""
        pieces = ix.extent(self.axes[self.scope.pieces] if self.scope.pieces else ())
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
        """Binds a sum of products. The factors of a called hole are not looked into."""
        keep, forms = self.scope.keep, sorted(language.addends(form), key=lambda addend: addend.op == "sum")
        term = algebra.peel(term, algebra.is_skippable, keep) if len(forms) > 1 else term
        as_written = self._addends(forms, term.args) if term.op == "add" else None
        return as_written or self._addends(forms, algebra.addends(term, keep))

    def bind_contraction(self, form: Term, found: algebra.Contraction) -> Bindings | None:
        """Binds a product or a `Sum`. One summed index may stand for several of the user's axes, in any order."""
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
        """Names the factor or addend that keeps `term` from binding, if it has all the parts of `form`."""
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
        """Names a call with no body, such as dropout, on one addend of a term that would otherwise bind."""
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

    def _record(self, bindings: Bindings) -> None:
        for part, term in bindings.items():
            own = self.fill(part, term) if part.tensor.sums else term
            if self.terms.setdefault(part, own) is not own:
                raise Unfusable

    def _bindings_of(self, form: Term) -> Bindings:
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
            free = tm.free_axes(*bindings.values())
            rows = ix.by_name(free.difference(*binder.axes.values()))
            loose = tuple(form.free - binder.axes.keys())
            if rows and not loose:
                continue
            if not self.scope.repeats_sums:
                self.axes.update(binder.axes)
                self._record(bindings)
            axes = binder.axes | self.axes | dict.fromkeys(loose, rows)
            own = BoundSum(form, bindings | self._bindings_of(form), axes, loose, total, len(found.outer))
            self.scope.admit(own)
            return algebra.product([self.placeholder(own, piece), *found.outer])
        raise self.scope.refusal(near_miss)

    def _pieces(self, found: algebra.Contraction) -> list[Expr]:
        """Candidates for the position of the summed piece in its row: each unbound axis, and then 0."""
        free = tm.free_axes(*found.inner) if self.scope.pieces else frozenset()
        return [*ix.by_name(free.difference(found.axes, *self.axes.values())), ix.ZERO]

    def _at(self, index: Index | None, position: Expr) -> Binder:
        """A copy of this binder in which `index` is fixed at `position`."""
        names = dict.fromkeys(self.axes[index], position) if index else {}
        terms = {part: tm.substitute(term, names) for part, term in self.terms.items()}
        own = {index: (position,) if isinstance(position, Axis) else ()} if index else {}
        return Binder(self.axes | own, self.scope, terms)

    def _addends(self, forms: Sequence[Term], terms: Sequence[Term]) -> Bindings | None:
        """Binds one term to each form. The last form may take several terms, as the turns of a loop."""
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
        """Binds the indices that `form` sums to the user's `axes`. Returns their axes, or none if the sizes differ."""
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
        """Binds a `Sum` over one `Index` to a Python loop, which has one addend for each value of the index."""
        if form.op != "sum" or [type(index) for index in form.detail] != [Index]:
            return None
        if not (axes := self._summed(form, (Axis("turn", len(turns)),))):
            return None
        bound: dict[int, Bindings] = {}
        for turn in map(self.scope.factors, turns):
            # A known operand says which turn this is. Otherwise the turns come in order.
            unbound = [at for at in range(len(turns)) if at not in bound]
            for at in unbound if self.terms else unbound[:1]:
                if bindings := self._at(form.detail[0], at).bind_contraction(form.args[0], turn):
                    bound[at] = bindings
                    break
            else:
                return None
        joined = {part: term for part in bound[0] if (term := self._joined(part, bound, *axes))}
        return joined if len(joined) == len(bound[0]) else None

    def _joined(self, part: Term, turns: dict[int, Bindings], axis: Axis) -> Term | None:
        """One term over `axis` for what `part` is in each turn."""
        if not self.terms:
            return algebra.rolled([algebra.peel(own[part]) for own in turns.values()], axis)
        chosen = (tm.where(tm.apply("eq", tm.index(axis), at), own[part], 0.0) for at, own in turns.items())
        return functools.reduce(operator.add, chosen)

    def _product(self, form: Term, factors: list[Term]) -> Bindings | None:
        """Shares `factors` out among the parts of `form`.

        A part that is bound already, an `Exp` and an `Operand` each claim one factor. Every other factor goes to the
        hole with the fewest axes that can take it, but first to a hole that is still empty.
        """
        parts = language.factors(form)
        if form.op == "square":
            root = self._root(factors[0]) if len(factors) == 1 else None
            parts, factors = parts[:1], [root] if root else []
        known = [part for part in parts if part in self.terms and not part.tensor.sums]
        parts.sort(key=lambda part: (part not in known, bool(part.tensor.sums), len(self._axes_of(part))))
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
            return next((f for f in factors if algebra.same_element(self._peeled(f), element)), None)
        # In a batch of one, only its rank tells an activation from a gain.
        fitting = (f for f in factors if self._takes(part, f, parts) and self._varies(part, [f]))
        return max(fitting, key=lambda f: (len(f.free), len(f.indices)), default=None)

    def _peeled(self, term: Term) -> Term:
        return algebra.peel(term, algebra.is_skippable, self.scope.keep)

    def _axes_of(self, part: Term) -> set[Axis]:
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
        square = tm.undetached(factor)
        if square.op != "square":
            return None
        root = algebra.without_sign(square.args[0])
        return self._peeled(root if square is factor else tm.apply("detach", root))

    def _gather(self, part: Term, bindings: Bindings) -> bool:
        """Splits the term of a gathered part into the tensor and the positions. False unless one lookup gathers it.

        A hole may read several tensors by that lookup, as a weight that is decoded after its gather does.
        """
        [ours], [positions], term = tm.lookups(part.indices), part.args, algebra.peel(bindings[part])
        if tm.undetached(term).op != "read" and not isinstance(part.tensor, Hole):
            return False
        lookups = {at for read in tm.reads(term) for at in tm.lookups(read.indices)}
        if len(found := [at for at in lookups if at.term.free <= self._axes_of(positions)]) != 1:
            return False
        self.axes[ours] = (Axis(f"over_{positions.tensor.name}", found[0].size),)
        whole = algebra.ungathered(term, found[0], self.axes[ours][0])
        bindings |= {part: whole, positions: found[0].term}
        return whole.free <= {axis for index in part.indices for axis in self.axes[index]}


def _exponent(factor: Term) -> Term | None:
    return bare.args[0] if (bare := softmax.bare(factor)).op == "exp" else None


def _place(term: Term) -> str:
    values = [read.tensor for read in tm.reads(term)]
    return f"`{values[-1].name}` ({values[-1].source})" if values else "a constant"
