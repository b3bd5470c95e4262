"""Caches and weights in packed formats, and decoding over a latent."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.testing import in_float64
from tools.cases import Case

QUERY_HEADS, HEADS, SIZE = 16, 8, 128
LATENT_HEADS, LATENT, ROTARY = 64, 512, 64
ROW_BYTES = LATENT + 4 * 4 + 2 * ROTARY  # float8 codes, four float32 scales and a bfloat16 part
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def _from_words(words: Tensor) -> Tensor:
    return (words[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15).flatten(-2)


# How to decode codes, scales and a table; the bits of a code; and the dtype of its word.
FORMATS: dict[str, tuple[Callable[[Tensor, Tensor, Tensor], Tensor], int, torch.dtype]] = {
    "int8": (lambda c, s, _: _scaled(c, s), 8, torch.int8),
    "int4": (lambda c, s, _: _scaled(_nibbles(c).float() - 8, s), 4, torch.uint8),
    "int32_words": (lambda c, s, _: _scaled(_from_words(c) - 8, s), 4, torch.int32),
    "nvfp4": (lambda c, s, table: _scaled(table[_nibbles(c).long()], s.float()), 4, torch.uint8),
    "mxfp4": (lambda c, s, table: _scaled(table[_nibbles(c).long()], (s - 127.0).exp2()), 4, torch.uint8),
}


def stored(name: str, shape: Sequence[int], group: int, device: str) -> list[Tensor]:
    _, bits, word = FORMATS[name]
    *outer, width = shape
    codes = torch.randint(256, (*outer, width * bits // 8), dtype=torch.uint8, device=device).view(word)
    scales = (torch.rand(*outer, width // group, device=device) + 0.5) * 2.0 ** (2 - bits)
    if name == "mxfp4":
        scales = (scales.log2() + 127).to(torch.uint8)
    return [
        codes,
        scales.to(torch.float8_e4m3fn) if name == "nvfp4" else scales,
        torch.tensor(E2M1, device=device),
    ]


def attend(name: str, q: Tensor, used: Tensor, *cache: Tensor) -> Tensor:
    keys, values = (FORMATS[name][0](*own).to(q.dtype) for own in (cache[:3], cache[3:]))
    live = torch.arange(keys.shape[2], device=q.device) < used[:, None, None, None]
    return F.scaled_dot_product_attention(q, keys, values, live, enable_gqa=True)


def attention_inputs(
    name: str, group: int, sequences: int, length: int, device: str = "cuda"
) -> list[Tensor]:
    q = torch.randn(sequences, QUERY_HEADS, 1, SIZE, device=device, dtype=torch.bfloat16)
    cache = [part for _ in "kv" for part in stored(name, (sequences, HEADS, length, SIZE), group, device)]
    return [q, torch.full((sequences,), length, device=device), *cache]


def attend_to_latents(q: Tensor, rows: Tensor, chosen: Tensor | None = None) -> Tensor:
    rows = rows if chosen is None else rows.flatten(0, 1)[chosen]
    codes, scales, rotary = rows.split([LATENT, 16, 2 * ROTARY], -1)
    latents = _scaled(codes.view(torch.float8_e4m3fn).float(), scales.view(torch.float32)).to(q.dtype)
    scores = q @ torch.cat([latents, rotary.view(torch.bfloat16)], -1).mT
    return (scores.float() / 24).softmax(-1).to(q.dtype) @ latents


def latent_inputs(sequences: int, length: int, chosen: int, device: str = "cuda") -> list[Tensor]:
    with torch.device(device):
        codes = torch.randn(sequences, length, LATENT).to(torch.float8_e4m3fn)
        parts = (
            codes,
            torch.rand(sequences, length, 4) + 0.5,
            torch.randn(sequences, length, ROTARY).bfloat16(),
        )
        q = torch.randn(sequences, LATENT_HEADS, LATENT + ROTARY).bfloat16()
        places = (
            torch.rand(sequences, length).argsort()[:, :chosen] + length * torch.arange(sequences)[:, None]
        )
    return [q, torch.cat([part.view(torch.uint8) for part in parts], -1), *[places] * bool(chosen)]


def linear(name: str, x: Tensor, *weight: Tensor) -> Tensor:
    return F.linear(x, FORMATS[name][0](*weight).to(x.dtype))


def linear_inputs(name: str, group: int, rows: int, device: str = "cuda") -> list[Tensor]:
    return [torch.randn(rows, 4096, device=device).bfloat16(), *stored(name, (14336, 4096), group, device)]


def _case(name: str, function: Any, inputs: Callable[[], Sequence[Any]], moved_bytes: int) -> Case:
    def check(result: Tensor, given: Sequence[Tensor]) -> None:
        exact = in_float64(function, *given)
        ours, eager = ((own - exact).norm() for own in (result, function(*given)))
        assert ours <= 2 * eager, f"the error is {ours / eager:.2f} times eager's"

    return Case(f"formats/{name}", function, inputs, check, moved_bytes)


def cases() -> Iterator[Case]:
    caches = [
        ("int4", SIZE, 1),
        ("int4", SIZE, 32),
        ("int32_words", SIZE, 32),
        ("nvfp4", 16, 32),
        ("mxfp4", 32, 32),
    ]
    for name, group, sequences in caches:
        inputs = functools.partial(attention_inputs, name, group, sequences, 8192)
        moved = sum(tensor.nbytes for tensor in inputs(device="meta"))
        yield _case(f"{name}_{sequences}x8192", functools.partial(attend, name), inputs, moved)
    for name, length, chosen in (("latent", 8192, 0), ("chosen_latent", 32768, 2048)):
        inputs = functools.partial(latent_inputs, 32, length, chosen)
        yield _case(name, attend_to_latents, inputs, math.prod([32, chosen or length, ROW_BYTES]))
    for name, group in (("int8", 4096), ("int4", 128)):
        for rows in (1, 16, 64, 256):
            inputs = functools.partial(linear_inputs, name, group, rows)
            moved = sum(tensor.nbytes for tensor in inputs(device="meta"))
            yield _case(f"{name}_weight_{rows}", functools.partial(linear, name), inputs, moved)
