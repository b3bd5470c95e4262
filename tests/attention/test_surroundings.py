"""What the caller does around attention: inputs refilled or made in inference mode, and limits on SDPA."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusion_backend.matching.copying import COPY
from fusion_backend.patterns.attention import library
from fusion_backend.testing import assert_fuses
from tests.support.attention import blocks
from tests.support.attention.blocks import BLOCKS, operands
from tests.support.running import compiled


@pytest.mark.usefixtures("left")
@pytest.mark.parametrize("how", ["refilled", "inference mode"])
@pytest.mark.parametrize("name", ["sdpa_with_a_padding_mask", "a_finite_mask_as_data"])
@pytest.mark.quick(2)
def test_the_backward_pass_keeps_no_mask_or_frozen_cache_of_the_callers(name, how, device):
    function, prepare = BLOCKS[name]
    q, *others = prepare(*operands(20, device=device))

    def gradient(run):
        with torch.inference_mode(how == "inference mode"):
            own = [t.clone() for t in others]
        out = run(q.requires_grad_(), *own)
        for tensor in own if how == "refilled" else ():
            tensor.zero_()
        return torch.autograd.grad(out.square().sum(), q)

    torch.testing.assert_close(gradient(compiled(function)), gradient(function), rtol=1e-4, atol=1e-4)


def test_the_copy_of_a_broadcast_mask_stays_small():
    mask = torch.randn(3, 1, 5).expand(3, 1000, 5)
    assert torch.equal(COPY(mask), mask)
    assert COPY(mask).untyped_storage().nbytes() == mask.untyped_storage().nbytes()


@pytest.mark.usefixtures("left")
@pytest.mark.parametrize("where", ["around", "inside", "before"])
@pytest.mark.quick(2)
def test_sdpa_is_not_called_where_its_kernels_are_limited(where, device, monkeypatch):
    def limits(applies):
        return sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if applies else contextlib.nullcontext()

    def attend(q, k, v):
        with limits(where == "before"):
            q = q + 1
        with limits(where == "inside"):
            return blocks.causal(q, k, v)

    monkeypatch.setattr(library, "DEVICE", device)
    with limits(where == "around"):
        report = assert_fuses(
            attend, *operands(70, dtype=torch.bfloat16, device=device), patterns=["attention"]
        )
    assert bool(report.kernels) == (where != "before")
