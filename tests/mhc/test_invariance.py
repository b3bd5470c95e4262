"""Under batch invariance, the batch size decides neither whether a step fuses nor what joins it."""

import pytest
import torch

from fusion_backend import explain
from fusion_backend.testing import assert_fuses
from tests.support.mhc.batches import (
    CASES,
    pre_inputs,
    with_a_shift_per_sample,
)
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("calls")
OPTIONS = INTERPRET | {"fusion.batch_invariant": True}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick(4)
def test_one_sample_fuses_as_four_do(name):
    function, patterns, inputs = CASES[name]
    batched, shared = inputs()
    alone, together = (
        explain(function, options=OPTIONS, dynamic=False)(*(t[:size] for t in batched), *shared)
        for size in (1, 4)
    )
    for report in (alone, together):
        assert sorted(match.pattern for match in report.matches) == patterns, report
    for ours, theirs in zip(
        *(torch.utils._pytree.tree_leaves(r.output) for r in (alone, together)), strict=True
    ):
        assert torch.equal(ours, theirs[:1])


def test_a_symbolic_float_does_not_lose_the_match():
    batched, shared = pre_inputs(24)
    options = {"fusion.batch_invariant": True}
    assert_fuses(
        with_a_shift_per_sample,
        *batched,
        *shared,
        0.3,
        patterns=["mhc_pre"],
        dynamic=True,
        options=options,
        atol=1e-5,
    )
