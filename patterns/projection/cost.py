"""When a projection is faster than cuBLAS and Inductor's kernels. The rates are an H100's, in microseconds."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import torch

from fusion_backend._torch import eager, symints
from fusion_backend.codegen.device import Device, describe
from fusion_backend.codegen.products.cost import BYTES, LAUNCH
from fusion_backend.ir import codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.projection import tiles
from fusion_backend.lowerings.projection.group import Branch, SharedInput
from fusion_backend.lowerings.projection.launches import in_launches
from fusion_backend.matching.size_hints import example_size, points

if TYPE_CHECKING:
    from fusion_backend.patterns.projection.linears import Linear

_CUBLAS_CALL = 4.0  # beside the time of its weight's bytes
_OVERLAPPED_LAUNCH = 1.5
_WITH_A_DOT = 1.08  # times slower than memory
_WARPGROUP_BYTES, _WARP_BYTES = 9.0e4, 6.0e4  # that one multiprocessor takes in, with and without `wgmma`
_WARPGROUP_ROWS = 64
_VECTOR_BYTES = 16


def may_gain(product: Linear) -> bool:
    """Whether a group could gain with `product` in it. A quantised weight gets no estimate after this one."""
    graph, tokens = product.value.graph, points(product.value.graph, [product.token])
    if not graph.options.interpret:
        reads = codes.stored(product.weight) or [product.weight]
        if not _lies_along_the_sum(max(reads, key=lambda read: read.tensor.count), product):
            return False
        if product.dtype == torch.float32 and tokens > 1 and product.column.size > tiles.MOST_TOKENS:
            return False  # Only an adapter is worth cutting into pieces for the tensor cores.
        if product.is_quantised and (tokens > 1 or product.k.size % tiles.SHORTEST_STEP):
            return False  # `einsum` splits the sum, and so has more programs to decode with.
    return not product.is_quantised or _is_at_most(product, tiles.MOST_TOKENS)


def fits(branch: Branch) -> bool:
    """Whether one program can hold a run of `branch`."""
    is_narrow = all(own.width <= tiles.WIDEST_RUN for own in branch.products)
    return is_narrow and tiles.hole_size(branch) <= tiles.LARGEST_HOLE


def most_tokens(group: SharedInput, first: Linear, launches: int) -> int:
    """Up to how many tokens `group` is faster, or 0 if it is not at those of this call. It guards a symbolic count.

    `launches` is how many kernels Inductor needs beside the products.
    """
    graph, device = first.value.graph, describe(first.value.fake.device)
    tokens = points(graph, [first.token])
    counts = [tokens] if ix.is_static(first.token.size) else [*tiles.TOKENS[1:]]
    if not (graph.options.interpret or any(own.is_quantised for own in group.products)):
        slower = (at for at, n in enumerate(counts) if _ours(group, n, device) >= _theirs(group, launches))
        counts = counts[: next(slower, None)]
    return counts[-1] if counts and tokens <= counts[-1] and _is_at_most(first, counts[-1]) else 0


def _is_at_most(product: Linear, tokens: int) -> bool:
    count = compute(product.token.size, functools.partial(example_size, product.value.graph))
    return symints.is_at_most(count, tokens)


def _lies_along_the_sum(read: Term, product: Linear) -> bool:
    """Whether each row of a weight is contiguous and aligned, so that a program can stream a few."""
    fake = read.tensor.fake
    strides = [eager.typical(stride) * fake.itemsize for stride in fake.stride()]
    pairs = list(zip(read.indices, strides, strict=True))
    is_contiguous = any(product.k in ix.axes_of(index) and stride == fake.itemsize for index, stride in pairs)
    steps = [stride for index, stride in pairs if product.column in ix.axes_of(index)]
    start = eager.typical(fake.storage_offset()) * fake.itemsize
    return is_contiguous and not any(n % _VECTOR_BYTES for n in (start, *steps))


def _weight_bytes(group: SharedInput) -> dict[object, int]:
    tensors = {read.tensor for own in group.products for read in tm.reads(own.weight)}
    return {own: int(ix.numel(filter(ix.is_static, own.shape))) * own.dtype.itemsize for own in tensors}


def _ours(group: SharedInput, tokens: int, device: Device) -> float:
    parts = in_launches(group, tokens)
    [products] = [part for part in parts if part.products]
    tile, weights = tiles.choose(products, tokens, device), sum(_weight_bytes(group).values())
    if tile.tokens == 1:
        return weights / BYTES + _OVERLAPPED_LAUNCH * len(parts)
    programs = tiles.programs(products, tile)
    waves = math.ceil(programs * math.ceil(tokens / tile.tokens) / device.multiprocessors)
    each = weights / programs + tile.tokens * int(group.k.size) * products.operand.dtype.itemsize
    loop = waves * each / (_WARPGROUP_BYTES if tile.rows >= _WARPGROUP_ROWS else _WARP_BYTES)
    return max(_WITH_A_DOT * weights / BYTES, loop) + _OVERLAPPED_LAUNCH * len(parts)


def _theirs(group: SharedInput, launches: int) -> float:
    weights = _weight_bytes(group)
    return sum(weights.values()) / BYTES + _CUBLAS_CALL * len(weights) + LAUNCH * launches
