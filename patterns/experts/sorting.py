"""What a sort of the pairs does, and what undoes it.

Which place a pair gets is not known, and need not be. The unknown `place(pair)` stands for it, and each op that
leads back from a place to its pair cancels it: the sort's own results, and a scatter by the permutation.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Value
from fusion_backend.matching.lifting.array import Array, Call, Indices, fresh, replaced
from fusion_backend.patterns.experts.calls import Scatter, last_call
from fusion_backend.patterns.experts.positions import position_of

Simplify = Callable[[Term], Term]  # writes a term out, so that equal integers are the same term


class Sort:
    """An ascending sort of one vector of integer `keys`, with its ties in any order."""

    def __init__(self, value: Value, keys: Array, simplify: Simplify) -> None:
        self.keys, self.simplify, [self.count] = keys, simplify, keys.shape
        self.pair = ix.axes_for([self.count], "pair")[0]  # for questions about every pair
        self._node = value.maker
        self._places = Buffer("places", keys.shape, torch.int64)

    @classmethod
    def of(cls, value: Value, simplify: Simplify) -> Sort | None:
        call = _ascending_sort(value)
        return cls(value, call.x, simplify) if call else None

    def place(self, pair: Expr) -> Expr:
        return ix.ZERO if self.count == 1 else tm.SafeLookup(self._places[pair], self.count)

    def pair_at(self, place: Expr) -> Expr | None:
        if isinstance(place, tm.Lookup) and place.term.tensor == self._places:
            return place.term.indices[0]
        return ix.ZERO if self.count == 1 and place == 0 else None

    def is_in(self, term: Term) -> bool:
        """Whether `term` depends on where a pair is placed."""
        return any(read.tensor == self._places for read in tm.reads(term))

    def key(self, pair: Expr) -> Term:
        return self.simplify(self.keys([pair]))

    def is_key(self, term: Term) -> bool:
        """Whether `term` is the key of `pair`, in any type that holds the experts' numbers."""
        return self._bare(term) is self._bare(self.key(self.pair))

    def element(self, read: Term) -> Term | None:
        """What `read` is, if it reads a result of this sort, or of a sort of its keys or of its permutation."""
        call = _ascending_sort(read.tensor)
        if call is None or call.x.shape != self.keys.shape:
            return None
        [at], pair = read.indices, self.pair_at(read.indices[0])
        if pair is not None and call.which == 0 and self.simplify(call.x([self.pair])) is self.key(self.pair):
            return call.x([pair])
        if read.tensor.maker is self._node:
            return None if pair is None or call.which == 0 else tm.index(pair)
        if position_of(self.simplify(call.x([self.place(self.pair)]))) == self.pair:
            return tm.index(self.place(at) if call.which else at)
        return None

    def _bare(self, term: Term) -> Term:
        def keeps_ids(cast: Term) -> bool:
            return cast.dtype.itemsize >= 4 and not cast.args[0].dtype.is_floating_point

        return algebra.peel(self.simplify(algebra.peel(self.simplify(term), keeps_ids)), keeps_ids)


def scattered(scatter: Scatter, at: Indices, sort: Sort | None, simplify: Simplify) -> Term | None:
    """The element at `at` after a scatter, if each row gets the same number of the source's: those of its own pairs."""
    dim, rows, count = scatter.dim, scatter.base.shape[scatter.dim], scatter.count
    choices = ix.exact_quotient(count, rows)
    if choices is None or not ix.is_static(choices) or choices < 1 or (choices > 1 and not scatter.adds):
        return None
    pair, [choice] = ix.axes_for([count], "pair")[0], fresh([choices], at)
    anywhere = ix.axes_for(scatter.base.shape, "other")
    pairs = {
        ix.mod(pair, rows): choice * rows + at[dim],
        ix.floordiv(pair, choices): at[dim] * choices + choice,
    }
    orders: list[Callable[[Expr], Expr]] = [sort.place] if sort and sort.count == count else []
    for place in [*orders, lambda pair: pair]:
        row = position_of(simplify(scatter.position(replaced(anywhere, dim, place(pair)))))
        if row in pairs:
            source = tm.cast(
                scatter.source(replaced(at, dim, place(ix.simplify(pairs[row])))), scatter.base.dtype
            )
            total = tm.reduce("sum", [choice], source)
            return total if not scatter.adds or is_zero(scatter.base(at)) else scatter.base(at) + total
    return None


def is_zero(read: Term) -> bool:
    number = algebra.opened(read := algebra.peel(read, lambda cast: True)) or read
    return number.op == "const" and number.detail == 0


def _ascending_sort(value: Value) -> Call | None:
    call = last_call(value) if "sort" in value.operations and len(value.shape) == 1 else None
    is_sort = call and call.name == "sort" and not call.descending and not call.x.dtype.is_floating_point
    return call if is_sort else None
