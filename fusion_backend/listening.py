"""Brings what was found in each graph to the reports that are being collected.

A graph is reported when it runs, so a report also covers code that was compiled earlier.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusion_backend.report import Break, Findings, Miss, Report, users_line

_listeners: dict[int, tuple[Report, int | None]] = {}  # by the report's `id`, with the thread that it follows
_hooks, _lock = contextlib.ExitStack(), threading.Lock()  # The hooks are in place while there is a listener.


@contextlib.contextmanager
def collecting(all_threads: bool = False) -> Iterator[Report]:
    """Yields a report on the graphs of this backend that run inside."""
    from fusion_backend._torch import breaks

    report = Report()
    with _lock:
        if not _listeners:
            _hooks.enter_context(breaks.overhearing(_note_break))
        _listeners[id(report)] = report, None if all_threads else threading.get_ident()
    try:
        breaks.forget_skips()
        yield report
    finally:
        with _lock:
            del _listeners[id(report)]
            if not _listeners:
                _hooks.close()


def _note_break(stack: Sequence[tuple[str, int]], reason: str) -> None:
    """Dynamo meets a break again in each caller, and then in the function itself."""
    found = Break(users_line(stack), reason)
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

    def amend(self, misses: Sequence[Miss]) -> None:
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
