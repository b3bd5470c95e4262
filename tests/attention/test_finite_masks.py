"""A finite mask hides a key only where the key's weight is certain to be 0."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses
from tests.support.attention.blocks import distance, operands, repeated
from tests.support.running import assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("left")
KEYS, HIDDEN = 150, 128  # The first 128 keys fill whole tiles.
HALF, SINGLE = torch.finfo(torch.float16).min, torch.finfo(torch.float32).min


def biased(q, k, v, bias):
    return (q @ repeated(k, q).mT / 4 + bias).softmax(-1) @ repeated(v, q)


def unscaled(q, k, v, bias):
    return (q @ repeated(k, q).mT + bias).softmax(-1) @ repeated(v, q)


def inputs(queries, device, hidden, live, dtype):
    bias = torch.where(torch.arange(KEYS) < HIDDEN, hidden, live).to(device, dtype)
    return *operands(queries, KEYS, (2, 1), batch=1, device=device), bias


def check(function, q, k, v, *rest, **options):
    """The values' gradient shows that the backward pass weighs the same keys."""
    assert_gradients(function, q, k, v.requires_grad_(), *rest, patterns=["attention"], **options)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("hidden", "live"), [(-32800.0, -32736.0), (HALF, HALF + 32)])
@pytest.mark.quick(2)
def test_two_low_biases_that_are_close(hidden, live, queries, device):
    q, k, v, bias = inputs(queries, device, hidden, live, torch.float16)
    q[..., 0], k[..., 0], k[..., :HIDDEN, 0] = 4, 0, live - hidden
    assert_fuses(biased, q, k, v, bias, patterns=["attention"])
    assert_gradients(biased, *(t.requires_grad_() for t in (q, k, v)), bias, patterns=["attention"])


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("function", "dtype", "hidden", "live", "factor"),
    [
        (biased, torch.float16, HALF, 0.0, 400.0),
        (biased, torch.float32, SINGLE, -3e38, 1.5e19),
        (unscaled, torch.float32, SINGLE, 0.0, 1.5e19),
    ],
)
@pytest.mark.quick(2)
def test_scores_that_outweigh_a_mask(function, dtype, hidden, live, factor, queries, device):
    """One hidden key scores as far above 0 as the live keys score below it."""
    q, k, v, bias = inputs(queries, device, hidden, live, dtype)
    q[..., 0], k[..., 0], k[..., 5, 0] = factor, -factor, factor
    k[..., :5, 0] = k[..., 6:HIDDEN, 0] = 0
    k[..., HIDDEN:, 0] *= live == 0
    assert torch.equal(function(q, k, v, bias)[0, 0, 0], v[0, 0, 5])
    assert_fuses(function, q, k, v, bias, patterns=["attention"], atol=1e-6)
    check(function, q, k, v, bias)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.quick(1)
def test_a_second_bias_that_cancels_the_mask(queries, device):
    def attend(q, k, v, bias, other):
        return (q @ repeated(k, q).mT / 4 + (bias + other)).softmax(-1) @ repeated(v, q)

    q, k, v, bias = inputs(queries, device, SINGLE, 0.0, torch.float32)
    check(attend, q, k, v, bias, -bias)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.quick(1)
def test_a_finite_fill_beside_keys_that_are_all_minus_infinity(queries, device):
    def attend(q, k, v):
        back = distance(q, k)
        scores = (q @ repeated(k, q).mT / 4).masked_fill(back < 20, -math.inf).masked_fill(back >= 20, SINGLE)
        return scores.softmax(-1) @ repeated(v, q)

    check(attend, *operands(queries, KEYS, (2, 1), batch=1, device=device))


def test_batch_invariant_sdpa_weighs_what_outweighs_its_mask(device):
    q, k, v, bias = (t.half() for t in inputs(3, device, HALF, 0.0, torch.float16))
    q[..., 0], k[..., 0], k[..., 5, 0] = 400, -400, 400

    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias.expand(3, -1), enable_gqa=True)

    report = assert_fuses(
        attend, q, k, v, bias, patterns=["attention"], options={"fusion.batch_invariant": True}
    )
    assert torch.equal(report.output[0, 0, 0], v[0, 0, 5])
    assert not report.misses


@pytest.mark.parametrize(
    ("function", "dtype", "queries"),
    [(biased, torch.float16, 20), (biased, torch.bfloat16, 1), (unscaled, torch.float32, 20)],
)
@pytest.mark.quick(2)
def test_ordinary_scores_leave_hidden_tiles_unread(function, dtype, queries, device):
    q, k, v, bias = inputs(queries, device, torch.finfo(dtype).min, 0.0, dtype)
    run = compiled(function)
    clean = run(q, k, v, bias)
    v[..., :HIDDEN, :] = math.nan
    assert torch.equal(run(q, k, v, bias), clean)
