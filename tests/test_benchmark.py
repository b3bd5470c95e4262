"""How the benchmark runs its jobs, and what it makes of their results."""

import functools
import os
import subprocess
import sys
import types

import pytest
import torch
from filelock import FileLock

from tests.support import workers as troubled
from tools import bench, guard, measure, results, routes, sharing, tables, timers, workers
from tools.cases import Case, Contender, all_cases, models
from tools.journal import Journal
from tools.workers import Failure, Job

OUT_OF_MEMORY = "OutOfMemoryError: CUDA out of memory."


def timed(case="case", gpu="H200", **times):
    return {"case": case, "gpu": gpu, "contenders": {who: {"time": time} for who, time in times.items()}}


@pytest.mark.parametrize(
    ("now", "fails"),
    [
        (timed(fusion=10.7, inductor=18.6), False),  # the noise, both ways at once
        (timed(fusion=30, inductor=60), False),
        (timed(fusion=13, inductor=20), True),
        (timed(fusion=10.5, inductor=14), False),  # Inductor tuned itself better.
        (timed(fusion=11.5, inductor=18), True),
        (timed(gpu="H100", fusion=15, inductor=20), False),
        (timed(gpu="H100", fusion=9, inductor=10), True),
        (timed(fusion=10, inductor=20, FLA=1), False),
        (timed(fusion=13, FLA=12), True),
        (timed(fusion=99), False),
        (timed("new", fusion=99, inductor=1), False),
        (timed("sweep/9/0", fusion=1.04, inductor=1), False),
        (timed("sweep/9/0", fusion=1.06, inductor=1), True),
    ],
)
def test_the_guard_compares_ratios_with_the_stored_ones(now, fails):
    assert bool(guard.failures(now, {"case": timed(fusion=10, inductor=20, FLA=12)})) == fails


@pytest.mark.parametrize(("ours", "kind"), [(True, "error"), (False, "deviation")])
def test_a_wrong_value_fails_the_run_only_if_it_is_ours(ours, kind):
    case = Case("sin", torch.sin, tuple, lambda found, x: torch.testing.assert_close(found, x[0].sin()), 0)
    contender, inputs = Contender(tuple, ours=ours), [torch.ones(3)]
    assert not measure.verdict(case, contender, torch.sin, inputs)
    entry = measure.verdict(case, contender, torch.cos, inputs)
    record = {"case": "sin", "contenders": {"it": entry}}
    assert "Greatest absolute difference" in entry[kind]
    assert entry[kind] in bench.summary([record]) + "".join(guard.failures(record, {}))
    assert bool(guard.failures(record, {})) == ours


def test_overlapping_kernels_count_once():
    assert timers.busy([(0, 10, "a"), (2, 4, "b"), (8, 12, "c"), (20, 21, "d")]) == 13


def test_the_tables_name_cases_whose_contenders_say_whose_they_are():
    cases = all_cases()
    assert set(tables.HEADLINE) <= set(tables.SHOWN) <= set(cases)
    for case in cases.values():
        assert all(own.ours == results.is_ours(who) for who, own in case.contenders().items())


def test_each_contender_of_a_model_is_a_job_and_the_slowest_start_first():
    cases = all_cases()
    assert bench.jobs_of(
        [cases["model/qwen3.5/prefill"], cases["attention/plain"]], skip=["FLA", "cuDNN"]
    ) == [
        Job("model/qwen3.5/prefill", ("inductor",), is_apart=True),
        Job("attention/plain", ("fusion", "inductor", "FlexAttention")),
        Job("model/qwen3.5/prefill", ("fusion",), is_apart=True),
    ]


def test_a_contender_changes_only_its_twin_of_the_model(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    case = all_cases()["model/bert/training"]
    model = models.model("bert", "cpu", hidden_size=48, intermediate_size=32, vocab_size=64).train()
    inputs, used = [model, torch.randint(1, 64, (2, 8))], []
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: used.append(1) or sdpa(*a, **k)
    )
    gradients = case.contenders()["SDPA"].make()(*inputs)
    case.check(gradients, inputs)
    assert (len(used), len(gradients)) == (2, 4)
    with pytest.raises(AssertionError, match="off by"):
        case.check([2 * gradient for gradient in gradients], inputs)


def test_only_a_job_that_others_may_have_spoilt_gets_a_second_attempt(tmp_path):
    wrong = {"error": "the bits change from run to run"}
    found = {
        "full": {"fusion": {"time": 1}, "inductor": {"absent": OUT_OF_MEMORY}},
        "lost": {"fusion": {"error": workers.LOST}, "inductor": {"absent": workers.LOST}},
        "sweep/slow": timed(fusion=2, inductor=1)["contenders"],
        "sweep/fast": timed(fusion=2, inductor=3)["contenders"],
        "no peer": {"fusion": {"time": 1}, "inductor": {"absent": "ImportError"}},
        "wrong and full": {"fusion": wrong, "inductor": {"absent": OUT_OF_MEMORY}},
    }
    journal, jobs = Journal(tmp_path, {"gpu": "H200"}), [Job(name, ("fusion", "inductor")) for name in found]
    for expected in (["full", "lost", "sweep/slow"], []):
        for name, contenders in found.items():
            journal.add(name, {"contenders": contenders})
        assert [job.case for job in bench.second_attempts(jobs, journal, {})] == expected


def test_results_accumulate_under_the_conditions_that_they_were_measured_in(tmp_path):
    def add(gpu, **times):
        Journal(tmp_path, {"gpu": gpu}).add("case", {"contenders": timed(**times)["contenders"]})

    add("H200", fusion=1)
    add("H100", fusion=2, FLA=3)
    add("H200", inductor=4)
    assert results.read(tmp_path / "results.jsonl") == [timed(fusion=1, inductor=4)]
    journal, jobs = Journal(tmp_path, {"gpu": "H200"}), [Job("case", (who,)) for who in ("fusion", "FLA")]
    assert bench.first_attempts(jobs, journal) == jobs[1:]
    journal.forget(["case"])
    assert bench.first_attempts(jobs, journal) == jobs
    assert not bench.first_attempts(jobs, Journal(tmp_path, {"gpu": "H100"}))


def test_a_step_that_runs_out_of_memory_waits_for_room_and_keeps_new_jobs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing.time, "sleep", lambda seconds: None)
    lock, was_locked = FileLock(tmp_path / "lock"), []

    def step(*errors):
        was_locked.append(lock.is_locked)
        raise RuntimeError(errors[len(was_locked) - 1])

    with pytest.raises(RuntimeError, match="another"):
        sharing.SharedGpu(types.SimpleNamespace(lock=lock)).patiently(lambda: step(OUT_OF_MEMORY, "another"))
    assert [*was_locked, lock.is_locked] == [False, True, False]


def ran(jobs, folder, count, limit=600):
    return {
        job.case: found
        for job, found in workers.run(jobs, functools.partial(troubled.work, folder), count, limit)
    }


def test_a_job_that_is_alone_pauses_the_others_and_their_children(tmp_path):
    found = ran([Job("neighbour"), Job("alone")], tmp_path, count=2)
    assert found["alone"] == 0
    assert isinstance(found["neighbour"], int)


def test_a_worker_is_used_again_unless_a_job_is_apart_or_fails(tmp_path):
    names = ["first", "apart", "second", "raises", "dies with the lock", "dies alone", "last"]
    found = ran([Job(name, is_apart=name == "apart") for name in names], tmp_path, count=1)
    assert found["first"] == found["second"]
    assert len({found["first"], found["apart"], found["last"]}) == 3
    assert found["raises"] == Failure("ValueError: no")
    assert found["dies with the lock"] == found["dies alone"] == Failure(workers.LOST)


@pytest.mark.slow
def test_a_worker_that_hangs_costs_only_its_own_result(tmp_path):
    found = ran([Job("hangs"), Job("hangs alone"), Job("sound")], tmp_path, count=2, limit=15)
    assert [name for name in found if not isinstance(found[name], Failure)] == ["sound"]


@pytest.mark.slow
def test_what_the_workers_are_forked_from_does_not_start_cuda():
    script = (
        "import os, torch\n"
        "torch.cuda.is_available = lambda: os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] == '1' or os._exit(1)\n"
        "torch.cuda._lazy_init = torch._C._cuda_getDeviceCount = lambda: os._exit(1)\n"
        "import tools.preloading\n"
    )
    plain = {name: value for name, value in os.environ.items() if "NVML" not in name}
    subprocess.run([sys.executable, "-c", script], cwd=results.ROOT, env=plain, check=True)


@pytest.mark.parametrize(
    ("mib", "read_mib", "count"), [(1024, 1024, 2), (15, 15, 10), (1024, 1, 16), (1, 0, 128), (600, 0, 4)]
)
def test_inputs_overflow_the_l2_cache_and_fit_the_gpu(mib, read_mib, count, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda: types.SimpleNamespace(L2_cache_size=50 << 20)
    )
    sets = measure.input_sets(lambda: [torch.empty(mib << 18, device="meta")], read_mib << 20)
    assert len(sets) == count


def test_fla_gets_only_the_arguments_that_it_names(monkeypatch):
    def kernel(q, beta=None, **unknown):
        return q, beta, unknown

    code = types.SimpleNamespace(torch_recurrent_gated_delta_rule=None)
    monkeypatch.setitem(sys.modules, "modeling", code)
    library = types.SimpleNamespace(fused_recurrent_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", library)
    model = type("Model", (), {"__module__": "modeling"})()
    model.forward = lambda: code.torch_recurrent_gated_delta_rule(1, beta=2, use_cache=True)
    routes.fla("forward")(model)
    assert model.forward() == (1, 2, {})
