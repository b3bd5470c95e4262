"""Caches and weights in packed formats, and decoding over a latent."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.codegen.products import tiles as einsum_tiles
from fusion_backend.hf import formats as hf_formats
from fusion_backend.lowerings.attention import tiles as attention_tiles
from fusion_backend.testing import in_float64
from tools.cases import Case, Search
from tools.cases.invariant import INVARIANT

HEADS, SIZE = (16, 8), 128  # the heads of the queries and of the cache
LENGTH = 8192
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
    "bfloat16": (lambda c, *_: c, 16, torch.bfloat16),
    "int8": (lambda c, s, _: _scaled(c, s), 8, torch.int8),
    "int4": (lambda c, s, _: _scaled(_nibbles(c).float() - 8, s), 4, torch.uint8),
    "int4_in_bfloat16": (lambda c, s, _: _scaled(_nibbles(c).to(s.dtype) - 8, s), 4, torch.uint8),
    "int4_with_zeros": (lambda c, s, _: (_nibbles(c) - 30 * s[..., 1:]) * s[..., :1], 4, torch.uint8),
    "hf_int4": (lambda c, s, _: hf_formats.FORMATS["int4"].decode(c, s), 4, torch.uint8),
    "int32_words": (lambda c, s, _: _scaled(_from_words(c) - 8, s), 4, torch.int32),
    "nvfp4": (lambda c, s, table: _scaled(table[_nibbles(c).long()], s.float()), 4, torch.uint8),
    "mxfp4": (lambda c, s, table: _scaled(table[_nibbles(c).long()], (s - 127.0).exp2()), 4, torch.uint8),
}
FORMATS["int4_in_groups"] = FORMATS["int4"]
_SCALES = {"nvfp4": torch.float8_e4m3fn, "int4_in_bfloat16": torch.bfloat16, "hf_int4": torch.bfloat16}


def stored(name: str, shape: Sequence[int], group: int, device: str) -> list[Tensor]:
    _, bits, word = FORMATS[name]
    *outer, width = shape
    codes = torch.randint(256, (*outer, width * bits // 8), dtype=torch.uint8, device=device).view(word)
    codes = codes.normal_() if word.is_floating_point else codes
    scales = (torch.rand(*outer, width // group, device=device) + 0.5) * 2.0 ** (2 - bits)
    if name == "mxfp4":
        scales = (scales.log2() + 127).to(torch.uint8)
    return [codes, scales.to(_SCALES.get(name, scales.dtype)), torch.tensor(E2M1, device=device)]


def attend(name: str, q: Tensor, used: Tensor, *cache: Tensor) -> Tensor:
    keys, values = (FORMATS[name][0](*own).to(q.dtype) for own in (cache[:3], cache[3:]))
    live = torch.arange(keys.shape[2], device=q.device) < used[:, None, None, None]
    return F.scaled_dot_product_attention(q, keys, values, live, enable_gqa=True)


def attention_inputs(
    name: str, group: int, heads: Sequence[int], sequences: int, size: int, device: str = "cuda"
) -> list[Tensor]:
    q = torch.randn(sequences, heads[0], 1, size, device=device, dtype=torch.bfloat16)
    cache = [part for _ in "kv" for part in stored(name, (sequences, heads[1], LENGTH, size), group, device)]
    return [q, torch.full((sequences,), LENGTH, device=device), *cache]


def attend_to_latents(q: Tensor, rows: Tensor, chosen: Tensor | None = None) -> Tensor:
    rows = rows if chosen is None else rows.flatten(0, 1)[chosen]
    codes, scales, rotary = rows.split([LATENT, 16, 2 * ROTARY], -1)
    latents = _scaled(codes.view(torch.float8_e4m3fn).float(), scales.view(torch.float32)).to(q.dtype)
    scores = q @ torch.cat([latents, rotary.view(torch.bfloat16)], -1).mT
    return (scores.float() / 24).softmax(-1).to(q.dtype) @ latents


def latent_inputs(sequences: int, length: int, chosen: int, device: str = "cuda") -> list[Tensor]:
    codes, rotary = (torch.randn(sequences, length, width, device=device) for width in (LATENT, ROTARY))
    scales = torch.rand(sequences, length, 4, device=device) + 0.5
    parts = codes.to(torch.float8_e4m3fn), scales, rotary.bfloat16()
    q = torch.randn(sequences, LATENT_HEADS, LATENT + ROTARY, device=device).bfloat16()
    starts = length * torch.arange(sequences, device=device)[:, None]
    places = starts + torch.rand(sequences, length, device=device).argsort()[:, :chosen]
    return [q, torch.cat([part.view(torch.uint8) for part in parts], -1), *[places] * bool(chosen)]


def linear(name: str, x: Tensor, *weight: Tensor) -> Tensor:
    return F.linear(x, FORMATS[name][0](*weight).to(x.dtype))


def linear_inputs(name: str, group: int, rows: int, outputs: int, device: str = "cuda") -> list[Tensor]:
    return [torch.randn(rows, 4096, device=device).bfloat16(), *stored(name, (outputs, 4096), group, device)]


def _case(name: str, function: Any, inputs: Callable[[], Sequence[Any]], moved_bytes: int) -> Case:
    def check(result: Tensor, given: Sequence[Tensor]) -> None:
        exact = in_float64(function, *given)
        ours, eager = ((own - exact).norm() for own in (result, function(*given)))
        assert ours <= 2 * eager, f"the error is {ours / eager:.2f} times eager's"

    return Case(f"formats/{name}", function, inputs, check, moved_bytes)


def _cache_case(
    name: str, group: int = SIZE, heads: Sequence[int] = HEADS, sequences: int = 32, size: int = SIZE
) -> Case:
    inputs = functools.partial(attention_inputs, name, group, heads, sequences, size)
    moved = sum(tensor.nbytes for tensor in inputs(device="meta"))
    label = f"{name}_{sequences}x{LENGTH}" + f"/{heads[0]}_heads" * (heads != HEADS)
    return _case(label, functools.partial(attend, name), inputs, moved)


def _latent_case(name: str, length: int, chosen: int) -> Case:
    inputs = functools.partial(latent_inputs, 32, length, chosen)
    return _case(name, attend_to_latents, inputs, math.prod([32, chosen or length, ROW_BYTES]))


def _weight_case(name: str, rows: int, outputs: int = 14336) -> Case:
    inputs = functools.partial(linear_inputs, name, WEIGHT_GROUPS[name.partition("_")[0]], rows, outputs)
    moved = sum(tensor.nbytes for tensor in inputs(device="meta"))
    return _case(f"{name}_weight_{rows}", functools.partial(linear, name), inputs, moved)


WEIGHT_GROUPS = {"int8": 4096, "int4": 128}
LATENTS = [_latent_case("latent", LENGTH, 0), _latent_case("chosen_latent", 32768, 2048)]


def cases() -> Iterator[Case]:
    yield _cache_case("int4", sequences=1)
    for name, group in (("int4", SIZE), ("int32_words", SIZE), ("nvfp4", 16), ("mxfp4", 32)):
        yield _cache_case(name, group)
    # A zero point or a minimum is stored like a second scale, so those formats halve their groups.
    groups = {"int8": SIZE, "int4": SIZE, "int4_with_zeros": SIZE // 2, "int4_in_groups": 32, "hf_int4": 16}
    for name, group in groups.items():
        yield _cache_case(name, group, heads=(32, 8))
    yield from LATENTS
    yield from (_weight_case("int4_in_bfloat16", rows) for rows in (1, 16))
    yield from (_weight_case(name, rows) for name in WEIGHT_GROUPS for rows in (1, 16, 64, 256))


def searches() -> Iterator[Search]:
    yield from _cache_searches()
    whole, split = einsum_tiles.DECODED
    choices = {
        "rows": (16, 32, 64, 128),
        "depth": (64, 128, 256, 512),
        "num_warps": (1, 2, 4, 8),
        "num_stages": (3, 4, 6),
    }
    for row in whole.rows:
        judges = [_weight_case(name, row.stored.columns) for name in WEIGHT_GROUPS]
        # Without batch invariance, the most rows would go to cuBLAS.
        yield Search(row, choices, [dataclasses.replace(case, options=INVARIANT) for case in judges])
    for row in split.rows:
        judges = [_weight_case(name, row.stored.columns, outputs=4096) for name in WEIGHT_GROUPS]
        yield Search(row, choices | {"resident": (2, 4, 8)}, judges)


def _cache_searches() -> Iterator[Search]:
    tiles, many = attention_tiles, (64, 1)
    judges = {
        tiles.STORED[1]: [_cache_case("int8", heads=(64, 8))],
        tiles.STORED[2]: [_cache_case("int8", heads=(64, 4))],
        tiles.STORED[3]: [_cache_case("int8", heads=many)],
        tiles.PACKED.rows[0]: [_cache_case("int4"), _cache_case("nvfp4", 16)],
        tiles.PACKED.rows[1]: [_cache_case("int4", heads=(64, 8)), _cache_case("nvfp4", 16, (64, 8))],
        tiles.HALVES.rows[0]: [_cache_case("bfloat16", sequences=sequences) for sequences in (1, 16)],
        tiles.HALVES.rows[1]: [_cache_case("bfloat16", heads=many)],
        tiles.COMPUTED.rows[0]: [_cache_case("int8", 32)],
        tiles.COMPUTED.rows[1]: [_cache_case("int8", 32, many)],
        tiles.WIDE.rows[0]: [_cache_case("int8", heads=many, size=512)],
        tiles.LATENT.rows[0]: LATENTS,
    }
    for row, own in judges.items():
        tile = row.stored
        choices: dict[str, Sequence[Any]] = {
            "elements": (tile.elements // 2, tile.elements, 2 * tile.elements),
            "num_stages": (2, 3, 4),
            "programs_per_multiprocessor": (4, 8, 12) if tile.num_warps == 1 else (1, 2, 3),
        }
        yield Search(row, choices | ({"keys_first": (False, True)} if tile.keys_first else {}), own)
