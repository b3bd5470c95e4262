"""Code in float32 keeps float32's accuracy, whatever is cast afterwards and wherever a zero point lies."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses
from tests.support.attention.blocks import repeated, scores_of

pytestmark = pytest.mark.usefixtures("left")


def codes_near_200(*shape, device):
    return torch.randint(198, 203, shape, device=device).to(torch.uint8)


@pytest.mark.parametrize("zero", ["a number", "a tensor"])
@pytest.mark.parametrize("queries", [1, 140])
def test_a_zero_point_is_subtracted_before_the_products(queries, zero, device):
    def attend(q, k, v, scales, zeros):
        keys, values = ((c.float() - (200 if zero == "a number" else zeros)) * scales for c in (k, v))
        return scores_of(q, keys).softmax(-1) @ repeated(values, q)

    q = torch.randn(1, 2, queries, 32, device=device)
    k, v = (codes_near_200(1, 1, 70, 32, device=device) for _ in "kv")
    scales = torch.rand(1, 1, 70, 1, device=device) + 0.5
    zeros = codes_near_200(1, 1, 70, 1, device=device)
    assert_fuses(attend, q, k, v, scales, zeros, patterns=["quantized_attention"], atol=1e-6)


@pytest.mark.parametrize("zero", ["a number", "a tensor"])
def test_a_weights_zero_point_is_subtracted_before_the_product(zero, device):
    def linear(x, codes, scales, zeros):
        return F.linear(x, (codes.float() - (200 if zero == "a number" else zeros)) * scales)

    x, scales = torch.rand(4, 128, device=device), torch.rand(32, 1, device=device)
    codes, zeros = codes_near_200(32, 128, device=device), codes_near_200(32, 1, device=device)
    assert_fuses(linear, x, codes, scales, zeros, patterns=["einsum"])
