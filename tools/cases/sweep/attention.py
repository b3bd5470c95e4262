"""Draws attention: for many queries, for a decode step, and over a latent."""

from __future__ import annotations

from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.cases.sweep.drawn import FLOATS, Drawn

# The order in memory of a tensor that is indexed by batch, head, token and channel.
LAYOUTS = {"bhtc": (0, 1, 2, 3), "bthc": (0, 2, 1, 3), "bhct": (0, 1, 3, 2)}
MOST_SCORES = MOST_CACHED = 2**26


def _laid_out(tensor: Tensor, layout: str) -> Tensor:
    return tensor.permute(LAYOUTS[layout]).contiguous().permute(LAYOUTS[layout])


def _attend(spelling: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cap: float = 0) -> Tensor:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if spelling == "sdpa" and not cap:
        return F.scaled_dot_product_attention(q, k, v, mask)
    scale = q.shape[-1] ** -0.5
    scores = torch.einsum("bhsc,bhtc->bhst", q * scale, k) if spelling == "einsum" else q @ k.mT * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if spelling == "einsum":
        return torch.einsum("bhst,bhtc->bhsc", scores.softmax(-1), v)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def prefill(draw: Random) -> Drawn:
    spelling, dtype = draw.choice(["matmul", "einsum", "sdpa"]), draw.choice(FLOATS)
    layout = draw.choice(["bhtc", "bhtc", "bthc", "bthc", "bhct"])
    masking = draw.choice(["none", "none", "causal", "window", "padding", "bias", "cap"])
    size, queries = (
        draw.choice([32, 40, 64, 64, 80, 96, 128, 128, 256]),
        draw.choice([49, 197, 512, 1000, 2048]),
    )
    keys = draw.choice([queries, queries, 77]) if masking in ("none", "padding") else queries
    heads, group = draw.choice([4, 8, 16]), draw.choice([1, 1, 4])
    batch = max(1, min(draw.choice([1, 4, 32]), MOST_SCORES // (heads * queries * keys)))

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if masking in ("causal", "window", "cap"):
            at = torch.arange(keys, device=q.device)
            mask = (
                (at <= at[:, None]) & (at > at[:, None] - 128) if masking == "window" else at <= at[:, None]
            )
        return _attend(spelling, q, k, v, mask, cap=30.0 * (masking == "cap"))

    def inputs() -> list[Tensor]:
        shapes = [(heads, queries), *[(heads // group, keys)] * 2]
        found = [_laid_out(torch.randn(batch, *shape, size, dtype=dtype), layout) for shape in shapes]
        if masking == "padding":
            found.append(torch.arange(keys) < torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1)))
        return [*found, torch.randn(1, heads, queries, keys, dtype=dtype)] if masking == "bias" else found

    sizes = f"{batch}x{heads}over{heads // group}x{queries}x{keys}x{size}"
    return Drawn(("prefill", spelling, layout, masking, dtype, sizes), attend, inputs, draw.random() < 0.3)


def _stored(codes: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if codes == "int4":
        return torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    if codes == "int8":
        return torch.randint(-127, 128, shape, dtype=torch.int8)
    return torch.randn(shape).to(torch.float8_e4m3fn if codes == "float8" else dtype)


def _decoded(codes: str, stored: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if codes == "plain":
        return stored
    if codes == "int4":
        stored = torch.stack([stored & 15, stored >> 4], -1).flatten(-2).float() - 8
    return (stored.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2).to(dtype)


def decode(draw: Random) -> Drawn:
    spelling, dtype = draw.choice(["matmul", "einsum", "sdpa"]), draw.choice(FLOATS)
    layout = draw.choice(["bhtc", "bhtc", "bthc", "bthc", "bhct"])
    codes, size = (
        draw.choice(["plain", "plain", "int8", "float8", "int4"]),
        draw.choice([64, 96, 128, 128, 256]),
    )
    groups = 1 if codes == "plain" else draw.choice([1, 1, size // 32])
    heads, group, queries = draw.choice([1, 4, 8]), draw.choice([1, 4, 7, 32]), draw.choice([1, 1, 1, 5])
    tokens, is_masked = draw.choice([100, 512, 2000, 8192]), draw.random() < 0.6
    batch = max(1, min(draw.choice([1, 8, 64]), MOST_CACHED // (heads * group * tokens * size)))

    def attend(q: Tensor, used: Tensor, *cache: Tensor) -> Tensor:
        k, v = (_decoded(codes, stored, scales, dtype) for stored, scales in (cache[:2], cache[2:]))
        return _attend(spelling, q, k, v, torch.arange(tokens, device=q.device) < used if is_masked else None)

    def inputs() -> list[Tensor]:
        found = [torch.randn(batch, heads * group, queries, size, dtype=dtype)]
        found.append(torch.randint(tokens * 3 // 4, tokens + 1, (batch, 1, 1, 1)))
        for _ in "kv":
            scales = (torch.rand(batch, heads, tokens, groups) + 0.5) / {"int8": 64, "int4": 4}.get(codes, 1)
            found += [_laid_out(_stored(codes, (batch, heads, tokens, size), dtype), layout), scales]
        return found

    sizes = f"{batch}x{heads * group}over{heads}x{queries}x{tokens}x{size}"
    choices = "decode", spelling, layout, f"{codes}_{groups}", "masked" if is_masked else "full", dtype, sizes
    return Drawn(choices, attend, inputs)


def latent(draw: Random) -> Drawn:
    codes, dtype = draw.choice(["plain", "float8", "int8"]), draw.choice([torch.bfloat16, torch.float16])
    width, rotary = draw.choice([(512, 64), (512, 64), (256, 32), (512, 0)])
    heads, tokens, batch = draw.choice([16, 40, 64, 128]), draw.choice([1000, 4096]), draw.choice([1, 8, 48])

    def attend(q: Tensor, cache: Tensor, scales: Tensor) -> Tensor:
        rows = _decoded(codes, cache, scales, dtype)
        return (q @ rows.mT / 24).softmax(-1) @ rows[..., :width]

    def inputs() -> list[Tensor]:
        q, scales = torch.randn(batch, heads, width + rotary, dtype=dtype), torch.rand(batch, tokens, 1) + 0.5
        cache = _stored(codes, (batch, tokens, width + rotary), dtype)
        return [q, cache, scales / 64 if codes == "int8" else scales]

    return Drawn(("latent", codes, dtype, f"{batch}x{heads}x{tokens}x{width}+{rotary}"), attend, inputs)
