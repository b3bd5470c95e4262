"""Batch-invariant SDPA as a plain function, for the calls that the pattern cannot see, as in `MultiheadAttention`."""

from __future__ import annotations

import functools
import math

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

from fusion_backend import arguments
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.attention.op import Attention
from fusion_backend.lowerings.attention.segment import (
    ONE,
    CacheProduct,
    Segment,
    accumulator_of,
    element,
    product_at,
    sum_of,
)


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float
) -> torch.Tensor:
    """SDPA of four-dimensional tensors. `k` and `v` may have fewer heads than `q`; only `mask` broadcasts."""
    heads = arguments.static(k.shape[1])
    group, depth, channels = map(arguments.static, (q.shape[1] // heads, q.shape[3], v.shape[3]))
    tensors = [q.unflatten(1, (heads, group)), k, v]
    varies = None
    if mask is not None:
        varies = tuple(not guard_or_false(size == 1) for size in mask.shape)
        tensors.append(mask.unflatten(1, (heads, group) if varies[1] else (1, 1)))
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    queries = int(q.shape[2]) if has_static_value(q.shape[2]) and q.shape[2] <= 64 else None
    sizes = heads, group, queries, depth, channels
    op = _op(q.dtype, sizes, None if mask is None else mask.dtype, varies, causal, scale, trains)
    memory = dict(zip(op.tensors, tensors, strict=True))
    summaries = [summary.on(memory)[0] for summary in op.summaries.values()]
    checks = [check.tensor(on_tensors(op.tensors, tensors)) for check in op.score_checks.values()]
    out = op(*tensors, *summaries, *checks)[0]
    return out.view(q.shape[0], q.shape[2], q.shape[1], channels).transpose(1, 2)


@functools.lru_cache(maxsize=1024)
def _op(
    dtype: torch.dtype, sizes: tuple[int, int, int | None, int, int], mask_dtype: torch.dtype | None,
    varies: tuple[bool, ...], causal: bool, scale: float, trains: bool,
) -> Attention:  # fmt: skip
    batch, token = Axis("batch", ix.size_symbol("samples")), Axis("token", ix.size_symbol("tokens"))
    names = ("head", "member", "query_position", "depth", "channels")
    head, member, position, depth, channel = (
        Axis(name, size or ix.size_symbol("queries")) for name, size in zip(names, sizes, strict=True)
    )
    reads = [
        element("query", (batch, head, member, position, depth), dtype),
        element("keys", (batch, head, token, depth), dtype),
        element("values", (batch, head, token, channel), dtype),
    ]
    score = product_at(0) * scale
    if causal:
        score = tm.where(tm.apply("le", tm.index(token), tm.index(position)), score, -math.inf)
    if mask_dtype is not None:
        own = zip((batch, head, member, position, token), (*varies[:2], *varies[1:]), strict=True)
        reads.append(
            mask := element("masks", [axis if has else Axis("one", 1) for axis, has in own], mask_dtype)
        )
        score = tm.where(mask, score, -math.inf) if mask_dtype == torch.bool else score + mask
    single = {axis: ix.ZERO for axis in frozenset().union(*(read.free for read in reads)) if axis.size == 1}
    cache = Segment(
        "",
        token,
        (CacheProduct(reads[0], reads[1], depth, dtype),),
        score,
        (ONE,),
        CacheProduct(ONE, reads[2], channel, dtype),
    ).map(lambda term: tm.substitute(term, single))
    total = sum_of("", 0)
    return Attention(
        tuple(read.tensor for read in reads),
        axes=tuple(axis for axis in (batch, position, head, member, channel) if axis not in single),
        caches=tuple(axis for axis in (batch, head) if axis not in single),
        channels=(channel,) * (channel not in single),
        segments=(cache,),
        result=tm.cast(accumulator_of("") / tm.where(tm.apply("eq", total, 0.0), 1.0, total), dtype),
        trains=trains,
        batch_invariant=True,
    )
