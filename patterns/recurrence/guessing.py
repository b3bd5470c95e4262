"""Guesses the program from the shortest trial: the holes before the recurrence, their roles, and the holes after it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence import playing, roles
from fusion_backend.patterns.recurrence.comparing import TOLERANCE, Tapes, blame, compare
from fusion_backend.patterns.recurrence.holes import Holes, Sketch, Sketches
from fusion_backend.patterns.recurrence.program import (
    ArgumentNode,
    Output,
    RecurrenceProgram,
    ReturnedTensor,
    Roles,
)
from fusion_backend.patterns.recurrence.tape import Raises, Slot
from fusion_backend.patterns.recurrence.trial import Trial, random_inputs

_MOST_ROLES = 9  # guesses that are tried
_NOT_CAUSAL = (
    "no dimension of its arguments is a sequence, whose results depend on earlier tokens and on no later one."
)
_FIRST_TOKEN = "its first result is not `(q·k) beta v` for any values that it computes from one token."
_SECOND_TOKEN = (
    "from the second token on, it is not `S = exp(g) S + k uᵀ` with `u = beta v` or `beta (v - Sᵀk)`, "
    "and `g` a logarithm for each head or each key channel."
)


class NotCausal(Unfusable):
    """The dimension that was taken for the length is not one."""


def program_of(tapes: Tapes) -> RecurrenceProgram:
    """One that equals the function in the shortest trial. Raises `Unfusable` if there is none."""
    tape = tapes.at(tapes.shortest)
    inputs = random_inputs(tape.arguments, tapes.device)
    _check_causality(tapes, inputs)
    return _Guessing(tapes, inputs).program()


class _Guessing:
    def __init__(self, tapes: Tapes, inputs: list[torch.Tensor]) -> None:
        self._tapes, self._tape, self._inputs = tapes, tapes.at(tapes.shortest), inputs
        self._arguments = list(_arguments(tapes))
        self._trial, self._sketches = (
            Trial(inputs, tapes.batch, tapes.shortest),
            Sketches.of(self._tape, inputs),
        )
        self._holes = Holes(self._trial, self._arguments, self._sketches)
        self._first_token_fits = False

    def program(self) -> RecurrenceProgram:
        nearest = None
        for guess in self._roles():
            try:
                program = self._completed(guess)
                compare(self._tapes, program, self._tapes.shortest)
            except Unfusable as error:
                nearest = error
            else:
                return program
        reason = _SECOND_TOKEN if self._first_token_fits else _FIRST_TOKEN
        raise nearest or Unfusable(reason + blame(self._holes.mixing))

    def _roles(self) -> Iterator[Roles]:
        """With the largest argument that has no length and is at least a matrix as the first state, then with none."""
        matrices = [a for a in self._arguments if a.time is None and sum(size > 1 for size in a.shape) > 1]
        if state := max(matrices, key=lambda argument: math.prod(argument.shape), default=None):
            cleared = [x * 0 if at == state.position else x for at, x in enumerate(self._inputs)]
            trial = Trial(cleared, self._tapes.batch, self._tapes.shortest)
            views = [
                v for v in self._holes.views if state in v.hole.ancestry and not self._holes.has_time(v.hole)
            ]
            for guess in self._from_zeros(trial, Sketches.of(self._tape, cleared)):
                yield from roles.with_first_states(guess, views, self._trial, self._sketches.values())
        yield from self._from_zeros(self._trial, self._sketches)

    def _from_zeros(self, trial: Trial, sketches: Sketches) -> list[Roles]:
        guesses = roles.Guesses(self._holes, trial, sketches)
        ranked = guesses.ranked()
        self._first_token_fits |= guesses.first_token_fits
        return ranked[:_MOST_ROLES]

    def _completed(self, guess: Roles) -> RecurrenceProgram:
        """With the holes that lead from the recurrence to the function's results."""
        holes = Holes(self._trial, [*roles.outputs(guess), *self._arguments], self._sketches)
        returned = enumerate(zip(self._tape.results, self._sketches.results, strict=True))
        results = [
            self._result(at, slot, sketch, holes) if sketch else None for at, (slot, sketch) in returned
        ]
        program = RecurrenceProgram(guess, results)
        if not any(isinstance(hole, Output) for hole in program.holes):
            raise Unfusable("its results do not depend on earlier tokens.")
        return program

    def _result(self, at: int, slot: Slot, sketch: Sketch, holes: Holes) -> ReturnedTensor:
        place = (
            holes.place(sketch) if slot.is_data and slot.layout.device == self._tapes.subject.device else None
        )
        if place and (view := place.view()):
            batch = next(iter(place.samples), None)
            times = [dim for dim, size in enumerate(place.sizes) if view.shape[dim] < size and dim != batch]
            if len(times) == holes.has_time(place.hole):
                return ReturnedTensor(view, batch, next(iter(times), None), slot.layout.dtype)
        raise Unfusable(
            f"its result {at} is not computed, token by token, from the recurrence's result or last state."
        )


def _arguments(tapes: Tapes) -> Iterator[ArgumentNode]:
    """Those that the function reads."""
    tape = tapes.at(tapes.shortest)
    used = {slot.number for step in tape.steps for slot in step.operands}
    for at, layout in enumerate(tape.arguments):
        tokens = tapes.dimensions.batch[at], tapes.dimensions.time[at]
        if at in used:
            features = tuple(size for dim, size in enumerate(layout.shape) if dim not in tokens)
            yield ArgumentNode(features, layout.dtype, at, *tokens)


def _check_causality(tapes: Tapes, inputs: Sequence[torch.Tensor]) -> None:
    """Changes the second token. That must change the third result, and not the first."""
    length, tape = tapes.shortest, tapes.at(tapes.shortest)
    if not any(length in slot.layout.shape for slot in tape.results if slot):
        raise Raises(_NOT_CAUSAL)
    changed = [x.clone() for x in inputs]
    for tensor, dim in zip(changed, tapes.dimensions.time, strict=True):
        if dim is not None:
            tensor.select(dim, 1).mul_(1.5)
    for old, new in zip(playing.play(tape, inputs), playing.play(tape, changed), strict=True):
        if old is not None and new is not None:
            differs = (old - new).abs() > TOLERANCE * old.abs()
            for dim in (dim for dim, size in enumerate(old.shape) if size == length):
                if differs.select(dim, 2).any() and not differs.select(dim, 0).any():
                    return
    raise NotCausal(_NOT_CAUSAL)
