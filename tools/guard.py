"""The guard against regressions. It compares ratios within a run, so that it holds on any GPU."""

from __future__ import annotations

from collections.abc import Mapping

from tools import results
from tools.results import Record

# A time differs by up to 10% between runs, so a ratio of two by up to 20%. Kinds of GPU differ in more.
MARGIN, MARGIN_BETWEEN_GPUS = 1.2, 1.4
SWEEP_MARGIN = 1.05  # over Inductor's time


def failures(record: Record, stored: Mapping[str, Record]) -> list[str]:
    return results.notes(record, "error") + regressions(record, stored)


def regressions(record: Record, stored: Mapping[str, Record]) -> list[str]:
    """Each of our times is taken over Inductor's, or else over that of the first peer that both runs have."""
    name, now = record["case"], results.figures(record)
    if name.startswith("sweep/"):
        before, margin = {"fusion": 1.0, "inductor": 1.0}, SWEEP_MARGIN
    elif name in stored:
        before = results.figures(stored[name])
        margin = MARGIN if stored[name]["gpu"] == record["gpu"] else MARGIN_BETWEEN_GPUS
    else:
        return []
    both = [who for who in now if who in before]
    other = (
        "inductor" if "inductor" in both else next((who for who in both if not results.is_ours(who)), None)
    )
    return [
        f"{name}, {who}: {ratio:.2f} times the time of {other}, where {most:.2f} is allowed"
        for who in filter(results.is_ours, both)
        if other and (ratio := now[who] / now[other]) > (most := margin * before[who] / before[other])
    ]
