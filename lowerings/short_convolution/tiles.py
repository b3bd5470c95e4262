"""How the tokens and channels are shared among programs. No choice here changes a bit of `y` or of `x`'s gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.tile import block_for
from fusion_backend.codegen.tuning import Tuned
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr

LONGEST_WINDOW = 16  # tokens, which a thread holds in registers
FEWEST_CHANNELS = 8  # A warp runs along the channels, and with fewer most of it is idle.
_FEW_TOKENS = 8  # as in decoding
_SHORT_REACH = 4


@dataclass(frozen=True)
class ConvolutionTile:
    span: int  # the tokens that a program walks over
    step: int  # those that it loads at once
    lanes: int  # channels for each thread
    num_warps: int
    num_stages: int

    @property
    def width(self) -> int:
        return 32 * self.lanes * self.num_warps


FORWARD, BACKWARD = (
    Tuned(Path(__file__).with_suffix(".json"), name, ConvolutionTile) for name in ("forward", "backward")
)


def forward(device: Device, shape: Sequence[Expr], reach: int) -> ConvolutionTile:
    tiling = FORWARD.on(device)
    if _has_at_most(shape, 2**19):  # It cannot fill the GPU, so the shortest walk is the fastest.
        return _fitted(tiling, shape, reach, 1)
    # Each program first loads the `reach` tokens before its span, so a long reach needs a long span.
    return _fitted(tiling, shape, reach, tiling.span * (1 if reach <= _SHORT_REACH else 4))


def backward(device: Device, shape: Sequence[Expr], reach: int) -> ConvolutionTile:
    return _fitted(BACKWARD.on(device), shape, reach, gradient_span(shape))


def gradient_span(shape: Sequence[Expr]) -> int:
    """It sizes an output of the backward op, so it is not tuned."""
    return LONGEST_WINDOW if _has_at_most(shape, 2**22) else 64


def spans(tokens: Expr, span: int) -> Expr:
    """How many programs share a sample's tokens. PyTorch would compile again for a symbolic size that becomes 1."""
    return ix.greatest(ix.ceildiv(tokens, span), 1 if ix.is_static(tokens) else 2)


def _has_at_most(shape: Sequence[Expr], count: int) -> bool:
    return ix.is_static(*shape) and bool(ix.numel(shape) <= count)


def _fitted(tiling: ConvolutionTile, shape: Sequence[Expr], reach: int, span: int) -> ConvolutionTile:
    _, tokens, channels = shape
    step = max(tiling.step, block_for(reach))  # Triton pipelines no loop that keeps a row for two steps.
    span = max(span, step)
    lanes = tiling.lanes if reach <= _SHORT_REACH else 2
    if ix.is_static(tokens) and tokens <= _FEW_TOKENS:
        span, step, lanes = int(tokens), int(tokens), 1
    elif ix.is_static(tokens):
        span = min(span, step * int(ix.ceildiv(tokens, step)))
    threads = block_for(channels) // lanes
    num_warps = max(1, min(tiling.num_warps, threads // 32))
    return dataclasses.replace(tiling, span=span, step=step, lanes=lanes, num_warps=num_warps)
