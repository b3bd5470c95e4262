"""The convolution before a recurrence, as `transformers` writes it, at Qwen3.5's width."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.lowerings.short_convolution import tiles
from fusion_backend.testing import assert_accurate, in_float64
from tools.cases import Case, Search

CHANNELS, TAPS = 6144, 4


def prefill(x: Tensor, weight: Tensor) -> Tensor:
    """A recurrence's kernel wants each token's channels side by side, as a projection leaves them."""
    y = F.conv1d(x.mT, weight, padding=TAPS - 1, groups=CHANNELS)[..., : x.shape[1]]
    return F.silu(y).mT.contiguous()


def decode(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the next state too."""
    joined = torch.cat([state, x.mT], -1)
    return F.silu(F.conv1d(joined, weight, groups=CHANNELS)[..., -1:]).mT, joined[..., 1:].contiguous()


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, weight, grad: torch.autograd.grad(function(x, weight), [x, weight], grad)


def _inputs(kind: str, batch: int, tokens: int) -> list[Tensor]:
    shapes = [(batch, tokens, CHANNELS), (CHANNELS, 1, TAPS)]
    shapes += {"prefill": [], "training": shapes[:1], "decode": [(batch, CHANNELS, TAPS)]}[kind]
    tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    return [tensor.requires_grad_(kind == "training" and at < 2) for at, tensor in enumerate(tensors)]


def _check(function: Callable[..., Any], result: Any, inputs: Sequence[Tensor]) -> None:
    assert_accurate(result, function(*inputs), in_float64(function, *inputs))


def _case(kind: str, batch: int, tokens: int) -> Case:
    function: Callable[..., Any] = decode if kind == "decode" else prefill
    runs: Callable[..., Any] = with_gradients if kind == "training" else lambda run: run
    rows = {"prefill": 2, "training": 5, "decode": 2 + 2 * TAPS}[kind]  # read or written, for each token
    return Case(
        f"short_convolution/{kind}/{batch}x{tokens}",
        function,
        functools.partial(_inputs, kind, batch, tokens),
        functools.partial(_check, runs(function)),
        moved_bytes=2 * CHANNELS * (rows * batch * tokens + TAPS),
        runs=runs,
        is_captured=kind != "training",
    )


def cases() -> Iterator[Case]:
    yield _case("prefill", 1, 4096)
    yield _case("training", 2, 2048)
    yield from (_case("decode", batch, 1) for batch in (1, 64))


def searches() -> Iterator[Search]:
    choices = {"step": (4, 8), "lanes": (2, 4, 8), "num_warps": (2, 4), "num_stages": (1, 3)}
    yield Search(tiles.FORWARD, choices | {"span": (16, 32)}, [_case("prefill", 1, 4096)])
    yield Search(tiles.BACKWARD, choices, [_case("training", 2, 2048)])
