"""Tile tables: JSON files that `tools/tune.py` writes and that plans read."""

from __future__ import annotations

import dataclasses
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from fusion_backend.codegen.device import Device

T = TypeVar("T")


@dataclass(frozen=True)
class Tuned(Generic[T]):
    """The row `name` of the table in `file`. Its "tile" holds the fields of the dataclass `kind`."""

    file: Path
    name: str
    kind: type[T]

    @functools.cached_property
    def stored(self) -> T:
        return self.kind(**_table(self.file)[self.name]["tile"])

    def on(self, device: Device) -> T:
        """The tile for a plan: the stored one, unless the tuner is trying another."""
        return device.tile(self, self.stored)

    def store(self, tile: Any, **notes: Any) -> None:
        """Rewrites this row, for later processes. `notes` say how the tile was measured."""
        rows = json.loads(self.file.read_text()) | {self.name: {"tile": dataclasses.asdict(tile), **notes}}
        lines = (f" {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
        self.file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@functools.cache
def _table(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text())
