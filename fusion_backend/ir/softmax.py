"""The normal form of maxima and sums over a row of scores.

A softmax needs no recognising. Whatever the user subtracts from the scores moves out of the reduction:

    max (score - shift)         =  max(score) - shift
    Σ exp(score - shift) · x    =  exp(m - shift) · Σ exp(score - m) · x,   for the kernel's own maximum m

The rest of the user's arithmetic stays as written, so a masked row gives what it gives in eager.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term

MAXIMA = frozenset({"peak", "amax", "max"})


@dataclass(frozen=True)
class Shifted:
    """`score` less each of `shifts` in turn. A shift is the same for the whole row."""

    score: Term
    shifts: tuple[Term, ...]

    def at(self, score: Term) -> Term:
        return functools.reduce(operator.sub, self.shifts, score)


@dataclass(frozen=True)
class Summand:
    """One addend of a sum over a row: `outer · inner · exp(exponent) · scored`."""

    outer: tuple[Term, ...] = ()  # factors that are the same for the whole row
    inner: tuple[Term, ...] = ()  # factors that vary along the row, but do not depend on the scores
    exponent: Shifted | None = None
    scored: Term | None = None  # the one other factor that depends on the scores


class ScoreRow:
    """Normalises terms along `axis`. `has_scores` says whether a term follows from the scores."""

    def __init__(self, axis: Axis, has_scores: Callable[[Term], bool]) -> None:
        self._axis, self._has_scores = axis, has_scores
        self.summands = functools.cache(self._summands)

    def unshifted(self, term: Term) -> Shifted:
        """Splits off each shift that depends on the scores, such as their maximum, and all shifts after it."""
        found = rest = Shifted(bare(term), ())
        while step := self._difference(rest.score):
            rest = Shifted(bare(step[0]), (step[1], *rest.shifts))
            found = rest if self._has_scores(step[1]) else found
        return found

    def _difference(self, term: Term) -> tuple[Term, Term] | None:
        if term.op == "sub" and self._axis not in term.args[1].free:
            return term.args[0], term.args[1]
        for score, addend in itertools.permutations(term.args if term.op == "add" else (), 2):
            if self._axis not in addend.free:
                return score, bare(addend).args[0] if bare(addend).op == "neg" else -addend
        return None

    def _summands(self, term: Term) -> list[Summand]:
        """`term` as a sum of summands. An addition is multiplied out only if it depends on the scores."""
        if self._axis not in term.free:
            return [Summand(outer=(term,))]
        found = factors(tm.reduce("sum", [self._axis], term))
        if len(found.axes) > 1:
            return [Summand(scored=term)]
        inner = [tm.substitute(factor, {found.axes[0]: self._axis}) for factor in found.inner]
        summands = [Summand(found.outer, tuple(itertools.filterfalse(self._has_scores, inner)))]
        for factor in filter(self._has_scores, inner):
            pairs = list(itertools.product(summands, self._expanded(bare(factor))))
            if any((a.exponent and b.exponent) or (a.scored and b.scored) for a, b in pairs):
                return [Summand(scored=term)]
            summands = _collected(
                Summand(a.outer + b.outer, a.inner + b.inner, a.exponent or b.exponent, a.scored or b.scored)
                for a, b in pairs
            )
        return summands

    def _expanded(self, factor: Term) -> list[Summand]:
        if factor.op == "exp":
            return [Summand(exponent=self.unshifted(factor.args[0]))]
        if factor.op not in ("add", "sub"):
            return [Summand(scored=factor)]
        first, second = map(self.summands, factor.args)
        sign = (tm.const(-1, torch.float32),) if factor.op == "sub" else ()
        return _collected([*first, *(replace(own, outer=own.outer + sign) for own in second)])


def _collected(summands: Iterable[Summand]) -> list[Summand]:
    """Summands that differ only in their outer factors become one, so that shifts cancel before they are used."""
    outers: dict[Summand, tuple[Term, ...]] = {}
    for summand in summands:
        like, outer = replace(summand, outer=()), summand.outer
        outers[like] = (algebra.product(outers[like]) + algebra.product(outer),) if like in outers else outer
    return [replace(like, outer=outer) for like, outer in outers.items()]


def factors(total: Term) -> algebra.Contraction:
    """The factors of a sum, without any that is 1. Reads are not looked into."""
    found = algebra.contraction(total, lambda term: term.op == "read")
    return replace(found, outer=tuple(own for own in found.outer if own.op != "const" or own.detail != 1))


def bare(term: Term) -> Term:
    """`term` without the casts around it that a kernel may skip. A `detach` stays, outermost."""
    return algebra.peel(term, algebra.is_skippable, lambda part: part.op == "read")


def settled_test(term: Term) -> Term | None:
    """A rule for `rewrite`: a softmax is never infinite, and is NaN just where its denominator is."""
    if term.op == "where" and term.args[0].op == "const":
        return term.args[1 if term.args[0].detail else 2]
    if term.op not in ("eq", "ne") or not _is_softmax(weight := bare(term.args[0])):
        return None
    if term.op == "ne" and term.args[0] is term.args[1]:
        return tm.apply("ne", weight.args[1], weight.args[1])
    is_infinite = term.op == "eq" and term.args[1].op == "const" and math.isinf(term.args[1].detail)
    return tm.const(False, torch.bool) if is_infinite else None


def _is_softmax(term: Term) -> bool:
    """Whether `term` is `exp(x - max) / Σ exp(x - max)`, as the softmax's rule writes it."""
    if term.op != "div" or term.args[1].op != "sum" or term.args[1].args[0].op != "exp":
        return False
    [summand] = (denominator := term.args[1]).args
    shifted = summand.args[0]
    if shifted.op != "sub" or shifted.args[1] is not tm.reduce("peak", denominator.detail, shifted.args[0]):
        return False
    return any(
        tm.substitute(summand, {denominator.detail[0]: axis}) is term.args[0]
        for axis in term.free - denominator.free
    )
