"""The indexer of sparse attention, as DeepSeek V3.2 writes it: heads of 128, upcast to float32."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusion_backend.codegen.products import tiles
from fusion_backend.testing import assert_accurate, in_float64
from tools.cases import Case, Search

WIDTH = 128
_CHECKED = 64  # queries at a time. All their heads' scores are in memory, in float64.


def scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None].float() @ (q.float() @ k.float().T * WIDTH**-0.5).relu())[:, 0]


def causal(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    """The queries are the last of the keys' tokens."""
    at = torch.arange(len(k), device=q.device)
    return scores(q, k, weights).masked_fill(at[-len(q) :, None] < at, -1e4)


def _inputs(queries: int, keys: int, heads: int) -> list[Tensor]:
    shapes = (queries, heads, WIDTH), (keys, WIDTH), (queries, heads)
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def _check(result: Tensor, inputs: Sequence[Tensor]) -> None:
    q, k, weights = inputs
    for start in range(0, len(q), _CHECKED):
        rows = slice(start, start + _CHECKED)
        seen = len(k) - len(q) + start + len(q[rows])
        own = q[rows], k[:seen], weights[rows]
        assert_accurate(result[rows, :seen], causal(*own), in_float64(causal, *own), atol=1e-5, rtol=1e-6)
        assert bool((result[rows, seen:] == -1e4).all())


def _case(queries: int, keys: int, heads: int = 64) -> Case:
    live = queries * keys - queries * (queries - 1) // 2
    return Case(
        f"indexer/{queries}x{keys}x{heads}",
        causal,
        functools.partial(_inputs, queries, keys, heads),
        _check,
        moved_bytes=2 * (queries * heads * (WIDTH + 1) + keys * WIDTH) + 4 * queries * keys,
        flops=2 * live * heads * WIDTH,
    )


def cases() -> Iterator[Case]:
    yield from (_case(4096, 4096), _case(4096, 4096, 32), _case(512, 16384), _case(1, 131072))


def searches() -> Iterator[Search]:
    choices = {"rows": (64, 128), "columns": (128, 256), "num_warps": (4, 8), "num_stages": (2, 3)}
    yield Search(tiles.WALKING, choices, [_case(4096, 4096), _case(512, 16384)])
