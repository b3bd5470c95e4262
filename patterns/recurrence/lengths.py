"""Chooses the lengths of the trials, so that they pass every limit in the function."""

from __future__ import annotations

import math

from fusion_backend._torch.pytree import tree_leaves
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence import limits, playing
from fusion_backend.patterns.recurrence.comparing import Tapes
from fusion_backend.patterns.recurrence.limits import FARTHEST, Meetings
from fusion_backend.patterns.recurrence.surroundings import Surroundings

_SHORTEST_CHUNK = 16  # what the trials take for a chunk in a function that has none


def past_every_limit(tapes: Tapes) -> list[int]:
    """A few tokens, one chunk, two and a bit, and any other length that may take another way through the code."""
    chunk, near, far = _chunk_and_beyond(tapes)
    meetings = {length: tapes.at(length).meetings for length in (tapes.shortest, chunk, near, far)}
    special = limits.special_lengths(Meetings.joined(meetings.values()))
    if len({own.branches for own in meetings.values()}) > 1:
        special |= {2, 2 * chunk}
    meetings |= {length: tapes.at(length).meetings for length in _possible(tapes, special)}
    limits.check_equalities(Meetings.joined(meetings.values()))
    lengths = [tapes.shortest, chunk, far]
    for length, own in meetings.items():
        if all(own.branches != meetings[other].branches for other in lengths):
            lengths.append(length)
    return sorted({*lengths, *_possible(tapes, _constants(tapes))})


def _chunk_and_beyond(tapes: Tapes) -> tuple[int, int, int]:
    """A length that is past every limit and period, and two longer ones that approach no other."""
    chunk, period = max([_SHORTEST_CHUNK, *_constants(tapes)]), tapes.multiple
    while True:
        chunk = period * math.ceil(chunk / period)
        rest = (chunk // 2 + 1) if tapes.multiple == 1 else chunk
        sizes = chunk + rest, 2 * chunk + rest
        near, far = (playing.meetings_of(tapes.at(length)) for length in sizes)
        period = math.lcm(tapes.multiple, limits.period(Meetings.joined([near, far])))
        if chunk % period == 0:
            if not (unreached := list(limits.unreached(near, far, sizes))):
                return chunk, *sizes
            meeting, passed_at = max(unreached, key=lambda pair: pair[1])
            if passed_at > 1.5 * FARTHEST or chunk >= FARTHEST:
                raise limits.too_far(meeting)
            chunk = max(chunk + 1, math.ceil(passed_at / 1.5))


def _constants(tapes: Tapes) -> set[int]:
    """A limit that `counting` cannot follow, as in `int(n) == 7` or a dict's key, is still some constant."""
    literals = tree_leaves([code.co_consts for code in tapes.ran])
    literals += [member for literal in literals if isinstance(literal, frozenset) for member in literal]
    named = Surroundings(tapes.subject.roots, tapes.ran).integers
    numbers = {abs(number) for number in (*literals, *named) if type(number) is int}
    sizes = {size for shape in tapes.dimensions.resized(tapes.subject.shapes, 0, 0) for size in shape}
    if large := [number for number in numbers - sizes if number > FARTHEST]:
        raise Unfusable(
            f"it has the constant {large[0]}, which may be a window or a step's number. Only {FARTHEST} tokens "
            "or fewer can be checked. Move what needs it out of the function, to fuse."
        )
    return {number for number in numbers if number <= FARTHEST}


def _possible(tapes: Tapes, lengths: set[int]) -> list[int]:
    """A single token has a graph of its own."""
    return sorted(length for length in lengths if length > 1 and length % tapes.multiple == 0)
