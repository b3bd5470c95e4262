"""A language model's head, at Qwen3's sizes: log-probabilities, and the loss with its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.testing import assert_accurate
from tools import peers
from tools.cases import Case, Contender, Search
from tools.cases.invariant import INVARIANT

DEPTH, WORDS = 2048, 151936
CHECKED_TOKENS = 256


def log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.linear(x, weight).float().log_softmax(-1).gather(-1, labels[:, None])


def loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Summed, so that a token's gradient does not depend on how many are checked."""
    return F.cross_entropy(F.linear(x, weight).float(), labels, reduction="sum")


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Computes both gradients. Returns that of the hidden states."""
    return lambda x, weight, labels: torch.autograd.grad(function(x, weight, labels), [x, weight])[0]


PEERS = {
    "Liger": Contender(lambda: with_gradients(peers.liger_loss())),
    "cut-cross-entropy": Contender(lambda: with_gradients(peers.cut_cross_entropy_loss())),
}


def _inputs(tokens: int, trains: bool) -> list[Tensor]:
    x, weight = (torch.randn(rows, DEPTH, device="cuda", dtype=torch.bfloat16) for rows in (tokens, WORDS))
    labels = torch.randint(WORDS, (tokens,), device="cuda")
    return [x.requires_grad_(trains), (weight / DEPTH**0.5).requires_grad_(trains), labels]


def _check(function: Callable[..., Tensor], result: Tensor, inputs: Sequence[Tensor]) -> None:
    """On the last tokens, against float32: all the logits would not fit in it."""
    x, weight, labels = inputs
    x, labels = x[-CHECKED_TOKENS:], labels[-CHECKED_TOKENS:]
    eager, oracle = function(x, weight, labels), function(x.float(), weight.float(), labels)
    assert_accurate(result[-CHECKED_TOKENS:], eager, oracle)


def _case(tokens: int, trains: bool, invariant: bool = False) -> Case:
    function = loss if trains else log_probs
    runs: Callable[..., Any] = with_gradients if trains else lambda run: run
    return Case(
        f"head/{'invariant_' * invariant}{function.__name__}/{tokens}",
        function,
        functools.partial(_inputs, tokens, trains),
        functools.partial(_check, runs(function)),
        moved_bytes=2 * (tokens + WORDS) * DEPTH * (2 if trains else 1),
        flops=2 * tokens * DEPTH * WORDS * (3 if trains else 1),
        options=INVARIANT if invariant else {},
        others=PEERS if trains and not invariant else {},
        runs=runs,
        is_captured=False,
    )


def cases() -> Iterator[Case]:
    for invariant in (False, True):
        yield _case(8192, trains=False, invariant=invariant)
        yield _case(8192, trains=True, invariant=invariant)
    yield _case(65536, trains=True)


def searches() -> Iterator[Search]:
    choices = {"columns": (128, 256), "depth": (64, 128), "num_warps": (4, 8), "num_stages": (3, 4)}
    yield Search(tiles.HOPPER, choices, [_case(8192, trains=False)])
