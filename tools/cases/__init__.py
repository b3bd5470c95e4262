"""Benchmark cases, one module per family. Each has `cases()`, and may have `searches()` for the tuner."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusion_backend.codegen.tuning import Tuned


@dataclass(frozen=True)
class Contender:
    """One way to run a case. `make` builds it, and may raise ImportError for a peer that is not installed."""

    make: Callable[[], Callable[..., Any]]
    inputs: Callable[[], Sequence[Any]] | None = None  # if they differ from the case's
    ours: bool = False  # then a wrong value fails the run, and so do bits that change from call to call
    check: Callable[[Any, Sequence[Any]], None] | None = None  # if it differs from the case's
    is_slow: bool = False  # It takes minutes to compile or to tune itself, so it starts first.


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]  # plain PyTorch
    inputs: Callable[[], Sequence[Any]]  # new random tensors on the GPU
    check: Callable[[Any, Sequence[Any]], None]  # raises unless (result, inputs) agree with the oracle
    moved_bytes: int  # each input read once and each output written once
    flops: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # for this backend
    others: Mapping[str, Contender] = field(default_factory=dict)
    runs: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda run: run  # adds a backward pass, say
    is_captured: bool = True  # in a CUDA graph. Otherwise the profiler times it.
    repeats: bool = True  # whether its bits do. Inductor's own gradient of experts adds with atomics.
    op: Callable[..., Any] | None = None  # `function` as an eager call of our kernels, for the tuner
    timer: Callable[..., Any] | None = None  # takes the place of `timers.Profile`
    has_inductor: bool = True  # It is left out where it takes too long to compile.
    is_model: bool = (
        False  # Then each contender has a process of its own, and reports its clock and cold compile.
    )

    def compiled(self, backend: str, options: Mapping[str, Any]) -> Callable[..., Any]:
        return self.runs(
            torch.compile(self.function, backend=backend, dynamic=False, options=dict(options) or None)
        )

    def contenders(self) -> dict[str, Contender]:
        """A table shows each under its name. The names of ours begin with "fusion"."""
        found = {"fusion": Contender(lambda: self.compiled("fusion", self.options), ours=True)}
        if self.has_inductor:
            found["inductor"] = Contender(lambda: self.compiled("inductor", {}))
        return found | dict(self.others)


@dataclass(frozen=True)
class Search:
    """What the tuner tries for one row of a tile table, and the cases that it judges by."""

    row: Tuned[Any]
    choices: Mapping[str, Sequence[Any]]  # for some of the tile's fields; the others stay as they are
    cases: Sequence[Case]

    @property
    def name(self) -> str:
        return f"{self.row.file.parent.name}/{self.row.name}"


def all_cases() -> dict[str, Case]:
    return {case.name: case for case in _from_every_module("cases")}


def all_searches() -> dict[str, Search]:
    return {search.name: search for search in _from_every_module("searches")}


def _from_every_module(function: str) -> Iterator[Any]:
    for found in pkgutil.iter_modules(__path__):
        yield from getattr(importlib.import_module(f"{__name__}.{found.name}"), function, tuple)()
