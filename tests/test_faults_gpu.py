"""Faults of range, batch and overlap, with the compiled kernels and Inductor's own around them."""

import pytest
import torch

from fusion_backend import ops
from fusion_backend.patterns.einsum import cost
from fusion_backend.testing import assert_batch_invariant, assert_fuses
from tests.support.contractions import long_sum_inputs
from tests.support.mhc.batches import CASES
from tests.support.patterns import OVERWRITING, registered, swiglu, two
from tests.support.ranges import INVARIANT, SCALED, assert_trains, positive

pytestmark = pytest.mark.gpu


def on_gpu(tensors):
    return [tensor.cuda() for tensor in tensors]


@pytest.mark.parametrize("name", SCALED)
def test_a_scale_stays_on_its_operand(name, monkeypatch):
    monkeypatch.setattr(cost, "generated", lambda *_: 0.0)  # cuBLAS would win at these sizes.
    function, dtype, magnitudes, upstream = SCALED[name]
    inputs = on_gpu(positive(long_sum_inputs(dtype=dtype), *magnitudes))
    assert_trains(function, *inputs, upstream=upstream, patterns=["einsum"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_batch_decides_no_match_of_mhc(name, dynamic):
    function, _, inputs = CASES[name]
    batched, shared = map(on_gpu, inputs())
    fused = torch.compile(function, backend="fusion", options=INVARIANT, dynamic=dynamic)
    assert_batch_invariant(fused, *batched, *shared, sizes=(4, 9), batched=range(len(batched)))


def test_a_result_that_overlaps_an_operand_through_dlpack():
    a, b = on_gpu(two(64, 64))
    with pytest.raises(ValueError, match="d overlaps a"):
        ops.einsum("mk,kn->mn", a[:32], b, torch.from_dlpack(a[16:48]))


@pytest.mark.parametrize("how", OVERWRITING)
def test_a_replacement_overwrites_no_input(how):
    def model(g, u):
        return swiglu(g, u) + swiglu(u, g.cos())

    with registered(swiglu, replacement=OVERWRITING[how]):
        assert_fuses(model, *on_gpu(two()), patterns=["mine"] * 2, rtol=1e-5, atol=1e-6)
