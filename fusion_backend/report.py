"""What the backend did with a model."""

from __future__ import annotations

import collections
import functools
import inspect
import linecache
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import torch
from tabulate import tabulate

from fusion_backend.codegen.plan import Kernel

COMPILED_APART = (
    "hf.compile has compiled it"  # why an outer graph breaks at such a model, which loses nothing
)
_LIBRARIES = re.compile(rf"^{re.escape(torch.__path__[0])}/|/einops/")


@dataclass(frozen=True)
class ReportedMatch:
    """A fused region."""

    pattern: str
    source: str  # the user's file:line
    lines: tuple[str, ...] = field(default=(), compare=False, repr=False)  # each file:line of the region
    kernels: tuple[Kernel, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class ReportedMiss:
    """A region that resembles a pattern and was left to Inductor."""

    pattern: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}  {self.pattern} not fused: {self.reason}"


@dataclass(frozen=True)
class Break:
    """A graph break, or a function that ran uncompiled or stayed whole. No block across it, or in it, is seen."""

    source: str
    reason: str


class RetreatWarning(UserWarning):
    """Something failed inside this backend, and Inductor compiled the region instead."""


class ReportedNearest(ReportedMiss):
    """A miss that stands only while its pattern has no match in any graph."""


class Retreat(ReportedMiss):
    """A miss that is this backend's fault, or the device's."""


def retreat(regions: Sequence[ReportedMatch], error: Exception, part: str = "it") -> list[ReportedMiss]:
    """The misses of `regions`, which go to Inductor because of `error`."""
    cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
    reason = f"fusing {part} failed ({cause}), so Inductor compiles it."
    return [Retreat(region.pattern, region.source, reason) for region in regions]


def warn_of_retreats(misses: Iterable[ReportedMiss]) -> None:
    """One warning for all of them."""
    if lines := dict.fromkeys(str(miss) for miss in misses if isinstance(miss, Retreat)):
        warnings.warn("\n".join(lines), RetreatWarning, stacklevel=2)


@functools.cache
def warn_once(text: str) -> None:
    """For a retreat that is the same in every graph. `torch.compiler.reset` lets it be given again."""
    warnings.warn(text, RetreatWarning, stacklevel=2)


@dataclass
class Findings:
    matches: list[ReportedMatch] = field(default_factory=list)
    misses: list[ReportedMiss] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list, kw_only=True)

    def add(self, other: Findings) -> None:
        self.matches += other.matches
        matched = {match.pattern for match in self.matches}
        self.misses = [
            m
            for m in (*self.misses, *other.misses)
            if not (isinstance(m, ReportedNearest) and m.pattern in matched)
        ]
        self.kernels = list(dict.fromkeys([*self.kernels, *other.kernels]))
        self.breaks = list(dict.fromkeys([*self.breaks, *other.breaks]))


@dataclass(repr=False)
class Report(Findings):
    """What `explain` returns. It prints as a table."""

    output: Any = None

    def __repr__(self) -> str:
        rows = [(_short(match.source), match.pattern, "fused") for match in self.matches]
        rows += [(_short(miss.source), miss.pattern, f"not fused: {miss.reason}") for miss in self.misses]
        rows += [(_short(found.source), "", f"graph break: {found.reason}") for found in self.breaks]
        table = (
            tabulate(rows, headers=["source", "pattern", "result"], maxcolwidths=[None, None, 72])
            if rows
            else "Nothing to fuse."
        )
        names = ", ".join(dict.fromkeys(kernel.name for kernel in self.kernels))
        return f"{table}\n\nKernels: {names}" if names else table

    def to_html(self) -> str:
        """A page that needs no other file, with each region's source lines beside the kernels they became."""
        counts = collections.Counter((match, match.lines, match.kernels) for match in self.matches)
        shown = {kernel for match in self.matches for kernel in match.kernels}
        page = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
        return jinja2.Template(page, autoescape=True, trim_blocks=True).render(
            matches=[(match, n, _listing([match.source, *lines])) for (match, lines, _), n in counts.items()],
            misses=[(miss, _listing([miss.source])) for miss in dict.fromkeys(self.misses)],
            breaks=[(found, _listing([found.source])) for found in self.breaks],
            others=[kernel for kernel in self.kernels if kernel not in shown],
        )


def users_line(stack: Sequence[tuple[str, Any]]) -> str:
    """The `file:line` of the innermost frame outside PyTorch and einops."""
    theirs = [(file, line) for file, line in stack if not _LIBRARIES.search(file)] or stack
    return "{}:{}".format(*theirs[-1]) if theirs else "unknown:0"


def definition_of(model: Callable[..., Any]) -> str:
    """The `file:line` of a function, or of a module's `forward`."""
    code = getattr(inspect.unwrap(getattr(model, "forward", model)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown:0"


def _listing(sources: Iterable[str]) -> dict[str, list[tuple[int, str]]]:
    """The numbered text of each `file:line`, by file."""
    files: dict[str, set[int]] = {}
    for file, _, line in (source.rpartition(":") for source in sources):
        files.setdefault(file, set()).add(int(line))
    return {
        file: [(line, linecache.getline(file, line).rstrip()) for line in sorted(lines)]
        for file, lines in files.items()
    }


def _short(source: str) -> str:
    return Path(source).name
