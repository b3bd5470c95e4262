"""What the benchmark makes of its timings."""

import fnmatch

from tools import results, targets
from tools.cases import all_cases


def timed(floor=0.0, **microseconds):
    return {"floor": floor, "contenders": {who: {"microseconds": time} for who, time in microseconds.items()}}


def test_a_lost_target_is_a_failure():
    found = {
        "model/v4/prefill": timed(fusion=10, inductor=18),
        "model/v4/training": timed(fusion=10, inductor=18),
        "attention/32x8192": timed(floor=100, fusion=120),
        "einsum/bmk/129x128x384x128": timed(fusion=10),
    }
    assert [line.split(":")[0] for line in results.failures(found)] == [
        "model/v4/prefill",
        "attention/32x8192",
    ]


def test_each_target_names_a_case_and_its_contender():
    cases = all_cases()
    for pattern, other, _ in targets.TARGETS:
        assert any(other in {"floor", *cases[name].contenders()} for name in fnmatch.filter(cases, pattern))
