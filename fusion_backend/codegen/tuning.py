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


@dataclass(frozen=True)
class Table(Generic[T]):
    """The rows of `file` whose names begin with `prefix` and a slash, in their order there."""

    file: Path
    prefix: str
    kind: type[T]

    @functools.cached_property
    def rows(self) -> tuple[Tuned[T], ...]:
        names = (name for name in _table(self.file) if name.startswith(f"{self.prefix}/"))
        return tuple(Tuned(self.file, name, self.kind) for name in names)

    @property
    def stored(self) -> tuple[T, ...]:
        return tuple(row.stored for row in self.rows)

    def on(self, device: Device) -> tuple[T, ...]:
        return tuple(row.on(device) for row in self.rows)


@functools.cache
def _table(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text())
