"""Whole `transformers` models, unedited."""

import collections
import copy

import pytest
import torch

from fusion_backend import explain
from fusion_backend.testing import assert_accurate, in_float64, record_launches
from tests.helpers import INTERPRET, left_to_inductor
from tests.mhc.models import small_model


def run(model, tokens, training, autocast=False, forward=None):
    """The logits, then each parameter's gradient."""
    with (
        torch.set_grad_enabled(training),
        torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast),
    ):
        logits = (forward or model)(tokens)
    if not training:
        return [logits]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
    return [logits, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


def pooled(tensors):
    """Tensors of a few elements as one. Under autocast the largest of three rounding errors is a matter of luck."""
    few = [t.flatten() for t in tensors if t.numel() < 32]
    return [t for t in tensors if t.numel() >= 32] + ([torch.cat(few)] if few else [])


def check(family, training, checkpointing, autocast, device):
    model = small_model(family, checkpointing).to(device).train(training)
    tokens = torch.randint(0, 32, (2, 6), device=device)
    exact = in_float64(lambda: run(copy.deepcopy(model).double(), tokens, training))
    if checkpointing:
        model.lm.gradient_checkpointing_enable()
    counts = collections.Counter()

    def fused(tokens):
        with record_launches() as launched:
            report = explain(model, options=INTERPRET)(tokens)
        assert not [miss for miss in report.misses if miss.pattern.startswith("mhc")]
        counts.update(launch.kernel.name for launch in launched)
        return report.output

    with left_to_inductor(run_eagerly=True):
        actual = run(model, tokens, training, autocast, fused)
    assert counts["mhc_pre_finish"] == (4 if family == "glm5_next" else 5)  # two a layer, and the head
    assert counts["mhc_post"] + counts["mhc_post_pre_product"] == 4
    assert counts["mhc_post_pre_product"] >= 2
    results = actual, run(model, tokens, training, autocast), exact
    assert_accurate(*(map(pooled, results) if autocast else results), rtol=1e-5, atol=1e-6)


FAMILIES = ["deepseek_v4", "glm5_next", "hy_v4"]
# Training, checkpointing, autocast.
MODES = [(False, False, True), (True, False, False), (True, True, True)]
OTHER_MODES = [(False, False, False), (True, True, False), (True, False, True)]


@pytest.mark.parametrize(
    "mode", [*MODES, *(pytest.param(mode, marks=pytest.mark.slow) for mode in OTHER_MODES)], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_fuses(family, mode, device):
    check(family, *mode, device)
