"""Tells the user, once, that a compile is taking long and what it is doing."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

PATIENCE = 10.0  # seconds
_has_told = threading.Event()


@contextlib.contextmanager
def telling(describe: Callable[[], str]) -> Iterator[None]:
    """`describe` is called in another thread, if the block is the first in the process to outlast `PATIENCE`."""
    if _has_told.is_set():
        yield
        return
    timer = threading.Timer(PATIENCE, functools.partial(_tell, describe))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def forget() -> None:
    _has_told.clear()


def _tell(describe: Callable[[], str]) -> None:
    _has_told.set()
    log.warning("fusion-backend has been compiling for %.0f s. %s", PATIENCE, describe())
