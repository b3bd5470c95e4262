"""Tile sizes of the mHC kernels."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ProductTile:
    """How the product and the sum of squares are tiled, for token counts up to `most_tokens`."""

    most_tokens: int | None
    tokens: int
    depth: int  # elements of a token's residual per step
    num_warps: int
    num_stages: int
    programs_per_multiprocessor: int  # the sum is split until there are this many
    most_splits: int = 64


@dataclass(frozen=True)
class FinishTile:
    gate_tokens: int  # tokens per program, with four streams
    mix_elements: int  # elements of the residual per program
    num_warps: int


PRODUCT = (
    ProductTile(16, 16, 128, 4, 3, 1),
    ProductTile(512, 64, 64, 4, 5, 2),
    ProductTile(None, 128, 128, 4, 3, 2),
)
FINISH = FinishTile(8, 8192, 4)
