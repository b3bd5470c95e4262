"""Moves the checks of a term's indices out of the loop that computes it.

A kernel asserts at each `Lookup` that may be out of range. In a main loop that would stop the pipelining, and miss
the tiles that the loop skips. So an op takes such terms `clamped`, beside the `IndexCheck`s that they `need`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import intervals, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term


@dataclass(frozen=True)
class IndexCheck:
    """`0 <= position < size` at every point of the position's axes.

    With `live`, a point along `token` is excused unless that condition holds there or at a later token.
    """

    position: Term
    size: Expr
    live: Term | None = None
    token: Axis | None = None

    def map(self, term: Callable[[Term], Term], size: Callable[[Expr], Expr]) -> IndexCheck:
        """The check with other terms and sizes."""
        token = None if self.token is None else Axis(self.token.name, size(self.token.size))
        return IndexCheck(term(self.position), size(self.size), self.live and term(self.live), token)


def need(terms: Iterable[Term]) -> list[IndexCheck]:
    """A check for each index in `terms` that may be out of range."""
    lookups = dict.fromkeys(at for part in tm.walk(terms) for at in tm.lookups(part.indices))
    doubtful = (at for at in lookups if not isinstance(at, tm.SafeLookup) and not _is_inside(at))
    return [IndexCheck(at.term, at.size) for at in doubtful]


def clamped(term: Term) -> Term:
    """`term` with each index kept inside its tensor, and asserted nowhere."""

    def clamp(part: Term) -> Term | None:
        if part.op == "index" and isinstance(
            part.detail, tm.Lookup
        ):  # It is compared, and addresses nothing.
            return tm.cast(part.args[0], torch.int64)
        if not (lookups := tm.lookups(part.indices)):
            return None
        positions = [_kept_inside(at) for at in lookups]
        safe = {at: tm.SafeLookup(own, at.size) for at, own in zip(lookups, positions, strict=True)}
        indices = [ix.substitute(index, safe) for index in part.indices]
        return tm.read(part.tensor, indices) if part.op == "read" else tm.index(indices[0])

    return tm.rewrite([term], clamp)[0]


def _kept_inside(lookup: tm.Lookup) -> Term:
    if not tm.reads(lookup.term) and _is_inside(lookup):
        return lookup.term
    return tm.apply("minimum", tm.apply("maximum", lookup.term, 0), tm.index(lookup.size - 1))


def _is_inside(lookup: tm.Lookup) -> bool:
    position, size = lookup.term, lookup.size
    return intervals.is_inside(position, size) or intervals.is_inside(pieces.decided(position), size)
