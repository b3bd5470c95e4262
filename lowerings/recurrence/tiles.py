"""The length of a chunk, the precision of the products, and the kernels' tiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fusion_backend.codegen import variants
from fusion_backend.codegen.block import SMALLEST_BLOCK
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.tile import block_for
from fusion_backend.codegen.tuning import Tuned
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr
from fusion_backend.lowerings.recurrence.layer import BATCH, LENGTH, Layer

FEW_TOKENS = 4  # are taken one by one, in float32
# The gradient of a head's decays is nearly one number for each chunk, a sum that may cancel. Among fewer chunks than
# this, the rounding of a few such sums would decide the error in norm.
ENOUGH_CHUNKS = 16

_STEP_ELEMENTS_PER_WARP = 2048  # of the state, in the token-by-token kernel
_SCHEDULERS = 4  # of warps, in a multiprocessor
_WARPGROUP_ROWS = 64  # of one product on Hopper's tensor cores
_CHUNK_BYTES = 16384  # of a chunk's keys, so that a few chunks fit in shared memory
_CROWDED_ELEMENTS = 2048  # of a chunk's keys, past which four warps spill
_ROOMY_BYTES = 160 * 1024  # of shared memory, in which a scan can load two chunks ahead


@dataclass(frozen=True)
class RecurrenceTile:
    keys: int  # channels of the keys that are worked on at once. Only the gradients' kernels take fewer than all.
    values: int  # the same for the values
    num_warps: int
    num_stages: int
    descriptors: bool = False


class Steps(NamedTuple):
    tiling: RecurrenceTile
    is_long: bool  # It then takes each token's factors from an earlier kernel, and is laid out for latency.


LEVELS = RecurrenceTile(keys=1, values=1, num_warps=8, num_stages=1)
# The gradients' kernels must take at least 64 keys: Triton 3.6 miscompiles their narrower products.
HOPPER = {
    name: Tuned(Path(__file__).with_suffix(".json"), name, RecurrenceTile)
    for name in ("head_chunks", "channel_chunks", "scan", "head_gradients", "channel_gradients")
}


def precision(layer: Layer) -> str:
    """Of the products' operands. float16 has too little range for a state, so it takes TF32, which holds it exactly."""
    dtypes = {layer.inputs[name].dtype for name in ("q", "k", "v")}
    return "float32" if torch.float32 in dtypes else "tf32" if torch.float16 in dtypes else "bfloat16"


def operand_dtype(layer: Layer) -> torch.dtype:
    return torch.bfloat16 if precision(layer) == "bfloat16" else torch.float32


def gradient_precisions(layer: Layer, batch: Expr, enough_chunks: int) -> Iterator[tuple[Layer, Expr]]:
    """Layers whose `precision` the backward pass takes, each with the condition under which it does."""
    if precision(layer) == "bfloat16" and layer.heads < enough_chunks:
        chunks = batch * layer.heads * ix.greatest(1, ix.floordiv(LENGTH, _WARPGROUP_ROWS))
        wide = dataclasses.replace(layer, dtypes=(("q", torch.float32), *layer.dtypes[1:]))
        yield wide, variants.at_most(chunks, enough_chunks - 1)
    yield layer, variants.ALWAYS


def padded(size: int) -> int:
    """The block that holds all of a key or a value."""
    return max(block_for(size), SMALLEST_BLOCK)


def chunk_length(layer: Layer, device: Device) -> int:
    if precision(layer) == "float32":
        return SMALLEST_BLOCK
    most = _CHUNK_BYTES // (padded(layer.key_size) * operand_dtype(layer).itemsize)
    return min(_WARPGROUP_ROWS if _takes_warpgroups(layer, device) else 32, most)


def tiling(kernel: str, layer: Layer, device: Device) -> RecurrenceTile:
    """The tile of a kernel that `HOPPER` names."""
    is_scan = kernel == "scan"  # Its products' rows are channels of the values. The others' are tokens.
    keys, values = padded(layer.key_size), padded(layer.value_size)
    if _takes_warpgroups(layer, device) and (is_scan or chunk_length(layer, device) == _WARPGROUP_ROWS):
        tile = HOPPER[kernel].on(device)
    elif is_scan:
        values = 16 if precision(layer) == "float32" else 32
        tile = RecurrenceTile(
            0, values, num_warps=4, num_stages=3 if device.shared_memory > _ROOMY_BYTES else 1
        )
    else:
        is_crowded = kernel == "channel_chunks" and chunk_length(layer, device) * keys > _CROWDED_ELEMENTS
        tile = RecurrenceTile(32, 32, num_warps=8 if is_crowded else 4, num_stages=1)
    return dataclasses.replace(
        tile,
        keys=min(tile.keys, keys) if kernel.endswith("gradients") else keys,
        values=min(tile.values, values),
    )


def step_tilings(layer: Layer, device: Device, may_be_long: bool) -> Iterator[tuple[Steps, Expr]]:
    """The token-by-token kernel's forms, each with the condition under which it is best. All give the same bits."""

    def of(columns: int, num_stages: int) -> RecurrenceTile:
        keys = padded(layer.key_size)
        return RecurrenceTile(keys, columns, max(keys * columns // _STEP_ELEMENTS_PER_WARP, 1), num_stages)

    if may_be_long:  # A narrow tile repeats more work on the keys, but takes less time over a token.
        programs = BATCH * layer.heads * ix.ceildiv(layer.value_size, 16)
        leaves_idle = variants.at_most(programs, _SCHEDULERS * device.multiprocessors)
        yield (
            Steps(of(8, 6), is_long=True),
            variants.all_of(leaves_idle, variants.at_least(LENGTH, FEW_TOKENS + 1)),
        )
    yield Steps(of(16, 4), is_long=False), variants.ALWAYS


def _takes_warpgroups(layer: Layer, device: Device) -> bool:
    narrowest = min(padded(layer.key_size), padded(layer.value_size))
    return device.capability == 90 and precision(layer) == "bfloat16" and narrowest >= _WARPGROUP_ROWS
