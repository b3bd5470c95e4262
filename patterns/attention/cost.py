"""Estimates, in microseconds, of attention in our kernels and under Inductor, which writes the scores out.

Only the comparison matters, so the rates are those of one kind of GPU, Hopper. Our kernels lose where a few
programs each walk a long way, and where wide or float32 heads leave the tensor cores waiting.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.products.product import allows_tf32
from fusion_backend.codegen.tile import block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.attention import operands, tiles
from fusion_backend.lowerings.attention.masking import Masks
from fusion_backend.lowerings.attention.op import Attention
from fusion_backend.lowerings.attention.parts import filling
from fusion_backend.lowerings.attention.segment import Segment

LAUNCH = 2.2
BYTES = 3.8e6  # per microsecond, as are the operations below
CUBLAS = {"half": 6e8, "tf32": 2.5e8, "float": 4.5e7}
# On one multiprocessor, by the bytes of an operand: for heads up to 64 wide, up to 128, and wider.
FORWARD = {2: (3.2e6, 3.2e6, 3.2e6), 4: (3.3e5, 1.8e5, 5e4)}
BACKWARD = {2: (3.2e6, 3.2e6, 3.2e6), 4: (2.7e5, 4.5e4, 4e4)}
SHORTEST_STEP = 0.45  # microseconds
SHORTEST_FLOAT32_PRODUCT = 0.85  # microseconds for each product of a step 64 wide, with its operands' cutting
SMALL_LAUNCH = 1.3  # of one of Inductor's kernels over the rows
SETUP_STEPS = 1.5  # A program's first loads and its stores take as long as this many steps.
DENSE_BIAS = 2.5  # times slower
LIVE_UNDER_STORED_MASK = 0.25  # the share of scores; such a mask is usually causal, and often a window
# Microseconds for 64 queries and 64 tokens of a latent 576 wide: in 16 bits, and in codes.
LATENT_STEP = {False: 4.3, True: 5.2}
LATENT_SETUP = 9.0
LATENT_WIDTHS = 576 + 512  # of its key and its value


@dataclass(frozen=True)
class SizedAttention:
    """An attention, with a number for each of its symbolic sizes."""

    op: Attention
    size: Callable[[Expr], int]
    copies: int = 1  # of each cache head, in the user's code

    def count(self, axes: Sequence[Axis]) -> int:
        return math.prod(self.size(axis.size) for axis in axes)

    @property
    def caches(self) -> int:
        return self.count(self.op.caches)

    @property
    def rows(self) -> int:
        return self.count(self.op.rows.axes)

    @property
    def tokens(self) -> int:
        return sum(self.size(segment.token.size) for segment in self.op.segments)

    @property
    def widths(self) -> tuple[int, int]:
        """Of a key and of a value."""
        depth = max(sum(int(keys.axis.size) for keys in segment.keys) for segment in self.op.segments)
        return depth, self.count(self.op.channels)


def inductor(work: SizedAttention) -> float:
    """Two products with a softmax between them, after a kernel that decodes the cache."""
    segment, scores = work.op.segments[0], work.caches * work.rows * work.tokens
    total, itemsize = 3 * LAUNCH, segment.values.dtype.itemsize
    for width, product in zip(work.widths, (segment.keys[0], segment.values), strict=True):
        kind = "half" if product.dtype.itemsize == 2 else "tf32" if allows_tf32() else "float"
        cached = work.caches * work.copies * work.tokens * width * product.dtype.itemsize
        moved = cached + (work.caches * work.rows * width + scores) * product.dtype.itemsize
        total += max(2 * scores * width / CUBLAS[kind], moved / BYTES)
        total += (LAUNCH + cached / BYTES) * (work.copies > 1)
    total += 2.5 * scores * itemsize / BYTES
    if work.tokens % 8:  # cuBLAS's fast kernels need rows of whole 16 bytes, so the scores are padded.
        total += 2 * LAUNCH + 2 * scores * itemsize / BYTES
    if work.op.is_quantised:
        total += LAUNCH + work.caches * work.tokens * max(work.widths) * (1 + itemsize) / BYTES
    return total * (3 if work.op.trains else 1)


def generated(work: SizedAttention, device: Device) -> float:
    """0 for a decode step over heads of a usual width, which always gains."""
    if work.size(work.op.is_tiled) or work.op.trains:
        return _tiled(work, device)
    return _split(work, device) if max(work.widths) > operands.NARROW else 0


def _split(work: SizedAttention, device: Device) -> float:
    blocks = work.caches * math.ceil(work.rows / 64)
    tiles_each = math.ceil(_live_share(work) * work.tokens / 64) or 1
    parts = min(int(filling(device.multiprocessors, blocks)), tiles_each)
    steps = math.ceil(blocks * parts / device.multiprocessors) * math.ceil(tiles_each / parts)
    partial_results = 8 * work.caches * work.rows * parts * work.widths[1] / BYTES
    step = LATENT_STEP[work.op.is_quantised] * sum(work.widths) / LATENT_WIDTHS
    return LATENT_SETUP + steps * step + partial_results


def _tiled(work: SizedAttention, device: Device) -> float:
    op, widest = work.op, max(work.widths)
    itemsize = max(dtype.itemsize for segment in op.segments for dtype in operands.tiled_dtypes(segment))
    live, longest = _live_share(work), _longest_share(work)
    slowdown = DENSE_BIAS if any(_has_dense_bias(op, segment) for segment in op.segments) else 1

    def kernel(table: tiles.Table[tiles.WalkTile], products: float, by_keys: bool = False) -> float:
        tile, rates = tiles.choose(table.on(device), itemsize, widest), FORWARD if products == 2 else BACKWARD
        held, walked = (work.tokens, work.rows) if by_keys else (work.rows, work.tokens)
        flops = products * tile.held * tile.step * sum(max(width, 128 // itemsize) for width in work.widths)
        step = flops / rates[itemsize][(widest > 64) + (widest > 128)] * slowdown
        programs = work.caches * math.ceil(held / tile.held)
        in_all = programs * (live * walked / tile.step + SETUP_STEPS) * step / device.multiprocessors
        walked = min(walked, tiles.FEWEST_ROWS_PER_PART) if by_keys else walked
        cutting = SHORTEST_FLOAT32_PRODUCT * products * min(block_for(widest), 64) / 64
        shortest = max(SHORTEST_STEP, cutting * (itemsize == 4))
        in_a_row = (math.ceil(longest * walked / tile.step) + SETUP_STEPS) * max(step, shortest * slowdown)
        return LAUNCH + max(in_all, in_a_row)

    total = kernel(tiles.FORWARD, 2) + _around_the_kernels(op)
    if op.trains:  # Wide values get a kernel of their own, which computes the scores once more.
        total += kernel(tiles.QUERY_GRADIENTS, 3) + kernel(tiles.KEY_GRADIENTS, 4 + (widest > 128), True)
    return total


def _around_the_kernels(op: Attention) -> float:
    """A stored mask's summaries, a bound on the scores under a finite mask, and the gradients of each row's sums."""
    forward = LAUNCH * bool(op.summaries) + 4 * SMALL_LAUNCH * bool(op.score_checks)
    backward = 3 * SMALL_LAUNCH + (LAUNCH + 3 * SMALL_LAUNCH) * bool(op.summaries)
    return forward + backward * op.trains


def _has_dense_bias(op: Attention, segment: Segment) -> bool:
    """Whether each score has a stored number of its own. A mask is the same for all heads."""
    axes = {*op.caches[-1:], *op.rows.axes, segment.token}
    return any(read.dtype.is_floating_point and read.free >= axes for read in tm.reads(segment.score))


def _live_share(work: SizedAttention) -> float:
    """The share of the scores that the masks leave."""
    return min(_longest_share(work), *(_live_by_row(work.op, segment) for segment in work.op.segments))


def _live_by_row(op: Attention, segment: Segment) -> float:
    conditions = [c for c in Masks.of(segment).conditions if c.free.intersection(op.rows.axes)]
    if not conditions or _has_dense_bias(op, segment):
        return 1
    return LIVE_UNDER_STORED_MASK if tm.reads(*conditions) else 0.5


def _longest_share(work: SizedAttention) -> float:
    """The largest share of the keys that one block of queries needs."""
    spans = (min(work.size(s.token.size), (_window(s) or math.inf) + 128) for s in work.op.segments)
    return sum(spans) / max(work.tokens, 1)


def _window(segment: Segment) -> int | None:
    """How many keys lie between a lower and an upper limit, if that is the same for each query."""
    limits = filter(None, (masks.limit(own, segment.token) for own in Masks.of(segment).conditions))
    ends = {limit.upper: limit.at for limit in limits}
    if len(ends) < 2:
        return None
    length = pieces.decided(ends[True] - ends[False])
    return int(length.detail) if length.op in ("const", "index") and ix.is_static(length.detail) else None
