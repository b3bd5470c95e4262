"""The backend's options, report and caches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import custom_graph_pass
from torch._inductor.utils import run_and_get_code

import fusion_backend
from fusion_backend import explain
from fusion_backend.testing import assert_fuses, record_launches, through_inductor
from tests.support.contractions import long_sum, long_sum_inputs
from tests.support.mhc.spellings import block, mhc_inputs
from tests.support.running import INTERPRET, compiled

pre_step = block()


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        (
            {"options": {"fusion.interpet": True}},
            "fusion.disable, fusion.batch_invariant, fusion.verify, fusion.interpret",
        ),
        ({"options": {"fusion.disable": ["mhc"]}}, "unknown pattern 'mhc'.*mhc_pre"),
        ({"options": {"fusion.disable": "mhc_pre"}}, "list of pattern names"),
        ({"options": {"fusion.interpret": "yes"}}, "True or False"),
        ({"options": {"no_such_inductor_option": 1}}, "no_such_inductor_option"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_bad_options_are_named(kwargs, words):
    with pytest.raises(Exception, match=words):
        torch.compile(lambda x: x + 1, backend="fusion", **kwargs)(torch.ones(1))


def test_modes_reach_inductor_and_leak_nowhere(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "fusion_backend._torch.inductor.compile_fx", lambda gm, _, **kw: seen.append(kw) or gm
    )
    torch.compile(lambda x: x + 1, backend=fusion_backend.backend, mode="reduce-overhead")(torch.ones(1))
    assert seen[0]["config_patches"] == {"triton.cudagraphs": True}
    assert not torch._inductor.config.triton.cudagraphs


def test_a_users_inductor_pass_still_runs():
    class Counting(custom_graph_pass.CustomGraphPass):
        graphs = 0

        def __call__(self, graph):
            Counting.graphs += 1

        def uuid(self):
            return None

    explain(pre_step, options=INTERPRET | {"post_grad_custom_pre_pass": Counting()})(*mhc_inputs(3))
    assert Counting.graphs == 1


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this kind of pass is newer")
def test_a_users_pass_is_told_whether_it_is_inference():
    told = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            told.append(is_inference)

        def uuid(self):
            return None

    options = {"post_grad_custom_pre_pass": Aware()}
    assert_fuses(long_sum, *long_sum_inputs(), patterns=["einsum"], options=options)
    assert told == [True]


@pytest.mark.slow
def test_the_cpp_wrapper_calls_ops_of_one_result_and_of_several():
    def both(a, b, *streams):
        return long_sum(a, b), pre_step(*streams)

    inputs = *long_sum_inputs(), *mhc_inputs(3)
    patterns, options = ["einsum", "mhc_pre"], {"cpp_wrapper": True}
    assert_fuses(both, *inputs, patterns=patterns, options=options, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"fusion.verify": True}], ids=["plain", "verified"])
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_function_is_compiled_ahead_of_time_saved_and_loaded(options, tmp_path):
    fast = torch.compile(long_sum, backend="fusion", options=INTERPRET | options, fullgraph=True)
    inputs, file = long_sum_inputs(dtype=torch.float32), str(tmp_path / "function")
    with through_inductor():  # Its kernels are then known to Inductor, as on a GPU.
        explain(long_sum, options=INTERPRET)(*inputs)
    fast.aot_compile((inputs, {})).save_compiled_function(file)
    with open(file, "rb") as saved, record_launches() as launched:
        torch.testing.assert_close(torch.compiler.load_compiled_function(saved)(*inputs), long_sum(*inputs))
    assert len(launched) == 1


def test_a_graph_with_nothing_to_fuse_gets_inductors_own_code():
    def mlp(x, w):
        hidden = torch.nn.functional.rms_norm(x, (8,)) @ w
        return hidden.relu_() + hidden

    def code(function):
        with torch._inductor.config.patch(force_disable_caches=True):
            source = run_and_get_code(function, torch.randn(4, 8), torch.randn(8, 8))[1][0]
        return [line for line in source.splitlines() if not line.strip().startswith("#")]

    assert code(compiled(mlp)) == code(torch.compile(mlp))


def test_the_report_reads_as_a_table(calls):
    def two_blocks(x, *weights):
        first = pre_step(x, *weights)
        torch._dynamo.graph_break()
        return first, pre_step(*mhc_inputs(2, n=9))

    report = explain(two_blocks, options=INTERPRET)(*mhc_inputs(3))
    lines = str(report).splitlines()
    assert lines[0].split() == ["source", "pattern", "result"]
    assert lines[2].split()[1:] == ["mhc_pre", "fused"]
    assert "not fused: the product is 99 wide" in lines[3]
    assert lines[-1] == "Kernels: mhc_pre_product, mhc_pre_finish"
    file, line = report.matches[0].source.rsplit(":", 1)
    assert "flat @ w.T" in Path(file).read_text().splitlines()[int(line) - 1]


def test_explain_is_not_stopped_by_the_recompile_limit_and_does_not_use_it_up(calls):
    inputs = mhc_inputs(2)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert all(explain(pre_step, options=INTERPRET)(*inputs).matches for _ in range(3))
        compiled(pre_step, fullgraph=True)(*inputs)
    assert calls.count("mhc_pre") == 4


WARM_RUN = """
import json, torch
from torch._dynamo.utils import counters
import fusion_backend
from tests.support.running import INTERPRET
from tests.support.mhc.spellings import mhc_inputs
from tests.support.mhc.post import layers

torch.manual_seed(0)
x, *weights = mhc_inputs(3, dtype=torch.float32)
report = fusion_backend.explain(layers, options=INTERPRET)(x.requires_grad_(), *weights, 1, sublayer=lambda y: y)
report.output.backward(report.output.detach())
print(json.dumps({
    "hits": counters["inductor"]["fxgraph_cache_hit"], "matches": len(report.matches),
    "kernels": len(report.kernels), "results": [report.output.sum().item(), x.grad.sum().item()],
}))
"""


@pytest.mark.slow
def test_a_warm_cache_is_used_until_a_template_changes(tmp_path):
    package = tmp_path / "fusion_backend"
    shutil.copytree(Path(fusion_backend.__file__).parent, package)
    environment = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }

    def run():
        output = subprocess.check_output([sys.executable, "-c", WARM_RUN], cwd=tmp_path, env=environment)
        return json.loads(output.splitlines()[-1])

    cold, warm = run(), run()
    assert (cold.pop("hits"), warm.pop("hits")) == (0, 2)
    assert warm == cold
    template = package / "lowerings/mhc/mhc_pre_finish.py.jinja"
    template.write_text(
        template.read_text().replace("{{ mix.code.store }}", "pre0 *= 2\n{{ mix.code.store }}")
    )
    changed = run()
    assert changed["hits"] == 0
    assert changed["results"] != cold["results"]
