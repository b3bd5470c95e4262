"""Benchmark jobs that go wrong in the way that their names say."""

import os
import subprocess
import time
from pathlib import Path


def work(folder, job, pool):
    """Returns its process's id, but "alone" returns how much the child of "neighbour" wrote during its pause."""
    beats = Path(folder, "beats")
    if job.case == "dies with the lock":
        with pool.lock:
            os._exit(1)
    if job.case == "raises":
        raise ValueError("no")
    if job.case == "hangs":
        time.sleep(3600)
    if job.case in ("dies alone", "hangs alone"):
        with pool.alone():
            os._exit(1) if job.case == "dies alone" else time.sleep(3600)
    if job.case == "neighbour":
        subprocess.run(f"until [ -e {folder}/end ]; do echo >> {beats}; sleep 0.01; done", shell=True)
    if job.case == "alone":
        _wait_for(beats.exists)
        with pool.alone():
            time.sleep(0.1)  # A signal takes a moment to arrive.
            before = beats.stat().st_size
            time.sleep(0.2)
            written = beats.stat().st_size - before
        _wait_for(lambda: beats.stat().st_size > before)
        Path(folder, "end").touch()
        return written
    with pool.lock:
        return os.getpid()


def _wait_for(condition):
    while not condition():
        time.sleep(0.01)
