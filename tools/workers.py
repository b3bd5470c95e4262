"""Runs jobs in a pool of processes. A job can pause the others, and one that dies or hangs costs only its result."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from filelock import FileLock

from tools import results

LOST = "its process died, or took too long"
_PAUSE, _RESUME = "pause the others", "resume the others"
_SHARE_ALONE = 0.2  # of the time limit, for which a job may keep the others waiting at one time
_SETTLING = 0.5  # seconds after a worker's end, in which the driver may still be clearing its memory


@dataclass(frozen=True)
class Job:
    case: str
    contenders: tuple[str, ...] = ()
    is_apart: bool = False  # It gets a new process with empty caches, which runs nothing else.


@dataclass(frozen=True)
class Failure:
    """Takes the place of a job's result."""

    reason: str


class Pool:
    """What a job has of the other processes."""

    def __init__(self, pipe: Connection, folder: str) -> None:
        self._pipe = pipe
        self.lock = FileLock(f"{folder}/lock")  # The system frees a file's lock if its holder dies.

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Stops the other workers, and their compilers. Do not take `lock` inside: a stopped one may hold it."""
        self._pipe.send(_PAUSE)
        self._pipe.recv()
        try:
            yield
        finally:
            self._pipe.send(_RESUME)


Work = Callable[[Job, Pool], Any]


def run(jobs: Sequence[Job], work: Work, count: int, limit: float) -> Generator[tuple[Job, Any], None, None]:
    """Starts the jobs in order, `count` at a time, and yields each as it ends. Pauses do not count in `limit`."""
    waiting, busy = list(jobs), dict[Any, _Worker]()
    settled = 0.0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        while waiting or busy:
            while waiting and len(busy) < count:
                worker = stack.enter_context(contextlib.closing(_Worker(work, folder)))
                worker.begin(waiting.pop(0), limit)
                busy[worker.pipe] = worker
            first = min(busy.values(), key=lambda worker: worker.deadline)
            ready = wait(list(busy), max(first.deadline - time.monotonic(), 0))
            worker = busy[ready[0]] if ready else first
            message = worker.receive(0)
            if message == _PAUSE:
                with _paused([other for other in busy.values() if other is not worker]):
                    time.sleep(max(settled - time.monotonic(), 0))
                    worker.send(None)
                    message = worker.receive(limit * _SHARE_ALONE)
            if message == _RESUME:
                continue
            job, following = worker.job, next((job for job in waiting if not job.is_apart), None)
            if following and not job.is_apart and not isinstance(message, Failure):
                waiting.remove(following)
                worker.begin(following, limit)
            else:
                busy.pop(worker.pipe).close()
                settled = time.monotonic() + _SETTLING
            yield job, message


@contextlib.contextmanager
def _paused(workers: Sequence[_Worker]) -> Iterator[None]:
    start = time.monotonic()
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for worker in workers:
            worker.signal(signal.SIGCONT)
            worker.deadline += time.monotonic() - start


class _Worker:
    def __init__(self, work: Work, folder: str) -> None:
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self._process: Any = context.Process(target=_serve, args=(work, folder, theirs))
        self._process.start()
        theirs.close()

    def begin(self, job: Job, limit: float) -> None:
        self.job, self.deadline = job, time.monotonic() + limit
        self.send(job)

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` finds that it is dead.
            self.pipe.send(message)

    def receive(self, seconds: float) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll(seconds):
                return self.pipe.recv()
        return Failure(LOST)

    def signal(self, number: int) -> None:
        """To the worker's process group, or to the worker if it has none yet."""
        for send in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                return send(self._process.pid, number)

    def close(self) -> None:
        if not self.pipe.closed:
            self.signal(signal.SIGKILL)
            self._process.join()
            self.pipe.close()


def _serve(work: Work, folder: str, pipe: Connection) -> None:
    os.setpgrp()
    cache = tempfile.mkdtemp(dir=folder)
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    pool = Pool(pipe, folder)
    while True:
        job = pipe.recv()
        try:
            result = work(job, pool)
        except Exception as error:
            traceback.print_exc()
            result = Failure(results.reason(error))
        pipe.send(result)
