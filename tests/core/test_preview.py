"""`explain(model, gpu=...)`."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from fusion_backend import explain, hf
from fusion_backend.testing import record_launches
from tests.support.hf import model_with_states
from tests.support.mhc.post import post_inputs, post_step


def loss(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def head(tokens):
    hidden, weight = (torch.empty(n, 1024, dtype=torch.bfloat16, device="meta") for n in (tokens, 151936))
    return hidden, weight, torch.empty(tokens, dtype=torch.long, device="meta")


@pytest.mark.parametrize(
    ("gpu", "tokens", "fuses"), [("H100", 8192, True), ("H100", 512, False), ("A100", 8192, False)]
)
def test_the_cost_rules_of_that_gpu_hold(gpu, tokens, fuses):
    report = explain(loss, gpu=gpu)(*head(tokens))
    assert [bool(match.kernels) for match in report.matches] == [True] * fuses
    assert ["fusing starts above" in miss.reason for miss in report.misses] == [True] * (not fuses)


def test_a_model_on_the_meta_device_and_the_remedy_for_its_head():
    config = transformers.Qwen3Config(hidden_size=1024, intermediate_size=3072, num_hidden_layers=1)
    with torch.device("meta"):
        model, ids = transformers.Qwen3ForCausalLM(config).bfloat16(), torch.zeros(2, 4096, dtype=torch.long)
    report = explain(model, gpu="H100")(ids, labels=ids, use_cache=False)
    [miss] = [miss for miss in report.misses if miss.pattern == "linear_log_softmax"]
    assert "return_logits=False" in miss.reason
    report = explain(hf.compile(model, return_logits=False), gpu="H100")(ids, labels=ids, use_cache=False)
    assert "linear_log_softmax" in {match.pattern for match in report.matches}
    assert not report.breaks


def test_a_compiled_model_on_the_meta_device_takes_a_new_cache():
    config = transformers.Qwen3Config(hidden_size=1024, intermediate_size=3072, num_hidden_layers=1)
    with torch.device("meta"):
        model, ids = transformers.Qwen3ForCausalLM(config).bfloat16(), torch.zeros(1, 1, dtype=torch.long)
    cache = transformers.StaticCache(config, 512)
    with torch.no_grad():
        report = explain(hf.compile(model), gpu="H100")(ids, past_key_values=cache)
    assert "projection" in {match.pattern for match in report.matches}


def test_the_output_is_eagers_and_no_kernel_runs(without_inductor):
    inputs = post_inputs(256, hidden=512)
    with record_launches() as launched:
        report = explain(post_step, gpu="H100")(*inputs)
    assert [match.pattern for match in report.matches] == ["mhc_post"]
    assert torch.equal(report.output, post_step(*inputs))
    assert not launched
    assert not explain(post_step)(*inputs).matches


@pytest.mark.slow
def test_a_hybrid_model_is_previewed_after_hf_compile():
    model, ids = model_with_states("Qwen3_5"), torch.randint(64, (2, 20))
    expected = model(ids, use_cache=False).logits
    with record_launches() as launched:
        report = explain(hf.compile(model), gpu="H100")(ids, use_cache=False)
    assert "recurrence" in {match.pattern for match in report.matches}
    torch.testing.assert_close(report.output.logits, expected, atol=1e-4, rtol=1e-4)
    assert not launched


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="unknown gpu 'V100'; the valid ones are A100"):
        explain(loss, gpu="V100")
    with pytest.raises(ValueError, match=r"leave out fusion\.interpret"):
        explain(loss, gpu="H100", options={"fusion.interpret": True})
