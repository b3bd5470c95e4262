"""Tile sizes of the attention kernels. `python -m tools.tune "attention/*"` rewrites those in `tiles.json`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.tuning import Table, Tuned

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
    merge_waits: bool = True  # the merge is launched at once and waits on the GPU, rather than after the loop
    keys_first: bool = False  # the keys are the left operand of their product
    in_place: bool = False  # the tensor cores add to the accumulator, which saves a second one's registers
    shares_scores: bool = False  # two groups of warps compute half of a tile's scores each
    next_waits: bool = False  # the kernel after the merge also starts at once, to load its weights


@dataclass(frozen=True)
class MergeTile:
    elements_per_warp: int  # parts times channels
    most_warps: int


# Codes that go to the tensor cores as they are stored, up to 256 wide.
STORED = tuple(Tuned(TABLE, f"{rows}_rows", SplitTile) for rows in ("four", "eight", "sixteen", "many"))
# Several codes to a word. More rows than these take go to `STORED`.
PACKED = Table(TABLE, "packed", SplitTile)
HALVES = Table(TABLE, "halves", SplitTile)  # 16-bit keys and values
# The same over a short cache on Hopper, where a program's latency counts: if each tile can have a multiprocessor
# nearly to itself, and else for narrow heads.
SHORT_FEW, SHORT_NARROW = (Tuned(TABLE, f"short/{name}", SplitTile) for name in ("few", "narrow"))
SHORT_TOKENS, FEW_TILES_PER_MULTIPROCESSOR = 2048, 2
NARROW_HEAD = 128  # bytes
MOST_NARROW_CACHES = 256  # sequences times cache heads. The tile is tuned up to this many.
COMPUTED = Table(TABLE, "computed", SplitTile)  # the others: wider, or computed element by element
WIDE = Table(TABLE, "wide", SplitTile)  # of those, codes wider than 256 on Hopper, for many rows
# The same where one decoded block of 16 bits is both keys and values, which leaves shared memory for 64 queries.
LATENT = Table(TABLE, "latent", SplitTile)
# For any number of rows, under batch invariance. These fix the order of summation.
INVARIANT_STORED = SplitTile(None, 16, 4096, 1, 3, 8)
INVARIANT_COMPUTED = SplitTile(None, 16, 16384, 4, 3, 3)
INVARIANT_MERGE = MergeTile(512, 4)

ROOMY = 128 * 1024  # bytes of shared memory; with less, tiles of several warps are halved
GATHER_STAGES = 2  # more, because a page's number must arrive before its data is asked for
FEWEST_TOKENS, MOST_TOKENS = 16, 64  # per step

# Parts fill the GPU once. If that leaves a sequence too few, a long one among short ones would hold up the
# rest, and they fill it several times.
FEWEST_PARTS, WAVES = 3, 4
MOST_PARTS = 512
INVARIANT_PARTS = 64
PARTS_LIMIT = 4096  # a caller's larger `parts` counts as this

MERGE = Tuned(TABLE, "merge", MergeTile)

# The split kernel takes up to this many rows, and more where they do not fill the GPU and the cache is long.
FEW_ROWS, FEW_QUANTISED_ROWS = 16, 256
ROWS_TO_FILL, FEW_TOKENS = 4096, 1024


@dataclass(frozen=True)
class WalkTile:
    """A tile of the tiled kernels, for operands of `itemsize` bytes and heads up to `widest` wide."""

    itemsize: int
    widest: int
    held: int  # queries or keys that a program holds
    step: int  # keys or queries at each step of its loop
    num_warps: int
    num_stages: int
    channels: int = 512  # of the values, that one program sums


FORWARD = Table(TABLE, "forward", WalkTile)
QUERY_GRADIENTS = Table(TABLE, "query_gradients", WalkTile)
KEY_GRADIENTS = Table(TABLE, "key_gradients", WalkTile)
# Where the keys' tile has 0 channels, the values' gradients get a kernel of their own.
VALUE_GRADIENTS = Table(TABLE, "value_gradients", WalkTile)
BLOCKS_TO_FILL = 256  # With fewer blocks of keys in all, several programs share each.
FEWEST_ROWS_PER_PART = 2048

# These fix the order of summation under batch invariance. Prefill and decode must share a tile: on Hopper, one
# of fewer than 64 rows gives other bits.
INVARIANT = (
    WalkTile(2, 128, 64, 64, 4, 2, channels=128),
    WalkTile(2, 576, 64, 32, 4, 2, channels=128),
    WalkTile(4, 64, 16, 32, 4, 2, channels=64),
    WalkTile(4, 576, 16, 16, 8, 2, channels=128),
)
INVARIANT_SPLIT = 256  # tokens
INVARIANT_TILED_MERGE = WalkTile(4, 576, 1, 16, 1, 1)
MERGE_UNROLL = 8

SUMMARY_ELEMENTS = 2048  # per step
SUMMARY_ROWS, SUMMARY_KEYS = 4, 32  # per program


def choose(table: Sequence[WalkTile], itemsize: int, width: int) -> WalkTile:
    own = [tile for tile in table if tile.itemsize == itemsize]
    return next((tile for tile in own if width <= tile.widest), own[-1])


def fitted(
    tile: WalkTile, held_width: int, walked_width: int, itemsize: int, mask_bytes: int, device: Device
) -> WalkTile:
    """`tile`, or a smaller one whose operands of these widths fit in shared memory beside its masks."""

    def size(tile: WalkTile) -> int:
        elements = tile.held * (held_width + tile.step) + tile.step * walked_width * tile.num_stages
        # The first stage's masks take the room of the 16-bit weights. A float32 is cut into three bfloat16.
        masks = tile.held * tile.step * (mask_bytes * (tile.num_stages - 1) - 2)
        return elements * (itemsize if itemsize == 2 else 6) + max(masks, 0)

    if itemsize == 4 and device.capability >= 100:
        # From 64 rows on, Blackwell keeps the pieces and their products in its tensor memory, which is too small.
        tile = dataclasses.replace(tile, held=min(tile.held, 32))
    for field, least in (("num_stages", 1), ("step", 16), ("held", 16)):
        while size(tile) > device.shared_memory and (now := getattr(tile, field)) > least:
            tile = dataclasses.replace(tile, **{field: now - 1 if field == "num_stages" else now // 2})
    return tile
