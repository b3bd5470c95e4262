"""The language of skeletons. A form is a term that reads the skeleton's parts in place of tensors."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.plan import check_name
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term


class Index(ix.Axis):
    """One axis, of a static size up to `max`. Indices that give the same name as their `size` are equally long."""

    max: int | None

    def __new__(cls, name: str, *, size: str | None = None, max: int | None = None) -> Any:
        check_name(name)
        if max is not None and (not isinstance(max, int) or max < 2):
            raise ValueError(f"the max of the index {name} must be an int of 2 or more, not {max!r}")
        index: Any = super().__new__(cls, name, ix.size_symbol(size or name))
        index.max = max
        return index

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self.max or 0)

    def fits(self, size: ix.Expr) -> bool:
        return ix.is_static(size) and 2 <= size <= (self.max or size)


class Group(Index):
    """Any number of axes, also none, taken as one. Without a `max`, their sizes may be symbolic."""

    def fits(self, size: ix.Expr) -> bool:
        return not self.max or (ix.is_static(size) and size <= self.max)


@dataclass(frozen=True)
class Part:
    """A parameter of a skeleton. `part[i, j]` is an element of it, and `part[other[i], j]` is gathered."""

    name: str
    sums: tuple[Term, ...] = ()  # the Sums that a hole is called on
    is_exponential: bool = False
    is_row: bool = False  # whether `...` ends its indices

    def __getitem__(self, indices: Any) -> Term:
        indices = indices if isinstance(indices, tuple) else (indices,)
        is_row = bool(self.sums) and indices[-1:] == (...,)
        indices = indices[:-1] if is_row else indices
        gathers = [i for i in indices if isinstance(i, Term) and i.tensor and not (i.tensor.sums or i.args)]
        gathers = [] if self.sums else gathers[:1]
        if not all(isinstance(i, Index) or i in gathers for i in indices) or len(set(indices)) < len(indices):
            raise ValueError(
                f"{self.name} takes distinct Indices and Groups, and at most one element of another part, "
                f"not {list(indices)}"
            )
        at = tuple(tm.Lookup(i, ix.size_symbol(i.tensor.name)) if i in gathers else i for i in indices)
        return Term("read", tuple(gathers), torch.float32, (dataclasses.replace(self, is_row=is_row), at))


class Operand(Part):
    """One tensor, through views and casts."""


class Hole(Part):
    """`hole[i, j]` is any factors that vary with no other index. `hole(*sums)` is the user's code after those."""

    def __call__(self, *sums: Term) -> Hole:
        if not sums or not all(isinstance(total, Term) and total.op == "sum" for total in sums):
            raise ValueError(f"the hole {self.name} must be called on one or more Sums")
        return Hole(self.name, sums)


def Sum(indices: Index | tuple[Index, ...], summand: Term) -> Term:
    """A product of parts, summed. It also matches a matrix product, a mean, and a Python loop over one index."""
    indices = indices if isinstance(indices, tuple) else (indices,)
    varying = tm.free_axes(*factors(summand))
    if not indices or not varying.issuperset(indices):
        raise ValueError(f"{spelt(summand)} cannot be summed over {list(indices)}: it must vary with each")
    return tm.reduce("sum", indices, summand)


def Exp(element: Term) -> Term:
    """The exponential of a hole."""
    if not isinstance(element, Term) or not isinstance(element.tensor, Hole):
        raise ValueError(f"Exp takes an element of a Hole, not {element!r}")
    return dataclasses.replace(element.tensor, is_exponential=True)[element.indices]


@dataclass(frozen=True)
class Optional:
    """A further result, which the user's code need not have."""

    form: Term


class Either:
    """Forms with the same indices, which are tried in turn."""

    def __init__(self, *forms: Term) -> None:
        self.forms = forms


def addends(form: Term) -> list[Term]:
    is_addition = isinstance(form, Term) and form.op == "add"
    return [addend for arg in form.args for addend in addends(arg)] if is_addition else [form]


def factors(form: Term) -> list[Term]:
    """The factors of a product. Each is an element of a part, such as `x[t, h]`."""
    if not isinstance(form, Term):
        raise ValueError(f"{form!r} is not a formula. Give each part its indices, as in x[t, h]")
    if form.op not in ("read", "mul", "square"):
        raise ValueError(f"a product in a skeleton has only parts as factors, not `{form.op}`. Use a Hole")
    args = form.args * (2 if form.op == "square" else 1)
    return [form] if form.op == "read" else [factor for arg in args for factor in factors(arg)]


def parts(*forms: Term) -> list[Term]:
    """Every element of a part in `forms`, also inside the `Sum`s that their holes are called on."""
    own = [part for form in forms for addend in addends(form) for part in factors(summand(addend))]
    return [*dict.fromkeys(found for part in own for found in (part, *parts(*part.args, *part.tensor.sums)))]


def sums(*forms: Term) -> list[Term]:
    """The `Sum`s in `forms`, inner ones first."""
    found: list[Term] = []
    for addend in (addend for form in forms for addend in addends(form)):
        found += [total for part in factors(summand(addend)) for total in sums(*part.tensor.sums)]
        found += [addend] if addend.op == "sum" else []
    return [*dict.fromkeys(found)]


def indices(form: Term) -> list[Index]:
    """The indices that `form` varies with, in the order in which it first names them."""
    named = (index for part in parts(form) for own in (*part.args, part) for index in own.indices)
    return [index for index in dict.fromkeys(named) if index in form.free]


def summed(form: Term) -> tuple[Index, ...]:
    return form.detail if form.op == "sum" else ()


def is_squares(total: Term) -> bool:
    return summand(total).op == "square"


def summand(form: Term) -> Term:
    return form.args[0] if isinstance(form, Term) and form.op == "sum" else form


def spelt(form: Term) -> str:
    """`form` as a message shows it."""
    if form.op == "add":
        return " + ".join(map(spelt, form.args))
    product = " * ".join(map(repr, factors(summand(form))))
    for part in parts(form):
        for lookup in tm.lookups(part.indices):
            product = product.replace(lookup.name, repr(lookup.term))
    return f"Σ {product}" if form.op == "sum" else product
