"""Which dimension of each argument is the length, and which the batch."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Shapes = Sequence[tuple[int, ...]]
Lead = tuple[int, int]  # the dimension that most arguments have it in, and its size
Choice = tuple[int | None, ...]  # for each argument, a dimension or none

_USUAL_PLACES = (1, 2, 0, 3, 4)  # of the length
_LARGEST_OTHER = 256  # A larger size is very likely the length.


@dataclass(frozen=True)
class Dimensions:
    time: Choice
    batch: Choice

    def resized(self, shapes: Shapes, batch: int, length: int) -> list[tuple[int, ...]]:
        return [
            tuple(
                length if dim == time else batch if dim == sample else size for dim, size in enumerate(shape)
            )
            for shape, time, sample in zip(shapes, self.time, self.batch, strict=True)
        ]

    @property
    def has_batch(self) -> bool:
        return any(dim is not None for dim in self.batch)

    def without_batch(self) -> Dimensions:
        return Dimensions(self.time, (None,) * len(self.time))


def size_at(shapes: Sequence[Sequence[int]], choice: Choice) -> int:
    """The size of the chosen dimensions, or 1 if there are none."""
    return next((shape[dim] for shape, dim in zip(shapes, choice, strict=True) if dim is not None), 1)


def guesses(shapes: Shapes) -> Iterator[tuple[Lead, Dimensions]]:
    """The likeliest first. Sizes may be equal by chance, so a guess is right only if the function then runs."""
    counts = collections.Counter(
        lead for shape in shapes if len(shape) > 1 for lead in enumerate(shape[: len(_USUAL_PLACES)])
    )

    def unlikeliness(lead: Lead) -> tuple[int, ...]:
        return -lead[1] * (lead[1] > _LARGEST_OTHER), _USUAL_PLACES.index(lead[0]), -counts[lead]

    leads, seen = sorted(counts, key=unlikeliness), set()
    for lead, changes in [*itertools.product(leads, (0, 1)), *itertools.product(leads, (2,))]:
        for in_time in range(changes, -1, -1):
            for time in _choices(shapes, lead, in_time, (None,) * len(shapes)):
                for batch in _batches(shapes, time, changes - in_time):
                    if (guess := Dimensions(time, batch)) not in seen:
                        seen.add(guess)
                        yield lead, guess


def _batches(shapes: Shapes, time: Choice, changes: int) -> Iterator[Choice]:
    """The batch is the outermost dimension besides the length. One of size 1 is a constant under Dynamo."""
    shape, taken = max(
        ((s, dim) for s, dim in zip(shapes, time, strict=True) if dim is not None),
        key=lambda pair: len(pair[0]),
    )
    dim = int(taken == 0)
    if len(shape) > 2 and shape[dim] > 1:
        yield from _choices(shapes, (dim, shape[dim]), changes, time)
    elif not changes:
        yield (None,) * len(shapes)
    if changes == 1:
        yield (None,) * len(shapes)


def _choices(shapes: Shapes, lead: Lead, changes: int, taken: Choice) -> Iterator[Choice]:
    """Each argument has the `lead` dimension if its size fits, but for `changes` of them."""
    place, size = lead
    options = [
        [dim for dim, n in enumerate(shape) if n == size and dim != other]
        for shape, other in zip(shapes, taken, strict=True)
    ]
    strict = tuple(place if place in dims else None for dims in options)
    loose = tuple(place if place in dims else next(iter(dims), None) for dims in options)
    # One number for each head, say, is no batch, even where there are as many heads as samples.
    wide = tuple(dim if len(shape) > 1 else None for dim, shape in zip(strict, shapes, strict=True))
    for usual in dict.fromkeys((wide, strict, loose)):
        # A state is the likeliest exception, and usually comes last.
        for changed in itertools.combinations(range(len(shapes))[::-1], changes):
            others = [[dim for dim in (None, *options[at]) if dim != usual[at]] for at in changed]
            for dims in itertools.product(*others):
                choice = tuple(
                    dict(zip(changed, dims, strict=True)).get(at, dim) for at, dim in enumerate(usual)
                )
                if any(dim is not None and len(shape) > 1 for dim, shape in zip(choice, shapes, strict=True)):
                    yield choice
