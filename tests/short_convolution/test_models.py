"""The convolutions of unedited `transformers` models."""

import importlib

import pytest
import torch

from fusion_backend import hf, listening
from fusion_backend.testing import assert_fuses
from tests.support.convolutions import inputs
from tests.support.hf import greedy, model_with_states
from tests.support.running import INTERPRET, assert_gradients

NAME = ["short_convolution"]
pytestmark = pytest.mark.usefixtures("left")


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "kimi_linear", "nemotron_h", "bamba"])
@pytest.mark.quick(1)
def test_each_models_own_functions(name, device):
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")

    def whole(x, w, b):
        return module.causal_conv1d_fn(x.mT, w.squeeze(1), b, activation="silu").mT

    def step(x, w, b, state):
        return module.causal_conv1d_update(x.mT, state, w.squeeze(1), b, "silu").mT

    assert_gradients(whole, *inputs(tokens=9, device=device, trains=True), patterns=NAME)
    state = torch.randn(2, 24, 4, device=device)
    assert_fuses(step, *inputs(tokens=1, device=device), state, patterns=NAME, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3_5", "NemotronH", "Lfm2"])
@pytest.mark.parametrize("length", [3, 9])
def test_generate_fuses_in_prefill_and_in_decoding(name, length, device):
    model, prompt = model_with_states(name, device), torch.randint(1, 64, (2, length), device=device)
    options = {"output_logits": True, "return_dict_in_generate": True}
    expected = greedy(model, prompt, 2, **options).logits
    with listening.collecting() as report:
        actual = greedy(hf.compile(model, options=INTERPRET), prompt, 2, **options).logits
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert [match.pattern for match in report.matches].count(NAME[0]) == 2, report
    assert any(kernel.name == NAME[0] and "history" in kernel.source for kernel in report.kernels)
