"""Benchmark cases, one module per family. Each has a `cases()` that yields them."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Contender:
    """One way to run a case. `make` builds it, and may raise ImportError for a peer that is not installed."""

    make: Callable[[], Callable[..., Any]]
    inputs: Callable[[], Sequence[Any]] | None = None  # if they differ from the case's
    ours: bool = False  # then its values are checked, and that its bits repeat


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
    runs: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: (
        function
    )  # adds a backward pass, say

    def contenders(self) -> dict[str, Contender]:
        def compiled(backend: str, **options: Any) -> Callable[..., Any]:
            return self.runs(
                torch.compile(self.function, backend=backend, dynamic=False, options=options or None)
            )

        return {
            "fusion": Contender(lambda: compiled("fusion", **self.options), ours=True),
            "inductor": Contender(lambda: compiled("inductor")),
            "eager": Contender(lambda: self.runs(self.function)),
            **self.others,
        }


def all_cases() -> dict[str, Case]:
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return {case.name: case for module in modules for case in module.cases()}
