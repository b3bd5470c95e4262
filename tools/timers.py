"""Ways to time a function on the GPU. All times are microseconds."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

ROUNDS = 7

Event = tuple[float, float, str]  # when a kernel or a copy starts and ends, and its name
Name = TypeVar("Name", bound=Hashable)


class Timer(Protocol):
    def samples(self, count: int) -> list[float]:
        """The GPU time of a call, up to `count` times."""

    def kernels(self) -> dict[str, float]:
        """The time of a call in each kernel."""


class Replay:
    """A CUDA graph that calls a function once on each set of inputs."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Sequence[Any]], pool: Any = None) -> None:
        self._sets, self._function = sets, function  # The graph reads tensors that the function may own.
        self._graph = torch.cuda.CUDAGraph()
        stream = _side_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*sets[0])
            stream.synchronize()
            self._graph.capture_begin(pool)  # `torch.cuda.graph` would empty the allocator's cache each time.
            try:
                for inputs in sets:
                    function(*inputs)
            finally:
                self._graph.capture_end()

    def microseconds(self) -> float:
        """The median time of one call."""
        return in_turn({"alone": self})["alone"]

    def samples(self, count: int) -> list[float]:
        """Microseconds per call in each of `count` replays. One more goes first, to keep the GPU busy."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) * 1e3 / len(self._sets) for start, end in itertools.pairwise(events)]

    def kernels(self) -> dict[str, float]:
        return by_kernel(events_of(self._graph.replay), len(self._sets))


class Profile:
    """For a function that a CUDA graph cannot hold. Its GPU time is the time in which any of its kernels runs."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> None:
        self._call = functools.partial(function, *sets[0])

    def samples(self, count: int) -> list[float]:
        self._call()
        return [busy(events_of(self._call))]

    def kernels(self) -> dict[str, float]:
        return by_kernel(events_of(self._call), 1)

    def clock(self) -> float:
        self._call()
        return statistics.median(on_the_clock(self._call) for _ in range(ROUNDS))


def in_turn(timers: Mapping[Name, Timer], rounds: int = ROUNDS) -> dict[Name, float]:
    """The median time of each. They take turns in a shuffled order, because a GPU slows down as it warms."""
    samples: dict[Name, list[float]] = {name: [] for name in timers}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(timers), len(timers)):
            samples[name] += timers[name].samples(3)
    return {name: statistics.median(found) for name, found in samples.items()}


def on_the_clock(run: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def events_of(run: Callable[[], Any]) -> list[Event]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    trace = profile.profiler.kineto_results  # `profile.events()` would take seconds for a call of `generate`.
    zero, cuda = trace.trace_start_ns(), torch.autograd.DeviceType.CUDA
    on_gpu = (e for e in trace.events() if e.device_type() == cuda and not e.is_hidden_event())
    return sorted(((e.start_ns() - zero) / 1e3, (e.end_ns() - zero) / 1e3, e.name()[:80]) for e in on_gpu)


def busy(events: Sequence[Event]) -> float:
    """The time in which any kernel runs. Kernels that overlap count their wait, so their sum would be more."""
    total, reached = 0.0, -math.inf
    for start, end, _ in events:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def by_kernel(events: Sequence[Event], calls: int) -> dict[str, float]:
    """The longest first."""
    times: dict[str, float] = collections.defaultdict(float)
    for start, end, name in events:
        times[name] += (end - start) / calls
    return {name: round(times[name], 2) for name in sorted(times, key=lambda name: -times[name])}


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
