"""Times one new token of `generate`, as the difference between a long call and a short one."""

from __future__ import annotations

import collections
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

MOST_TOKENS = 64
_FEWEST, _PROFILED = 4, 20
_LAUNCH_CYCLES = 2_000_000  # The GPU spins for these while the host launches a graph.

Event = tuple[float, float, str]  # when a kernel or a copy starts and ends, and its name


class Tokens:
    """`generate.tokens(prompt, count)` must make `count` tokens."""

    def __init__(self, generate: Any, sets: Sequence[Sequence[Any]]) -> None:
        self._generate = functools.partial(generate.tokens, sets[0][1])
        self._generate(MOST_TOKENS)

    def samples(self, count: int) -> list[float]:
        """GPU time: a replay of the step's CUDA graph, and the kernels that `generate` launches around it.

        Kernels that overlap count their wait, so their durations do not add up to a step's time.
        """
        with mock.patch.object(torch.cuda.CUDAGraph, "replay"):
            around = self._per_token(_busy)
        return [around + self._in_replays()]

    def kernels(self) -> dict[str, float]:
        return {name: round(spent, 2) for name, (spent, _) in self.launches().items()}

    def launches(self) -> dict[str, tuple[float, float]]:
        """For each kernel, its microseconds and its launches in one token."""
        times: dict[str, float] = collections.defaultdict(float)
        counts: dict[str, float] = collections.defaultdict(float)
        for sign, tokens in ((1, _PROFILED), (-1, _FEWEST)):
            for start, end, name in self._events(tokens):
                times[name] += sign * (end - start) / (_PROFILED - _FEWEST)
                counts[name] += sign / (_PROFILED - _FEWEST)
        names = sorted((name for name in times if counts[name]), key=lambda name: -times[name])
        return {name: (times[name], counts[name]) for name in names}

    def figures(self) -> dict[str, float]:
        """A token's microseconds on the clock and in which any kernel runs, and its launches."""
        clock = statistics.median(self._seconds(MOST_TOKENS) - self._seconds(_FEWEST) for _ in range(5))
        return {
            "clock": round(clock * 1e6 / (MOST_TOKENS - _FEWEST)),
            "busy": round(self._per_token(_busy)),
            "launches": round(self._per_token(len)),
        }

    def _in_replays(self) -> float:
        """A graph may overwrite its inputs, so each replay is timed where `generate` makes it."""
        replay, pairs = torch.cuda.CUDAGraph.replay, []

        def timed(graph: torch.cuda.CUDAGraph) -> None:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_LAUNCH_CYCLES)
            start.record()
            replay(graph)
            end.record()
            pairs.append((start, end))

        with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
            self._generate(_PROFILED + 1)  # The prefill makes the first token.
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) * 1e3 for start, end in pairs]
        graphs = len(times) // _PROFILED
        return sum(statistics.median(times[at::graphs]) for at in range(graphs))

    def _per_token(self, measure: Callable[[Sequence[Event]], float]) -> float:
        return (measure(self._events(_PROFILED)) - measure(self._events(_FEWEST))) / (_PROFILED - _FEWEST)

    def _seconds(self, tokens: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._generate(tokens)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def _events(self, tokens: int) -> list[Event]:
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._generate(tokens)
            torch.cuda.synchronize()
        on_gpu = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
        return sorted((e.time_range.start, e.time_range.end, e.name[:80]) for e in on_gpu)


def _busy(events: Sequence[Event]) -> float:
    total, reached = 0.0, -math.inf
    for start, end, _ in events:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
