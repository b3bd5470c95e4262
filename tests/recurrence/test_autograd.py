"""Autograd's context around a compiled recurrence, or the short convolution before it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusion_backend import listening, recurrence
from tests.support import convolutions
from tests.support.recurrence.spellings import quadratic, tensors
from tests.support.recurrence.steps import DELTA, step
from tests.support.running import compiled, gradients

pytestmark = pytest.mark.usefixtures("left")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
# The function, its arguments on a device, and its pattern.
BLOCKS = {
    "marked": (recurrence(quadratic), lambda on: tensors("Q K V G", length=7, device=on), "recurrence"),
    "a step": (step, lambda on: tensors(DELTA, length=1, device=on), "recurrence"),
    "a convolution": (
        convolutions.prefill, lambda on: convolutions.inputs(device=on, trains=True), "short_convolution",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.quick(1)
def test_a_checkpoint_around_the_compiled_call(name, device):
    function, make, pattern = BLOCKS[name]
    fast, args = compiled(function), make(device)
    with listening.collecting() as report:
        found = gradients(lambda *args: checkpoint(fast, *args, use_reentrant=False), *args)
    assert {match.pattern for match in report.matches} == {pattern}
    torch.testing.assert_close(found, gradients(function, *args), **CLOSE)


@pytest.mark.parametrize("name", ["marked", "a step"])
@pytest.mark.parametrize("is_refilled", [False, True], ids=["made in inference mode", "refilled"])
@pytest.mark.quick(1)
def test_a_constant_decay_that_eager_does_not_save(name, is_refilled, device):
    function, make, _ = BLOCKS[name]
    args = make(device)

    def gradient(function):
        with torch.inference_mode(not is_refilled):
            decay = args[3].detach().clone()
        out = function(*args[:3], decay, *args[4:])[0]
        if is_refilled:
            decay.zero_()
        return torch.autograd.grad(out.sum(), args[:3])

    with listening.collecting() as report:
        torch.testing.assert_close(gradient(compiled(function)), gradient(function), **CLOSE)
    assert [match.pattern for match in report.matches] == ["recurrence"]
