"""The forms that a skeleton states, checked. Each refusal says what to write instead."""

from __future__ import annotations

from typing import Any

from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching.skeleton import language
from fusion_backend.matching.skeleton.language import Either, Group, Index, Optional, spelt


class Outline:
    """`forms` are the alternatives for the first result. `further` is the second result, as a mix in mHC is."""

    def __init__(self, stated: Any) -> None:
        first, *others = stated if isinstance(stated, tuple) and stated else [stated]
        self.forms: tuple[Term, ...] = first.forms if isinstance(first, Either) else (first,)
        further = [own.form if isinstance(own, Optional) else own for own in others]
        self.further: Term | None = next(iter(further), None)
        self.is_optional = all(isinstance(own, Optional) for own in others)
        self.parts, self.sums = language.parts(*self.forms, *further), language.sums(*self.forms, *further)
        _require(self.forms, "an Either takes one or more forms")
        form = self.forms[0]
        self.required = form if self.is_optional else further[0]  # a block must have each of its Sums
        self.is_over_rows = len(self.forms) == 1 and form.op == "read" and form.tensor.is_row
        self.is_formula = _is_formula(form)
        _require(len(further) <= self.is_over_rows, "only a hole that ends with `...` has a second result")
        self.all_indices = {index for part in self.parts for index in part.free}
        names = {index.name for index in self.all_indices}
        _require(len(names) == len(self.all_indices), "two of its indices have the same name")
        for own in self.forms:
            _require(own.free == form.free, "the forms of an Either must have the same indices")
            _require(_is_formula(own) == self.is_formula, "write these forms of an Either as two skeletons")
            self._check(own, *further)
        if self.is_over_rows:
            self._check_rows(form)
        named = language.indices(form)
        leading = [] if form.op == "read" else [index for index in named if isinstance(index, Group)][:1]
        self.indices = [*dict.fromkeys(leading + named)]  # of the first result, in the order of the op's

    def start(self, form: Term) -> Term:
        """The part of `form` where a search starts: a whole formula, or else the first product."""
        sums = language.sums(form)
        return form if self.is_formula else next((own for own in sums if own.args[0].op == "mul"), sums[0])

    def _check(self, *forms: Term) -> None:
        sums, parts, first = language.sums(*forms), language.parts(*forms), forms[0]
        _require(sums or first.op == "add", f"{spelt(first)} must have a Sum, or add two or more products")
        outside = [addend for addend in language.addends(first) if addend.op != "sum"]
        for product in outside + [total.args[0] for total in sums if not language.is_squares(total)]:
            factors = language.factors(product)
            _require(len(set(factors)) == len(factors), f"{spelt(product)} must have each part once")
        for part in (part for addend in outside for part in language.factors(addend)):
            _require(not part.tensor.is_exponential, f"Exp({part}) must be a factor of a Sum")
        for part in parts:
            alike = {(own.indices, own.tensor.sums) for own in parts if own.tensor.name == part.tensor.name}
            _require(len(alike) == 1, f"{part.tensor.name} is used in two ways. Give each its own name")
            if part.tensor.is_row:
                is_whole = self.is_over_rows and part is first
                _require(is_whole, f"only a whole result may end {part} with `...`")
            elif not self.is_over_rows:
                has_all = all(total.free <= part.free for total in part.tensor.sums)
                _require(has_all, f"{part} must have the indices of its Sums, or else end with `...`")

    def _check_rows(self, hole: Term) -> None:
        """Finds the `operand` whose rows are summed, and the index, if any, that numbers the `pieces` of a row."""
        sums, (token, *heads) = hole.tensor.sums, hole.indices or [None]
        products = [total for total in sums if not language.is_squares(total)]
        shared = [part for part in language.parts(hole) if part.indices[:1] == (token,) and part is not hole]
        _require(products, f"{hole} has no product, so write all its indices in place of `...`")
        _require(
            len(shared) == 1 and all(shared[0] in language.factors(total.args[0]) for total in sums),
            f"all Sums of {hole} must share one Operand, which alone has the hole's first index first",
        )
        self.operand, columns = shared[0], shared[0].indices[1:]
        _require(
            len(columns) < 3 and {total.detail for total in sums} in ({columns}, {columns[-1:]}),
            f"{self.operand} must have two or three indices, and all Sums run over the last one or two",
        )
        _require(
            isinstance(token, Group) and not (token.max or columns[-1].max),
            f"{self.operand} must start with a Group, and have no max at either end. Check sizes in `when`",
        )
        self.pieces = columns[0] if sums[0].detail != columns else None
        _require(
            not self.pieces or (self.pieces.max and len(products) < len(sums)),
            f"{self.pieces}, which no Sum runs over, needs a max and a Sum of squares. Or make it part of {token}",
        )
        _require(
            [type(index) for index in heads] in ([], [Index]) and not set(heads) & set(columns),
            f"{hole} may have one more index before `...`: an Index of the weight, such as a head",
        )
        for total in products:
            weights = [own for own in language.factors(total.args[0]) if own is not self.operand]
            is_plain = [(own.args, own.tensor.sums) for own in weights] == [((), ())]
            rest = tm.free_axes(*weights) - {*total.detail, *heads}
            _require(
                is_plain and len(rest) == 1 and rest.isdisjoint(self.operand.free),
                f"{spelt(total)} must multiply {self.operand} with one weight, which has one index of its own",
            )
            [self.width] = rest
        if (further := self.further) is not None:
            mixes = [own for own in language.factors(language.summand(further)) if own is not self.operand]
            _require(
                further.op == "sum" and further.detail == columns[:-1] and further.free == {token, columns[-1]}
                and [(own.tensor.sums, own.indices) for own in mixes] == [(sums, (token, columns[0]))],
                f"a further result must sum {self.operand} over its second index, times a hole on the same Sums",
            )  # fmt: skip
            is_bounded = type(columns[0]) is Index and columns[0].max
            _require(is_bounded, f"{columns[0]} must be an Index with a max")


def _is_formula(form: Term) -> bool:
    """Whether `form` adds two or more products and has no called hole, as mHC's post step does."""
    return form.op == "add" and not any(part.tensor.sums for part in language.parts(form))


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)
