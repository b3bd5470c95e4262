"""Times this backend against Inductor, installed peers and the hardware's floor.

    python -m tools.bench              # what docs/benchmarks.md shows, and the sweep
    python -m tools.bench --headline   # what the README shows
    python -m tools.bench "mhc_pre/*" --profile

Workers compile side by side, and all pause while one is timed. Results accumulate in the output folder, so the
same command goes on after an interruption. `make figures` writes them into the docs.
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import functools
import hashlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from tabulate import tabulate
from tqdm import tqdm

from tools import guard, results, tables, workers
from tools.cases import Case, all_cases, sweep
from tools.journal import Journal
from tools.measure import Measurement, failed
from tools.results import Record
from tools.sharing import SharedGpu, release
from tools.workers import Job

_BLOCK_LANES = 3


def jobs_of(cases: Iterable[Case], skip: Sequence[str] = ()) -> list[Job]:
    """The slowest to compile come first, so that no worker is left with one at the end.

    A few blocks come next. Their workers go on with blocks, and so leave the GPU's memory to the models.
    """
    slow: list[Job] = []
    quick: list[Job] = []
    for case in cases:
        contenders = {who: own for who, own in case.contenders().items() if who not in skip}
        groups = [(who,) for who in contenders] if case.is_model else [tuple(contenders)]
        for group in filter(None, groups):
            is_slow = any(contenders[who].is_slow for who in group)
            (slow if is_slow else quick).append(Job(case.name, group, is_apart=case.is_model))
    blocks = [job for job in quick if not job.is_apart]
    return [*dict.fromkeys(slow + blocks[:_BLOCK_LANES] + quick)]


def first_attempts(jobs: Sequence[Job], journal: Journal) -> list[Job]:
    return [job for job in jobs if _attempts(job, journal) == 0]


def second_attempts(jobs: Sequence[Job], journal: Journal, stored: Mapping[str, Record]) -> list[Job]:
    """The jobs that the other workers may have spoilt. A wrong value never gets a second chance."""
    records, found = journal.records(), []
    for job in (job for job in jobs if _attempts(job, journal) == 1):
        entries = [records[job.case]["contenders"][who] for who in job.contenders]
        reasons = [entry.get("error") or entry.get("absent", "") for entry in entries]
        crowded = [results.FULL in reason or reason == workers.LOST for reason in reasons]
        is_wrong = any("error" in entry and not own for entry, own in zip(entries, crowded, strict=True))
        is_slow = any(map(results.is_ours, job.contenders)) and guard.regressions(records[job.case], stored)
        if (any(crowded) or is_slow) and not is_wrong:
            found.append(job)
    return found


def _attempts(job: Job, journal: Journal) -> int:
    return min(journal.attempts(job.case, who) for who in job.contenders)


@functools.cache
def _cases(*seeds: int) -> dict[str, Case]:
    return all_cases() | {case.name: case for case in sweep.cases(seeds)}


def _work(args: argparse.Namespace, tunes_alone: bool, job: Job, pool: workers.Pool) -> dict[str, Any]:
    case, gpu = _cases(*args.seed)[job.case], SharedGpu(pool)
    if not case.is_model:  # No cold compile is timed, and Inductor's probe of the CPU can take a minute.
        torch._inductor.config.cpp.vec_isa_ok = True
    measurement = Measurement(case, gpu)
    with gpu.tuning_alone() if tunes_alone else contextlib.nullcontext():
        for who in job.contenders:
            measurement.prepare(who)
    result = measurement.time(args.profile)
    del measurement
    torch.compiler.reset()
    release()
    return result


def _run(jobs: Sequence[Job], args: argparse.Namespace, journal: Journal, is_second: bool = False) -> None:
    """Second attempts have more room, and Inductor tunes their kernels on a quiet GPU."""
    count = max(args.workers // 4, 1) if is_second else args.workers
    with contextlib.closing(
        workers.run(jobs, functools.partial(_work, args, is_second), count, args.limit)
    ) as ended:
        for job, result in tqdm(ended, total=len(jobs), unit="job", disable=not jobs):
            if isinstance(result, workers.Failure):
                contenders = _cases(*args.seed)[job.case].contenders()
                result = {
                    "contenders": {who: failed(contenders[who], result.reason) for who in job.contenders}
                }
            journal.add(job.case, result)
            for line in results.notes({"case": job.case, **result}, "error"):
                tqdm.write(line)


def summary(records: Sequence[Record]) -> str:
    """The kernels' shares, the peers' deviations and absences, and then the figures."""
    notes = [note for record in records for note in results.notes(record, "kernels", "deviation", "absent")]
    rows = [
        [record["case"], who, record.get("floor") or None, *map(entry.get, results.FIGURES)]
        for record in records
        for who, entry in record["contenders"].items()
        if "time" in entry
    ]
    headers = ["case", "contender", "floor, µs", "GPU, µs", "clock, µs", "peak MiB", "compile, s"]
    return "\n".join([*notes, tabulate(rows, headers, floatfmt=".1f")])


def _conditions() -> dict[str, str]:
    """What the contenders of a case must share to stand side by side."""
    folders = [results.ROOT / folder for folder in ("fusion_backend", "lowerings", "patterns")]
    files = sorted(path for folder in folders for path in folder.rglob("*.*") if path.suffix != ".pyc")
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]
    return {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__), "code": code}


def _selected(args: argparse.Namespace) -> Iterator[Case]:
    cases = _cases(*args.seed)
    asked = [*tables.HEADLINE] * args.headline + args.cases
    patterns = asked or [*tables.HEADLINE, *tables.SHOWN, "sweep/*"]
    names = (name for pattern in patterns for name in fnmatch.filter(cases, pattern))
    return (cases[name] for name in dict.fromkeys(names))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", help="shell patterns for case names; '*' takes those of no table too"
    )
    parser.add_argument("--headline", action="store_true", help="take the cases of the README")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="the folder of the results")
    parser.add_argument("--again", action="store_true", help="forget what the folder holds of these cases")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="jobs at a time")
    parser.add_argument("--limit", type=int, default=900, help="seconds that a job may take")
    parser.add_argument("--skip", action="append", default=[], metavar="CONTENDER", help="leave this one out")
    parser.add_argument("--seed", type=int, action="append", default=[], help="draw sweep/SEED/* too")
    parser.add_argument("--profile", action="store_true", help="also give the time in each of our kernels")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if not (cases := [*_selected(args)]):
        parser.error(f"no case matches {args.cases}; --list '*' shows them")
    if min(args.workers, args.limit) < 1:
        parser.error("--workers and --limit must be at least 1")
    names = [case.name for case in cases]
    if args.list:
        print("\n".join(names))
        return 0
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and there is none")
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(["tools.preloading"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too

    journal, stored = Journal(args.out, _conditions()), results.by_case(results.read(results.STORED))
    if args.again:
        journal.forget(names)
    jobs = jobs_of(cases, args.skip)
    left = first_attempts(jobs, journal)
    print(f"{args.out} holds {len(jobs) - len(left)} of {len(jobs)} jobs; --again would repeat those.")
    try:
        _run(left, args, journal)
        _run(second_attempts(jobs, journal, stored), args, journal, is_second=True)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from here.")

    records = [record for record in map(journal.records().get, names) if record]
    failures = [line for record in records for line in guard.failures(record, stored)]
    print(summary(records), *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
