"""Keeps each job's result as it arrives, so that a benchmark can be run in parts, and on several machines."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tools import results
from tools.results import Record


class Journal:
    """Only results of the same `conditions` count. The others stay in the folder, for when theirs return."""

    def __init__(self, folder: Path, conditions: Mapping[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._conditions = folder / "journal.jsonl", conditions
        self._lines = results.read(self._path) if self._path.exists() else []

    def attempts(self, case: str, contender: str) -> int:
        return sum(line["case"] == case and contender in line["contenders"] for line in self._own())

    def records(self) -> dict[str, Record]:
        """For each case, the last attempt of each contender."""
        found: dict[str, Record] = {}
        for line in self._own():
            earlier = found.get(line["case"], {"contenders": {}})
            found[line["case"]] = earlier | line | {"contenders": earlier["contenders"] | line["contenders"]}
        return found

    def add(self, case: str, result: Mapping[str, Any]) -> None:
        self._lines.append({"case": case, **self._conditions, **result})
        self._write()

    def forget(self, cases: Collection[str]) -> None:
        self._lines = [line for line in self._lines if not (line["case"] in cases and self._is_own(line))]
        self._write()

    def _own(self) -> list[Record]:
        return [*filter(self._is_own, self._lines)]

    def _is_own(self, line: Record) -> bool:
        return self._conditions.items() <= line.items()

    def _write(self) -> None:
        results.write(self._path, self._lines)
        results.write(self._path.with_name("results.jsonl"), self.records().values())
