"""What a search yields."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value


@dataclass(frozen=True)
class Match:
    """A region to replace. `build` adds the new code just before `at`, and says what it replaces.

    It may replace any values from `at` on, but of views only slices. What the region's other nodes compute
    stays available to whoever else uses it.
    """

    at: Value
    build: Callable[[Builder], Mapping[Value, Any]]
    writes: Sequence[Value] = ()  # calls that write to their first argument, and whose work the new code does


@dataclass(frozen=True)
class Miss:
    """A region that resembles the pattern and is left to Inductor. `reason` says what to change."""

    at: Value
    reason: str


class NearMiss(Miss):
    """A miss of code that has only some of a skeleton."""


class Nearest(NearMiss):
    """The code that is most like a pattern which matches nothing."""
