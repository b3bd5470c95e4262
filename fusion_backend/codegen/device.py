"""What a plan needs to know about a GPU."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fusion_backend.scoped import setting

T = TypeVar("T")
Overrides = tuple[tuple[Any, Any], ...]  # entries of the tile tables, each with what to take in its place


@dataclass(frozen=True)
class Device:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use
    overrides: Overrides = ()

    def overriding(self, overrides: Overrides) -> Device:
        return dataclasses.replace(self, overrides=(*self.overrides, *overrides)) if overrides else self

    def tile(self, entry: Any, default: T) -> T:
        """What a plan takes for an entry of a tile table: `default`, unless that is overridden."""
        return dict(self.overrides).get(entry, default)


class UnsupportedGpuError(RuntimeError):
    """The kernels cannot run on this GPU."""


OLDEST = 80  # The kernels multiply bfloat16 on tensor cores.

# The GPUs that kernels are planned for when none is present.
GPUS = {
    80: Device(80, 108, 163 * 1024),
    89: Device(89, 142, 99 * 1024),
    90: Device(90, 132, 227 * 1024),
    100: Device(100, 148, 227 * 1024),
}
# The GPUs that `explain` can preview, by name.
NAMED = {"A100": GPUS[80], "L40S": GPUS[89], "H100": GPUS[90], "H200": GPUS[90], "B200": GPUS[100]}

_previewed = contextvars.ContextVar[Device | None]("previewed", default=None)
_absent_gpu = contextvars.ContextVar("absent_gpu", default=GPUS[90])
_overrides: contextvars.ContextVar[Overrides] = contextvars.ContextVar("overrides", default=())


def planning_for(gpu: Device) -> contextlib.AbstractContextManager[None]:
    """Chooses the GPU that CPU tensors get the kernels of. It is an H100 otherwise."""
    return setting(_absent_gpu, gpu)


def previewing(gpu: Device | None) -> contextlib.AbstractContextManager[None]:
    """Inside, tensors on any device are matched and planned as on `gpu`, and PyTorch code runs for the kernels."""
    return setting(_previewed, gpu)


def is_previewing() -> bool:
    return _previewed.get() is not None


def why_no_kernels(device: torch.device, interpret: bool) -> str | None:
    """The reason for a miss, if nothing is fused on `device`."""
    if device.type == "cuda" or is_previewing() or (device.type == "cpu" and interpret):
        return None
    return (
        f"its tensors are on the {device.type} device. Move them to a CUDA GPU, "
        'or pass options={"fusion.interpret": True} to run the kernels slowly on the CPU.'
    )


def trying(entry: Any, tile: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, an op that is called eagerly takes `tile` in place of that entry of a tile table."""
    return setting(_overrides, (*_overrides.get(), (entry, tile)))


def describe(device: torch.device) -> Device:
    gpu = _previewed.get() or (_real(device) if device.type == "cuda" else _absent_gpu.get())
    return gpu.overriding(_overrides.get())


@functools.cache
def _real(device: torch.device) -> Device:
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = gpu.major * 10 + gpu.minor
    if torch.version.hip or capability < OLDEST:
        kind = "ROCm" if torch.version.hip else f"sm_{capability}"
        raise UnsupportedGpuError(
            f"fusion-backend does not support the {gpu.name} ({kind}): its kernels need an NVIDIA GPU "
            f"of sm_{OLDEST} (A100) or later"
        )
    return Device(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
