"""Attention over a quantised cache as a plain function, for `fusion_backend.ops`."""

from __future__ import annotations

import math

import torch

from fusion_backend import arguments, sharding
from fusion_backend.codegen import shortcut
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.codes import CODES
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.attention import segment
from fusion_backend.lowerings.attention.op import Attention
from fusion_backend.lowerings.attention.segment import CacheProduct, Segment


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    ks: torch.Tensor,
    vs: torch.Tensor,
    used: torch.Tensor,
    parts: int | None = None,
    *,
    scale: float | None = None,
) -> torch.Tensor:
    """`q[B, Hq, D]` attends to the first `used[b]` tokens of a quantised cache.

    `k` and `v` are `[B, capacity, Hkv, D]`, int8 or float8, with float32 scales `ks` and `vs`
    `[B, capacity, Hkv]`. Query head `h` reads cache head `h // (Hq / Hkv)`. `used` stays on the device and is
    clamped to `[0, capacity]`; a length of 0 gives zeros. `scale` defaults to `D ** -0.5`.

    Each sequence is split into `parts`. Given those, its bits depend only on its own data and length.
    """
    return shortcut.call(_attention, q, k, v, ks, vs, used, parts, scale)


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, ks: torch.Tensor, vs: torch.Tensor, used: torch.Tensor,
    parts: int | None, scale: float | None,
) -> torch.Tensor:  # fmt: skip
    _check(q, k, v, ks, vs, used)
    heads, depth = arguments.static(k.shape[2]), arguments.static(k.shape[3])
    group = arguments.static(q.shape[1]) // heads
    scale = depth**-0.5 if scale is None else arguments.number("scale", scale)
    parts = None if parts is None else arguments.count("parts", parts)
    if sharding.is_sharded(q, k, v, ks, vs, used):
        query, cached = ("batch", "head"), ("batch", None, "head")
        cache = {"k": (k, cached), "v": (v, cached), "ks": (ks, cached), "vs": (vs, cached)}
        return sharding.on_shards(  # The cache comes first, since it is the dearest to move.
            lambda k, v, ks, vs, q, used: attention(q, k, v, ks, vs, used, parts, scale=scale),
            {**cache, "q": (q, query), "used": (used, ("batch",))},
            [query],
            evenly=["head"],
        )[0]
    if not arguments.runs_kernels(q):
        return attention_reference(q, k, v, ks, vs, used, scale)
    if arguments.is_exported():
        return torch.ops.fusion2.attention.default(q, k, v, ks, vs, used, parts, scale)
    op = _op(heads, group, depth, q.dtype, k.dtype, used.dtype, scale, parts)
    return op(q, k, v, ks, vs, used)[0].view(q.shape)


def _check(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, ks: torch.Tensor, vs: torch.Tensor, used: torch.Tensor
) -> None:
    arguments.check_tensors(q=q, k=k, v=v, ks=ks, vs=vs, used=used)
    arguments.check_floats(q=q)
    if k.dtype != v.dtype or k.dtype not in CODES or k.dtype == torch.uint8:
        raise RuntimeError(
            f"the KV dtype must be int8 or float8, the same for both; k is {k.dtype}, v {v.dtype}"
        )
    if q.dim() != 3 or k.dim() != 4:
        raise ValueError(
            f"q must be [B, Hq, D] and k [B, capacity, Hkv, D], not {list(q.shape)} and {list(k.shape)}"
        )
    arguments.check_shape("k", k, (q.shape[0], k.shape[1], k.shape[2], q.shape[2]))
    arguments.check_shape("v", v, k.shape)
    for name, scales in (("ks", ks), ("vs", vs)):
        if scales.dtype != torch.float32 or scales.shape != k.shape[:3]:
            raise RuntimeError(
                f"the scales {name} must be float32 {list(k.shape[:3])}, "
                f"not {scales.dtype} {list(scales.shape)}"
            )
    if not 0 < k.shape[2] <= q.shape[1] or q.shape[1] % k.shape[2]:
        raise ValueError(f"q's {q.shape[1]} heads must be a multiple of the cache's {k.shape[2]}")
    if not 2 <= q.shape[2] <= segment.WIDEST:
        raise ValueError(f"the head size must be from 2 to {segment.WIDEST}, not {q.shape[2]}")
    if used.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"used must be int32 or int64, not {used.dtype}")
    arguments.check_shape("used", used, q.shape[:1])


def attention_reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, ks: torch.Tensor, vs: torch.Tensor, used: torch.Tensor,
    scale: float,
) -> torch.Tensor:  # fmt: skip
    """The same in plain PyTorch, in float32 or wider."""
    wide = torch.promote_types(q.dtype, torch.float32)
    live = (torch.arange(k.shape[1], device=q.device) < used[:, None])[:, :, None, None]
    keys, values = (
        torch.where(live, codes.to(wide), 0) * torch.where(live, scales[..., None], 0)
        for codes, scales in ((k, ks), (v, vs))
    )
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bgrd,btgd->btgr", q.to(wide).unflatten(1, (k.shape[2], -1)), keys) * scale
        weights = scores.masked_fill(~live & (used > 0)[:, None, None, None], -math.inf).softmax(1)
        return torch.einsum("btgr,btgd->bgrd", weights, values).flatten(1, 2).to(q.dtype)


@arguments.op_factory
def _op(
    heads: int, group: int, size: int, dtype: torch.dtype, codes: torch.dtype, lengths: torch.dtype,
    scale: float, parts: int | None,
) -> Attention:  # fmt: skip
    batch, token = Axis("batch", ix.size_symbol("sequences")), Axis("token", ix.size_symbol("capacity"))
    head, member = (Axis(name, n) if n > 1 else ix.ZERO for name, n in (("head", heads), ("member", group)))
    depth, channel = Axis("depth", size), Axis("channel", size)
    query = Buffer("query", (batch.size, heads * group, size), dtype)
    k, v = (Buffer(name, (batch.size, token.size, heads, size), codes) for name in ("keys", "values"))
    ks, vs = (Buffer(name, k.shape[:3], torch.float32) for name in ("key_scales", "value_scales"))
    used = Buffer("used", (batch.size,), lengths)

    score = segment.product_at(0) * scale * segment.key_factor(ks[batch, token, head], token)
    cache = Segment(
        name="",
        token=token,
        keys=(
            CacheProduct(
                query[batch, head * group + member, depth], k[batch, token, head, depth], depth, dtype
            ),
        ),
        score=tm.where(tm.apply("lt", tm.index(token), used[batch]), score, -math.inf),
        factors=(segment.ONE,),
        values=CacheProduct(vs[batch, token, head], v[batch, token, head, channel], channel, dtype),
    )
    total = segment.sum_of("", 0)
    return Attention(
        (query, k, v, ks, vs, used),
        axes=tuple(axis for axis in (batch, head, member, channel) if axis != 0),
        caches=tuple(axis for axis in (batch, head) if axis != 0),
        channels=(channel,),
        segments=(cache,),
        result=tm.cast(segment.accumulator_of("") / tm.where(tm.apply("eq", total, 0.0), 1.0, total), dtype),
        always_splits=True,
        parts=parts,
    )
