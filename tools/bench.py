"""Times this backend against eager PyTorch, Inductor, installed peers and the hardware's floor.

    python -m tools.bench "mhc_pre/*" --out bench-results

Cases compile side by side in processes of their own, each with a time limit and an empty cache.
They are then timed one at a time. A case that runs out of memory or misses a target beside others runs again alone.
A run that was interrupted goes on where it stopped, if the code, the GPU and the options are the same.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it also runs as a script

from tools import results, workers
from tools.cases import Case, all_cases, sweep
from tools.journal import Journal
from tools.measure import Measurement, described

_ROOT = Path(__file__).resolve().parent.parent


def _cases(args: argparse.Namespace) -> dict[str, Case]:
    return all_cases() | {case.name: case for case in sweep.cases(args.seed)}


def _prepare(args: argparse.Namespace, name: str, lock: Any) -> Callable[[], dict[str, Any]]:
    measurement = Measurement(_cases(args)[name], args.skip, lock)
    try:
        measurement.prepare()
    except (AssertionError, RuntimeError) as error:
        failed = {"error": described(error), "contenders": {}}
        return lambda: failed
    return functools.partial(measurement.time, args.profile)


def _wave(names: Sequence[str], args: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    return workers.measured(names, functools.partial(_prepare, args), args.limit)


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


def _conditions(args: argparse.Namespace) -> dict[str, Any]:
    """What two results must share to stand in one table."""
    folders = [_ROOT / folder for folder in ("fusion_backend", "lowerings", "patterns", "tools")]
    files = sorted(path for folder in folders for path in folder.rglob("*.*") if path.suffix != ".pyc")
    return {
        "code": hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest(),
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "skip": args.skip,
        "profile": args.profile,
    }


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
    journal = Journal(args.out, _conditions(args))
    left = [name for name in names if not journal.has(name)]
    for name, result in tqdm(_measured(left, args), initial=len(names) - len(left), total=len(names)):
        journal.add(name, result)
    ordered = journal.finish(names)
    print(results.table(ordered))
    results.chart(ordered, args.out / "chart.png")
    return 1 if results.failures(ordered) else 0


if __name__ == "__main__":
    sys.exit(main())
