"""Tile sizes of the contraction kernels. The first row of a table whose conditions hold is used.

`python -m tools.tune "products/*"` writes the rows in `tiles.json`.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.tuning import Table, Tuned

TABLE = Path(__file__).with_suffix(".json")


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
    resident: int = 1  # programs per multiprocessor that a split or a persistent grid aims for
    most_depth: int = 0  # per program; 0 for any
    most_columns: int = 0  # of the product; 0 for any number
    most_waves: int = 0  # of programs, one to a multiprocessor; 0 for any number
    descriptors: bool = False  # whether TMA moves the blocks whose layout allows it
    only_right: bool = False  # then only the right operand's, because the rows are mostly padding
    persistent: bool = False  # whether a program takes many tiles, if all its blocks have descriptors

    @property
    def panels(self) -> tuple[int, ...]:
        """The powers of two that add up to `columns`."""
        main = 1 << (self.columns.bit_length() - 1)
        return (main, self.columns - main) if self.columns > main else (main,)


@dataclass(frozen=True)
class Tables:
    whole: tuple[Tiling, ...]  # a program takes the whole sum
    split: tuple[Tiling, ...]
    sum_per_split_tile: int = 512  # a sum is split if it is this long for every 128 × 128 of the output


WHOLE_TABLE = "einsum"  # the entry by which `Tables` override all the rows below

# 16-bit operands, summed in the tensor cores' own accumulator. These need no descriptors, and fit any GPU.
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
WIDENED = Tables(
    whole=tuple(row for row in HALF.whole if row.columns <= 128),
    split=tuple(row for row in HALF.split if row.columns <= 128),
)
# A quantised weight, which is the left operand: the columns are the tokens. Decoding keeps the arithmetic units
# busy, so a sum is split as soon as the weight's rows alone would leave multiprocessors idle.
DECODED = Table(TABLE, "decoded/whole", Tiling), Table(TABLE, "decoded/split", Tiling)
# The same where the codes are loaded a few bytes at a time, as from blocks that begin with their scale. Each load
# then takes registers for its address and cannot be pipelined, so the tiles are small and many run side by side.
UNALIGNED = Table(TABLE, "unaligned/whole", Tiling), Table(TABLE, "unaligned/split", Tiling)
NARROWEST_PIPELINED_LOAD = 8  # bytes
SHORTEST_DECODED_STEP = 32
FLOAT = Table(TABLE, "float32/whole", Tiling), Table(TABLE, "float32/split", Tiling)

# In place of `HALF` on Hopper, for operands that are multiplied as they lie in memory. The tuner writes the rows.
HOPPER = {
    name: Tuned(TABLE, name, Tiling)
    for name in (
        "short/128x64",
        # The smallest tile that needs only one wave.
        *("once/64x32", "once/64x64", "once/64x96", "once/64x128", "once/64x192"),
        *("once/128x128", "once/64x256", "once/128x160", "once/64x320"),
        *("once/128x192", "once/64x384", "once/128x256", "once/128x320"),
        # The largest that fills its waves.
        *("short/128x256", "many/128x256", "short/128x128", "many/128x192", "many/128x128"),
        # Few rows, which TMA would have to pad.
        *("few/64x128", "few/64x64", "few/64x32", "few/16x64"),
        *("few/16x32_long", "few/16x32", "few/16x16", "few/32x32"),
        *("split/128x256", "split/64x320", "split/128x192", "split/128x128", "split/64x64", "split/64x128"),
    )
}

# A program walks along the rows, where the results sum a small index away. See `walking.py`.
WALKING = Tuned(TABLE, "walking", Tiling)  # for 16-bit operands on Hopper
_WALKING = {
    2: Tiling(64, 128, 128, 4, 3, resident=8),
    4: Tiling(64, 64, 32, 4, 3, resident=8),
}  # by their bytes
LONGEST_WALKED_SUM = 256
SCANNED = 1024  # elements of a mask that a program looks at in one step

# Above this many rows, by the bytes of an element, a quantised weight is decoded once for cuBLAS. In 16 bits the two
# draw level at about twice as many.
MOST_DECODED_ROWS = {2: 128, 4: 64}

LARGEST_SMALL_INDEX = 256
# The float32 numbers that a hole may hold for each warp, beside the accumulators that it reads.
HOLE_ELEMENTS = 2048

BAND = 8  # this many rows of tiles run together, so that they share columns in L2
HEADS = 16  # this many heads of a per-head product run together
LARGEST_HEAD = 2**18  # elements of one head's weight, up to which L2 holds those of a band

SHORTEST_SPLIT_SUM = 2048
SHORTEST_RUN = 256  # summed elements per split
INVARIANT_RUN = 16384  # the same under batch invariance, whatever the output's size
# Summed elements per step of an invariant float32 result, by the bytes of an operand's element.
INVARIANT_STEP = {2: 64, 4: 32}
INVARIANT_STEP_WITH_SMALL_INDEX = {2: 128, 4: 32}  # One step takes a whole head.

NORM_ELEMENTS = 2048  # that a warp loads in one step of a norm's sum
INVARIANT_NORM_STEP = 64  # summed elements

MERGE_ELEMENTS = 4096  # partial sums that a merging program loads at once
MERGE_SPLITS = 64


def decoded(device: Device, aligned: bool) -> Tables:
    whole, split = DECODED if aligned else UNALIGNED
    return Tables(whole.on(device), split.on(device), sum_per_split_tile=0)


def float32(device: Device) -> Tables:
    whole, split = FLOAT
    # Elsewhere a larger tile's products of pieces overflow the registers, or Blackwell's tensor memory.
    fitting = tuple(row for row in whole.on(device) if device.capability == 90 or row.rows <= 64)
    return Tables(fitting, split.on(device))


def walking(device: Device, itemsize: int) -> Tiling:
    return WALKING.on(device) if device.capability == 90 and itemsize == 2 else _WALKING[itemsize]


def half(device: Device) -> Tables:
    """The tables for 16-bit operands that are multiplied as they lie in memory."""
    if device.capability != 90:
        return HALF
    rows = {name: row.on(device) for name, row in HOPPER.items()}
    whole = tuple(row for name, row in rows.items() if not name.startswith("split/"))
    return Tables(whole, tuple(row for name, row in rows.items() if name.startswith("split/")))
