"""One run of the function, and of the program that may replace it, on the same random float64 inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fusion_backend.patterns.recurrence import playing
from fusion_backend.patterns.recurrence.operands import layer_of
from fusion_backend.patterns.recurrence.program import Applied, ArgumentNode, Constant, Roles, Runner
from fusion_backend.patterns.recurrence.tape import TensorLayout

Range = tuple[float, float]

# Small and positive, so that logarithms and roots are defined and no state explodes.
_USUAL: Range = (0.01, 0.09)
_OTHERS: list[Range] = [(0.001, 0.005), (-0.005, -0.001), (-6, -5), (5, 6), (0.995, 0.999), (0.2, 0.8)]
# A recurrence is linear in its values. Code that is not, such as `S / (1 + (S / 1000)²)`, shows it only on large ones.
_LARGE: Range = (-3e4, 1e5)
_MAGNITUDES = (3.0, 40.0, 3000.0)
_MOST_DECAY, _MOST_GROWTH = 150, 1e5  # of the state over a whole trial; the first is a logarithm


def random_inputs(
    layouts: Sequence[TensorLayout], device: torch.device, ranges: Mapping[int, Range] | None = None
) -> list[torch.Tensor]:
    """The same in every process. `ranges` is by an argument's position."""
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.empty(layout.shape, dtype=torch.float64, device=device).uniform_(
            *(ranges or {}).get(at, _USUAL), generator=generator
        )
        for at, layout in enumerate(layouts)
    ]


class Trial(Runner):
    """Computes holes as `playing` does the function's own steps, and the recurrence by its definition."""

    def __init__(self, inputs: Sequence[torch.Tensor], batch: int, length: int) -> None:
        super().__init__(inputs, batch, length)
        self._device = inputs[0].device

    def constant(self, hole: Constant) -> Any:
        return hole.values.to(self._device)[None, None]

    def applied(self, hole: Applied) -> Any:
        return playing.apply(hole.step, [*map(self.view, hole.operands)], self._device, dim_shift=2)

    def logarithm(self, factor: Applied) -> Any:
        return self.hole(factor).log()

    def recurrence(self, roles: Roles, tensors: dict[str, Any]) -> Sequence[Any]:
        return layer_of(tensors, torch.float64, delta_rule=roles.delta_rule, scale=roles.scale).reference(
            tensors
        )


def wide_ranges(
    roles: Roles, layouts: Sequence[TensorLayout], device: torch.device, length: int
) -> Iterator[dict[int, Range]]:
    """Ranges of each magnitude in turn, for as many arguments as leave `length` tokens well conditioned.

    A cap or a soft threshold is smooth, but on the usual inputs it may do less than rounding does.
    """

    def is_tame(ranges: dict[int, Range]) -> bool:
        given = _roles(roles, layouts, device, ranges)
        growth = _strength(given) if roles.delta_rule else 0.0
        return (
            all(tensor.isfinite().all() for tensor in given.values())
            and _steepness(given) * length <= _MOST_DECAY
            and growth <= _MOST_GROWTH ** (1 / length)
        )

    for size in _MAGNITUDES:
        ranges: dict[int, Range] = {}
        for at in (at for at, layout in enumerate(layouts) if layout.dtype.is_floating_point):
            options = (ranges | {at: own} for own in ((-size, size), (0, size)))
            ranges = next(filter(is_tame, options), ranges)
        if ranges:
            yield ranges


def ranges_that_remember(
    roles: Roles, layouts: Sequence[TensorLayout], device: torch.device, length: int
) -> dict[int, Range]:
    """Ranges for the arguments under which the first of `length` tokens still shows in the last one's result."""

    def badness(ranges: dict[int, Range]) -> float:
        given = _roles(roles, layouts, device, ranges)
        if not all(tensor.isfinite().all() for tensor in given.values()):
            return math.inf
        weakest = min(float(given[name].abs().mean()) for name in ("q", "k", "v", "beta") if name in given)
        excesses = (
            _steepness(given) * length / 4,
            _strength(given) * roles.delta_rule,
            1e-3 / max(weakest, 1e-300),
        )
        return sum(math.log(max(excess, 1.0)) for excess in excesses)

    def arguments_of(names: Iterable[str]) -> set[int]:
        holes = [hole for name in names if name in roles.views for hole in roles.views[name].hole.ancestry]
        return {hole.position for hole in holes if isinstance(hole, ArgumentNode)}

    ranges: dict[int, Range] = {}
    least = badness(ranges)
    while least > 0:
        options = [ranges | {at: other} for at in sorted(arguments_of(roles.views)) for other in _OTHERS]
        found, best = min(((badness(option), option) for option in options), key=lambda pair: pair[0])
        if not found < least - 0.1:
            break
        least, ranges = found, best
    linear = arguments_of(["v", "state"]) - arguments_of(["k", "decay", "beta"])
    large = ranges | dict.fromkeys(linear, _LARGE)
    return large if badness(large) <= least else ranges


def _roles(
    roles: Roles, layouts: Sequence[TensorLayout], device: torch.device, ranges: Mapping[int, Range]
) -> dict[str, torch.Tensor]:
    trial = Trial(random_inputs(layouts, device, ranges), 1, 1)
    return {name: trial.view(view) for name, view in roles.views.items()}


def _steepness(given: Mapping[str, torch.Tensor]) -> float:
    return float(given["decay"].abs().max()) if "decay" in given else 0.0


def _strength(given: Mapping[str, torch.Tensor]) -> float:
    """How much of the state along its key a token erases under the delta rule, at most."""
    return float(given["k"].square().sum(-1).max() * (given["beta"].abs().max() if "beta" in given else 1))
