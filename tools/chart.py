"""The chart of the whole models: how much longer each other contender takes."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from tools import tables
from tools.results import Record, figures, is_ours

_PANELS = {"clock": "on the clock", "time": "GPU time"}


def digest(stored: tables.Stored) -> str:
    """Of what the chart shows. Its file holds this, so a stale chart can be told without drawing it."""
    return hashlib.sha256(json.dumps(_charted(stored), sort_keys=True).encode()).hexdigest()


def draw(stored: tables.Stored, path: Path) -> None:
    from matplotlib.figure import Figure

    records = _charted(stored)
    others = sorted({who for record in records for who in record["contenders"] if not is_ours(who)})
    figure = Figure(figsize=(10, 1.8 + 0.28 * len(records)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharex=True, sharey=True)
    for axes, (measured, label) in zip(panels, _PANELS.items(), strict=True):
        rows = [figures(record, measured) for record in records]
        for who in others:
            places = [at for at, times in enumerate(rows) if who in times]
            ratios = [rows[at][who] / rows[at]["fusion"] for at in places]
            axes.scatter(ratios, places, label=tables.title(who), zorder=3)
        axes.axvline(1, color="grey")
        axes.grid(alpha=0.3)
        axes.set_title(label)
    panels[0].set_xscale("log", base=2)
    panels[0].xaxis.set_major_formatter("{x:g}×")
    panels[0].set_yticks(range(len(records)), [record["case"] for record in records])
    panels[0].invert_yaxis()
    figure.supxlabel(f"Time as a multiple of this backend's, on an {records[0]['gpu']}", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=100, metadata={"Comment": digest(stored)})


def _charted(stored: tables.Stored) -> list[Record]:
    return [stored[case] for cases in tables.MODELS.values() for case in cases if case in stored]
