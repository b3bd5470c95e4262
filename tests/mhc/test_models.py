"""Whole `transformers` models, unedited."""

import collections
import copy

import pytest
import torch

from fusion_backend.testing import assert_accurate, in_float64, record_launches
from tests.helpers import compiled, left_to_inductor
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


def over_batches(model, batches, *args):
    """Each tensor of `run`, stacked. Under autocast, the largest error in one batch is a matter of luck."""
    return [torch.stack(parts) for parts in zip(*(run(model, tokens, *args) for tokens in batches), strict=True)]


def check(family, training, checkpointing, autocast, device):
    model = small_model(family, checkpointing).to(device).train(training)
    batches = torch.randint(0, 32, (8 if autocast else 1, 2, 6), device=device)
    exact = in_float64(lambda: over_batches(copy.deepcopy(model).double(), batches, training))
    if checkpointing:
        model.lm.gradient_checkpointing_enable()
    function, counts = compiled(model), collections.Counter()

    def fused(tokens):
        with record_launches() as launched:
            logits = function(tokens)
        counts.update(launch.kernel.name for launch in launched)
        return logits

    with left_to_inductor(run_eagerly=True):
        actual = over_batches(model, batches, training, autocast, fused)
    steps = {name: count / len(batches) for name, count in counts.items()}
    assert steps["mhc_pre_finish"] == (4 if family == "glm5_next" else 5)  # two a layer, and the head
    assert steps.get("mhc_post", 0) + steps["mhc_post_pre_product"] == 4
    assert steps["mhc_post_pre_product"] >= 2
    eager = over_batches(model, batches, training, autocast)
    print("RATIOS",sorted(round(((a-e).abs().max()/(b-e).abs().max().clamp_min(1e-30)).item(),2) for a,b,e in zip(actual,eager,exact))[::-1][:60:4])
    assert_accurate(actual, eager, exact, rtol=1e-5, atol=1e-6)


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
