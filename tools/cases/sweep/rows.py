"""Draws the blocks that work token by token: mHC's two steps, and a language model's head."""

from __future__ import annotations

from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.cases.sweep.drawn import FLOATS, Drawn

MOST_ELEMENTS = 2**26


def _residual(draw: Random) -> tuple[tuple[int, int, int], str, torch.dtype]:
    streams, width = draw.choice([2, 3, 4, 4, 8]), draw.choice([100, 768, 2560, 4096])
    tokens = min(draw.choice([1, 8, 200, 2048, 16384]), MOST_ELEMENTS // (streams * width))
    return (tokens, streams, width), draw.choice(["tokens", "tokens", "streams"]), draw.choice(FLOATS)


def _streams(shape: tuple[int, int, int], outermost: str, dtype: torch.dtype) -> Tensor:
    x = torch.randn(shape, dtype=dtype)
    return x if outermost == "tokens" else x.transpose(0, 1).contiguous().transpose(0, 1)


def pre_step(draw: Random) -> Drawn:
    shape, outermost, dtype = _residual(draw)
    (_, n, width), rounds, norm = shape, draw.choice([1, 3, 10]), draw.choice(["before", "after"])

    def step(x: Tensor, weight: Tensor, base: Tensor) -> tuple[Tensor, ...]:
        flat = x.flatten(1).float()
        if norm == "before":
            logits = F.linear(F.rms_norm(flat, (n * width,), eps=1e-6), weight, base)
        else:
            logits = flat @ weight.T * (flat.square().mean(-1, keepdim=True) + 1e-6).rsqrt() + base
        pre, post, comb = logits.split([n, n, n * n], -1)
        comb = comb.unflatten(-1, (n, n)).exp()
        for _ in range(rounds):
            comb = comb / comb.sum(-1, keepdim=True)
            comb = comb / comb.sum(-2, keepdim=True)
        return 2 * post.sigmoid(), comb, (pre.sigmoid()[..., None] * x).sum(1).to(dtype)

    def inputs() -> list[Tensor]:
        weight = torch.randn(n * (n + 2), n * width) / (n * width) ** 0.5
        return [_streams(shape, outermost, dtype), weight, torch.randn(len(weight))]

    choices = "mhc_pre", f"norm_{norm}", f"{rounds}_rounds", outermost, dtype, "x".join(map(str, shape))
    return Drawn(choices, step, inputs, draw.random() < 0.3)


def post_step(draw: Random) -> Drawn:
    shape, outermost, dtype = _residual(draw)
    (tokens, n, width), spelling = shape, draw.choice(["matmul", "einsum", "sum"])

    def step(x: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        if spelling == "sum":
            return (post[..., None] * y[:, None] + (comb[..., None] * x[:, :, None]).sum(1)).to(dtype)
        comb = comb.to(dtype)
        carried = comb.mT @ x if spelling == "matmul" else torch.einsum("tij,tih->tjh", comb, x)
        return post.to(dtype)[..., None] * y[:, None] + carried

    def inputs() -> list[Tensor]:
        gates = torch.rand(tokens, n), torch.rand(tokens, n, n) / n
        return [_streams(shape, outermost, dtype), torch.randn(tokens, width, dtype=dtype), *gates]

    choices = "mhc_post", spelling, outermost, dtype, "x".join(map(str, shape))
    return Drawn(choices, step, inputs, draw.random() < 0.3)


def head(draw: Random) -> Drawn:
    spelling, dtype = draw.choice(["gather", "logsumexp", "cross_entropy"]), draw.choice(FLOATS[:-1])
    words, depth = draw.choice([32000, 50257, 128256]), draw.choice([512, 768, 2048])
    tokens = draw.choice([2**26, 9 * 2**26]) // words  # Fusing starts at 2²⁹ logits.

    def log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(x, weight).float()
        if spelling == "gather":
            return logits.log_softmax(-1).gather(-1, labels[:, None])
        if spelling == "logsumexp":
            return logits.gather(-1, labels[:, None]) - logits.logsumexp(-1, keepdim=True)
        return F.cross_entropy(logits, labels, reduction="none")

    def inputs() -> list[Tensor]:
        x, weight = torch.randn(tokens, depth, dtype=dtype), torch.randn(words, depth, dtype=dtype)
        return [x, weight / depth**0.5, torch.randint(words, (tokens,))]

    return Drawn(
        ("head", spelling, dtype, f"{tokens}x{depth}x{words}"), log_probs, inputs, draw.random() < 0.4
    )
