"""What the benchmark makes of its timings."""

import argparse
import fnmatch
import json

import pytest
import torch

from tests.support import workers as troubled
from tools import bench, measure, results, targets, workers
from tools.cases import Case, Contender, all_cases
from tools.journal import Journal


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


@pytest.mark.parametrize(("gpu", "is_lost"), [("NVIDIA H200", True), ("NVIDIA H100 80GB HBM3", False)])
def test_a_target_cannot_be_lost_on_a_gpu_that_does_not_meet_it(gpu, is_lost):
    found = {"mhc_training/8192x4096": timed(fusion=10, inductor=27) | {"gpu": gpu}}
    assert bool(results.failures(found)) == is_lost


@pytest.mark.parametrize(("ours", "kind"), [(True, "error"), (False, "deviation")])
def test_a_wrong_value_fails_the_run_only_if_it_is_ours(ours, kind):
    case = Case("sin", torch.sin, tuple, lambda found, x: torch.testing.assert_close(found, x[0].sin()), 0)
    contender, inputs = Contender(tuple, ours=ours), [torch.ones(3)]
    assert not measure.verdict(case, contender, torch.sin, inputs)
    entry = measure.verdict(case, contender, torch.cos, inputs)
    found = {"sin": {"contenders": {"it": entry}}}
    assert "Greatest absolute difference" in entry[kind]
    assert entry[kind] in results.table(found)
    assert bool(results.failures(found)) == ours


def test_only_a_case_that_runs_out_of_memory_or_is_slow_runs_again_alone(monkeypatch):
    full, wrong = (
        {"error": "OutOfMemoryError: CUDA out of memory."},
        {"error": "the bits change from run to run"},
    )
    crowded = {
        "large inputs": full | {"contenders": {}},
        "large contender": {"contenders": {"inductor": full}},
        "crash": {"error": "it crashed, or took more than 9 s", "contenders": {}},
        "wrong op": wrong | {"contenders": {}},
        "sweep/slow": timed(fusion=2, inductor=1),
        "sweep/fast": timed(fusion=2, inductor=3),
        "wrong and large": {"contenders": {"fusion": wrong, "inductor": full}},
    }

    def wave(names, args):
        return [(name, crowded[name] if len(names) > 1 else timed(fusion=1)) for name in names]

    monkeypatch.setattr(bench, "_wave", wave)
    found = dict(bench._measured(list(crowded), argparse.Namespace(workers=7)))
    assert found == crowded | dict.fromkeys(
        ["large inputs", "large contender", "sweep/slow"], timed(fusion=1)
    )


def test_each_target_names_a_case_and_its_contender():
    cases = all_cases()
    for pattern, other, _ in targets.TARGETS:
        assert any(other in {"floor", *cases[name].contenders()} for name in fnmatch.filter(cases, pattern))


@pytest.mark.slow
def test_a_worker_that_dies_or_hangs_costs_only_its_own_result():
    names = ["dies with the lock", "hangs when timed", "dies when timed", "sound"]
    found = dict(workers.measured(names, troubled.prepare, limit=20))
    assert [name for name in names if "error" not in found[name]] == ["sound"]
    assert found["sound"] == {"others running": False}


@pytest.mark.parametrize(("code", "kept"), [("same", ["done"]), ("changed", [])])
def test_an_interrupted_run_keeps_what_the_same_code_measured(tmp_path, code, kept):
    first = Journal(tmp_path, {"code": "same"})
    first.add("done", timed(fusion=1))
    first.add("crashed", {"error": "it crashed", "contenders": {}})
    second = Journal(tmp_path, {"code": code})
    assert [name for name in ("done", "crashed", "not begun") if second.has(name)] == kept


def test_a_finished_run_is_not_resumed(tmp_path):
    journal = Journal(tmp_path, {"gpu": "H200"})
    journal.add("late", timed(fusion=2))
    journal.add("early", timed(fusion=1))
    cases = journal.finish(["early", "late"])
    assert list(cases) == ["early", "late"]
    assert json.loads((tmp_path / "results.json").read_text()) == {"gpu": "H200", "cases": cases}
    assert not Journal(tmp_path, {"gpu": "H200"}).has("early")
