"""What the backend did with a model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fusion_backend.codegen.plan import Kernel


@dataclass(frozen=True)
class Match:
    """A fused region."""

    pattern: str
    source: str  # the user's file:line


@dataclass(frozen=True)
class Miss:
    """A region that resembles a pattern and was left to Inductor."""

    pattern: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}  {self.pattern} not fused: {self.reason}"


class RetreatWarning(UserWarning):
    """Something failed inside this backend, and Inductor compiled the region instead."""


def retreat(regions: Sequence[Match], error: Exception) -> list[Miss]:
    """Warns once that `regions` go to Inductor, and returns their misses."""
    reason = (
        f"fusing it failed ({type(error).__name__}: {str(error).strip()[:300]}), so Inductor compiles it."
    )
    misses = [Miss(region.pattern, region.source, reason) for region in regions]
    warnings.warn("\n".join(map(str, misses)), RetreatWarning, stacklevel=2)
    return misses


@dataclass
class Findings:
    matches: list[Match] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)

    def add(self, other: Findings) -> None:
        self.matches += other.matches
        self.misses += other.misses
        self.kernels = list(dict.fromkeys([*self.kernels, *other.kernels]))


@dataclass(repr=False)
class Report(Findings):
    """What `explain` returns. It prints as a table."""

    output: Any = None

    def __repr__(self) -> str:
        rows = [(_short(match.source), match.pattern, "fused") for match in self.matches]
        rows += [(_short(miss.source), miss.pattern, f"not fused: {miss.reason}") for miss in self.misses]
        table = (
            tabulate(rows, headers=["source", "pattern", "result"], maxcolwidths=[None, None, 72])
            if rows
            else "Nothing to fuse."
        )
        names = ", ".join(dict.fromkeys(kernel.name for kernel in self.kernels))
        return f"{table}\n\nKernels: {names}" if names else table


def _short(source: str) -> str:
    return Path(source).name
