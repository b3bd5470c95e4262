"""A prefilter must not rule out what a search would find."""

import pytest
import torch

from fusion_backend.testing import assert_fuses
from tests.support.attention.caches import TOLERANCE, decode_inputs
from tests.support.attention.spellings import grouped_mix, grouped_scores
from tests.support.mhc.outer_products import POST_STEPS
from tests.support.mhc.post import post_inputs
from tests.support.mhc.spellings import block, mhc_inputs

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
