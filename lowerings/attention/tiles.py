"""Tile sizes of the attention kernels. `python -m tools.bench "attention/*"` times them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SplitTile:
    """How one program walks its part, for up to `most_rows` queries that share a cache head."""

    most_rows: int | None
    rows: int
    elements: int  # of keys, or of values, per step
    num_warps: int
    num_stages: int
    programs_per_multiprocessor: int  # how many run side by side


# Keys and values that go to the tensor cores as they are stored, up to 256 wide.
STORED = (
    SplitTile(8, 8, 4096, 1, 3, 8),
    SplitTile(32, 16, 4096, 1, 3, 8),
    SplitTile(None, 64, 8192, 4, 3, 2),
)
# The others: wider, or computed element by element.
COMPUTED = (
    SplitTile(16, 16, 16384, 4, 3, 3),
    SplitTile(None, 32, 8192, 4, 2, 2),
)
ROOMY = 128 * 1024  # bytes of shared memory; with less, tiles of several warps are halved
GATHER_STAGES = 2  # more, because a page's number must arrive before its data is asked for
FEWEST_TOKENS, MOST_TOKENS = 16, 64  # per step

# Parts fill the card once. If that leaves a sequence too few, a long one among short ones would hold up the
# rest, and they fill it several times.
FEWEST_PARTS, WAVES = 4, 4
MOST_PARTS = 512
INVARIANT_PARTS = 64
PARTS_LIMIT = 4096  # a caller's larger `parts` counts as this

MERGE_ELEMENTS_PER_WARP = 2048
