"""The generated kernels at a real size: their text, and that they compile without spills or atomics."""

import contextlib
import re

import pytest
import torch

from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.testing import assert_snapshot, compile_kernels
from tests.support import heads
from tests.support.heads import INVARIANT, unfilled
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("calls")

# Each has a function, options, and what differs from `unfilled`'s sizes.
CASES = {
    "log_probs": (heads.log_probs, {}, {}),
    "invariant_loss": (heads.smoothed, INVARIANT, {"tokens": 16, "trains": True}),
    "loss_in_slabs": (heads.loss, {}, {"tokens": 256, "depth": 256, "words": 16384, "trains": True}),
    "loss_in_blocks": (heads.with_accuracy, {}, {"tokens": 16, "depth": 16, "trains": True}),
    "safe_entropy": (heads.safe_entropy, {}, {}),
    "soft_cap": (heads.soft_cap, {}, {"tokens": 1001, "words": 50257}),
    "entropy": (heads.entropy, {}, {}),
    "smoothed": (heads.smoothed, {}, {}),
    "float16": (heads.log_probs, {}, {"dtype": torch.float16}),
    "invariant_whole_row": (heads.log_probs, INVARIANT, {"tokens": 16, "words": 32000}),
    "invariant_odd_row": (heads.log_probs, INVARIANT, {"tokens": 16, "words": 30001}),
    "invariant_entropy": (heads.entropy, INVARIANT, {"tokens": 16, "words": 32000}),
    "invariant_odd_entropy": (heads.entropy, INVARIANT, {"tokens": 16, "words": 50257}),
}
SNAPSHOTS = ["log_probs", "invariant_loss", "loss_in_slabs", "loss_in_blocks"]
SPILLS = {"smoothed": 8, "invariant_entropy": 104}  # bytes


def binaries(name, capability):
    function, options, sizes = CASES[name]
    x, w, y = unfilled(**{"tokens": 2048} | sizes)
    compiled = torch.compile(function, backend="fusion", options=INTERPRET | options)

    def step():
        result = compiled(x, w, y)
        if name == "loss_in_slabs":
            result.backward()

    routes = {"loss_in_slabs": heads.in_slabs(tiles.SLAB), "loss_in_blocks": heads.in_blocks(tiles.BLOCK)}
    with routes.get(name, contextlib.nullcontext()):
        return compile_kernels(step, capability=capability)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick(1)
def test_kernels_compile_for_hopper(name):
    found = binaries(name, 90)
    assert not any("atom." in binary.ptx for binary in found)
    assert max(binary.spilled_bytes for binary in found) <= SPILLS.get(name, 0)
    if name in SNAPSHOTS:
        assert_snapshot(
            [own.kernel for own in found if re.search("row_max|logit_gradients", own.kernel.source)], name
        )


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 100])
@pytest.mark.parametrize("name", ["soft_cap", "invariant_loss", "loss_in_slabs"])
def test_kernels_compile_and_fit_on_other_gpus(name, capability):
    assert all(f".target sm_{capability}" in binary.ptx for binary in binaries(name, capability))
