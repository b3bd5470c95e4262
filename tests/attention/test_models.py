"""Every attention layer of an unedited model fuses. On a CPU, one case of each model runs unless `-m slow` asks."""

import contextlib
import copy

import pytest
import torch

import fusion_backend
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.attention.models import batch, small_model
from tests.support.running import left_to_inductor

ON_A_GPU = pytest.mark.gpu if torch.cuda.is_available() else pytest.mark.slow
CASES = [
    pytest.param(name, trains, padded, marks=() if trains and padded else ON_A_GPU)
    for name in ("gpt_oss", "gemma2", "deepseek_v4")
    for trains in (False, True)
    for padded in (False, True)
]


def results(model, logits, mask):
    """The logits of the real tokens and, in training, the gradients of the attention layers' parameters."""
    logits = logits if mask is None else logits[mask.bool()]
    if not logits.requires_grad:
        return [logits]
    parameters = [p for name, p in model.named_parameters() if "self_attn" in name]
    return [logits, *torch.autograd.grad(logits.sin().sum(), parameters, materialize_grads=True)]


@pytest.mark.parametrize(("name", "trains", "padded"), CASES)
@pytest.mark.quick(1)
def test_every_layer_fuses(name, trains, padded, device):
    model = small_model(name, device).train(trains).requires_grad_(trains)
    tokens, mask = batch(150 if device == "cuda" else 24, padded, device)
    others = [] if device == "cuda" else ["einsum", "experts", "mhc_pre", "mhc_post", "mhc_post_pre"]
    # By default, the cost rule would leave layers this small to Inductor.
    options = {"fusion.interpret": True, "fusion.disable": others}
    with left_to_inductor(run_eagerly=True) if device == "cpu" else contextlib.nullcontext():
        report = fusion_backend.explain(model, options=options)(tokens, mask)
        actual = results(model, report.output.logits, mask)
    layers = [match for match in report.matches if match.pattern == "attention"]
    assert len(layers) == model.config.num_hidden_layers, report
    assert all(any("query_gradients" in kernel.name for kernel in own.kernels) == trains for own in layers)
    eager, wide = results(model, model(tokens, mask).logits, mask), copy.deepcopy(model).double()
    oracle = in_float64(lambda: results(wide, wide(tokens, mask).logits, mask))
    assert_accurate(actual, eager, oracle, rtol=1e-4, atol=1e-4)
