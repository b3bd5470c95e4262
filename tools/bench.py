"""Times this backend against eager PyTorch, Inductor, installed peers and the hardware's floor.

    python -m tools.bench "mhc_pre/*" --out bench-results

Cases compile side by side in processes of their own, each with a time limit and an empty cache.
They are then timed one at a time. A case that runs out of memory or misses a target beside others runs again alone.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it also runs as a script

from tools import results
from tools.cases import Case, all_cases, sweep
from tools.measure import Measurement, described


def _cases(args: argparse.Namespace) -> dict[str, Case]:
    return all_cases() | {case.name: case for case in sweep.cases(args.seed)}


def _worker(name: str, args: argparse.Namespace, cache: str, pipe: Connection, lock: Any) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    measurement = Measurement(_cases(args)[name], args.skip, lock)
    failed = None
    try:
        measurement.prepare()
    except (AssertionError, RuntimeError) as error:
        failed = {"error": described(error), "contenders": {}}
    pipe.send("ready")
    pipe.recv()
    pipe.send(failed or measurement.time(args.profile))
    pipe.recv()  # Leaving now would disturb the next case's timing.


def _receive(pipe: Connection, deadline: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else None
    except EOFError:
        return None


def _wave(names: Sequence[str], args: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "triton"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        processes, pipes, lock = {}, {}, context.Lock()
        for at, name in enumerate(names):
            pipes[name], theirs = context.Pipe()
            processes[name] = context.Process(
                target=_worker, args=(name, args, f"{caches}/{at}", theirs, lock)
            )
            processes[name].start()
            theirs.close()
        deadline = time.monotonic() + args.limit
        ready = {name: pipe for name, pipe in pipes.items() if _receive(pipe, deadline)}
        for name in pipes.keys() - ready.keys():
            processes[name].kill()
        found = _time(ready, args.limit)
        for process in processes.values():
            process.kill()
    failed = {"error": f"it crashed, or took more than {args.limit} s", "contenders": {}}
    return ((name, found.get(name) or failed) for name in names)


def _time(pipes: Mapping[str, Connection], limit: float) -> dict[str, Any]:
    found = {}
    for name, pipe in pipes.items():
        pipe.send("go")
        found[name] = _receive(pipe, time.monotonic() + limit)
    return found


def _may_pass_alone(name: str, result: dict[str, Any]) -> bool:
    """Inductor tunes its kernels by timing them as it compiles, so on a busy GPU it may keep a slow one."""
    errors = results.errors(name, result)
    return bool(results.failures({name: result})) and all("out of memory" in error for error in errors)


def _measured(names: Sequence[str], args: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    crowded_out = []
    for at in range(0, len(names), args.workers):
        wave = names[at : at + args.workers]
        for name, result in _wave(wave, args):
            if len(wave) > 1 and _may_pass_alone(name, result):
                crowded_out.append(name)
            else:
                yield name, result
    for name in crowded_out:
        yield from _wave([name], args)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["*"], help="shell patterns for case names")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), help="folder for results.json and chart.png"
    )
    parser.add_argument(
        "--workers", type=int, default=min(os.cpu_count() or 1, 14), help="1 for true compile times"
    )
    parser.add_argument("--limit", type=int, default=900, help="seconds that a case may take")
    parser.add_argument("--skip", action="append", default=[], metavar="CONTENDER", help="leave this one out")
    parser.add_argument("--seed", type=int, action="append", default=[], help="draw sweep/SEED/* too")
    parser.add_argument("--profile", action="store_true", help="also give the time in each of our kernels")
    args = parser.parse_args()
    names = [name for name in _cases(args) if any(fnmatch.fnmatch(name, pattern) for pattern in args.cases)]
    if not names:
        parser.error(f"no case matches {args.cases}; --list shows them")
    if args.list:
        print("\n".join(names))
        return 0
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and there is none")
    if args.workers > 1:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    args.out.mkdir(parents=True, exist_ok=True)
    found: dict[str, Any] = {}
    for name, result in tqdm(_measured(names, args), total=len(names), unit="case"):
        found[name] = result
        ordered = {name: found[name] for name in names if name in found}
        (args.out / "results.json").write_text(
            json.dumps({"torch": torch.__version__, "cases": ordered}, indent=1)
        )
    print(results.table(ordered))
    results.chart(ordered, args.out / "chart.png")
    return 1 if results.failures(ordered) else 0


if __name__ == "__main__":
    sys.exit(main())
