"""Benchmark cases that go wrong in the way that their names say."""

import os
import time
from pathlib import Path

from filelock import FileLock


def prepare(name, lock):
    with lock:
        if name == "dies with the lock":
            os._exit(1)
    running = FileLock(Path(lock.lock_file).with_name("running"))

    def timed():
        if name == "dies when timed":
            os._exit(1)
        if name == "hangs when timed":
            with running:
                time.sleep(3600)
        try:
            with running.acquire(blocking=False):
                return {"others running": False}
        except TimeoutError:
            return {"others running": True}

    return timed
