"""Tells whether a function is a recurrence, from what it computes at a few short lengths.

It guesses the `dimensions`, and then the program (`guessing`). Three things make the guess safe. Longer sequences take
no other way through the code (`lengths`), no op outside a hole is other than smooth (`playing`), and the function
equals the program under, at and across its chunks, and on inputs of any size (`comparing`).
"""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch.modes import Modes
from fusion_backend.lowerings.recurrence.layer import LARGEST_HEAD
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence import dimensions, guessing, lengths, limits, playing
from fusion_backend.patterns.recurrence.comparing import Subject, Tapes, compare, compare_widely
from fusion_backend.patterns.recurrence.dimensions import Dimensions
from fusion_backend.patterns.recurrence.guessing import NotCausal
from fusion_backend.patterns.recurrence.program import RecurrenceProgram
from fusion_backend.patterns.recurrence.surroundings import Surroundings
from fusion_backend.patterns.recurrence.tape import Raises, TensorLayout
from fusion_backend.patterns.recurrence.trial import ranges_that_remember

_MOST_DIMENSIONS = 200  # guesses that are tried


@dataclass(frozen=True)
class Identity:
    """The program that equals the function for any batch, and any length that is a `multiple`."""

    program: RecurrenceProgram
    dimensions: Dimensions
    multiple: int
    layouts: dict[int, list[TensorLayout | None]]  # of the results, by the length of each trial
    structure: Any  # of the results
    surroundings: Surroundings

    def layouts_near(self, length: int) -> list[TensorLayout | None]:
        """What is a view within one chunk may be a copy across several."""
        return self.layouts[min((n for n in self.layouts if n >= length), default=max(self.layouts))]


class _RaisesWhenLonger(Raises):
    """It is a sequence, but the function takes only some lengths."""


class _NeedsItsBatch(Unfusable):
    """The dimension that was taken for the batch may be one of heads."""


def identify(subject: Subject) -> Identity:
    """Raises `Unfusable`, which says where the function differs from a recurrence."""
    errors: list[Unfusable] = []
    ruled_out, constants = set[dimensions.Lead](), Surroundings(subject.roots).integers
    guesses = (pair for pair in dimensions.guesses(subject.shapes) if pair[0] not in ruled_out)
    for lead, guess in itertools.islice(guesses, _MOST_DIMENSIONS):
        for multiple in _multiples(lead[1], constants):
            try:
                return _with_or_without_batch(subject, guess, multiple)
            except NotCausal as error:
                errors.append(error)
                ruled_out.update([lead] * (lead[1] > 1))  # Any dimension of size 1 broadcasts.
                break
            except Raises as error:
                errors.append(error)
    raise min(errors, key=_vagueness, default=Unfusable("it takes no tensor that has a length and channels."))


def _vagueness(error: Unfusable) -> int:
    return 0 if isinstance(error, _RaisesWhenLonger) else 1 if isinstance(error, NotCausal) else 2


def _multiples(length: int, constants: set[int]) -> list[int]:
    """A function that does not pad takes only multiples of its chunk."""
    chunks = {*constants, math.gcd(length, 64), math.gcd(length, 256)}
    return [1, *sorted(n for n in chunks if 1 < n <= limits.FARTHEST and length % n == 0)]


def _with_or_without_batch(subject: Subject, guess: Dimensions, multiple: int) -> Identity:
    try:
        return _on_any_device(subject, guess, multiple)
    except _NeedsItsBatch as error:
        try:
            return _on_any_device(subject, guess.without_batch(), multiple)
        except Unfusable:
            raise error from None


def _on_any_device(subject: Subject, guess: Dimensions, multiple: int) -> Identity:
    with Modes(False, (("cpu", None), ("cuda", None))).entered():
        if torch.cuda.is_available():
            with contextlib.suppress(torch.OutOfMemoryError):  # The model may fill the GPU.
                return _identified(Tapes(subject, guess, multiple, subject.device))
        return _identified(Tapes(subject, guess, multiple, torch.device("cpu")))


def _identified(tapes: Tapes) -> Identity:
    subject, program = tapes.subject, guessing.program_of(tapes)
    if max(program.roles.k.shape[1], program.roles.v.shape[1]) > LARGEST_HEAD:
        raise Unfusable(f"its heads have more than {LARGEST_HEAD} channels.")
    if tapes.dimensions.has_batch:
        _check_batches(tapes, program)
    if dimensions.size_at(subject.shapes, tapes.dimensions.time) == 1:  # Dynamo guards that.
        compare(tapes, program, 1)
        compare_widely(tapes, program, 1)
    else:
        _check_lengths(tapes, program)
        compare_widely(tapes, program, tapes.shortest)
    layouts = {n: [slot and slot.layout for slot in tape.results] for n, tape in tapes.by_length.items()}
    structure, surroundings = tapes.at(tapes.shortest).structure, Surroundings(subject.roots, tapes.ran)
    return Identity(program, tapes.dimensions, tapes.multiple, layouts, structure, surroundings)


def _check_batches(tapes: Tapes, program: RecurrenceProgram) -> None:
    try:
        near, far = (playing.meetings_of(tapes.at(tapes.shortest, batch)) for batch in (2, 3))
        for meeting, _ in limits.unreached(near, far, (2, 3)):
            raise Unfusable(f"{meeting.source} treats a large batch otherwise than a small one.")
        compare(tapes, program, tapes.shortest, batch=3)
    except Unfusable as error:
        raise _NeedsItsBatch(str(error)) from None


def _check_lengths(tapes: Tapes, program: RecurrenceProgram) -> None:
    try:
        chosen = lengths.past_every_limit(tapes)
        ranges = ranges_that_remember(
            program.roles, tapes.at(tapes.shortest).arguments, tapes.device, max(chosen)
        )
        for length in chosen:
            compare(tapes, program, length, ranges=ranges)
    except Raises as error:
        raise _RaisesWhenLonger(str(error)) from None
