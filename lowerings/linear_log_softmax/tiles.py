"""Sizes of the head's tiles and slabs."""

from __future__ import annotations

from pathlib import Path

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tuning import Tuned

MOST_KEPT_BYTES = 8 * 2**30  # of logits. Training holds larger ones a block or a slab at a time.
SLAB = 8192  # words whose logits, or their gradients, are in memory at once
BLOCK = 4096  # tokens whose logits a loss holds at once. Each block reads and writes the weight's float32 gradient.
FEW_TOKENS = 256  # whose logits are too small to cut into slabs

MOST_WORDS = 2**20
MOST_LABELS = 8  # for each token

CHUNK = 8192  # stored logits of one token that a program summarises
FEWEST_ELEMENTS = 1024  # per program, where rows are short
ELEMENTS_PER_WARP = 2048
MERGED_ELEMENTS = 8192  # summaries that a merging program loads at once

BAND = 16  # this many rows of tiles run together, so that they share the weight in L2
HOPPER = Tuned(Path(__file__).with_suffix(".json"), "product", Tiling)
_OTHERS = Tiling(128, 128, 32, num_warps=8, num_stages=3)
_SMALL = Tiling(64, 64, 32, num_warps=4, num_stages=3)  # float32's products of pieces fit any GPU in this


def product(device: Device, itemsize: int) -> Tiling:
    """The tile of the kernel that multiplies and summarises."""
    if device.capability != 90 and itemsize == 4:
        return _SMALL
    return HOPPER.on(device) if device.capability == 90 and itemsize == 2 else _OTHERS
