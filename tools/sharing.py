"""How the benchmark's workers share one GPU: its memory while they compile, and all of it while one is timed."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tools.results import FULL
from tools.workers import Pool

_RESERVE = 0.45  # No job loads its inputs until this share of the memory is free: oracles need that much.
_PATIENCE = 180  # seconds, after which a job stops waiting for memory
_RETRY_SECONDS = 6
_SPIN_SECONDS, _LONGEST_DRAIN = 0.005, 3

Result = TypeVar("Result")


class SharedGpu:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._is_alone = pool, False

    def admitted(self, load: Callable[[], Result]) -> Result:
        """Jobs load one at a time, so that each sees the memory that the last one took."""
        torch.cuda.mem_get_info()  # Starts CUDA, which is slow, without the lock.
        for _ in range(_PATIENCE):
            with self._pool.lock:
                free, total = torch.cuda.mem_get_info()
                if free >= _RESERVE * total:
                    return self.patiently(load)
            time.sleep(1)
        return self.patiently(load)

    def patiently(self, step: Callable[[], Result]) -> Result:
        """Repeats `step` while it runs out of memory. No job is admitted meanwhile, so the others make room."""
        with contextlib.ExitStack() as held:
            for _ in range(_PATIENCE // _RETRY_SECONDS):
                try:
                    return step()
                except Exception as error:
                    if FULL not in str(error):
                        raise
                release()
                with contextlib.suppress(TimeoutError):  # Another job that waits may hold it.
                    held.enter_context(self._pool.lock.acquire(timeout=0))
                time.sleep(_RETRY_SECONDS)
            return step()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """No other worker runs, on the host or on the GPU."""
        if self._is_alone:
            yield
            return
        with self._pool.alone(), mock.patch.object(self, "_is_alone", True):
            _drain()
            yield

    def tuning_alone(self) -> contextlib.AbstractContextManager[Any]:
        """Inductor tunes its kernels by timing them, so on a busy GPU it may keep a slow one."""
        tune = self.alone()(CachingAutotuner.benchmark_all_configs)
        return mock.patch.object(CachingAutotuner, "benchmark_all_configs", tune)


def release() -> None:
    """Hands the memory that this process no longer uses to the others."""
    gc.collect()
    torch.cuda.empty_cache()


def _drain() -> None:
    """Waits for the kernels that the paused workers had queued. Until they end, a spin takes turns with them."""
    cycles = int(_SPIN_SECONDS * torch.cuda.get_device_properties().clock_rate * 1e3)
    quiet, end = 0, time.monotonic() + _LONGEST_DRAIN
    torch.cuda.synchronize()
    while quiet < 3 and time.monotonic() < end:
        start = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        quiet = quiet + 1 if time.perf_counter() - start < 1.35 * _SPIN_SECONDS else 0
