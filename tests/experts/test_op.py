"""The experts' op, called directly, in each of its regimes."""

import pytest
import torch

from fusion_backend.codegen.device import GPUS, previewing
from fusion_backend.testing import record_launches
from tests.support.expert_layers import ExpertBlock, assert_right

FORMS = ["halves", "apart", "ungated", "gpt_oss"]
QUANTISED = ["int8", "int4", "float8", "mxfp4"]
TOKENS = [1, 7, 20, 40, 150]  # one for each regime


@pytest.mark.quick(6)
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("weights", ["plain", "transposed"])
@pytest.mark.parametrize("form", FORMS)
def test_values(form, weights, tokens, device):
    block = ExpertBlock(3, 2, 72, 40, form, weights)
    assert_right(block, block.inputs(tokens, device))


@pytest.mark.quick(4)
@pytest.mark.parametrize("tokens", [1, 9, 150])
@pytest.mark.parametrize("form", ["halves", "gpt_oss"])
@pytest.mark.parametrize("weights", QUANTISED)
def test_quantised_weights(weights, form, tokens, device):
    block = ExpertBlock(3, 2, 96, 32, form, weights)
    assert_right(block, block.inputs(tokens, device))


@pytest.mark.quick(4)
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, torch.bfloat16), (9, torch.float32), (30, torch.float16), (100, torch.bfloat16)]
)
@pytest.mark.parametrize(
    ("form", "weights"), [*zip(FORMS, ["plain", "transposed"] * 2, strict=True), ("gpt_oss", "mxfp4")]
)
def test_gradients(form, weights, tokens, dtype, device):
    block = ExpertBlock(
        3, 2, 64 if weights == "mxfp4" else 72, 32 if weights == "mxfp4" else 40, form, weights, dtype
    )
    assert_right(block, block.inputs(tokens, device, trains=True))


@pytest.mark.parametrize("form", ["halves", "gpt_oss"])
def test_the_plain_steps_compute_the_same(form):
    block = ExpertBlock(form=form)
    inputs = block.inputs(9, trains=True)
    inputs["ids"][::3, 0] = block.experts
    with previewing(GPUS[90]), record_launches() as launched:
        assert_right(block, inputs)
    assert not launched
