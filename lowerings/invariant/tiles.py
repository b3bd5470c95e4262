"""Tile sizes of the invariant kernels. `python -m tools.bench "invariant/*"` times them."""

from __future__ import annotations

from dataclasses import dataclass

# These fix the order of summation. Changing one changes the bits of every result.
SUM_CHUNK = 8192
WHOLE_SOFTMAX = 32768  # a row up to this long is one chunk, and is read once
SOFTMAX_CHUNK = 4096
LONGEST_SOFTMAX = SOFTMAX_CHUNK * 4096
ATTENTION_SPLIT = 256  # tokens

# The kernels for a symbolic length serve every length up to one of these.
LENGTH_BOUNDS = (256, 2048, SUM_CHUNK, WHOLE_SOFTMAX, 2**18, LONGEST_SOFTMAX, SUM_CHUNK**3)

FEWEST_ELEMENTS, MOST_ELEMENTS = 1024, 32768  # per program
LONGEST_STRIDED_SOFTMAX = 256  # Longer rows are gathered first: their addresses would not fit in registers.
STRIDED_ROWS = 16  # side by side, where a row's own elements are far apart
ELEMENTS_PER_WARP = 2048  # Each doubling of the warps adds a round through shared memory to the sum.
SOFTMAX_CHUNK_WARPS = 8  # A single long row has few chunks to spread over the card.


@dataclass(frozen=True)
class AttentionTile:
    """For operands of `itemsize` bytes and keys up to `widest` wide.

    Prefill and decode must share a tile: on Hopper, one of fewer than 64 rows gives other bits.
    """

    itemsize: int
    widest: int
    tokens: int  # per step
    rows: int
    channels: int  # of the values, per program
    num_warps: int
    num_stages: int


ATTENTION = (
    AttentionTile(2, 128, 64, 64, 128, 4, 2),
    AttentionTile(2, 256, 32, 64, 128, 4, 2),
    AttentionTile(4, 64, 32, 16, 64, 4, 2),
    AttentionTile(4, 256, 16, 16, 128, 8, 2),
)
WIDEST_KEY = 256
MERGE_UNROLL = 8
