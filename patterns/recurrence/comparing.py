"""Records the function at the sizes of each trial, and compares it with a program."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch.modes import Modes
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence import playing
from fusion_backend.patterns.recurrence.dimensions import Dimensions
from fusion_backend.patterns.recurrence.holes import TOKENS
from fusion_backend.patterns.recurrence.program import Applied, RecurrenceProgram
from fusion_backend.patterns.recurrence.surroundings import Surroundings
from fusion_backend.patterns.recurrence.tape import Raises, Step, Tape, TensorLayout, record
from fusion_backend.patterns.recurrence.trial import Range, Trial, random_inputs, wide_ranges

TOLERANCE = 1e-10  # of the largest value. Rounding in float64 explains about 1e-14.
_WIDE_TOLERANCE = 1e-4  # of each value. On large inputs, sums cancel more.
_LARGEST_TRIAL = 2**28  # elements of one tensor


@dataclass(frozen=True)
class Subject:
    """A function of tensors alone, and the tensors that it is called on."""

    function: Callable[..., Any]
    roots: Sequence[Any]  # the user's function and its other arguments
    shapes: Sequence[tuple[int, ...]]
    orders: Sequence[Sequence[int]]  # each tensor's dimensions, from the outermost in memory
    dtypes: Sequence[torch.dtype]
    need_gradients: Sequence[bool]
    device: torch.device
    modes: Modes


class Tapes:
    """The subject under one guess at its dimensions. Each length is a `multiple`, and trials run on `device`."""

    def __init__(self, subject: Subject, dimensions: Dimensions, multiple: int, device: torch.device) -> None:
        self.subject, self.dimensions, self.multiple, self.device = subject, dimensions, multiple, device
        self.batch = 2 if dimensions.has_batch else 1
        self.shortest = multiple * math.ceil(TOKENS / multiple)
        self._surroundings = Surroundings(subject.roots)
        self._recorded: dict[tuple[int, int], Tape] = {}

    def at(self, length: int, batch: int | None = None) -> Tape:
        subject, batch = self.subject, batch or self.batch
        if (length, batch) not in self._recorded:
            shapes = self.dimensions.resized(subject.shapes, batch, length)
            if any(math.prod(shape) > _LARGEST_TRIAL for shape in shapes):
                raise Raises("its arguments are too large for a trial.")
            layouts = [
                TensorLayout(shape, _dense_strides(shape, order), dtype, subject.device)
                for shape, order, dtype in zip(shapes, subject.orders, subject.dtypes, strict=True)
            ]
            with subject.modes.entered():
                tape = record(subject.function, layouts, subject.need_gradients, self._surroundings)
            self._recorded[length, batch] = tape
        return self._recorded[length, batch]

    @property
    def by_length(self) -> dict[int, Tape]:
        return {length: self._recorded[length, batch] for length, batch in sorted(self._recorded)}

    @property
    def ran(self) -> set[types.CodeType]:
        """The user's code that any trial has run."""
        return {code for tape in self._recorded.values() for code in tape.ran}


def compare(
    tapes: Tapes,
    program: RecurrenceProgram,
    length: int,
    batch: int | None = None,
    ranges: Mapping[int, Range] | None = None,
) -> None:
    """Raises `Unfusable` unless the function and the program give the same results on random inputs."""
    tape = tapes.at(length, batch)
    if _types(tape) != _types(tapes.at(tapes.shortest)):
        raise Unfusable(f"it returns other types for {length} tokens than for {tapes.shortest}.")
    inputs = random_inputs(tape.arguments, tapes.device, ranges)
    trial = Trial(inputs, batch or tapes.batch, length)
    for at, (result, theirs) in enumerate(zip(program.results, playing.play(tape, inputs), strict=True)):
        if result is None or theirs is None:
            continue
        ours, subject = trial.result(result), f"for {length} tokens, its result {at}"
        if ours.shape != theirs.shape:
            raise Unfusable(f"{subject} has the shape {list(theirs.shape)}.")
        error = (ours - theirs).abs() / ours.abs().max()
        if len(wrong := (~(error <= TOLERANCE)).nonzero()):
            since = "" if result.time is None else f" from token {int(wrong[:, result.time].min())} on"
            in_holes = {
                (hole.step.source, hole.step.name) for hole in program.holes if isinstance(hole, Applied)
            }
            cause = blame(step for step in tape.steps if (step.source, step.name) not in in_holes)
            raise Unfusable(
                f"{subject} differs from the recurrence's{since}, by {error.max():.1g} of its size.{cause}"
            )


def compare_widely(tapes: Tapes, program: RecurrenceProgram, length: int) -> None:
    """The same on large inputs of either sign. What is not finite on them, such as a root, says nothing."""
    tape = tapes.at(length)
    for ranges in wide_ranges(program.roles, tape.arguments, tapes.device, length):
        inputs = random_inputs(tape.arguments, tapes.device, ranges)
        trial = Trial(inputs, tapes.batch, length)
        for at, (result, theirs) in enumerate(zip(program.results, playing.play(tape, inputs), strict=True)):
            if result is None or theirs is None:
                continue
            ours = trial.result(result)
            size = ours.abs().nan_to_num(0.0, 0.0)
            allowed = _WIDE_TOLERANCE * (size + _WIDE_TOLERANCE * size.max())
            if ((ours - theirs).abs().nan_to_num(0.0, 0.0) > allowed).any():
                raise Unfusable(
                    f"on inputs of up to {max(high for _, high in ranges.values()):g}, its result {at} differs from "
                    "the recurrence's, as with a cap or a threshold."
                )


def blame(steps: Iterable[Step]) -> str:
    """A sentence to add to a miss, if one of these steps outside the holes is not smooth."""
    step = next(filter(playing.is_distorted, steps), None)
    return f" {step.source} applies `{step.name}` to a value that mixes tokens." if step else ""


def _types(tape: Tape) -> tuple[Any, ...]:
    return tape.structure, [slot and (slot.layout.dtype, slot.layout.device) for slot in tape.results]


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    inner = {dim: order[at + 1 :] for at, dim in enumerate(order)}
    return tuple(math.prod(shape[other] for other in inner[dim]) for dim in range(len(shape)))
