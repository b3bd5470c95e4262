"""The pre step at the ends of float32's range, where eager normalises before it multiplies."""

import pytest
import torch

from fusion_backend import ops
from fusion_backend.testing import assert_accurate, in_float64, interpret
from tests.support.mhc.post import layers
from tests.support.mhc.spellings import TOLERANCE, block, mhc_inputs
from tests.support.ranges import fused, with_gradients

pytestmark = pytest.mark.usefixtures("left")


def normed(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


pre_step = block(lambda x, w: normed(x.flatten(-2).float()) @ w.T)
# The sizes of the streams and of the weight. The gates' scale undoes the weight's.
SIZES = {
    "the product overflows": (1e17, 1e23),
    "the weight is too large for its pieces": (1.0, 1e36),
    "the weight is tiny": (1e10, 1e-37),
}


def sized(inputs, streams, weight):
    """Token 1 stays as it is."""
    x, w, scale, base = inputs
    sizes = torch.full_like(x[:, :1, :1], streams)
    sizes[1] = 1
    return x * sizes, w * weight, scale / weight, base


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("tokens", [9, 3, 520])
@pytest.mark.parametrize("name", SIZES)
@pytest.mark.quick(3)
def test_the_gates_and_the_mix(name, tokens, dtype, device):
    inputs = sized(mhc_inputs(tokens, dtype=dtype, device=device), *SIZES[name])
    found = fused(pre_step, ["mhc_pre"])(*inputs)
    assert_accurate(found, pre_step(*inputs), in_float64(pre_step, *inputs), **TOLERANCE)


def test_squares_that_overflow_give_eagers_logits_of_zero(device):
    inputs = sized(mhc_inputs(9, sigma=2, device=device), 3e37, 1)
    torch.testing.assert_close(fused(pre_step, ["mhc_pre"])(*inputs)[:2], pre_step(*inputs)[:2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("streams", "weight", "upstream"), [(1e10, 1e30, 1e4), (1, 1e35, 1), (1, 1, 1e-37), (1, 1, 1e35)]
)
@pytest.mark.quick(2)
def test_the_gradients(streams, weight, upstream, dtype, device):
    inputs = sized(mhc_inputs(9, dtype=dtype, device=device), streams, weight)
    eager = with_gradients(pre_step, upstream, count=2)
    found = with_gradients(fused(pre_step, ["mhc_pre"]), upstream, count=2)(*inputs)
    expected, exact = eager(*inputs), in_float64(eager, *inputs)
    assert all(tensor.isfinite().all() for tensor in expected)
    for tensors in zip(found, expected, exact, strict=True):
        assert_accurate(*tensors, atol=1e-6 * tensors[2].abs().max().item())


@pytest.mark.parametrize("tokens", [9, 80])
@pytest.mark.quick(1)
def test_after_a_post_step(tokens, device):
    def model(*inputs):
        return layers(*inputs, 2, pre_step)

    inputs = sized(mhc_inputs(tokens, device=device), 1e17, 1e23)
    found = fused(model, ["mhc_pre", "mhc_post_pre", "mhc_post"])(*inputs)
    assert_accurate(found, model(*inputs), in_float64(model, *inputs))


@pytest.mark.parametrize("rows", [1, 6])
def test_a_norm_for_each_stream(rows, device):
    def mix(x, w, scale, _):
        weights = (normed(x) @ w[:rows, :32].T * scale[0]).sum(-1).softmax(-1)
        return (weights[..., None] * x).sum(-2)

    inputs = sized(mhc_inputs(3, dtype=torch.float32, device=device), 1e17, 1e23)
    assert_accurate(fused(mix, ["mhc_pre"])(*inputs), mix(*inputs), in_float64(mix, *inputs), rtol=1e-5)


def test_the_other_tokens_keep_their_bits(device):
    x, *others = sized(mhc_inputs(9, device=device), 1, 1e23)
    large = x.clone()
    large[4] *= 1e17
    with interpret():
        pairs = zip(ops.mhc_pre_big_fuse(x, *others), ops.mhc_pre_big_fuse(large, *others), strict=True)
    for before, after in pairs:
        assert after.isfinite().all()
        assert torch.equal(before[:4], after[:4])
        assert torch.equal(before[5:], after[5:])
