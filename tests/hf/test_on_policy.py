"""`generate` and a training pass give a token the same log-probability."""

import pytest
import torch
from transformers import Qwen3MoeForCausalLM

from examples.on_policy import sample, score, step
from fusion_backend import hf, ops
from fusion_backend.testing import interpret
from tests.support.hf import model_of, qwen3, score_packed

pytestmark = [pytest.mark.usefixtures("left"), pytest.mark.filterwarnings("error:.*not batch invariant")]
ON_A_GPU = pytest.mark.gpu if torch.cuda.is_available() else pytest.mark.slow
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "qwen3": qwen3,
    "qwen3_in_bfloat16": lambda device: qwen3(device).bfloat16(),
    "qwen3_moe": lambda device: qwen3(device, Qwen3MoeForCausalLM, **EXPERTS).bfloat16(),
    "llama": lambda device: model_of("llama", device, num_hidden_layers=1),
    "llama_spelt_out": lambda device: model_of(
        "llama", device, num_hidden_layers=1, attn_implementation="eager"
    ),
    "gemma2": lambda device: model_of("gemma2", device),
    "gpt_oss": lambda device: model_of("gpt_oss", device, experts_implementation="grouped_mm").bfloat16(),
}


def invariant(model, **settings):
    options = {"fusion.batch_invariant": True, "fusion.interpret": model.device.type == "cpu"}
    return hf.compile(model.requires_grad_(), options=options, **settings)


def prompts_of(lengths, device):
    return [torch.randint(1, 64, (length,), device=device) for length in lengths]


@ON_A_GPU
@pytest.mark.parametrize(
    ("name", "lengths", "cache"),
    [
        *((name, (14, 4), None) for name in MODELS),
        ("qwen3", (270, 4), "static"),
        ("gemma2", (11, 4), "static"),
    ],
)
def test_left_padded_sampling_equals_right_padded_and_packed_training(name, lengths, cache, device):
    model, prompts = invariant(MODELS[name](device)), prompts_of(lengths, device)
    model.generation_config.cache_implementation = cache
    answers, logits = sample(model, prompts, 3)
    for scoring in (score, score_packed):
        with interpret():
            trained = ops.log_softmax(scoring(model, prompts, answers), -1)
            assert trained.requires_grad
            assert torch.equal(trained, ops.log_softmax(logits, -1))


@ON_A_GPU
def test_after_one_step_other_sizes_compile_nothing(device):
    model = invariant(qwen3(device), dynamic=True)
    before = model.lm_head.weight.clone()
    with interpret():
        assert step(model, prompts_of((11, 4, 7), device), 5, ops.log_softmax).startswith("0 of 15 ")
        assert not torch.equal(model.lm_head.weight, before)
        with torch.compiler.set_stance("fail_on_recompile"):
            for lengths in [(2, 1), (20, 3, 16, 9), (5, 70)]:
                assert step(model, prompts_of(lengths, device), 3, ops.log_softmax).startswith("0 of ")
