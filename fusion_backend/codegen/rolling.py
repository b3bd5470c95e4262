"""Rolls repeated rounds of a hole back into loops, which keeps compile time flat in their number."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fusion_backend.ir.term import Term

_LONGEST_ROUND = 96
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Carried:
    """A value that one round hands to the next."""

    initial: Term  # what the first round receives
    updated: Term  # what the first round hands on
    final: Term  # what the last round hands on


@dataclass(frozen=True)
class Loop:
    body: tuple[Term, ...]  # the first round
    rounds: int
    carried: tuple[Carried, ...]


def roll(steps: Sequence[Term], results: Collection[Term]) -> list[Term | Loop]:
    """`steps`, which come after their arguments, with each run of equal rounds as a `Loop`."""
    place = {term: at for at, term in enumerate(steps)}
    last_use = {arg: at for at, term in enumerate(steps) for arg in term.args}
    last_use |= dict.fromkeys(results, len(steps))
    rolled: list[Term | Loop] = []
    end = len(steps)
    while end:  # Backwards, because a first round is more often special than a last one.
        lengths = range(1, min(_LONGEST_ROUND, end // _FEWEST_ROUNDS) + 1)
        loop = next(filter(None, (_loop(steps, place, last_use, end, length) for length in lengths)), None)
        rolled.append(loop or steps[end - 1])
        end -= loop.rounds * len(loop.body) if loop else 1
    return rolled[::-1]


def _loop(
    steps: Sequence[Term], place: dict[Term, int], last_use: dict[Term, int], end: int, length: int
) -> Loop | None:
    """The longest loop with rounds of `length` steps that stops before `end`."""

    def earlier(term: Term, shift: int) -> Term | None:
        at = place.get(term, -1) - shift
        return steps[at] if at >= 0 and (steps[at].free, steps[at].dtype) == (term.free, term.dtype) else None

    def repeats(term: Term, shift: int) -> bool:
        other = earlier(term, shift)
        return (
            other is not None
            and (other.op, other.detail) == (term.op, term.detail)
            and other.args == tuple(earlier(arg, shift) if moves(arg) else arg for arg in term.args)
            and all(place.get(arg, -1) < end - length - shift for arg in term.args if not moves(arg))
        )

    def moves(arg: Term) -> bool:
        return place.get(arg, -1) >= end - 2 * length

    last = steps[end - length : end]
    rounds = 1
    while all(repeats(term, rounds * length) for term in last):
        start = end - (rounds + 1) * length
        if any(last_use[term] >= end for term in steps[start : start + length]):
            break
        rounds += 1
    if rounds < _FEWEST_ROUNDS:
        return None
    handed_on = {steps[place[a] + length] for term in last for a in term.args if moves(a) and a not in last}
    if any(last_use[term] >= end and term not in handed_on for term in last):
        return None
    shift = (rounds - 1) * length
    carried = [
        Carried(steps[place[t] - shift - length], steps[place[t] - shift], t) for t in last if t in handed_on
    ]
    return Loop(tuple(steps[end - rounds * length : end - shift]), rounds, tuple(carried))
