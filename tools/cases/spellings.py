"""Blocks as people write them, in spellings and layouts that are far from the kernels' own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.codegen.products import tiles
from tools.cases import Case, Search
from tools.cases.sweep.drawn import Drawn
from tools.cases.sweep.products import FORMATS

_normal = partial(torch.randn, dtype=torch.bfloat16)


def _latent(dtype: torch.dtype) -> Drawn:
    """The values are a slice of the keys."""

    def attend(q: Tensor, cache: Tensor) -> Tensor:
        rows = cache.to(q.dtype)
        return (q @ rows.mT / 24).softmax(-1) @ rows[..., :512]

    return Drawn(("latent", dtype), attend, lambda: [_normal(32, 64, 576), _normal(32, 8192, 576).to(dtype)])


def _scaled_latent(tokens: int, chosen: int) -> Drawn:
    def attend(q: Tensor, cache: Tensor, scales: Tensor, picks: Tensor) -> Tensor:
        rows = (cache.float() * scales).to(q.dtype)
        rows = rows.gather(1, picks[..., None].expand(-1, -1, 576)) if chosen else rows
        return (q @ rows.mT / 24).softmax(-1, dtype=torch.float32).to(q.dtype) @ rows[..., :512]

    def inputs() -> list[Tensor]:
        cache, scales = _normal(32, tokens, 576).to(torch.float8_e4m3fn), torch.rand(32, tokens, 1) + 0.5
        return [
            _normal(32, 64, 576),
            cache,
            scales,
            torch.rand(32, tokens).argsort()[:, :chosen].contiguous(),
        ]

    return Drawn(("scaled_latent", "chosen" if chosen else "whole"), attend, inputs)


def _channels_first(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q / 8, k).softmax(-1), v)


def _blocks_of_34_bytes(rows: int = 3, outputs: int = 4096) -> Drawn:
    store, decode = FORMATS["blocks_of_34"]
    return Drawn(
        ["blocks_of_34_bytes"],
        lambda x, stored: F.linear(x, decode(stored).to(x.dtype)),
        lambda: [_normal(rows, 4096), *store(outputs, 4096)],
    )


def _small_int8() -> Drawn:
    return Drawn(
        ["small_int8"],
        lambda x, codes, scales: F.linear(x, codes.to(x.dtype)) * scales,
        lambda: [_normal(120, 896), torch.randint(-127, 128, (1152, 896), dtype=torch.int8), _normal(1152)],
    )


BLOCKS = [
    _latent(torch.float8_e4m3fn),
    _latent(torch.bfloat16),
    _scaled_latent(8192, 0),
    _scaled_latent(32768, 2048),
    Drawn(["channels_first"], _channels_first, lambda: [*_normal(3, 16, 64, 4096)]),
    _blocks_of_34_bytes(),
    _small_int8(),
    Drawn(
        ["channel_mix"],
        lambda x, weight: torch.einsum("bchw,oc->bohw", x, weight),
        lambda: [_normal(32, 320, 32, 32), _normal(640, 320)],
    ),
]


def cases() -> Iterator[Case]:
    return (block.as_case("spellings") for block in BLOCKS)


def searches() -> Iterator[Search]:
    """A sum is split where the weight has few outputs."""
    choices = {"rows": (16, 32, 64), "depth": (64, 128, 256), "num_warps": (2, 4), "num_stages": (1, 2, 3)}
    for table, outputs in zip(tiles.UNALIGNED, (14336, 1024), strict=True):
        for row in table.rows:
            yield Search(
                row, choices, [_blocks_of_34_bytes(row.stored.columns, outputs).as_case("spellings")]
            )
