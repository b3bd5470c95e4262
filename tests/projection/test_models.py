"""A decode step of whole `transformers` models, unedited."""

import copy

import pytest
import torch
import transformers

import fusion_backend
from tests.support.attention.models import COMMON, MODELS
from tests.support.hf import over
from tests.support.running import INTERPRET

DENSE = {"hidden_size": 48, "num_key_value_heads": 2, "intermediate_size": 80, "sliding_window": None}
GEMMA = {"layer_types": ["full_attention"], "global_head_dim": 32, "hidden_size_per_layer_input": 0}
V4 = {
    "num_hidden_layers": 1,
    "layer_types": ["sliding_attention"],
    "mlp_layer_types": ["moe"],
    "moe_intermediate_size": 24,
}
# The settings, and how many groups one layer and the head have.
FAMILIES = {
    "Llama": (DENSE, 5),
    "Qwen3": (DENSE, 5),
    "Phi3": (DENSE | {"partial_rotary_factor": 0.5}, 5),
    "Gemma4": (DENSE | GEMMA | {"sliding_window": 12}, 5),
    "GptOss": (MODELS["gpt_oss"][1], 4),
    "DeepseekV4": (MODELS["deepseek_v4"][1] | V4, 6),
}


def model_of(name, device, layers=1):
    kind = getattr(transformers, f"{name}ForCausalLM")
    settings = COMMON | {"use_cache": True} | FAMILIES[name][0] | {"num_hidden_layers": layers}
    return kind(kind.config_class(**settings)).to(device).eval()


@torch.no_grad()
def step(model, batch, device, is_static=True):
    """The report on a step that has eager's logits, and leaves eager's cache."""
    tokens = torch.randint(2, 64, (batch, 6), device=device)
    cache = (
        transformers.StaticCache(model.config, 16)
        if is_static
        else transformers.DynamicCache(config=model.config)
    )
    model(tokens[:, :5], **over(cache))
    expected = model(tokens[:, 5:], **over(twin := copy.deepcopy(cache))).logits
    report = fusion_backend.explain(model, options=INTERPRET)(tokens[:, 5:], **over(cache))
    torch.testing.assert_close(report.output.logits, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(cache.layers[0].keys, twin.layers[0].keys, atol=1e-5, rtol=1e-4)
    assert "projection" not in {miss.pattern for miss in report.misses}, report
    return [match for match in report.matches if match.pattern == "projection"]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.quick(1)
def test_each_group_is_one_launch(name, batch, device, calls):
    groups = step(model_of(name, device), batch, device, is_static=name != "DeepseekV4")
    assert [len(match.kernels) for match in groups] == [1] * FAMILIES[name][1]
    assert {"linear", "index_copy_"}.isdisjoint(calls)


def test_identical_layers_share_their_kernels(device, calls):
    groups = step(model_of("Llama", device, layers=2), 1, device, is_static=False)
    assert [match.kernels for match in groups[:4]] == [match.kernels for match in groups[4:8]]


@pytest.mark.slow
def test_lora_adapters_take_no_launch_of_their_own(device, calls):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    assert len(step(peft.get_peft_model(model_of("Llama", device), config).eval(), 2, device)) == 5
    assert "linear" not in calls
