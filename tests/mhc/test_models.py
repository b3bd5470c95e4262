"""Whole `transformers` models, unedited."""

import collections
import copy

import pytest
import torch
import transformers
from torch.torch_version import TorchVersion

from fusion_backend.testing import assert_accurate, in_float64, record_launches
from tests.support.mhc.models import small_model
from tests.support.running import compiled, left_to_inductor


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


def as_two(tensors):
    """The logits, and all the gradients as one vector.

    Under autocast the unfused bfloat16 layers cause most of the error, and on one batch it is chance which
    small parameter gets more of it than in eager. The last test here holds each parameter to the bound.
    """
    return [tensors[0], *([torch.cat([t.flatten() for t in tensors[1:]])] if tensors[1:] else [])]


def skip_if_dynamo_cannot_trace(family, checkpointing):
    if family == "glm5_next" and checkpointing and TorchVersion(transformers.__version__) >= "5.27":
        pytest.skip("its choice of kernel sets a global variable, which Dynamo refuses inside a checkpoint")


def check(family, training, checkpointing, autocast, device):
    skip_if_dynamo_cannot_trace(family, checkpointing)
    model = small_model(family, checkpointing).to(device).train(training)
    tokens = torch.randint(0, 32, (2, 6), device=device)
    exact = in_float64(lambda: run(copy.deepcopy(model).double(), tokens, training))
    if checkpointing:
        model.lm.gradient_checkpointing_enable()
    function, counts = compiled(model), collections.Counter()

    def fused(tokens):
        with record_launches() as launched:
            logits = function(tokens)
        counts.update(launch.kernel.name for launch in launched)
        return logits

    with left_to_inductor(run_eagerly=True):
        actual = run(model, tokens, training, autocast, fused)
    assert counts["mhc_pre_finish"] == (4 if family == "glm5_next" else 5)  # two a layer, and the head
    assert counts["mhc_post"] + counts["mhc_post_pre_product"] == 4
    assert counts["mhc_post_pre_product"] >= 2
    results = actual, run(model, tokens, training, autocast), exact
    assert_accurate(*(map(as_two, results) if autocast else results), rtol=1e-5, atol=1e-6)


# Training, checkpointing, autocast.
MODES = [
    (False, False, False),
    (False, False, True),
    *((True, c, a) for c in (False, True) for a in (False, True)),
]
QUICK = {
    "deepseek_v4": [(False, False, True), (True, False, False), (True, True, True)],
    "glm5_next": [(False, False, False), (True, False, True)],
    "hy_v4": [(False, False, True), (True, True, False)],
}


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        pytest.param(f, mode, marks=[] if mode in QUICK[f] else pytest.mark.slow)
        for f in QUICK
        for mode in MODES
    ],
    ids=str,
)
@pytest.mark.quick(1)
def test_every_step_fuses(family, mode, device):
    check(family, *mode, device)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", QUICK)
def test_every_gradient_is_as_accurate_as_eagers_under_autocast(family, checkpointing, device):
    """Over 64 batches: on 32, eager itself may miss the bound once its weights change by 2e-6 of their size."""
    skip_if_dynamo_cannot_trace(family, checkpointing)
    model, batches = (
        small_model(family, checkpointing).to(device).train(),
        torch.randint(0, 32, (64, 2, 6), device=device),
    )

    def stacked(*args):
        return [
            torch.stack(same)
            for same in zip(*(run(args[0], tokens, *args[1:]) for tokens in batches), strict=True)
        ]

    exact = in_float64(lambda: stacked(copy.deepcopy(model).double(), True))
    if checkpointing:
        model.lm.gradient_checkpointing_enable()
    with left_to_inductor(run_eagerly=True) as calls:
        actual = stacked(model, True, True, compiled(model).forward)
    assert "mhc_post_pre" in calls
    assert_accurate(actual, stacked(model, True, True), exact, rtol=1e-5, atol=1e-6)
