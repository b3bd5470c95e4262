"""Finds each group: the products of one input, and as much of the code around them as a kernel can compute."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusion_backend.ir import term as tm
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Match
from fusion_backend.patterns.projection import branches, cost, prologue
from fusion_backend.patterns.projection.epilogue import CodeAfter
from fusion_backend.patterns.projection.group import FoundGroup
from fusion_backend.patterns.projection.linears import Linear, Linears
from fusion_backend.patterns.projection.prologue import Prologue


class GroupSearch:
    def __init__(self, linears: Linears) -> None:
        self._linears, self._taken = linears, linears.taken

    def matches(self) -> Iterator[Match]:
        for first in filter(None, map(self._linears.bound, self._linears.candidates)):
            for group in filter(self._saves_launches, self._groups(first)):
                if most_tokens := cost.most_tokens(group.for_op, first, group.small_kernels):
                    computed = (own for own in group.after.values if not own.is_view)
                    self._taken.update(own.node for own in (*group.results, *computed))
                    yield group.match(most_tokens)
                    break

    def _groups(self, first: Linear) -> Iterator[FoundGroup]:
        """The group that begins with `first`: with its norm, and then without."""
        others = filter(None, map(self._linears.bound, self._linears.siblings(first.value)[1:]))
        alike = [
            first,
            *(own for own in others if (own.x, own.token, own.k) == (first.x, first.token, first.k)),
        ]
        for before in filter(None, (prologue.with_norm(alike, self._taken), prologue.plain(first))):
            at = min([first.value, *before.kept], key=lambda value: value.position)
            if at is first.value or self._is_ready(first, at):
                yield self._grown(at, before, [first, *(own for own in alike[1:] if self._is_ready(own, at))])

    def _is_ready(self, product: Linear, at: Value) -> bool:
        """Whether the weight and the bias of `product` can be had before `at`."""
        reads = (read for read in tm.reads(product.weight, product.element) if read is not product.total)
        return all(prologue.is_ready_at(at, read.tensor, self._taken) for read in reads)

    def _grown(self, at: Value, before: Prologue, products: Sequence[Linear]) -> FoundGroup:
        """Gives up one result or write at a time, until a kernel can compute all. It always can the products."""
        refused: set[Value] = set()
        totals, values = {own.total.tensor: own for own in products}, {own.value for own in products}
        while True:
            after = CodeAfter(products, at, self._taken, refused)
            ends = after.ends()
            cuts = {end: branches.cut(*pair, totals) for end, pair in ends.items()}
            pieces = [piece for own in cuts.values() for piece in own or ()]
            unfit = [end for end, own in cuts.items() if not (own and _fits(own))]
            suspects = [end for end in unfit or (() if _fits(pieces) else ends) if end not in values]
            if not suspects:
                return FoundGroup(at, before, products, after, pieces)
            refused.add(max(suspects, key=lambda value: value.position))

    def _saves_launches(self, group: FoundGroup) -> bool:
        """Whether it is more than a product with a bias or an activation, or follows a group that it can overlap."""
        [first, *others], after = group.products, group.after
        if not group.pieces:
            return False
        if others or group.before.values or after.writes or first.is_quantised or self._taken:
            return True
        added = (own for value in after.values if value.operations == {"add"} for own in value.operands)
        has_residual = any(own not in after.values and own.shape == first.value.shape for own in added)
        return has_residual or any(len(piece.reads) > 1 for piece in group.pieces)


def _fits(pieces: Sequence[branches.Piece]) -> bool:
    found = branches.joined(pieces, lambda size: size)
    return found is not None and all(map(cost.fits, found))
