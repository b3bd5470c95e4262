"""Estimates, in microseconds, of a `Products` op and of the same code under Inductor.

Only the comparison matters, so the rates are those of one GPU, an H100. Ours err on the slow side.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.products import kernels, walking
from fusion_backend.codegen.products.loop import adds_steps
from fusion_backend.codegen.products.op import Products
from fusion_backend.codegen.products.product import is_stored
from fusion_backend.codegen.products.schedule import Sizes, schedules
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term

LAUNCH = 2.0
BYTES = 3.0e6  # per microsecond, as are the operations below
CUBLAS = {"half": 7.5e8, "tf32": 3.5e8, "float": 5.0e7}
OURS = {"half": 7.0e8, "tf32": 1.0e8, "float": 4.0e7}
UNALIGNED = 5  # times slower, if an operand cannot be loaded 16 bytes at a time
DECODED_CODES = 1.3e6  # elements of a quantised weight
DECODING_STEP = 0.45  # microseconds for a step of a small tile's loop

_ARITHMETIC = 1.5e7  # of the code in a hole, which the tensor cores wait for
_GATHER = 16  # the operations that reading a sum out of its order costs as much as
_PROGRAM_BYTES = 6.0e4  # that one multiprocessor loads
_STEP_BY_STEP, _BESIDE_VECTORS = 1.4, 2.4  # times slower than a loop that leaves its dots in flight
_SLACK = 1.1  # times slower than all these rates
_RATES = OURS | {"float": 5.0e7}  # for several sums, or a walk
_CACHED = 2**25  # bytes of sums that the next kernel finds in L2


@dataclass(frozen=True)
class Estimate:
    op: Products
    sizes: Mapping[Expr, int]  # a likely value for each symbol
    is_aligned: bool  # whether all operands can be loaded 16 bytes at a time
    trains: bool

    def ours(self, device: Device) -> float:
        sums, stores = self.op.sums, self.op.stores
        sizes = Sizes(*(ix.numel([self._size(size)]) for size in dataclasses.astuple(sums.sizes)))
        if walks := walking.walks(sums, stores):
            tiling, splits = walking.tiling_for(sums, device), 1
        else:
            tables = kernels.tables_for_sums(sums, stores, device, self.is_aligned)
            [schedule] = schedules(sizes, tables, device, invariant=False)
            tiling, splits = schedule.tiling, int(schedule.splits or 1)
        waves = math.ceil(int(sizes.tiles(tiling.rows, tiling.columns)) * splits / device.multiprocessors)
        depth, tile = int(sizes.depth) / splits, tiling.rows * tiling.columns
        flops = 2 * waves * device.multiprocessors * tile * depth * len(sums.products)
        step_bytes = tiling.rows * self._itemsize(sums.lefts)
        if not walks:  # A walking program loads its right operand only once.
            step_bytes += tiling.columns * self._itemsize(sums.rights)
        loop = max(
            flops / _RATES[self._kind(sums.operand_dtype)],
            waves * step_bytes * depth / _PROGRAM_BYTES,
            self._bytes([*sums.lefts, *sums.rights]) / BYTES,
        )
        if sums.vectors or tm.sums(*sums.lefts, *sums.rights):
            loop *= _BESIDE_VECTORS
        elif adds_steps(sums) and sums.operand_dtype.itemsize == 2 and not walks:
            loop *= _STEP_BY_STEP
        if sums.first.decodes:
            codes = waves * device.multiprocessors * tiling.rows * depth * len(sums.lefts)
            loop = max(loop, codes / DECODED_CODES, depth / tiling.depth * DECODING_STEP)
        hole = self._operations() / _ARITHMETIC + self._bytes(self._elements) / BYTES
        forward = LAUNCH * (2 if splits > 1 else 1) + loop * (1 if self.is_aligned else UNALIGNED) + hole
        # The backward pass computes the sums again, and writes them in float32.
        again = len(sums.products) * LAUNCH + loop + 2 * self._bytes(sums.totals) / BYTES
        return _SLACK * (forward + self.trains * again)

    def under_inductor(self) -> float:
        """cuBLAS for each product, one kernel for the vectors, one for the hole, and one more for each cast."""
        sums, time, dtype = self.op.sums, 0.0, self.op.sums.first.dtype
        itemsize = dtype.itemsize
        for product in sums.products:
            flops = 2 * self._count(product.total) * self._size(sums.sizes.depth)
            moved = sum(map(self._count, [*product.factors, product.total])) * itemsize
            time += LAUNCH + max(moved / BYTES, flops / CUBLAS[self._kind(dtype)])
        for operand in (*sums.lefts, *sums.rights):
            is_cast = is_stored(operand) and operand.dtype != dtype
            if is_cast or tm.sums(operand) or (sums.first.decodes and operand in sums.lefts):
                time += LAUNCH + (self._bytes([operand]) + self._count(operand) * itemsize) / BYTES
        for vector in sums.vectors:
            time += LAUNCH + 2 * self._bytes(vector.factors) / BYTES
        # Inductor folds pointwise code into the next kernel, and a norm into the product's operand.
        if sums.small is not None or len(sums.products) > 1 or len(sums.vectors) > 1:
            stored = sum(self._count(product.total) for product in sums.products) * itemsize
            time += LAUNCH + (stored * (stored > _CACHED) + self._bytes(self._elements)) / BYTES
        return time

    def copy(self, operand: Term) -> float:
        return LAUNCH + 2 * self._bytes([operand]) / BYTES

    @property
    def _elements(self) -> list[Term]:
        return [element for element, _ in self.op.results]

    def _operations(self) -> int:
        totals = {total.tensor for total in self.op.sums.totals}
        terms = list(tm.walk(value for _, value in self.op.results))
        gathered = (t for t in terms if t.tensor in totals and not all(index.is_Atom for index in t.indices))
        steps = (term for term in terms if term.args and term.op not in ("cast", "detach"))
        return sum(map(self._count, steps)) + _GATHER * sum(map(self._count, gathered))

    def _kind(self, dtype: torch.dtype) -> str:
        return "half" if dtype.itemsize < 4 else "tf32" if self.op.sums.first.tf32 else "float"

    def _size(self, size: Expr) -> int:
        return int(compute(size, self.sizes.__getitem__))

    def _count(self, term: Term) -> int:
        return self._size(ix.numel(axis.size for axis in term.free))

    def _bytes(self, terms: Sequence[Term]) -> int:
        """A norm reads its rows a second time, from L2."""
        reads = [read for read in tm.reads(*terms) if not any(map(ix.is_fresh, read.free)) or read in terms]
        return sum(
            min(self._count(r), self._size(ix.numel(r.tensor.shape))) * r.dtype.itemsize for r in reads
        )

    def _itemsize(self, operands: Iterable[Term]) -> float:
        """The bytes that one element of each of `operands` takes, together."""
        return sum(self._bytes([operand]) / self._count(operand) for operand in operands)
