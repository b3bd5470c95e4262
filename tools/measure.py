"""Measures one benchmark case on the GPU."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import random
import statistics
import time
import timeit
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._inductor.utils import fresh_cache
from torch.utils._pytree import tree_leaves

from tools.cases import Case, Contender

# Read bandwidth in bytes per second, by GPU. Other GPUs are measured with a sum.
BANDWIDTH = {"H100": 3.05e12, "H200": 4.4e12}
BF16_FLOPS = 790e12
_MOST_INPUT_SETS = 128
_REPEATS = 20
_ROUNDS = 7

Name = TypeVar("Name", bound=Hashable)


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
        """Microseconds per call in each kernel."""
        return _kernel_times(self._graph.replay, len(self._sets))


class Profile:
    """For a function that a CUDA graph cannot hold: its time is the sum of its kernels' durations."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> None:
        self._call = functools.partial(function, *sets[0])

    def samples(self, count: int) -> list[float]:
        self._call()
        return [sum(self.kernels().values())]

    def kernels(self) -> dict[str, float]:
        return _kernel_times(self._call, 1)


def _kernel_times(run: Callable[[], Any], calls: int) -> dict[str, float]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    times: collections.Counter[str] = collections.Counter()
    for event in profile.key_averages():
        times[event.key[:60]] += event.device_time_total / calls
    return {name: round(spent, 2) for name, spent in times.most_common() if spent}


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def in_turn(replays: Mapping[Name, Replay | Profile], rounds: int = _ROUNDS) -> dict[Name, float]:
    """The median time of each. They take turns in a shuffled order, because a GPU slows down as it warms."""
    samples: dict[Name, list[float]] = {name: [] for name in replays}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(replays), len(replays)):
            samples[name] += replays[name].samples(3)
    return {name: statistics.median(found) for name, found in samples.items()}


def host_microseconds(function: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """How long a call takes to return, in runs too short to fill the GPU's queue."""
    runs = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        runs.append(timeit.timeit(lambda: function(*inputs), number=50) / 50 * 1e6)
    return statistics.median(runs)


def check(case: Case, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
    """Raises unless the values agree with the case's oracle and the bits repeat."""
    result = function(*inputs)
    case.check(result, inputs)
    first = [tensor.clone() for tensor in _tensors(result)]
    for _ in range(_REPEATS * case.repeats):
        assert all(map(torch.equal, first, _tensors(function(*inputs)))), "the bits change from run to run"


def verdict(
    case: Case, contender: Contender, function: Callable[..., Any], inputs: Sequence[Any]
) -> dict[str, str]:
    """How the contender misses the oracle, if it does: an "error" of ours, or a peer's "deviation"."""
    own = dataclasses.replace(
        case, check=contender.check or case.check, repeats=case.repeats and contender.ours
    )
    try:
        check(own, function, inputs)
    except AssertionError as error:
        return {"error" if contender.ours else "deviation": " ".join(str(error).split())[-1500:]}
    return {}


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[-1500:]


def input_sets(make: Callable[[], Sequence[Any]], moved_bytes: float = math.inf) -> list[Sequence[Any]]:
    """Enough to overflow the L2 cache three times, also if a call reads only `moved_bytes` of its inputs."""
    sets = [make()]
    size = min(sum(t.numel() * t.element_size() for t in _tensors(sets[0])), moved_bytes)
    wanted = math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / max(size, 1))
    return sets + [make() for _ in range(min(max(wanted, 2), _MOST_INPUT_SETS) - 1)]


def floor(case: Case) -> float:
    """Microseconds that memory or the tensor cores need at the least."""
    name = torch.cuda.get_device_name()
    bandwidth = next((rate for gpu, rate in BANDWIDTH.items() if gpu in name), None)
    if bandwidth is None:
        bandwidth = 2**30 / Replay(torch.sum, [[torch.rand(2**28, device="cuda")]]).microseconds() * 1e6
    return max(case.moved_bytes / bandwidth, case.flops / BF16_FLOPS) * 1e6


class Measurement:
    """`prepare` compiles and checks, and may share the GPU. `time` must have it alone."""

    def __init__(self, case: Case, skip: Collection[str] = (), lock: Any = None) -> None:
        """Cases check their values one at a time, under `lock`: an oracle may need much of the GPU's memory."""
        self._case, self._lock = case, lock or contextlib.nullcontext()
        self._contenders = {name: c for name, c in case.contenders().items() if name not in skip}
        self._replays: dict[str, Replay | Profile] = {}
        self._results: dict[str, dict[str, Any]] = {}

    def prepare(self) -> None:
        torch.manual_seed(0)
        case = self._case
        sets = input_sets(case.inputs, case.moved_bytes) if case.is_captured else [case.inputs()]
        self._inputs = sets[0]
        # No contender pays for the start-up.
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device="cuda"))
        if self._case.op is not None:
            op = self._case.runs(self._case.op)
            op(*self._inputs)  # It compiles without the lock.
            with self._lock:
                check(self._case, op, self._inputs)
                torch.cuda.empty_cache()
        for name, contender in self._contenders.items():
            try:
                own = input_sets(contender.inputs, self._case.moved_bytes) if contender.inputs else sets
                self._results[name] = self._prepare(name, contender, own)
            except ImportError as error:
                self._results[name] = {"absent": str(error)}
            except Exception as error:
                self._results[name] = {"error": described(error)}

    def _prepare(self, name: str, contender: Contender, sets: Sequence[Sequence[Any]]) -> dict[str, Any]:
        with fresh_cache(delete=False):  # No contender finds kernels that another has compiled.
            function = contender.make()
            start = time.perf_counter()
            function(*sets[0])
            seconds = time.perf_counter() - start
        gc.collect()  # What the first call left in cycles would be freed during the second, and hide its peak.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = function(*sets[0])
        peak = torch.cuda.max_memory_allocated() - before
        found: dict[str, Any] = {
            "compile_seconds": seconds,
            "peak_bytes": peak,
            "workspace_bytes": peak - (torch.cuda.memory_allocated() - before),
        }
        del result
        if contender.ours or name in self._case.others:
            with self._lock:
                found |= verdict(self._case, contender, function, sets[0])
                torch.cuda.empty_cache()
        self._replays[name] = (Replay if self._case.is_captured else self._case.timer or Profile)(
            function, sets
        )
        torch.cuda.empty_cache()  # Other cases share the GPU.
        return found

    def time(self, profile: bool) -> dict[str, Any]:
        for name, microseconds in in_turn(self._replays).items():
            self._results[name]["microseconds"] = microseconds
        host = self._case.op and host_microseconds(self._case.op, self._inputs)
        for name, replay in self._replays.items():
            if hasattr(replay, "figures"):
                self._results[name]["figures"] = replay.figures()
            if profile and self._contenders[name].ours:
                self._results[name]["kernels"] = replay.kernels()
        gpu = torch.cuda.get_device_name()
        return {"gpu": gpu, "floor": floor(self._case), "host": host, "contenders": self._results}


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
