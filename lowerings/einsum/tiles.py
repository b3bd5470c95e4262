"""Tile sizes of the contraction kernels. The first row of a table whose conditions hold is used.

`python -m tools.tune_einsum` times every row on the benchmark's shapes.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int  # a power of two, or the sum of two: widths in between leave no wave half empty
    depth: int  # summed elements per step
    num_warps: int
    num_stages: int
    least_rows: int = 0
    least_columns: int = 0
    least_depth: int = 0  # per program
    least_fill: int = 0  # the percentage of multiprocessors that is busy, averaged over the waves
    resident: int = 1  # programs per multiprocessor that a split aims for


@dataclass(frozen=True)
class Tables:
    whole: tuple[Tiling, ...]  # a program takes the whole sum
    split: tuple[Tiling, ...]


# 16-bit operands, summed in the tensor cores' own accumulator.
HALF = Tables(
    whole=(
        Tiling(128, 256, 64, 8, 4, least_rows=65, least_columns=256, least_depth=1024, least_fill=85),
        Tiling(128, 192, 64, 8, 5, least_rows=65, least_columns=512, least_depth=1024, least_fill=85),
        Tiling(128, 160, 64, 8, 5, least_rows=65, least_columns=512, least_depth=1024, least_fill=85),
        Tiling(128, 128, 64, 8, 5, least_rows=65, least_depth=1024, least_fill=51),
        Tiling(128, 128, 64, 8, 3, least_rows=65, least_fill=51),
        Tiling(64, 128, 128, 4, 4, least_rows=33, least_fill=51),
        Tiling(64, 64, 128, 4, 6, least_rows=33, least_fill=51),
        Tiling(32, 128, 128, 4, 4, least_fill=51),
        Tiling(64, 32, 128, 4, 6, least_rows=33, least_fill=51),
        Tiling(32, 32, 512, 4, 3, least_depth=512, least_fill=51),
        Tiling(16, 16, 512, 2, 5, least_depth=512),
        Tiling(32, 32, 64, 4, 3),
    ),
    split=(
        Tiling(128, 256, 64, 8, 4, least_rows=65, least_columns=256, least_depth=4096, least_fill=80),
        Tiling(128, 128, 128, 8, 3, least_rows=65, least_depth=4096),
        Tiling(64, 128, 128, 4, 4),
    ),
)
# 16-bit operands with a float32 result. A second accumulator takes the registers of the wider tiles.
WIDENED = Tables(*(tuple(row for row in rows if row.columns <= 128) for rows in (HALF.whole, HALF.split)))
FLOAT = Tables(
    whole=(
        Tiling(128, 128, 32, 8, 3, least_rows=65, least_fill=51),
        Tiling(64, 64, 32, 4, 3, least_rows=33, least_fill=51),
        Tiling(16, 32, 32, 2, 4),
    ),
    split=(
        Tiling(64, 64, 32, 4, 3, least_rows=33, resident=2),
        Tiling(16, 32, 32, 2, 4, resident=4),
    ),
)

BAND = 8  # this many rows of tiles run together, so that they share columns in L2

SHORTEST_SPLIT_SUM = 2048
SUM_PER_SPLIT_TILE = 512  # a sum is split if it is this long for every 128 × 128 elements of the output
SHORTEST_RUN = 256  # summed elements per split
INVARIANT_RUN = 16384  # the same under batch invariance, whatever the output's size

MERGE_ELEMENTS = 4096  # partial sums that a merging program loads at once
MERGE_SPLITS = 64
