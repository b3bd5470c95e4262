"""What a plan needs to know about a GPU."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Device:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use
    trials: tuple[tuple[Any, Any], ...] = ()  # rows of the tile tables, each with a tile to take in its place


class UnsupportedGpuError(RuntimeError):
    """The kernels cannot run on this GPU."""


OLDEST = 80  # The kernels multiply bfloat16 on tensor cores.

# The cards that kernels are planned for when none is present.
CARDS = {
    80: Device(80, 108, 163 * 1024),
    89: Device(89, 142, 99 * 1024),
    90: Device(90, 132, 227 * 1024),
    100: Device(100, 148, 227 * 1024),
}


_stand_in = contextvars.ContextVar("stand_in", default=CARDS[90])
_trials: contextvars.ContextVar[tuple[tuple[Any, Any], ...]] = contextvars.ContextVar("trials", default=())


@contextlib.contextmanager
def planning_for(card: Device) -> Iterator[None]:
    """Chooses the card that CPU tensors get the kernels of. It is an H100 otherwise."""
    token = _stand_in.set(card)
    try:
        yield
    finally:
        _stand_in.reset(token)


@contextlib.contextmanager
def trying(row: Any, tile: Any) -> Iterator[None]:
    """Inside, an op that is called eagerly takes `tile` in place of that row of a tile table."""
    token = _trials.set((*_trials.get(), (row, tile)))
    try:
        yield
    finally:
        _trials.reset(token)


def describe(device: torch.device) -> Device:
    card = _real(device) if device.type == "cuda" else _stand_in.get()
    return dataclasses.replace(card, trials=trials) if (trials := _trials.get()) else card


@functools.cache
def _real(device: torch.device) -> Device:
    card: Any = torch.cuda.get_device_properties(device)
    capability = card.major * 10 + card.minor
    if torch.version.hip or capability < OLDEST:
        kind = "ROCm" if torch.version.hip else f"sm_{capability}"
        raise UnsupportedGpuError(
            f"fusion-backend does not support the {card.name} ({kind}): its kernels need an NVIDIA GPU "
            f"of sm_{OLDEST} (A100) or later"
        )
    return Device(capability, card.multi_processor_count, card.shared_memory_per_block_optin)
