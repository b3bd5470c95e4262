"""One run of the function, and of the program that may replace it, on the same random float64 inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from fusion_backend.patterns.recurrence import playing
from fusion_backend.patterns.recurrence.operands import layer_of
from fusion_backend.patterns.recurrence.program import Applied, Argument, Constant, Roles, Runner
from fusion_backend.patterns.recurrence.tape import Layout

Range = tuple[float, float]

# Small and positive, so that logarithms and roots are defined and no state explodes.
_USUAL: Range = (0.01, 0.09)
_OTHERS: list[Range] = [(0.001, 0.005), (-0.005, -0.001), (-6, -5), (5, 6), (0.995, 0.999), (0.2, 0.8)]
# A recurrence is linear in its values. Code that is not, such as `S / (1 + (S / 1000)²)`, shows it only on large ones.
_LARGE: Range = (-3e4, 1e5)


def random_inputs(
    layouts: Sequence[Layout], device: torch.device, ranges: Mapping[int, Range] | None = None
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


def ranges_that_remember(
    roles: Roles, layouts: Sequence[Layout], device: torch.device, length: int
) -> dict[int, Range]:
    """Ranges for the arguments under which the first of `length` tokens still shows in the last one's result."""

    def badness(ranges: dict[int, Range]) -> float:
        trial = Trial(random_inputs(layouts, device, ranges), 1, 1)
        given = {name: trial.view(view) for name, view in roles.views.items()}
        if not all(tensor.isfinite().all() for tensor in given.values()):
            return math.inf
        forgetting = float(given["decay"].abs().max()) * length / 4 if "decay" in given else 0.0
        strength = float(
            given["k"].square().sum(-1).max() * (given["beta"].abs().max() if "beta" in given else 1)
        )
        weakest = min(float(given[name].abs().mean()) for name in ("q", "k", "v", "beta") if name in given)
        excesses = forgetting, strength * roles.delta_rule, 1e-3 / max(weakest, 1e-300)
        return sum(math.log(max(excess, 1.0)) for excess in excesses)

    def arguments_of(names: Iterable[str]) -> set[int]:
        holes = [hole for name in names if name in roles.views for hole in roles.views[name].hole.ancestry]
        return {hole.position for hole in holes if isinstance(hole, Argument)}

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
