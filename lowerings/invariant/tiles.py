"""Tile sizes of the invariant kernels. `python -m tools.tune "invariant/*"` rewrites those in `tiles.json`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.tuning import Tuned

TABLE = Path(__file__).with_suffix(".json")

# These fix the order of summation. Changing one changes the bits of every result.
SUM_CHUNK = 8192
WHOLE_SOFTMAX = 32768  # a row up to this long is one chunk
SOFTMAX_CHUNK = 8192
LONGEST_SOFTMAX = SOFTMAX_CHUNK * 2048

LONGEST_READ_ONCE = 2**18  # The chunks of a longer row might not all run at once, so it is read twice.

# The kernels for a symbolic length serve every length up to one of these.
LENGTH_BOUNDS = (256, 2048, SUM_CHUNK, WHOLE_SOFTMAX, LONGEST_READ_ONCE, LONGEST_SOFTMAX, SUM_CHUNK**3)

MOST_ELEMENTS = 32768  # per program: half of a multiprocessor's registers
# Except on aligned float32. With more, unaligned rows spill, and 16-bit ones pass whole vectors between warps.
MOST_WARPS = 16
LONGEST_STRIDED_SOFTMAX = 256  # Longer rows are gathered first: their addresses would not fit in registers.
POLLS = 64  # how often a chunk looks for the others' summaries before it computes them itself
CLEARED_PER_PROGRAM = 1024
CACHE_LINE = 128  # bytes


@dataclass(frozen=True)
class RowShape:
    """How rows are dealt to programs and warps. None of this changes a bit."""

    fewest_elements: int  # per program
    elements_per_warp: int  # Each doubling of the warps adds a round through shared memory to the sum.
    strided_bytes: int  # of rows side by side, where a row's own elements are far apart
    prefetch_bytes: int = 0  # how far ahead a program asks the L2 cache for its successors' input


SUM = Tuned(TABLE, "sum", RowShape)
SOFTMAX = Tuned(TABLE, "softmax", RowShape)
SOFTMAX_WIDEST = Tuned(TABLE, "softmax_widest", RowShape)  # One row has a multiprocessor to itself.
SOFTMAX_CHUNKS = Tuned(TABLE, "softmax_chunks", RowShape)
