"""Keeps each result of a benchmark run as it arrives, so that an interrupted run can go on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tools import results


class Journal:
    def __init__(self, folder: Path, conditions: Mapping[str, Any]) -> None:
        """Takes over the results of an unfinished run in `folder`, if its `conditions` were the same."""
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._conditions = folder / "unfinished.json", conditions
        stored = json.loads(self._path.read_text()) if self._path.exists() else {}
        cases = stored.pop("cases", {})
        self._cases: dict[str, Any] = cases if stored == conditions else {}

    def has(self, name: str) -> bool:
        """A case that failed does not count: the interruption may be what killed it."""
        return name in self._cases and not results.errors(name, self._cases[name])

    def add(self, name: str, result: Mapping[str, Any]) -> None:
        self._cases[name] = result
        self._write(self._path, self._cases)

    def finish(self, names: Sequence[str]) -> dict[str, Any]:
        """Writes the results of `names`, in that order, to `results.json`."""
        cases = {name: self._cases[name] for name in names}
        self._write(self._path.with_name("results.json"), cases)
        self._path.unlink()
        return cases

    def _write(self, path: Path, cases: Mapping[str, Any]) -> None:
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps({**self._conditions, "cases": cases}, indent=1))
        draft.replace(path)
