"""Architectures from `transformers`, small and unedited. Most have nothing to fuse, and must be left alone.

`tests/mhc/test_models.py` has three more, with hyper-connections.
"""

import collections
import copy
import functools

import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code

from fusion_backend import explain
from fusion_backend.testing import assert_accurate, in_float64, record_launches
from tests.support.mhc.models import Logits
from tests.support.running import INTERPRET

SIZES = {
    "vocab_size": 64, "hidden_size": 144, "intermediate_size": 160, "num_hidden_layers": 1,
    "num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}

# The settings beside `SIZES`, and the matches beside the one attention.
ARCHITECTURES = {
    "llama": (GROUPED, {}),
    "gpt2": ({}, {}),
    "bert": ({"attn_implementation": "eager"}, {}),
    "qwen3": (GROUPED | {"attn_implementation": "eager"}, {}),
    "gemma2": (GROUPED | {"attn_implementation": "eager"}, {}),
    "mixtral": (GROUPED | EXPERTS | {"num_local_experts": 4}, {"experts": 1}),
    "gpt_neox": ({"rotary_pct": 0.5}, {}),
    "bloom": ({}, {}),
    "t5": ({"d_kv": 16, "d_ff": 160}, {}),
    "vit": ({"image_size": 8, "patch_size": 4, "attn_implementation": "eager"}, {}),
    "deepseek_v3": (LATENT | {"num_key_value_heads": 4}, {}),
    "xlnet": ({"d_head": 36, "d_inner": 160, "use_cache": None}, {"einsum": 2}),
}


def model_and_input(name):
    settings = {key: value for key, value in (SIZES | ARCHITECTURES[name][0]).items() if value is not None}
    config = transformers.AutoConfig.for_model(name, **settings)
    kind = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
    data = torch.randn(2, 3, 8, 8) if name == "vit" else torch.randint(3, 64, (2, 6))
    return Logits(kind.from_config(config)).eval(), data


def outcome(model, forward, data, training):
    """The last hidden state, then each parameter's gradient."""
    with torch.set_grad_enabled(training):
        hidden = forward(data)
    if not training:
        return [hidden]
    return [
        hidden,
        *torch.autograd.grad(hidden.sin().sum(), list(model.parameters()), materialize_grads=True),
    ]


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.quick(2)
def test_it_equals_eager(name, training, calls):
    (model, data), reports = model_and_input(name), []

    def fused(data):
        reports.append(explain(model, options=INTERPRET)(data))
        return reports[0].output

    with record_launches() as launched:
        actual = outcome(model, fused, data, training)
    [report], wide = reports, copy.deepcopy(model).double()
    assert (
        collections.Counter(match.pattern for match in report.matches if match.pattern != "projection")
        == {"attention": 1} | ARCHITECTURES[name][1]
    ), report
    assert not report.misses, report
    assert launched
    exact = in_float64(lambda data: outcome(wide, wide, data, training), data)
    assert_accurate(actual, outcome(model, model, data, training), exact, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "training", "dynamic"), [("llama", True, False), ("gpt2", False, True)])
def test_with_nothing_to_fuse_the_code_is_inductors_own(name, training, dynamic):
    model, data = model_and_input(name)

    def code(compile):
        torch.compiler.reset()
        with torch._inductor.config.patch(force_disable_caches=True):
            _, modules = run_and_get_code(outcome, model, compile(model, dynamic=dynamic), data, training)
        assert len(modules) == 1 + training
        return [line for line in "\n".join(modules).splitlines() if not line.strip().startswith("#")]

    ours = functools.partial(
        torch.compile, backend="fusion", options=INTERPRET | {"fusion.disable": ["attention"]}
    )
    assert code(ours) == code(torch.compile)
