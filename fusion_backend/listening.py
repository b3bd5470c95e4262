"""Brings what was found in each graph to the reports that are being collected.

A graph is reported when it runs, so a report also covers code that was compiled earlier.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fusion_backend.options import asks_for_invariance
from fusion_backend.report import Break, Findings, Report, ReportedMiss, users_line
from fusion_backend.scoped import setting

_listeners: dict[int, tuple[Report, int | None]] = {}  # by the report's `id`, with the thread that it follows
_is_quiet = contextvars.ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def collecting(all_threads: bool = False) -> Iterator[Report]:
    """Yields a report on the graphs of this backend that run inside."""
    from fusion_backend._torch import breaks

    report = Report()
    _listeners[id(report)] = report, None if all_threads else threading.get_ident()
    try:
        breaks.forget_skips()
        yield report
    finally:
        del _listeners[id(report)]


def break_listener(options: Mapping[str, Any]) -> Callable[[Sequence[tuple[str, int]], str], None]:
    """Hears the graph breaks of one `torch.compile`. Under batch invariance it warns, once for each line."""
    from fusion_backend._torch import breaks

    is_invariant, warned = asks_for_invariance(options), set[str]()
    if is_invariant:
        breaks.forget_skips()

    def listen(stack: Sequence[tuple[str, int]], reason: str) -> None:
        found = Break(users_line(stack), reason)
        _note_break(found)
        if is_invariant and found.source not in warned and not _is_quiet.get():
            warn_of_lost_invariance(Break(found.source, f"The graph breaks: {reason}"))
            warned.add(found.source)

    return listen


def warn_of_lost_invariance(found: Break) -> None:
    warnings.warn(
        f"{found.source}: not batch invariant: some of the model runs uncompiled. {found.reason}",
        stacklevel=2,
    )


def without_break_warnings() -> contextlib.AbstractContextManager[None]:
    """For a caller that gives the warning itself."""
    return setting(_is_quiet, True)


def _note_break(found: Break) -> None:
    """Dynamo meets a break again in each caller, and then in the function itself."""
    reason = found.reason
    for report in open_reports():
        if not any(
            other.source == found.source and other.reason.startswith(reason) for other in report.breaks
        ):
            report.breaks = [
                b for b in report.breaks if b.source != found.source or not reason.startswith(b.reason)
            ]
            report.breaks.append(found)


def open_reports() -> list[Report]:
    """Those that follow this thread."""
    return [report for report, thread in [*_listeners.values()] if thread in (None, threading.get_ident())]


class Record:
    """The findings of one compiled graph."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._told: weakref.WeakValueDictionary[int, Report] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def reported_by(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        if self.findings == Findings():
            return compiled

        @functools.wraps(compiled, assigned=())
        def call(*inputs: Any) -> Any:
            if _listeners:
                self._tell()
            return compiled(*inputs)

        return call

    def amend(self, misses: Sequence[ReportedMiss]) -> None:
        """For what goes wrong after the first run, when the backward pass is compiled."""
        with self._lock:
            for findings in [self.findings, *self._told.values()]:
                findings.misses += misses

    def _tell(self) -> None:
        with self._lock:
            for report in open_reports():
                if id(report) not in self._told:
                    self._told[id(report)] = report
                    report.add(self.findings)
