"""Benchmark results as a table and as a chart."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tabulate import tabulate

from tools import targets

Results = Mapping[str, Mapping[str, Any]]


def errors(name: str, case: Mapping[str, Any]) -> list[str]:
    """A line for the case's own error, and for each contender's."""
    entries = {name: case} | {f"{name}, {who}": entry for who, entry in case["contenders"].items()}
    return [f"{label}: {entry['error']}" for label, entry in entries.items() if "error" in entry]


def failures(results: Results) -> list[str]:
    found: list[str] = []
    for name, case in results.items():
        found += errors(name, case)
        times = _times(case) | ({"floor": case["floor"]} if case.get("floor") else {})
        found += targets.lost(name, times, case.get("gpu", ""))
    return found


def _times(case: Mapping[str, Any]) -> dict[str, float]:
    return {
        who: entry["microseconds"] for who, entry in case["contenders"].items() if "microseconds" in entry
    }


def table(results: Results) -> str:
    """The kernels' shares, the peers' deviations and the failures, then microseconds per call."""
    rows, notes = [], []
    for name, case in results.items():
        times = _times(case)
        row: dict[str, Any] = {"case": name, "floor": case.get("floor"), **times}
        if "fusion" in times:
            ours = case["contenders"]["fusion"]
            row["× floor"] = times["fusion"] / case["floor"] if case["floor"] else None
            row["speed-up"] = times["inductor"] / times["fusion"] if "inductor" in times else None
            row["host"] = case.get("host")
            row["workspace MiB"] = ours["workspace_bytes"] / 2**20
            for who in ("fusion", "inductor"):
                row[f"peak MiB, {who}"] = (
                    case["contenders"][who]["peak_bytes"] / 2**20 if who in times else None
                )
        rows.append(row)
        notes += [
            f"{name}, {who}: {entry[note]}"
            for who, entry in case["contenders"].items()
            for note in ("kernels", "figures", "deviation")
            if note in entry
        ]
    entries = (pair for case in results.values() for pair in case["contenders"].items())
    notes += sorted({f"{who} is left out: {entry['absent']}" for who, entry in entries if "absent" in entry})
    gpus = sorted({case["gpu"] for case in results.values() if "gpu" in case})
    body = tabulate(rows, headers="keys", floatfmt=".2f", tablefmt="github")
    return "\n".join(
        [
            *notes,
            *failures(results),
            f"Microseconds on {', '.join(gpus)}; speed-up over Inductor; host time of an eager `ops` call.",
            "",
            body,
        ]
    )


def chart(results: Results, path: Path) -> None:
    """Each contender's time as a multiple of ours."""
    from matplotlib.figure import Figure

    timed = {name: times for name, case in results.items() if "fusion" in (times := _times(case))}
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(timed)), layout="constrained")
    axes = figure.subplots()
    for who in dict.fromkeys(who for times in timed.values() for who in times if who != "fusion"):
        points = [
            (times[who] / times["fusion"], at) for at, times in enumerate(timed.values()) if who in times
        ]
        axes.scatter(*zip(*points, strict=True), label=who, zorder=3)
    floors = [
        (results[name]["floor"] / times["fusion"], at) for at, (name, times) in enumerate(timed.items())
    ]
    if floors := [point for point in floors if point[0]]:  # A whole model has none.
        axes.scatter(*zip(*floors, strict=True), marker="|", color="black", label="floor")
    axes.axvline(1, color="grey")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    if axes.get_xlim()[1] < 10:
        axes.xaxis.set_minor_formatter("{x:g}×")
    axes.set_yticks(range(len(timed)), list(timed))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel("time as a multiple of this backend's (right of the line, we are faster)")
    figure.legend(loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=110)
