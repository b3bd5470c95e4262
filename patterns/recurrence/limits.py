"""Whether a few short lengths speak for all.

Code can treat a long sequence otherwise than a short one only where a length, a counter or a position meets
some limit: in a comparison, a modulus, a slice's bound or a mask's diagonal. A trial notes how near each such
line comes to its limit. One that a longer trial approaches without passing is out of the trials' reach.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from fusion_backend.matching.unfusable import Unfusable

FARTHEST = 512  # the longest chunk, and the farthest limit that the trials go past


class Kind(enum.Enum):
    ORDER = enum.auto()  # `<`, `min` and the like, in Python
    EQUALITY = enum.auto()
    MODULUS = enum.auto()
    BOUND = enum.auto()  # of a slice or a mask
    NUMBER = enum.auto()  # any other use, whose limits are unknown


@dataclass(frozen=True)
class ValueRange:
    low: float
    high: float

    def __or__(self, other: ValueRange) -> ValueRange:
        return ValueRange(min(self.low, other.low), max(self.high, other.high))

    @property
    def is_point(self) -> bool:
        return self.low == self.high


@dataclass(frozen=True)
class Meeting:
    """All the times that one place in the code has set a value against a limit."""

    kind: Kind
    source: str
    value: ValueRange
    limit: ValueRange
    excess: ValueRange  # the value less the limit
    is_hit: bool  # whether the two were ever equal

    @staticmethod
    def of(kind: Kind, source: str, value: float, limit: float) -> Meeting:
        excess = value - limit
        return Meeting(
            kind,
            source,
            ValueRange(value, value),
            ValueRange(limit, limit),
            ValueRange(excess, excess),
            excess == 0,
        )

    def __or__(self, other: Meeting) -> Meeting:
        spans = self.value | other.value, self.limit | other.limit, self.excess | other.excess
        return Meeting(self.kind, self.source, *spans, self.is_hit or other.is_hit)


class Meetings(dict[Hashable, Meeting]):
    """By the place in the code."""

    def add(self, place: Hashable, meeting: Meeting) -> None:
        self[place] = self[place] | meeting if place in self else meeting

    @staticmethod
    def joined(trials: Iterable[Meetings]) -> Meetings:
        joined = Meetings()
        for trial in trials:
            for place, meeting in trial.items():
                joined.add(place, meeting)
        return joined

    @property
    def branches(self) -> frozenset[Hashable]:
        """Equal for two trials that take the same ways through the Python code."""
        return frozenset(
            (place, m.excess.low < 0, m.is_hit, m.excess.high > 0)
            for place, m in self.items()
            if m.kind in (Kind.ORDER, Kind.EQUALITY)
        )


def unreached(near: Meetings, far: Meetings, sizes: tuple[int, int]) -> Iterator[tuple[Meeting, float]]:
    """Each limit that two trials of these sizes approach, and about the size at which it is passed."""
    small, large = sizes
    for place, later in far.items():
        if (earlier := near.get(place)) is None:
            yield later, large
        elif later.kind is Kind.NUMBER and later != earlier:
            yield later, math.inf
        else:
            sides = (earlier.excess.high, later.excess.high), (-earlier.excess.low, -later.excess.low)
            for before, after in sides:
                if before <= 0 and after > before:
                    yield later, small + (1 - before) / (after - before) * (large - small)


def period(trials: Meetings) -> int:
    """After how many tokens every remainder repeats."""
    moduli = [
        m for m in trials.values() if m.kind is Kind.MODULUS and m.limit.is_point and not m.value.is_point
    ]
    found = 1
    for meeting in moduli:
        if (found := math.lcm(found, max(1, abs(int(meeting.limit.low))))) > FARTHEST:
            raise too_far(meeting)
    return found


def special_lengths(trials: Meetings) -> set[int]:
    """The lengths around each constant that the code compares a length or a counter with."""
    compared = [m for m in trials.values() if m.kind in (Kind.ORDER, Kind.EQUALITY) and not m.excess.is_point]
    constants = {span.low for m in compared for span in (m.value, m.limit) if span.is_point}
    return {
        int(constant) + step for constant in constants if 2 <= constant <= FARTHEST for step in (-1, 0, 1)
    }


def check_equalities(trials: Meetings) -> None:
    for meeting in trials.values():
        if (
            meeting.kind is Kind.EQUALITY
            and meeting.excess.low < 0 < meeting.excess.high
            and not meeting.is_hit
        ):
            raise Unfusable(f"{meeting.source} singles out one length or step. Treat them all alike to fuse.")


def too_far(meeting: Meeting) -> Unfusable:
    if meeting.kind is Kind.NUMBER:
        return Unfusable(
            f"{meeting.source} computes with the length, a position or a step's number, so its steps may differ. "
            "Use them only to pad, to loop, to index and to mask."
        )
    return Unfusable(
        f"{meeting.source} sets the length, a position or a step's number against a limit past {FARTHEST} tokens, "
        "as a long window does. A recurrence treats all its steps alike."
    )
