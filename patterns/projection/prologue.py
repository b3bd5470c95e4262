"""The norm before a group's products. Every program computes it again, which costs less than a launch."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import fx

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.projection.group import Branch
from fusion_backend.matching import inlining, prefilter, regions
from fusion_backend.matching.graph import Value
from fusion_backend.matching.skeleton.binding import Binder, Scope
from fusion_backend.patterns.projection import skeleton
from fusion_backend.patterns.projection.linears import Linear

_FARTHEST = 32  # values before the products
_MOST_SUMS = 3
_REDUCING = prefilter.NORMS | prefilter.TOTALS
_OTHER_SUMS = prefilter.SUMS - _REDUCING


class _AlongTheRow(Scope):
    repeats_sums = True


@dataclass(frozen=True)
class Prologue:
    """`operand` is computed from `values`. `kept` has the term of each value that other code needs too."""

    operand: Term
    values: frozenset[Value]
    kept: dict[Value, Term]

    def branches(self, first: Linear) -> list[Branch]:
        """The branch that stores the `kept` values, if there are any."""
        run = Axis("run", first.k.size)
        results = tuple(
            (tm.substitute(_element(value, first), {first.k: run}), tm.substitute(term, {first.k: run}))
            for value, term in self.kept.items()
        )
        return [Branch(run, (), results, is_norm=True)] if results else []


def plain(first: Linear) -> Prologue:
    return Prologue(first.x, frozenset(), {})


def with_norm(products: Sequence[Linear], taken: Collection[fx.Node]) -> Prologue | None:
    first = products[0]
    if not (values := _norm_values(first, taken)):
        return None

    def opened(read: Term) -> Term:
        return regions.backward(read, lambda term: term.op == "detach" or term.tensor in values)

    kept = {}
    for value in sorted(values, key=lambda value: value.position):
        is_wide = value.shape[-1:] == (first.k.size,) and ix.numel(value.shape[:-1]) == first.token.size
        uses = value.outside_uses([*values, *(own.value for own in products)])
        if (
            is_wide
            and any(use not in taken for use in uses)
            and value.dtype in FLOATS
            and not inlining.is_free(value)
        ):
            kept[value] = opened(_element(value, first))
    found = Prologue(opened(first.x), frozenset(values), kept)
    at = min([first.value, *kept], key=lambda value: value.position)
    terms = [found.operand, *kept.values()]
    is_ready = all(not read.args and is_ready_at(at, read.tensor, taken) for read in tm.reads(*terms))
    return (
        found if is_ready and not unsupported(*terms) and all(_is_norm(first, own) for own in terms) else None
    )


def is_ready_at(at: Value, value: Value, taken: Collection[fx.Node]) -> bool:
    """Whether code before `at` can have `value`, without computing a sum or a fused result a second time."""

    def is_late(own: Value) -> bool:
        return own.position >= at.position

    late = prefilter.nearby(filter(is_late, [value]), lambda own: filter(is_late, own.operands))
    return not any(
        own.operations & prefilter.SUMS or own.node in taken for own in late
    ) and value.is_available(at)


def _element(value: Value, first: Linear) -> Term:
    return value[(*ix.unflatten(first.token, value.shape[:-1]), first.k)]


def _is_norm(first: Linear, term: Term) -> bool:
    """Whether each sum of `term` is one number for a row, and binds to the skeleton's."""
    sums = [part for part in tm.walk([term]) if part.op in tm.REDUCTIONS]
    if len(sums) > 2 * _MOST_SUMS or any(
        first.k in own.free or any(map(ix.is_fresh, own.free)) for own in sums
    ):
        return False
    binder = Binder({skeleton.t: (first.token,), skeleton.k: (first.k,)}, _AlongTheRow())
    is_along_row = all(own.op == "sum" and ix.extent(own.detail) == first.k.size for own in sums)
    return is_along_row and binder.bind(skeleton.norm.forms[0], term) is not None


def _norm_values(first: Linear, taken: Collection[fx.Node]) -> set[Value]:
    """The values of the norm: its sums, the steps from those to the product's input, and cheap code before them."""
    source = first.x.tensor

    @functools.cache
    def may_open(value: Value) -> bool:
        most = source.count // first.k.size if value.operations & prefilter.TOTALS else source.count
        is_small = value.count <= most and not (value.is_input or value.node in taken)
        return (
            is_small and not (value.operations & _OTHER_SUMS or value.fake.requires_grad) and bool(value.body)
        )

    def earlier(value: Value) -> list[Value]:
        return [own for own in value.sources if may_open(own)]

    before = prefilter.nearby(filter(may_open, [source]), earlier, _FARTHEST)
    sums = [value for value in before if value.operations & _REDUCING][:_MOST_SUMS]
    values = set(sums)
    for value in sorted(before, key=lambda value: value.position):
        if not values.isdisjoint(value.sources) and inlining.is_pointwise(value):
            values.add(value)
    if source not in values:
        return set()

    def is_cheap(value: Value) -> bool:
        """A view or an upcast, a gain, a square, or the addition of a residual."""
        if not (value.body and inlining.is_pointwise(value)) or any(own.args for own in tm.reads(value.body)):
            return False
        users = regions.consumers(value)
        is_summed = all(user in sums for user in users)
        is_residual = value.body.op == "add" and not any(
            user.operations == {"add"} for user in values & {*users}
        )
        is_gain = value.is_view or all(
            own.count <= first.k.size and own.fake.dim() < 2 for own in value.sources
        )
        return inlining.is_free(value) or is_summed or is_residual or is_gain

    for value in sorted(before, key=lambda value: -value.position):
        if value not in values and any(value in own.sources for own in values) and is_cheap(value):
            values.add(value)
    return values
