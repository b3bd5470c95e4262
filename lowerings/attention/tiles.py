"""Tile sizes of the attention kernels. `python -m tools.tune "attention/*"` rewrites those in `tiles.json`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.tuning import Tuned

TABLE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class SplitTile:
    """How one program walks its part, for up to `most_rows` queries that share a cache head."""

    most_rows: int | None
    rows: int
    elements: int  # of keys, or of values, per step
    num_warps: int
    num_stages: int
    programs_per_multiprocessor: int  # how many run side by side
    integers: bool = False  # int8 keys are not converted; each query takes four rows of the product instead
    ballast: bool = False  # for one warp: take so many registers that no more than eight programs fit


@dataclass(frozen=True)
class MergeTile:
    elements_per_warp: int  # parts times channels
    most_warps: int


# Keys and values that go to the tensor cores as they are stored, up to 256 wide.
STORED = tuple(Tuned(TABLE, f"{rows}_rows", SplitTile) for rows in ("four", "eight", "sixteen", "many"))
# The others: wider, or computed element by element.
COMPUTED = (
    SplitTile(16, 16, 16384, 4, 3, 3),
    SplitTile(None, 32, 8192, 4, 2, 2),
)
# For any number of rows, under batch invariance. These fix the order of summation.
INVARIANT_STORED = SplitTile(None, 16, 4096, 1, 3, 8)
INVARIANT_COMPUTED = SplitTile(None, 16, 16384, 4, 3, 3)
INVARIANT_MERGE = MergeTile(512, 4)

ROOMY = 128 * 1024  # bytes of shared memory; with less, tiles of several warps are halved
GATHER_STAGES = 2  # more, because a page's number must arrive before its data is asked for
FEWEST_TOKENS, MOST_TOKENS = 16, 64  # per step

# Parts fill the card once. If that leaves a sequence too few, a long one among short ones would hold up the
# rest, and they fill it several times.
FEWEST_PARTS, WAVES = 4, 4
MOST_PARTS = 512
INVARIANT_PARTS = 64
PARTS_LIMIT = 4096  # a caller's larger `parts` counts as this

MERGE = Tuned(TABLE, "merge", MergeTile)
