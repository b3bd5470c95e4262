"""Writes the tables and the chart of the docs from docs/benchmarks.jsonl.

    python -m tools.report bench-results/results.jsonl

The results of a run, if one is given, first take the place of the stored ones for the same cases.
"""

from __future__ import annotations

import argparse
import collections
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tools import chart, results, tables
from tools.cases import all_cases
from tools.results import Record

PAGES = [results.ROOT / "README.md", results.ROOT / "docs" / "benchmarks.md"]
CHART = results.ROOT / "docs" / "models.png"
MARKED = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- /figures -->)", re.S)


def filled(page: str, parts: Mapping[str, str]) -> str:
    """The blank line ends a table, which would otherwise swallow the marker."""
    return MARKED.sub(lambda marked: f"{marked[1]}{parts[marked[2]]}\n\n{marked[3]}", page)


def merged(stored: Iterable[Record], run: Iterable[Record]) -> dict[str, Record]:
    """Takes the cases of `run` that the docs show, unless we failed there, or a contender has yet to run."""
    found, cases = results.by_case(filter(_is_shown, stored)), all_cases()
    for record in filter(_is_shown, run):
        name, timed = record["case"], results.figures(record)
        is_unfinished = name in cases and cases[name].contenders().keys() - record["contenders"].keys()
        if results.notes(record, "error") or is_unfinished or all(map(results.is_ours, timed)):
            print(f"{name} is left out: it failed, or is unfinished")
            continue
        found[name] = _rounded(record)
    _check_one_gpu(found.values())
    return found


def _is_shown(record: Record) -> bool:
    return record["case"] in tables.SHOWN or record["case"].startswith(tables.SWEEP)


def _check_one_gpu(records: Iterable[Record]) -> None:
    by_gpu = collections.defaultdict(list)
    for record in records:
        by_gpu[record["gpu"]].append(record["case"])
    if len(by_gpu) > 1:
        counts = "; ".join(f"{len(own)} on {gpu}, such as {own[0]}" for gpu, own in by_gpu.items())
        raise SystemExit(f"The docs show one kind of GPU, so a run on another must have every case: {counts}")


def _rounded(record: Record) -> Record:
    """Only its figures, to five digits."""
    contenders = {
        who: {figure: float(f"{entry[figure]:.5g}") for figure in results.FIGURES if figure in entry}
        for who, entry in record["contenders"].items()
        if "time" in entry
    }
    return record | {"floor": round(record.get("floor", 0), 2), "contenders": contenders}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path, help="a results.jsonl that `make bench` wrote")
    path = parser.parse_args().run
    if path and not path.is_file():
        parser.error(f"{path} is not a file")
    stored = merged(results.read(results.STORED), results.read(path) if path else [])
    parts = tables.rendered(stored)
    results.write(results.STORED, (stored[name] for name in sorted(stored)))
    for page in PAGES:
        page.write_text(filled(page.read_text(), parts))
    chart.draw(stored, CHART)


if __name__ == "__main__":
    main()
