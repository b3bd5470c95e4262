"""Measures one benchmark case on the GPU."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tools.cases import Case, Contender

# Read bandwidth in bytes per second, by card. Other cards are measured with a sum.
BANDWIDTH = {"H100": 3.05e12, "H200": 4.4e12}
BF16_FLOPS = 790e12
_MOST_INPUT_SETS = 128
_REPEATS = 20


class Replay:
    """A CUDA graph that calls a function once on each set of inputs."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> None:
        self._sets = sets
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*sets[0])
        with torch.cuda.graph(self._graph, stream=stream):
            for inputs in sets:
                function(*inputs)

    def microseconds(self) -> float:
        """The median time of one call."""
        samples: list[float] = []
        deadline = time.perf_counter() + 0.1
        while len(samples) < 7 or (len(samples) < 200 and time.perf_counter() < deadline):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._graph.replay()  # Keeps the GPU busy while the host queues the timed one.
            start.record()
            self._graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e3 / len(self._sets))
        return statistics.median(samples)

    def kernels(self) -> dict[str, float]:
        """Microseconds per call in each kernel."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        times = {
            event.key[:60]: event.device_time_total / len(self._sets) for event in profile.key_averages()
        }
        return {name: round(spent, 2) for name, spent in times.items() if spent}


def input_sets(make: Callable[[], Sequence[Any]], moved_bytes: float = math.inf) -> list[Sequence[Any]]:
    """Enough to overflow the L2 cache three times, also if a call reads only `moved_bytes` of its inputs."""
    sets = [make()]
    size = min(sum(t.numel() * t.element_size() for t in _tensors(sets[0])), moved_bytes)
    wanted = math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / max(size, 1))
    return sets + [make() for _ in range(min(max(wanted, 2), _MOST_INPUT_SETS) - 1)]


def floor(case: Case) -> float:
    """Microseconds that memory or the tensor cores need at the least."""
    name = torch.cuda.get_device_name()
    bandwidth = next((rate for card, rate in BANDWIDTH.items() if card in name), None)
    if bandwidth is None:
        bandwidth = 2**30 / Replay(torch.sum, [[torch.rand(2**28, device="cuda")]]).microseconds() * 1e6
    return max(case.moved_bytes / bandwidth, case.flops / BF16_FLOPS) * 1e6


class Measurement:
    """`prepare` compiles and checks, and may share the GPU. `time` must have it alone."""

    def __init__(self, case: Case, skip: Collection[str] = ()) -> None:
        self._case = case
        self._contenders = {name: c for name, c in case.contenders().items() if name not in skip}
        self._replays: dict[str, Replay] = {}
        self._results: dict[str, dict[str, Any]] = {}

    def prepare(self) -> None:
        torch.manual_seed(0)
        sets = input_sets(self._case.inputs, self._case.moved_bytes)
        torch.compile(lambda x: x.sin() + 1)(
            torch.ones(8, device="cuda")
        )  # No contender pays for the start-up.
        for name, contender in self._contenders.items():
            try:
                own = input_sets(contender.inputs, self._case.moved_bytes) if contender.inputs else sets
                self._results[name] = self._prepare(name, contender, own)
            except ImportError:
                continue
            except Exception as error:
                self._results[name] = {"error": f"{type(error).__name__}: {error}"[-1500:]}

    def _prepare(self, name: str, contender: Contender, sets: Sequence[Sequence[Any]]) -> dict[str, Any]:
        function = contender.make()
        start = time.perf_counter()
        function(*sets[0])
        seconds = time.perf_counter() - start
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = function(*sets[0])
        peak = torch.cuda.max_memory_allocated() - before
        found = {
            "compile_seconds": seconds,
            "peak_bytes": peak,
            "workspace_bytes": peak - (torch.cuda.memory_allocated() - before),
        }
        if contender.ours:
            self._case.check(result, sets[0])
            first = [tensor.clone() for tensor in _tensors(result)]
            for _ in range(_REPEATS):
                assert all(map(torch.equal, first, _tensors(function(*sets[0])))), (
                    "the bits change from run to run"
                )
        self._replays[name] = Replay(function, sets)
        return found

    def time(self, profile: bool) -> dict[str, Any]:
        for name, replay in self._replays.items():
            self._results[name]["microseconds"] = replay.microseconds()
        for name, replay in self._replays.items():
            if profile and self._contenders[name].ours:
                self._results[name]["kernels"] = replay.kernels()
        return {"card": torch.cuda.get_device_name(), "floor": floor(self._case), "contenders": self._results}


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
