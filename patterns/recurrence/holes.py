"""Finds which of the function's tensors are holes: values that each depend on one token alone.

On random float64 inputs, every element is its own fingerprint. So views, padding, chunks and copies need no rules:
a tensor is a view of a hole if its elements are among the hole's. What is found here is only a guess, which
`comparing` checks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fusion_backend.patterns.recurrence import playing
from fusion_backend.patterns.recurrence.program import Applied, Constant, Dim, HoleNode, View, merged
from fusion_backend.patterns.recurrence.tape import Slot, Step, Tape
from fusion_backend.patterns.recurrence.trial import Trial

TOKENS = 3  # Only the first few are looked up.
_SAME = 1e-12  # the largest relative difference that rounding explains
_MOST_FEATURES = 2**16  # of one token's hole, or of a constant. A state is no hole.


class Values:
    """A set of numbers, in which others are looked up."""

    def __init__(self, values: np.ndarray) -> None:
        order = np.argsort(values, kind="stable")
        self._sorted = values[order]
        with np.errstate(invalid="ignore"):
            starts = np.flatnonzero(
                np.r_[True, ~(np.diff(self._sorted) <= 1e-3 * _SAME * np.abs(self._sorted[1:]))]
            )
        self._sorted, self._first = self._sorted[starts], np.minimum.reduceat(order, starts)

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """The first position of each, or -1. Zero is never found: it may be padding."""
        right = np.searchsorted(self._sorted, wanted).clip(max=len(self._sorted) - 1)
        left = (right - 1).clip(min=0)
        with np.errstate(invalid="ignore"):
            nearest = np.where(
                np.abs(self._sorted[right] - wanted) < np.abs(self._sorted[left] - wanted), right, left
            )
            is_found = np.abs(self._sorted[nearest] - wanted) < _SAME * np.abs(wanted)
        return np.where(is_found, self._first[nearest], -1)


@dataclass(frozen=True)
class Sketch:
    """A tensor's first element, and the line of elements from there along each dimension."""

    origin: np.ndarray
    lines: list[np.ndarray]

    @staticmethod
    def of(tensor: torch.Tensor) -> Sketch:
        if not tensor.numel():
            return Sketch(np.zeros(1), [])
        shapes = [
            ((1,), (1,)),
            *(((n,), (step,)) for n, step in zip(tensor.shape, tensor.stride(), strict=True)),
        ]
        joined = torch.cat([tensor.as_strided(*shape) for shape in shapes]).cpu().numpy()
        origin, *lines = np.split(joined, np.cumsum([1, *tensor.shape])[:-1])
        return Sketch(origin, lines)


@dataclass(frozen=True)
class Sketches:
    """Of each step that computes on data: a sketch of each operand that is data, and any other that is small."""

    steps: list[tuple[Step, list[Sketch | torch.Tensor | None]]]
    results: list[Sketch | None]

    @staticmethod
    def of(tape: Tape, inputs: Sequence[torch.Tensor]) -> Sketches:
        steps = []

        def observe(step: Step, tensors: Sequence[torch.Tensor]) -> None:
            steps.append((step, [*map(_kept, step.operands, tensors)]))

        results = playing.play(tape, inputs, observe)
        return Sketches(steps, [None if result is None else Sketch.of(result) for result in results])

    def values(self) -> Values:
        """All that was sketched, from the last step back."""
        sketches = [*(operand for _, operands in self.steps for operand in operands), *self.results]
        parts = [part for s in sketches[::-1] if isinstance(s, Sketch) for part in (s.origin, *s.lines)]
        return Values(np.concatenate([np.zeros(1), *parts]))


@dataclass(frozen=True)
class HolePosition:
    """Where a tensor's elements lie in a hole."""

    hole: HoleNode
    token: tuple[int, int]  # the sample and the position of its first element
    offset: int
    features: list[np.ndarray]  # for each dimension, the offsets as far as it stays with that token
    samples: list[int]  # the dimensions that step through the batch at once
    sizes: list[int]

    def view(self, extents: Sequence[int] | None = None) -> View | None:
        """Of one token's features: at most `extents` of them in each dimension."""
        extents = self.sizes if extents is None else extents
        dims = [_pieces(line[:extent]) for line, extent in zip(self.features, extents, strict=True)]
        if None in dims:
            return None
        view = View(self.hole, self.offset, tuple(dim for dim in dims if dim is not None))
        return view if view.is_possible else None


class Holes:
    """Grows holes through the function's steps, from its arguments and whichever others it starts with."""

    def __init__(self, trial: Trial, starts: Iterable[HoleNode], sketches: Sketches) -> None:
        self.views: dict[View, None] = {}  # the holes, as the steps take them
        self.mixing: list[Step] = []  # the steps that take data that is no hole
        self._trial = trial
        self._known: dict[HoleNode, tuple[Values, int]] = {}  # with how many positions are in it
        for hole in starts:
            self._add(hole)
        for step, operands in sketches.steps:
            places = [self.place(operand) if isinstance(operand, Sketch) else operand for operand in operands]
            for place in places:
                if isinstance(place, HolePosition) and (view := place.view()):
                    self.views[view] = None
            if any(place is None for place in places):
                self.mixing.append(step)
            elif applied := self._applied(step, places):
                self._add(applied)

    def place(self, sketch: Sketch) -> HolePosition | None:
        for hole, (values, positions) in self._known.items():
            if (start := int(values.find(sketch.origin)[0])) < 0:
                continue
            count = math.prod(hole.shape)
            token, offset = divmod(start, count)
            features, samples = [], []
            for dim, line in enumerate(sketch.lines):
                found = values.find(line)
                stays = np.r_[found // count == token, False]
                features.append(found[: stays.argmin()] - start)
                samples += [dim] * bool(len(line) > 1 and found[1] == start + count * positions)
            sizes = [len(line) for line in sketch.lines]
            return HolePosition(hole, divmod(token, positions), offset, features, samples, sizes)
        return None

    def has_time(self, hole: HoleNode) -> bool:
        return self._trial.hole(hole).shape[1] > 1

    def _add(self, hole: HoleNode) -> None:
        tensor = self._trial.hole(hole)[:, :TOKENS]
        values = tensor.flatten().cpu().numpy()
        if not len(values):
            return
        is_known = isinstance(hole, Applied) and any(
            known.find(values[:1])[0] >= 0 and (known.find(values) >= 0).all()
            for known, _ in self._known.values()
        )
        if not is_known:
            self._known[hole] = Values(values), tensor.shape[1]
            self.views[View.whole(hole)] = None

    def _applied(self, step: Step, operands: Sequence[HolePosition | torch.Tensor | None]) -> Applied | None:
        """The step for every token at once, if it stays with one token."""
        is_row_op = step.name in playing.ROW_OPS
        if not (is_row_op or playing.is_pointwise(step)):
            return None
        rank = max(len(slot.layout.shape) for slot in step.operands)
        places = [operand for operand in operands if isinstance(operand, HolePosition)]
        if len({place.token for place in places if self.has_time(place.hole)}) > 1:
            return None
        extents = list(torch.broadcast_shapes(*(slot.layout.shape for slot in step.operands)))
        for place in places:
            for dim, (line, size) in enumerate(
                zip(place.features, place.sizes, strict=True), rank - len(place.sizes)
            ):
                extents[dim] = min(extents[dim], len(line)) if size > 1 else extents[dim]
        if math.prod(extents) > _MOST_FEATURES and any(self.has_time(place.hole) for place in places):
            return None
        if is_row_op and not _reduces_features(step, extents):
            return None
        views = []
        for slot, operand in zip(step.operands, operands, strict=True):
            own = extents[rank - len(slot.layout.shape) :]
            if isinstance(operand, torch.Tensor):
                values = operand[tuple(slice(extent) for extent in own)]
                view = View.whole(Constant(tuple(values.shape), slot.layout.dtype, values))
            else:
                view = operand and operand.view(own)  # type: ignore[assignment]
            if view is None:
                return None
            views.append(View(view.hole, view.offset, ((),) * (rank - len(own)) + view.dims))
        hole = Applied((), step.results[0].layout.dtype, step, tuple(views))
        return Applied(tuple(self._trial.applied(hole).shape[2:]), hole.dtype, step, hole.operands)


def _kept(slot: Slot, tensor: torch.Tensor) -> Sketch | torch.Tensor | None:
    if slot.is_data:
        return Sketch.of(tensor)
    return tensor.to("cpu", copy=True) if tensor.numel() <= _MOST_FEATURES else None


def _reduces_features(step: Step, extents: Sequence[int]) -> bool:
    dims, shape = step.named.get("dim"), step.operands[0].layout.shape
    dims = [dims] if isinstance(dims, int) else dims
    return bool(dims and shape) and all(extents[dim] == shape[dim] for dim in dims or ())


def _pieces(offsets: np.ndarray) -> Dim | None:
    """The sizes and steps of nested loops that give these offsets."""
    if len(offsets) <= 1:
        return ()
    step = int(offsets[1])
    run = int(np.r_[offsets == step * np.arange(len(offsets)), False].argmin())
    if step < 0 or len(offsets) % run or (outer := _pieces(offsets[::run])) is None:
        return None
    is_nested = (offsets.reshape(-1, run) == offsets[::run, None] + step * np.arange(run)).all()
    return merged([*outer, (run, step)]) if is_nested else None
