"""Times one new token of `generate`, as the difference between a long call and a short one."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from tools.timers import Event, busy, by_kernel, events_of, on_the_clock

MOST_TOKENS = 64
_FEWEST, _PROFILED = 4, 20
_LAUNCH_CYCLES = 4_000_000  # The GPU spins for these while the host launches a graph.


class Tokens:
    """`generate.tokens(prompt, count)` must make `count` tokens."""

    def __init__(self, generate: Any, sets: Sequence[Sequence[Any]]) -> None:
        self._generate = functools.partial(generate.tokens, sets[0][1])
        self._generate(MOST_TOKENS)

    def samples(self, count: int) -> list[float]:
        """A replay of the step's CUDA graph, and the kernels that `generate` launches around it."""
        with mock.patch.object(torch.cuda.CUDAGraph, "replay"):
            around = busy(self._later_steps()) / (_PROFILED - _FEWEST)
        return [around + self._in_replays()]

    def kernels(self) -> dict[str, float]:
        return by_kernel(self._later_steps(), _PROFILED - _FEWEST)

    def clock(self) -> float:
        long, short = (functools.partial(self._generate, count) for count in (MOST_TOKENS, _FEWEST))
        difference = statistics.median(on_the_clock(long) - on_the_clock(short) for _ in range(5))
        return difference / (MOST_TOKENS - _FEWEST)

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

    def _later_steps(self) -> list[Event]:
        """What a long call launches beyond a short one. A difference of their times would have the prefill's noise."""
        long, short = (events_of(functools.partial(self._generate, count)) for count in (_PROFILED, _FEWEST))
        return long[len(short) :]
