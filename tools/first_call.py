"""Times the first call of benchmark cases in a new process: with empty caches, and then with warm ones.

python -m tools.first_call generate/llama/1
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from tabulate import tabulate

from tools.cases import all_cases


def _seconds(name: str, who: str, cache: str) -> float:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    case = all_cases()[name]
    inputs, function = case.inputs(), case.contenders()[who].make()
    start = time.perf_counter()
    function(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def cold_and_warm(name: str, who: str) -> list[float]:
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        return [pool.submit(_seconds, name, who, cache).result() for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", help="names that `python -m tools.bench --list` shows")
    names, cases = parser.parse_args().cases, all_cases()
    if unknown := [name for name in names if name not in cases]:
        parser.error(f"unknown case {unknown[0]!r}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and there is none")
    pairs = [
        (name, who) for name in names for who in ("fusion", "inductor") if who in cases[name].contenders()
    ]
    rows = [[*pair, *cold_and_warm(*pair)] for pair in pairs]
    print(tabulate(rows, ["case", "contender", "cold, s", "warm, s"], floatfmt=".1f", tablefmt="github"))


if __name__ == "__main__":
    main()
