"""Tile sizes of the experts' kernels. `python -m tools.tune "experts/*"` writes the rows in `tiles.json`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.tuning import Tuned
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr
from fusion_backend.lowerings.experts.layer import Routes

TABLE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class WeightTile:
    """A program multiplies some pairs of one expert with `width` columns of its weights."""

    width: int
    depth: int
    num_warps: int
    num_stages: int
    across: bool = False  # whether the pairs are the dot's right operand, which may be narrow
    descriptors: bool = False  # whether TMA moves the blocks that are not gathered
    resident: int = 0  # programs per multiprocessor of a persistent grid; 0 for a program per tile
    widest_hole: int = 0  # the most features that the hole takes at a time, to save registers; 0 for all
    short_height: int = 0  # of a second main loop, for tiles with so few pairs, unless the grid is persistent


@dataclass(frozen=True)
class ExpertGradientTile:
    """A block of one expert's weight gradient. Each step adds `depth` of its pairs."""

    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int
    descriptors: bool = False


@dataclass(frozen=True)
class Regime:
    """A range of token counts, whose tiles hold `height` pairs. The first regime that reaches a count takes it."""

    name: str
    height: int
    sorts: bool = True
    most_tokens: int | None = None
    most_per_expert: int | None = None  # pairs, on average

    def token_limit(self, choices: int, experts: int) -> int | None:
        if self.most_tokens is not None:
            return min(self.most_tokens, MOST_UNSORTED // choices)
        return None if self.most_per_expert is None else self.most_per_expert * experts // choices


REGIMES_ENTRY = "experts"  # the entry by which a tuple of regimes overrides those below
MOST_UNSORTED = 512  # pairs. Each program looks at all of them.
_HALF = (
    Regime("one", 16, sorts=False, most_tokens=1),
    Regime("few", 16, sorts=False, most_tokens=16),
    Regime("several", 32, sorts=False, most_tokens=32),
    # Tiles of 32 would do for even routing, but an expert that takes most tokens would be read twice as often.
    Regime("some", 64, most_per_expert=48),
    Regime("many", 128),
)
# Beside more than 16 pairs, decoded weights are slower than two turns of 16.
_DECODED = (_HALF[0], dataclasses.replace(_HALF[1], most_tokens=32), *_HALF[3:])
_FLOAT = (Regime("few", 16, sorts=False, most_tokens=16), Regime("many", 64))

SORTED_BLOCK = 128  # pairs that a program of the sort ranks at a time
SORTING_PROGRAMS = 128
ADDED_ELEMENTS = 1024  # of a program that adds up each token's pairs
SUMMED_BLOCK = 64, 64  # pairs and columns of a program that adds up each expert's pairs


def regimes(
    device: Device, routes: Routes, itemsize: int, trains: bool, decodes: bool = False
) -> Iterator[tuple[Regime, Expr]]:
    """The regimes that some token count is in, each with 1 for those counts and else 0. Training always sorts."""
    tokens, choices = routes.token.size, int(routes.choice.size)
    covered, remaining = 0, ix.numel([])
    for regime in device.tile(REGIMES_ENTRY, _FLOAT if itemsize == 4 else _DECODED if decodes else _HALF):
        most = regime.token_limit(choices, int(routes.expert.size))
        if (trains and not regime.sorts) or (most is not None and most <= covered):
            continue
        beyond = ix.ZERO if most is None else ix.exceeds(tokens, most)
        if remaining != beyond:
            yield regime, remaining - beyond
        covered, remaining = most or 0, beyond


def weight_row(kernel: str, regime: str, itemsize: int, decodes: bool) -> Tuned[WeightTile]:
    if itemsize == 4:
        return Tuned(TABLE, f"float32/{regime}", WeightTile)
    if decodes:
        return Tuned(TABLE, f"decoded/{regime}/{'up' if kernel == 'up' else 'down'}", WeightTile)
    return Tuned(TABLE, f"{regime}/{kernel}", WeightTile)


def for_weights(device: Device, kernel: str, regime: str, itemsize: int, decodes: bool) -> WeightTile:
    tile = weight_row(kernel, regime, itemsize, decodes).on(device)
    tile = dataclasses.replace(tile, across=tile.across or decodes)  # Only a left operand stays in registers.
    return tile if device.capability == 90 else dataclasses.replace(tile, descriptors=False, resident=0)


def gradient_row(itemsize: int) -> Tuned[ExpertGradientTile]:
    return Tuned(TABLE, "float32/weight_grad" if itemsize == 4 else "weight_grad", ExpertGradientTile)


def for_gradients(device: Device, itemsize: int) -> ExpertGradientTile:
    tile = gradient_row(itemsize).on(device)
    return tile if device.capability == 90 else dataclasses.replace(tile, descriptors=False)
