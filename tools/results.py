"""Files of benchmark results. Each line is one case, as JSON:

    {"case": ..., "gpu": ..., "torch": ..., "code": a hash of the backend, "floor": ..., "contenders": {name: entry}}

An entry has what was measured of `FIGURES`. It may also have an "error" (of ours), a "deviation" from the
oracle (of a peer), the reason why a peer is "absent", and the time in each of its "kernels".
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "docs" / "benchmarks.jsonl"
# Microseconds on the GPU and on the clock, peak MiB, and processor seconds of a cold compile.
FIGURES = ("time", "clock", "mib", "cold")
FULL = "out of memory"  # in the message of each such error

Entry = dict[str, Any]
Record = dict[str, Any]


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def by_case(records: Iterable[Record]) -> dict[str, Record]:
    """A later record takes the place of an earlier one."""
    return {record["case"]: record for record in records}


def write(path: Path, records: Iterable[Record]) -> None:
    """An interruption leaves the old file or the new one."""
    draft = path.with_suffix(".tmp")
    draft.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    draft.replace(path)


def reason(error: Exception) -> str:
    """As an entry holds it."""
    return f"{type(error).__name__}: {error}"[-1500:]


def is_ours(contender: str) -> bool:
    return contender.startswith("fusion")


def figures(record: Record, figure: str = "time") -> dict[str, float]:
    """Of each contender that has it."""
    return {who: entry[figure] for who, entry in record["contenders"].items() if figure in entry}


def notes(record: Record, *kinds: str) -> list[str]:
    entries = record["contenders"].items()
    return [f"{record['case']}, {who}: {own[kind]}" for who, own in entries for kind in kinds if kind in own]
