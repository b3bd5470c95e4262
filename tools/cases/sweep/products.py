"""Draws contractions, and linear layers with a quantised weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.cases.sweep.drawn import FLOATS, Drawn

# Each expression, and the sizes that its letters may take.
EXPRESSIONS: dict[str, dict[str, tuple[int, ...]]] = {
    "bmk,bnk->mn": {"b": (16, 129, 1024), "m": (64, 200, 384), "n": (64, 256), "k": (32, 100, 128)},
    "bhr,hdr->bhd": {"b": (1, 48, 1000, 4096), "h": (16, 128), "r": (128, 512), "d": (64, 128, 512)},
    "bshd,hdc->bshc": {"b": (1, 8), "s": (1, 77, 512), "h": (12, 32), "d": (64, 96, 128), "c": (64, 512)},
    "bchw,oc->bohw": {"b": (2, 32), "c": (96, 320, 1024), "h": (14, 32), "w": (14, 32), "o": (128, 640)},
    "bhsd,hdo->bso": {"b": (2, 16), "h": (8, 32), "s": (50, 512), "d": (64, 128), "o": (512, 2048)},
    "bsd,hdc->bhsc": {"b": (2, 16), "s": (50, 512), "d": (512, 2048), "h": (8, 32), "c": (64, 128)},
    "ikc,jkc->ijc": {"i": (128, 256), "j": (128, 256), "k": (64, 256), "c": (32, 128)},
    "sic,sjd->ijcd": {"s": (64, 512), "i": (64, 128), "j": (64, 128), "c": (16, 32), "d": (16, 32)},
    "bthd,bthe->bhde": {"b": (1, 8), "t": (500, 4096), "h": (8, 16), "d": (32, 64), "e": (64, 128)},
    "ecd,edf->cef": {"e": (8, 64), "c": (16, 300), "d": (512, 1024), "f": (256, 2048)},
}
MOST_ELEMENTS = 2**26
AFTERWARDS: dict[str, Callable[[Tensor], Tensor]] = {
    "bare": lambda product: product,
    "contiguous": lambda product: product.contiguous(),
    "silu": F.silu,
}


def contraction(draw: Random) -> Drawn:
    expression, dtype = draw.choice(list(EXPRESSIONS)), draw.choice(FLOATS)
    after, upcasts = draw.choice(["bare", *AFTERWARDS]), draw.random() < 0.15
    shapes = [[MOST_ELEMENTS + 1]]
    while max(map(math.prod, shapes)) > MOST_ELEMENTS:
        sizes = {letter: draw.choice(own) for letter, own in EXPRESSIONS[expression].items()}
        shapes = [[sizes[letter] for letter in part] for part in expression.replace("->", ",").split(",")]

    def contract(a: Tensor, b: Tensor) -> Tensor:
        return AFTERWARDS[after](torch.einsum(expression, *((a.float(), b.float()) if upcasts else (a, b))))

    def inputs() -> list[Tensor]:
        return [torch.randn(shape, dtype=dtype) / 8 for shape in shapes[:2]]

    choices = (
        expression.replace("->", "_to_"),
        after,
        dtype,
        *["upcast"] * upcasts,
        "x".join(map(str, sizes.values())),
    )
    return Drawn(choices, contract, inputs, draw.random() < 0.2)


def _bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _scales(*shape: int) -> Tensor:
    return (torch.rand(shape) + 0.5) / 64


def _in_groups(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def _from_blocks(stored: Tensor, code_bytes: int) -> Tensor:
    """Each block is a float16 scale and then 32 codes, of 8 or 4 bits."""
    blocks = stored.view(-1, 2 + code_bytes)
    scales, codes = blocks[:, :2].view(torch.float16), blocks[:, 2:]
    numbers = codes.view(torch.int8) if code_bytes == 32 else torch.cat([codes & 15, codes >> 4], 1) - 8.0
    return (scales * numbers).view(len(stored), -1)


def _as_blocks(outputs: int, depth: int, code_bytes: int) -> list[Tensor]:
    count = outputs * depth // 32
    return [
        torch.cat([_scales(count, 1).half().view(torch.uint8), _bytes(count, code_bytes)], 1).view(
            outputs, -1
        )
    ]


def _from_words_down(words: Tensor, scales: Tensor) -> Tensor:
    codes = words[:, None] >> torch.arange(0, 32, 4, device=words.device)[:, None] & 15
    return ((codes.view(len(scales), -1, words.shape[1]) - 8) * scales[:, None]).flatten(0, 1).T


# How to store a weight of `n` outputs and `k` inputs, and how to decode it.
FORMATS: dict[str, tuple[Callable[[int, int], list[Tensor]], Callable[..., Tensor]]] = {
    "int8": (lambda n, k: [_bytes(n, k).view(torch.int8), _scales(n, 1)], torch.mul),
    "int8_transposed": (lambda n, k: [_bytes(k, n).view(torch.int8), _scales(n)], lambda c, s: (c * s).T),
    "int8_groups": (lambda n, k: [_bytes(n, k).view(torch.int8), _scales(n, k // 64)], _in_groups),
    "int4_groups": (
        lambda n, k: [_bytes(n, k // 2), _scales(n, k // 128)],
        lambda c, s: _in_groups(torch.stack([c & 15, c >> 4], -1).flatten(-2) - 8.0, s),
    ),
    "int4_halves": (
        lambda n, k: [_bytes(n, k // 2), _scales(n, k // 64)],
        lambda c, s: _in_groups(torch.cat([c & 15, c >> 4], -1) - 8.0, s),
    ),
    "int4_words_down": (
        lambda n, k: [_bytes(k // 8, 4 * n).view(torch.int32), _scales(k // 128, n)],
        _from_words_down,
    ),
    "float8_squares": (
        lambda n, k: [torch.randn(n, k).to(torch.float8_e4m3fn), _scales(n // 128, k // 128)],
        lambda c, s: _in_groups(c.float(), s.repeat_interleave(128, 0)),
    ),
    "blocks_of_34": (lambda n, k: _as_blocks(n, k, 32), lambda stored: _from_blocks(stored, 32)),
    "blocks_of_18": (lambda n, k: _as_blocks(n, k, 16), lambda stored: _from_blocks(stored, 16)),
}


def quantised_linear(draw: Random) -> Drawn:
    name, dtype, rows = draw.choice(list(FORMATS)), draw.choice(FLOATS), draw.choice([1, 3, 16, 24, 60, 120])
    outputs, depth = draw.choice([256, 1152, 4096, 11008]), draw.choice([384, 896, 2048, 4096])
    store, decode = FORMATS[name]

    def linear(x: Tensor, *weight: Tensor) -> Tensor:
        return F.linear(x, decode(*weight).to(x.dtype))

    def inputs() -> list[Tensor]:
        return [torch.randn(rows, depth, dtype=dtype), *store(outputs, depth)]

    return Drawn((name, dtype, f"{rows}x{outputs}x{depth}"), linear, inputs)
