"""Estimates, in microseconds, of a product in our kernels and in cuBLAS; and measurements of both."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend._torch import eager
from fusion_backend.codegen import decoding
from fusion_backend.codegen.device import Device, describe
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.codegen.products.cost import (
    BYTES,
    CUBLAS,
    DECODED_CODES,
    DECODING_STEP,
    LAUNCH,
    OURS,
    UNALIGNED,
)  # fmt: skip
from fusion_backend.codegen.products.kernels import tables_for, weight_bytes_per_load
from fusion_backend.codegen.products.product import ALIGNMENT
from fusion_backend.codegen.products.schedule import Sizes, schedules
from fusion_backend.codegen.products.tiles import NARROWEST_PIPELINED_LOAD, WHOLE_TABLE, Tables, Tiling
from fusion_backend.ir import index as ix
from fusion_backend.patterns.einsum.pairs import OpWithInputs, Pair

REDUCTION = 1.5e7  # operations per microsecond of Inductor's multiply-and-sum
FULL_RATE_REUSE = 80  # operations per element loaded into a tile, at which the tensor cores never wait
SHORT_SUM = 256  # below this, a tile spends as long on its store as on its sum
MEASURED_TILES = 4
# How many times slower we are than the generator's rates.
SLACK, SHORT_SUM_SLACK, CONVERTING = 1.2, 1.7, 2
EXPOSED_TILE = 2.3  # a tile's first loads and its store, where no persistent loop hides them
STREAMING_SLACK = 0.97
NARROW_HEAD = 128
WRITTEN_CODES = 0.85e6  # elements of a quantised weight that Inductor writes out in a microsecond
CUBLAS_DEPTH = 1000  # of a sum, however few its rows
FLOAT32_DECODING = 8  # times slower, since each element is then cut into pieces
CACHED_OUTPUT = 2**26  # bytes, about what L2 holds. Beyond that, cuBLAS writes faster


@dataclass(frozen=True)
class SizedPair:
    """A pair's product at the sizes that it had when it was traced."""

    pair: Pair
    result_dtype: torch.dtype
    trained: bool
    spelt_out: bool  # as a multiplication and a sum

    @property
    def sizes(self) -> Sizes:
        product = self.pair.product
        groups = (product.batch, product.rows, product.columns, product.summed)
        return Sizes(*(ix.numel([self.pair.count(*group)]) for group in groups))

    @property
    def flops(self) -> int:
        return 2 * self.pair.count(*self.pair.product.axes, *self.pair.product.summed)

    @property
    def memory_time(self) -> float:
        read = sum(self.pair.count(*o.term.free) * o.term.dtype.itemsize for o, _ in self.pair.sides)
        return (read + self.pair.count(*self.pair.product.axes) * self.result_dtype.itemsize) / BYTES

    @property
    def gradients(self) -> int:
        return self.trained * sum(o.value is None or o.value.fake.requires_grad for o, _ in self.pair.sides)

    @property
    def is_vectorised(self) -> bool:
        """Whether both operands can be loaded 16 bytes at a time."""
        for operand, own in self.pair.sides:
            runs = [
                axis for axis in (*own[-1:], *self.pair.product.summed[-1:]) if operand.strides[axis] == 1
            ]
            steps = [step for step in operand.strides.values() if step != 1]
            if not runs or any(n % ALIGNMENT for n in (*steps, self.pair.count(runs[0]))):
                return False
        return True

    @property
    def are_matrices(self) -> bool:
        """Whether rows, columns and the sum each run through memory as one axis, which TMA needs."""
        product, count = self.pair.product, self.pair.count
        places = ([product.axes.index(axis) for axis in own] for own in (product.rows, product.columns))
        return all(max(own) - min(own) < len(own) for own in places if own) and all(
            operand.runs_together(axes, count)
            for operand, own in self.pair.sides
            for axes in (own, product.summed)
        )

    def kind(self, dtype: torch.dtype) -> str:
        return "half" if dtype.itemsize < 4 else "tf32" if self.pair.product.tf32 else "float"


def memory_pass(elements: int, source: torch.dtype, target: torch.dtype) -> float:
    return LAUNCH + elements * (source.itemsize + target.itemsize) / BYTES


def library(work: SizedPair) -> float:
    """The product under Inductor, once its operands are matrices."""
    rate = REDUCTION if work.spelt_out else CUBLAS[work.kind(work.pair.product.dtype)]
    return (LAUNCH + max(work.memory_time, work.flops / rate)) * (1 + work.gradients)


def generated(work: SizedPair, device: Device) -> float:
    product, sizes = work.pair.product, work.sizes
    [schedule] = schedules(sizes, tables_for(product, device, work.is_vectorised), device, product.invariant)
    tiling, splits = schedule.tiling, int(schedule.splits or 1)
    waves = math.ceil(sizes.tiles(tiling.rows, tiling.columns) * splits / device.multiprocessors)
    run = work.pair.count(*product.summed[-1:])
    depth = int(sizes.depth) * math.ceil(run / 32) * 32 / run / splits
    padded = 2 * waves * device.multiprocessors * tiling.rows * tiling.columns * depth
    reuse = min(1.0, tiling.rows * tiling.columns / (tiling.rows + tiling.columns) / FULL_RATE_REUSE)
    rate = OURS[work.kind(product.operand_dtype)] * reuse / (1 if product.is_direct else CONVERTING)
    memory = work.memory_time * _memory_slack(work, tiling)
    penalty = 1 if work.is_vectorised else UNALIGNED
    forward = LAUNCH * (1 if schedule.splits is None else 2) + max(memory, padded / rate) * penalty
    if tiling.persistent and not work.are_matrices:
        forward += waves * EXPOSED_TILE
    backward = max(work.memory_time * SHORT_SUM_SLACK, SLACK * work.flops / OURS[work.kind(product.dtype)])
    return forward + work.gradients * (LAUNCH + backward * penalty)


def _memory_slack(work: SizedPair, tiling: Tiling) -> float:
    if not tiling.descriptors:
        return SHORT_SUM_SLACK if work.sizes.depth < SHORT_SUM else SLACK
    return STREAMING_SLACK if _streams_faster(work, tiling) else SLACK


def _streams_faster(work: SizedPair, tiling: Tiling) -> bool:
    """Whether this is one of the per-head products that our kernels move through memory faster than cuBLAS."""
    sizes, own = work.sizes, work.pair.product.sizes
    if sizes.batch == 1 or not ix.is_static(own.columns, own.depth):  # A symbolic width gets no descriptor.
        return False
    if sizes.columns <= NARROW_HEAD and sizes.depth >= 2 * sizes.columns:
        # In between, cuBLAS has all rows in one tile, and we read the weights once for each of ours.
        return bool(sizes.rows <= tiling.rows or sizes.rows >= 4 * tiling.rows)
    written = sizes.tiles(1, 1) * work.result_dtype.itemsize
    widens = sizes.depth <= NARROW_HEAD and sizes.columns >= 2 * sizes.depth
    filled = (
        ix.is_static(own.rows) and 4 * sizes.rows >= 3 * ix.ceildiv(sizes.rows, tiling.rows) * tiling.rows
    )
    return bool(widens and tiling.persistent and filled and written <= CACHED_OUTPUT)


def decoded_by_inductor(work: SizedPair) -> float:
    """A kernel that writes the decoded weight, and then cuBLAS."""
    elements = work.pair.count(*work.pair.product.left.free)
    return 1.7 * LAUNCH + int(work.sizes.depth) / CUBLAS_DEPTH + elements / WRITTEN_CODES


def decoded_in_registers(work: SizedPair, device: Device) -> float:
    """Small weights wait for each step of one program's loop, and large ones for the arithmetic units."""
    product, sizes = work.pair.product, work.sizes
    width = weight_bytes_per_load(product, lambda value: [*map(eager.typical, value.fake.stride())])
    is_pipelined = width >= NARROWEST_PIPELINED_LOAD
    [schedule] = schedules(sizes, tables_for(product, device, is_pipelined), device, invariant=False)
    tiling, depth = schedule.tiling, int(sizes.depth)
    steps = depth / min(tiling.depth, depth & -depth) / int(schedule.splits or 1)
    waiting = steps * DECODING_STEP * (1 if is_pipelined and tiling.columns <= 64 else 2)
    decoded = int(sizes.tiles(tiling.rows, tiling.columns)) * tiling.rows * depth
    rate = DECODED_CODES * (1 if is_pipelined else 0.8 if width > 1 else 0.5)
    rate /= 1 + decoding.bytes_beside_codes(product.left, product.rows[-1], *product.summed)
    slowdown = FLOAT32_DECODING if product.operand_dtype == torch.float32 else 1
    return LAUNCH * (1 if schedule.splits is None else 1.5) + max(waiting, decoded / rate) * slowdown


def _microseconds(call: Callable[[], object]) -> float:
    import triton.testing

    return 1e3 * triton.testing.do_bench(call, warmup=2, rep=10, return_mode="median")


def measure_library(work: SizedPair, device: torch.device) -> float:
    if work.spelt_out:
        return library(work)
    batch, rows, columns, depth = map(int, dataclasses.astuple(work.sizes))
    a, b = (_random((batch, n, depth), None, work.pair.product.dtype, device) for n in (rows, columns))
    return _microseconds(lambda: torch.bmm(a, b.mT))


def measure_generated(
    work: SizedPair, made: OpWithInputs, device: torch.device
) -> tuple[float, ContractionOp]:
    """The op's time, and the op. With static sizes it has the best of the likeliest tiles."""
    op = made.op
    tensors = [
        _random(*pair, buffer.dtype, device) for pair, buffer in zip(made.geometry, op.inputs, strict=True)
    ]

    choices, gpu = [op], describe(device)
    if all(size.is_Integer for size in dataclasses.astuple(op.product.sizes)):
        tables = tables_for(op.product, gpu)
        alone = [Tables((row,), ()) for row in tables.whole] + [Tables((), (row,)) for row in tables.split]
        overrides = [((WHOLE_TABLE, own),) for own in alone]
        overrides.sort(key=lambda own: generated(work, gpu.overriding(own)))
        choices += [dataclasses.replace(op, overrides=own) for own in overrides[:MEASURED_TILES]]
    times = [_microseconds(functools.partial(choice.run, tensors)) for choice in choices]
    return min(zip(times, choices, strict=True), key=lambda pair: pair[0])


def _random(
    shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """From a generator of its own: compiling must not move the user's random numbers."""
    strides = strides or torch.empty(shape, device="meta").stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.randn(span, dtype=torch.bfloat16, device=device, generator=torch.Generator(device))
    return memory.to(dtype).as_strided(shape, strides)
