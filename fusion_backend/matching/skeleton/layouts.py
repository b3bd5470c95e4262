"""Which dimensions of a value are which indices of a skeleton."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend.ir import algebra, pieces
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.skeleton import language
from fusion_backend.matching.skeleton.binding import Axes
from fusion_backend.matching.skeleton.language import Group, Index
from fusion_backend.matching.surgery import memory_order
from fusion_backend.matching.unfusable import Unfusable


@dataclass(frozen=True)
class Layout:
    """Reshaped to `sizes` and permuted by `order`, `value` has the axes `[*leading, *axes]`."""

    value: Value
    sizes: tuple[Expr, ...]
    order: tuple[int, ...]
    leading: tuple[Axis, ...] = ()  # the axes of the skeleton's indices
    axes: tuple[Axis, ...] = ()  # the axes of `...`

    @property
    def is_in_order(self) -> bool:
        return self.order == tuple(sorted(self.order))

    def element(self, *axes: Axis) -> Term:
        """A read of `value` at the layout's axes. `axes` with as many points may replace those of `...`."""
        position = ix.position_in([*self.leading, *(axes or self.axes)])
        indices = ix.unflatten(position, self._ordered(self.sizes))
        indices = tuple(indices[self.order.index(dim)] for dim in sorted(self.order))
        return self.value[_reshaped(indices, self.sizes, self.value.shape)]

    def locate(self, element: Term) -> dict[Axis, Expr]:
        """The position along each of `axes` at which `element` reads `value`."""
        indices, sizes = _reshaped(element.indices, self.value.shape, self.sizes), [a.size for a in self.axes]
        position = ix.flatten(self._ordered(indices), self._ordered(self.sizes))
        position = ix.simplify(position - ix.position_in(self.leading) * ix.numel(sizes))
        if ix.axes_of(position).intersection(self.leading) or not ix.within(position, 0, ix.numel(sizes)):
            raise Unfusable("it mixes different tokens.")
        return dict(zip(self.axes, ix.unflatten(position, sizes), strict=True))

    def restored(self, builder: Builder, tensor: Any) -> Any:
        """An op's result in the shape of `value`."""
        if not self.is_in_order:
            tensor = tensor.reshape([*map(builder.size, self._ordered(self.sizes))])
            tensor = tensor.permute([self.order.index(dim) for dim in sorted(self.order)])
        return builder.shaped_like(self.value, tensor)

    def _ordered(self, items: Sequence[Expr]) -> list[Expr]:
        return [items[dim] for dim in self.order]


def digits(value: Value, terms: Sequence[Term]) -> tuple[dict[Axis, Expr], list[Axis], list[Axis]]:
    """Splits each axis of `value` that an index of `terms` divides, as reading through a reshape does.

    Returns each axis in terms of its digits, the digits in memory order, and the digits in the order of `value`.
    """
    found = pieces.digits(terms, [axis for dim in memory_order(value.fake) if (axis := value.axes[dim]) != 0])
    split = {axis: ix.position_in(own) for axis, own in found.items()}
    return split, [*itertools.chain(*found.values())], [d for axis in value.axes for d in found.get(axis, ())]


def by_size(indices: Sequence[Index], axes: Sequence[Axis]) -> Iterator[Axes]:
    """Each way to give `axes` to `indices`. An `Index` with a `max` may be on any axis, and others are on the last."""
    groups = [index for index in indices if isinstance(index, Group)]
    short = [index for index in indices if index not in groups and index.max]
    long = [index for index in indices if index not in groups and not index.max]
    leading = len(axes) - len(short) - len(long)
    likeliest = [*dict.fromkeys([*axes[leading : leading + 1], *reversed(axes)])]
    for chosen in itertools.permutations(likeliest, len(short)) if leading >= 0 else ():
        rest = [axis for axis in axes if axis not in chosen]
        found = {index: (axis,) for index, axis in zip(short + long, [*chosen, *rest[leading:]], strict=True)}
        for owners in itertools.combinations_with_replacement(groups, leading):
            pairs = list(zip(rest, owners, strict=False))
            own = found | {group: tuple(axis for axis, to in pairs if to == group) for group in groups}
            sizes = {index: ix.extent(own[index]) for index in indices}
            lengths = {index.size: size for index, size in sizes.items()}
            if all(index.fits(size) and lengths[index.size] == size for index, size in sizes.items()):
                yield {index: own[index] for index in indices}


def by_operands(
    indices: Sequence[Index], axes: Sequence[Axis], form: Term, factors: Sequence[Term]
) -> Iterator[Axes]:
    """As `by_size`, but an axis goes only to an index that varies in the same operands of the `Sum` `form`.

    Assignments that use more indices come first. Among equals, the last axes go to the last indices.
    """
    parts = [*dict.fromkeys(language.factors(form.args[0]))]

    def role(index: Axis, shares: Mapping[Term, Sequence[Term]], summed: Sequence[Axis] = ()) -> Hashable:
        """Whether each part varies with `index`, and then the positions at which each gathered one is read."""
        gathered = (tm.reads(*map(algebra.peel, own)) for part, own in shares.items() if part.args)
        sides = *shares.values(), *([at for read in own for at in read.args] for own in gathered)
        return tuple(index not in summed and any(index in term.free for term in own) for own in sides)

    ours = [role(index, {part: [part] for part in parts}, form.detail) for index in indices]
    last = {own: at for at, own in enumerate(ours)}
    choices = (
        {part: [f for f, to in zip(factors, owners, strict=True) if to is part] for part in parts}
        for owners in itertools.product(parts, repeat=len(factors))
        if len(set(owners)) == len(parts)
    )
    theirs = dict.fromkeys(tuple(role(axis, shares) for axis in axes) for shares in choices)
    possible = [roles for roles in theirs if last.keys() >= set(roles)]
    possible.sort(key=lambda roles: [-len(set(roles)), *(-last[own] for own in reversed(roles))])
    for roles in possible:
        alike = (by_size(_with(own, ours, indices), _with(own, roles, axes)) for own in last)
        for found in itertools.product(*alike):
            yield {index: own[index] for index in indices for own in found if index in own}


def _with(role: Hashable, roles: Sequence[Hashable], items: Sequence[Any]) -> list[Any]:
    return [item for item, own in zip(items, roles, strict=True) if own == role]


def _reshaped(indices: tuple[Expr, ...], shape: Sequence[Expr], to: Sequence[Expr]) -> tuple[Expr, ...]:
    return indices if shape == to else ix.unflatten(ix.flatten(indices, shape), to)
