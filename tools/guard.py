"""The guard against regressions. It compares ratios within a run, so that it holds on any GPU."""

from __future__ import annotations

from collections.abc import Mapping

from tools import results
from tools.results import Record

NOISE = 1.1  # A time differs by up to this between runs.
MARGIN = 1.2  # for a ratio of two times
# An H200 has 1.44 times an H100's bandwidth, which may speed up one of two contenders alone.
MARGIN_BETWEEN_GPUS = 1.75
SWEEP_MARGIN = 1.05  # over Inductor's time


def failures(record: Record, stored: Mapping[str, Record]) -> list[str]:
    return results.notes(record, "error") + regressions(record, stored)


def regressions(record: Record, stored: Mapping[str, Record]) -> list[str]:
    """Each of our times is taken over Inductor's, or else over that of the first peer that both runs have."""
    name, now = record["case"], results.figures(record)
    least = 0.0  # Our time counts only above this multiple of its stored time.
    if name.startswith("sweep/"):
        before, margin = {"fusion": 1.0, "inductor": 1.0}, SWEEP_MARGIN
    elif name not in stored:
        return []
    elif stored[name]["gpu"] == record["gpu"]:
        # Inductor's tuning may find a faster kernel than it did then, and that is no regression of ours.
        before, margin, least = results.figures(stored[name]), MARGIN, NOISE
    else:
        before, margin = results.figures(stored[name]), MARGIN_BETWEEN_GPUS
    both = [who for who in now if who in before]
    other = (
        "inductor" if "inductor" in both else next((who for who in both if not results.is_ours(who)), None)
    )
    return [
        f"{name}, {who}: {ratio:.2f} times the time of {other}, where {most:.2f} is allowed"
        for who in filter(results.is_ours, both)
        if other and now[who] > least * before[who]
        if (ratio := now[who] / now[other]) > (most := margin * before[who] / before[other])
    ]
