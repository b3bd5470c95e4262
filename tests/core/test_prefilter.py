"""A prefilter must not rule out what a search would find."""

import pytest
import torch

from fusion_backend import explain
from fusion_backend.testing import assert_fuses
from tests.support.attention.caches import TOLERANCE, decode_inputs
from tests.support.attention.spellings import grouped_mix, grouped_scores
from tests.support.mhc.outer_products import POST_STEPS
from tests.support.mhc.post import post_inputs
from tests.support.mhc.spellings import block, mhc_inputs
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("calls")


@pytest.mark.parametrize("name", POST_STEPS)
def test_a_post_step(name):
    assert_fuses(POST_STEPS[name], *post_inputs(3, dtype=torch.float32), patterns=["mhc_post"], atol=1e-5)


@pytest.mark.parametrize("product", [torch.linalg.vecdot, lambda x, w: (x * w / 4).sum(-1)])
def test_a_pre_step(product):
    def logits(x, w):
        flat = x.flatten(-2).float()
        return product(flat[:, None], w) * flat.square().mean(-1, keepdim=True).rsqrt()

    assert_fuses(block(logits), *mhc_inputs(3), patterns=["mhc_pre"], atol=1e-5)


def test_attention_whose_scales_are_applied_by_einsum():
    def attend(q, k, v, ks, vs, used):
        keys, values = (torch.einsum("bthd,bth->bthd", c.float(), s) for c, s in ((k, ks), (v, vs)))
        return grouped_mix(grouped_scores(q, keys).softmax(-1), values, q)

    assert_fuses(attend, *decode_inputs(), patterns=["quantized_attention"], **TOLERANCE)


def mixed_by_vecdot(scores, values, q):
    return torch.linalg.vecdot(scores.softmax(-1)[..., None], values.transpose(1, 2)[:, :, None], dim=-2)


def normalised_by_a_product(scores, values, q):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return grouped_mix(weights / (weights @ torch.ones(values.shape[1], 1)), values, q)


@pytest.mark.parametrize("mix", [mixed_by_vecdot, normalised_by_a_product])
def test_other_sums_over_a_quantised_cache(mix):
    def attend(q, k, v, ks, vs, used):
        return mix(grouped_scores(q, k * ks[..., None]), v * vs[..., None], q)

    assert_fuses(attend, *decode_inputs(), patterns=["quantized_attention"], **TOLERANCE)


def test_a_norm_among_the_scores_is_no_product_with_keys():
    def attend(x):
        return (x @ x.mT * (x * x).mean(-1, keepdim=True).rsqrt()).softmax(-1) @ x

    assert_fuses(attend, torch.randn(2, 12, 16), patterns=["attention"], atol=1e-5)


def test_a_quantised_router_is_not_taken_for_attention():
    def route(x, router, expert, scales):
        gate = (x @ (router * scales)).softmax(-1).topk(1).values
        return (x * gate) @ (expert * scales)

    codes = torch.randint(-8, 8, (2, 64, 32), dtype=torch.int8)
    report = explain(route, options=INTERPRET)(torch.randn(4, 64), *codes.clone(), torch.rand(32) / 64)
    assert ([match.pattern for match in report.matches], list(report.misses)) == (["einsum"] * 2, [])
