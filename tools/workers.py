"""Measures cases in processes of their own, so that one that crashes or hangs costs only its own result."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from filelock import FileLock

# Takes a case's name and a lock that all workers share. Compiles the case, and returns the function that times it.
Prepare = Callable[[str, Any], Callable[[], dict[str, Any]]]


def measured(names: Sequence[str], prepare: Prepare, limit: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Prepares the cases side by side, then times each while the others wait. Both steps have `limit` seconds."""
    failed = {"error": f"it crashed, or took more than {limit} s", "contenders": {}}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(_Worker(name, prepare, folder)) for name in names}
        deadline = time.monotonic() + limit
        ready = {name for name, worker in workers.items() if worker.answer(deadline)}
        for name, worker in workers.items():
            result = worker.timed(limit) if name in ready else None
            yield name, result or failed


class _Worker(contextlib.AbstractContextManager["_Worker"]):
    def __init__(self, name: str, prepare: Prepare, folder: str) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "triton"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(name, prepare, folder, theirs))
        self._process.start()
        theirs.close()

    def answer(self, deadline: float) -> Any:
        """None if the worker is dead or late. A late one is stopped, or it would disturb the others' timings."""
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
        return self.__exit__()

    def timed(self, limit: float) -> Any:
        with contextlib.suppress(ConnectionError):
            self._pipe.send("go")
        return self.answer(time.monotonic() + limit)

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()


def _work(name: str, prepare: Prepare, folder: str, pipe: Connection) -> None:
    cache = tempfile.mkdtemp(dir=folder)
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    timed = prepare(name, FileLock(f"{folder}/lock"))  # The system frees a file's lock if its holder dies.
    pipe.send("ready")
    pipe.recv()
    pipe.send(timed())
    pipe.recv()  # Leaving now would disturb the next case's timing.
