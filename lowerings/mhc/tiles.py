"""Tile sizes of the mHC kernels, for four bfloat16 streams.

Chosen on an H100 and an H200. To judge a change: `python -m tools.bench "mhc_*" --profile`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ProductTile:
    """How the product and the sum of squares are tiled, for token counts up to `most_tokens`."""

    most_tokens: int | None
    tokens: int
    depth: int  # elements of a token's residual per dot
    num_warps: int
    num_stages: int
    programs_per_multiprocessor: int  # the sum is split until there are this many
    most_splits: int = 64
    presplit: bool = False  # whether a launch of its own cuts the weight into bfloat16 pieces
    post_columns: int = 0  # of each stream, that a post step writes before the product reads them
    post_elements: int = 1024  # of each stream, that it has in registers

    @property
    def stride(self) -> int:
        """How far a program's outer loop advances."""
        return self.post_columns or self.depth


@dataclass(frozen=True)
class RowTile:
    """For kernels in which a program has some of one token's columns."""

    elements: int  # of the residual, per step
    num_warps: int


@dataclass(frozen=True)
class GradientTile:
    tokens: int
    columns: int
    num_warps: int
    num_stages: int
    most_splits: int  # of the tokens


PRODUCT = (
    ProductTile(16, 16, 128, 4, 3, 1),
    ProductTile(512, 64, 64, 4, 5, 2),
    ProductTile(2048, 128, 128, 8, 3, 1, presplit=True),
    ProductTile(None, 128, 128, 8, 3, 2, presplit=True),
)
POST_PRODUCT = (
    ProductTile(16, 16, 64, 4, 5, 1),
    ProductTile(256, 64, 64, 4, 5, 2, post_elements=4096),
    ProductTile(None, 64, 64, 4, 3, 3, presplit=True, post_columns=128, post_elements=2048),
)
INVARIANT_PRODUCT = ProductTile(None, 64, 64, 4, 4, 0, most_splits=16)  # for every token count
GATE_TOKENS = 8  # per program of four warps
MIX = RowTile(8192, 4)
POST = RowTile(4096, 4)
ROW_GRADIENT = RowTile(2048, 2)
GRADIENT = GradientTile(64, 64, 4, 3, 8)
