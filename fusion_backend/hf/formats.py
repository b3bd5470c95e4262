"""How a cache stores keys and values, `[..., size]`, as codes and scales.

Each token and head is encoded on its own, so its codes depend neither on the batch nor on how the prompt was chunked.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny


class Format(Protocol):
    def encode(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and scales of float32 `states`."""

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The float32 states that they stand for."""


@dataclass(frozen=True)
class Scaled:
    """One code in each byte, and one float32 scale for the whole head."""

    dtype: torch.dtype
    largest_code: float

    def encode(self, states: Tensor) -> tuple[Tensor, Tensor]:
        scales = (states.abs().amax(-1, keepdim=True) / self.largest_code).clamp(min=_TINY)
        codes = states / scales
        return (codes if self.dtype.is_floating_point else codes.round()).to(self.dtype), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.float() * scales


@dataclass(frozen=True)
class Nibbles:
    """Two codes in each byte, the even channel's in the low nibble.

    Keys have a few channels far from the rest, so each group of channels has its own step and its own minimum.
    A head's scales are all its steps and then all its minima, in bfloat16, which has float32's range.
    """

    group: int  # or the largest divisor of it that also divides the head

    def encode(self, states: Tensor) -> tuple[Tensor, Tensor]:
        if (size := states.shape[-1]) % 2:
            raise ValueError(f"format='int4' packs pairs of channels, and this model's heads have {size}")
        groups = states.unflatten(-1, (-1, math.gcd(size, self.group)))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        step, low = _to_bfloat16(((high - low) / 15).clamp(min=_TINY)), _to_bfloat16(low)
        codes = ((groups - low) / step).round().clamp(0, 15).to(torch.uint8).flatten(-2)
        return codes[..., 0::2] | codes[..., 1::2] << 4, torch.cat([step, low], -2).squeeze(-1)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        step, low = scales[..., None].float().chunk(2, -2)
        unpacked = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        return (unpacked.unflatten(-1, (step.shape[-2], -1)) * step + low).flatten(-2)


def _to_bfloat16(x: Tensor) -> Tensor:
    """`x.bfloat16()`. Inductor would skip that rounding, and then choose codes for other scales than are stored."""
    bits = x.view(torch.int32)
    rounded = ((bits + 0x7FFF + (bits & 0x10000).sign()) & -0x10000).view(torch.float32)  # ties to even
    return torch.where(x.isnan(), x, rounded).bfloat16()


FORMATS: dict[str, Format] = {
    "int8": Scaled(torch.int8, 127),
    "fp8": Scaled(torch.float8_e4m3fn, 448),
    "int4": Nibbles(group=32),
}
