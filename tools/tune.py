"""Searches tile configurations on a GPU, and writes the best to the tables that the plans read.

    python -m tools.tune "mhc/*"

A tile counts only if its values agree with each case's oracle and its bits repeat. Its score is the
geometric mean of its times. The stored tile stays unless another beats it by more than the noise.
"""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import itertools
import os
import random
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it also runs as a script

from fusion_backend._torch import inductor
from fusion_backend.codegen.device import trying
from tools.cases import Case, Search, all_searches
from tools.measure import check, input_sets
from tools.timers import Replay, in_turn

NOISE = 0.01


def candidates(search: Search, most: int) -> list[Any]:
    """The stored tile, then up to `most` others: first those that differ from it in one field."""
    stored = search.row.stored
    others = [
        dataclasses.replace(stored, **dict(zip(search.choices, values, strict=True)))
        for values in itertools.product(*search.choices.values())
    ]
    random.Random(0).shuffle(others)
    others.sort(key=lambda tile: sum(getattr(tile, f) != getattr(stored, f) for f in search.choices) > 1)
    return [stored, *[tile for tile in others if tile != stored][:most]]


def choose(stored: Any, times: Mapping[Any, Sequence[float]]) -> Any:
    """The tile to keep, of those that ran correctly."""
    scores = {tile: statistics.geometric_mean(found) for tile, found in times.items()}
    return min(scores, key=lambda tile: scores[tile] * (1 - NOISE * (tile == stored)))


def as_eager_call(case: Case, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The case with our kernels launched eagerly, so that they are planned anew for each tile."""
    if case.op is not None:
        return case.runs(case.op)
    torch.compiler.reset()
    fused = case.contenders()["fusion"].make()
    with mock.patch.object(inductor, "compile_graph", lambda graph, *_: graph.forward):
        fused(*inputs)
    return fused


def with_tile(search: Search, call: Callable[..., Any], tile: Any) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        # A backward pass on another thread would not see the tile.
        with trying(search.row, tile), torch.autograd.set_multithreading_enabled(False):
            return call(*inputs)

    return run


def _measure(search: Search, case: Case, tiles: Sequence[Any], threads: int) -> dict[Any, float | str]:
    """Each tile's microseconds, or why it has none."""
    sets = input_sets(case.inputs, case.moved_bytes)
    call = as_eager_call(case, sets[0])
    runs = {tile: with_tile(search, call, tile) for tile in tiles}
    found: dict[Any, float | str] = {}

    def attempt(tile: Any, step: Callable[[Callable[..., Any]], Any]) -> None:
        try:
            if tile not in found:
                step(runs[tile])
        except Exception as error:  # It does not compile, does not fit or is wrong.
            found[tile] = " ".join(f"{type(error).__name__}: {error}".split())[:100]

    with ThreadPoolExecutor(threads) as pool:  # Triton compiles without the interpreter's lock.
        list(pool.map(lambda tile: attempt(tile, lambda run: run(*sets[0])), tiles))
    for tile in tiles:
        attempt(tile, lambda run: check(case, run, sets[0]))
    return found | _time({tile: run for tile, run in runs.items() if tile not in found}, sets)


def _time(runs: Mapping[Any, Callable[..., Any]], sets: Sequence[Sequence[Any]]) -> dict[Any, float]:
    pool = torch.cuda.graph_pool_handle()
    return in_turn({tile: Replay(run, sets, pool) for tile, run in runs.items()}, rounds=3)


def _tune(search: Search, args: argparse.Namespace) -> bool:
    tiles = candidates(search, args.most)
    by_case = {case.name: _measure(search, case, tiles, args.threads) for case in search.cases}
    found: dict[Any, list[Any]] = {tile: [results[tile] for results in by_case.values()] for tile in tiles}
    times = {tile: row for tile, row in found.items() if not any(isinstance(cell, str) for cell in row)}
    best = choose(search.row.stored, times) if times else None
    ranked = [*sorted(times, key=lambda tile: statistics.geometric_mean(times[tile]))]
    rows = [
        [
            "chosen" if tile == best else "stored" if tile == search.row.stored else "",
            *(getattr(tile, name) for name in search.choices),
            *(cell if isinstance(cell, str) else round(cell, 2) for cell in found[tile]),
        ]
        for tile in dict.fromkeys([*ranked, *tiles])
    ]
    print(tabulate(rows, headers=[search.name, *search.choices, *by_case]), end="\n\n", flush=True)
    if best is not None and not args.dry_run:
        search.row.store(best, gpu=torch.cuda.get_device_name(), cases=list(by_case))
    return best is not None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="shell patterns for the rows' names")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--most", type=int, default=48, help="tiles to try for a row, beside the stored one")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="tiles to compile at once")
    parser.add_argument("--dry-run", action="store_true", help="print the times and write nothing")
    args = parser.parse_args()
    searches = [
        search
        for name, search in all_searches().items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.rows)
    ]
    if not searches:
        parser.error(f"no row matches {args.rows}; --list shows them")
    if args.list:
        print("\n".join(search.name for search in searches))
        return 0
    if not torch.cuda.is_available():
        parser.error("tuning needs a CUDA GPU, and there is none")
    failed = [search.name for search in searches if not _tune(search, args)]
    if failed:
        print(f"No tile ran correctly for {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
