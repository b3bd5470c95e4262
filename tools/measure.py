"""Compiles, checks and times the contenders of one benchmark case."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tools import results
from tools.cases import Case, Contender
from tools.results import Entry
from tools.sharing import SharedGpu, release
from tools.timers import ROUNDS, Profile, Replay, events_of, in_turn

# Read bandwidth in bytes per second, by GPU. Other GPUs are measured with a sum.
BANDWIDTH = {"H100": 3.05e12, "H200": 4.4e12}
BF16_FLOPS = 790e12
_MOST_INPUT_SETS, _MOST_INPUT_BYTES = 128, 16 * 2**30
_REPEATS = 20
_PROFILED_ROUNDS = 3  # The profiler is slow, and the other workers wait.


class Measurement:
    """`prepare` shares the GPU with the other workers, and `time` has it alone."""

    def __init__(self, case: Case, gpu: SharedGpu) -> None:
        self._case, self._gpu = case, gpu
        self._timers: dict[str, Any] = {}
        self._entries: dict[str, Entry] = {}
        torch.manual_seed(0)
        self._sets = gpu.admitted(lambda: self._made(case.inputs))

    def prepare(self, name: str) -> None:
        contender = self._case.contenders()[name]
        try:
            self._entries[name] = self._prepare(name, contender)
        except Exception as error:
            self._entries[name] = failed(contender, results.reason(error))

    def time(self, profile: bool) -> dict[str, Any]:
        case, entries = self._case, self._entries
        if case.is_model:  # First, because launches stay slower once the profiler has run.
            for name, timer in self._timers.items():
                entries[name]["clock"] = self._alone(timer.clock)
        if not case.is_captured:
            events_of(lambda: None)  # The profiler is slow to start, and the others need not wait for that.
        rounds = ROUNDS if case.is_captured else _PROFILED_ROUNDS
        times, least = self._alone(lambda: (in_turn(self._timers, rounds), floor(case)))
        for name, timer in self._timers.items():
            entries[name]["time"] = times[name]
            if profile and case.contenders()[name].ours:
                entries[name]["kernels"] = self._alone(timer.kernels)
        return {"floor": least, "contenders": entries}

    def _made(self, make: Callable[[], Sequence[Any]]) -> list[Sequence[Any]]:
        return input_sets(make, self._case.moved_bytes) if self._case.is_captured else [make()]

    def _prepare(self, name: str, contender: Contender) -> Entry:
        case, function, inputs = self._case, contender.make(), contender.inputs
        sets = self._step(self._made, inputs) if inputs else self._sets
        start = _processor_seconds()
        self._step(function, *sets[0])
        entry: Entry = {"cold": _processor_seconds() - start} if case.is_model else {}
        release()  # What the first call left in cycles would be freed during the second, and hide its peak.
        entry["mib"] = self._step(_peak_bytes, function, sets[0]) / 2**20
        if name != "inductor":
            entry |= self._step(verdict, case, contender, function, sets[0])
        timer = case.timer or (Replay if case.is_captured else Profile)
        self._timers[name] = self._step(timer, function, sets)
        return entry

    def _step(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._gpu.patiently(functools.partial(function, *args))
        finally:
            torch.cuda.empty_cache()

    def _alone(self, function: Callable[[], Any]) -> Any:
        return self._step(self._gpu.alone()(function))


def failed(contender: Contender, reason: str) -> Entry:
    """Only a failure of ours fails the run. A peer may not be installed, or not support the case."""
    return {"error" if contender.ours else "absent": reason}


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


def input_sets(make: Callable[[], Sequence[Any]], moved_bytes: float = math.inf) -> list[Sequence[Any]]:
    """Enough to overflow the L2 cache three times, also if a call reads only `moved_bytes` of its inputs.

    A case that does not count its bytes gives 0, and must read at least a sixteenth.
    """
    sets = [make()]
    size = max(sum(t.numel() * t.element_size() for t in _tensors(sets[0])), 1)
    read = min(size, moved_bytes or size / 16)
    wanted = math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / read)
    count = max(min(wanted, _MOST_INPUT_SETS, _MOST_INPUT_BYTES // size), 2)
    return sets + [make() for _ in range(count - 1)]


def floor(case: Case) -> float:
    """Microseconds that memory or the tensor cores need at the least."""
    name = torch.cuda.get_device_name()
    bandwidth = next((rate for gpu, rate in BANDWIDTH.items() if gpu in name), None)
    if bandwidth is None:
        bandwidth = 2**30 / Replay(torch.sum, [[torch.rand(2**28, device="cuda")]]).microseconds() * 1e6
    return max(case.moved_bytes / bandwidth, case.flops / BF16_FLOPS) * 1e6


def _peak_bytes(function: Callable[..., Any], inputs: Sequence[Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*inputs)
    return torch.cuda.max_memory_allocated() - before


def _processor_seconds() -> float:
    """Of this process and its compilers. Unlike the clock, they stand still while another worker is timed."""
    return sum(os.times()[:4])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
