"""Code in float32 keeps float32's accuracy, whatever is cast afterwards and wherever a zero point lies."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses, in_float64
from tests.support.attention.blocks import learned, operands, repeated, scores_of
from tests.support.running import INTERPRET, assert_gradients, gradients

pytestmark = pytest.mark.usefixtures("left")


def codes_near_200(*shape, device):
    return torch.randint(198, 203, shape, device=device).to(torch.uint8)


@pytest.mark.parametrize("zero", ["a number", "a tensor"])
@pytest.mark.parametrize("queries", [1, 140])
@pytest.mark.quick(2)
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
@pytest.mark.quick(1)
def test_a_weights_zero_point_is_subtracted_before_the_product(zero, device):
    def linear(x, codes, scales, zeros):
        return F.linear(x, (codes.float() - (200 if zero == "a number" else zeros)) * scales)

    x, scales = torch.rand(4, 128, device=device), torch.rand(32, 1, device=device)
    codes, zeros = codes_near_200(32, 128, device=device), codes_near_200(32, 1, device=device)
    assert_fuses(linear, x, codes, scales, zeros, patterns=["einsum"])


def upcast(q, k, v):
    return (scores_of(q.float(), k.float()).softmax(-1) @ repeated(v.float(), q)).to(q.dtype)


def cast_to_half(q, k, v):
    return (scores_of(q, k).softmax(-1) @ repeated(v, q)).half()


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize(
    ("function", "dtype", "mean", "scale"),
    [
        (upcast, torch.bfloat16, 4, 1),
        (cast_to_half, torch.float32, 1, 1e-8),
        (cast_to_half, torch.bfloat16, 1, 1e-8),
    ],
)
@pytest.mark.quick(2)
def test_a_cast_of_the_result_spoils_no_gradient(function, dtype, mean, scale, queries, device):
    q, k, v = operands(queries, 40, (2, 2), batch=1, device=device)
    inputs = (t.to(dtype).requires_grad_() for t in (q, k + mean * (scale == 1), (v + mean) * scale))
    assert_gradients(function, *inputs, patterns=["attention"], rtol=1e-2 * (scale == 1), atol=0)


@pytest.mark.parametrize("queries", [2, 40])
def test_a_cast_of_the_result_spoils_no_logsumexp(queries, device):
    def attend(q, k, v):
        scores = scores_of(q, k)
        return (scores.softmax(-1) @ repeated(v, q)).bfloat16(), scores.logsumexp(-1)

    q, k, v = operands(queries, 40, (2, 2), batch=1, device=device)
    assert_fuses(attend, q * 4, k, v, patterns=["attention"])


@pytest.mark.parametrize(("segments", "is_frozen"), [(1, False), (2, False), (1, True)])
@pytest.mark.quick(1)
def test_a_sinks_gradient_holds_no_rounding_of_the_weights_or_the_result(segments, is_frozen, device):
    def attend(q, k, v, sinks):
        keys, values = (torch.cat([t, t[:, :, :9] * 2], 2) if segments == 2 else t for t in (k, v))
        scores = torch.cat([sinks.view(-1, 1, 1).expand(*q.shape[:3], 1), scores_of(q, keys).float()], -1)
        return scores.softmax(-1)[..., 1:].to(q.dtype) @ repeated(values, q)

    inputs = learned([t.to(device) for t in (*operands(40, 70, (2, 1), 16, torch.bfloat16), torch.randn(2))])
    inputs[:3] = [t.detach() for t in inputs[:3]] if is_frozen else inputs[:3]
    *_, ours = gradients(torch.compile(attend, backend="fusion", options=INTERPRET), *inputs)
    *_, exact = in_float64(lambda *own: gradients(attend, *own), *inputs)
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-4 * float(exact.abs().max()))
