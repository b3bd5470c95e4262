"""Tiny forms of the models that `test_gpu.py` runs whole."""

import pytest
import torch

from fusion_backend.testing import assert_accurate, interpret, through_inductor
from tests.invariant import models
from tools.cases.invariant import llama


@pytest.mark.parametrize("name", ["llama", "gpt2", "attention_block"])
def test_a_sample_has_the_same_bits_static_and_dynamic(name, device, left):
    with interpret():
        found = models.digests(name, [1], False, device=device, tiny=True)
        torch.compiler.reset()
        found |= models.digests(name, [3], True, device=device, tiny=True)
    assert len(set(found.values())) == 1, found


def test_a_token_has_the_same_logits_from_prefill_and_decode(device, left):
    model = llama(device, **models.TINY_LLAMA)
    assert torch.equal(*models.prefill_and_decode(model, 40, [0, 39], capacity=48, batch=2))


def test_inductor_launches_the_kernels_itself():
    def block(x, w):
        y = torch.nn.functional.linear(x.softmax(-1), w)
        return torch.nn.functional.scaled_dot_product_attention(y, x, x), x.mean(1)

    x, w = torch.randn(3, 5, 16), torch.randn(16, 16)
    with through_inductor() as modules:
        actual = models.compiled(block, "cpu", dynamic=True)(x, w)
    assert_accurate(actual, block(x, w), block(x.double(), w.double()))
    assert all(f"def {name}(" in modules[0] for name in ("softmax", "row_sum", "sdpa"))
    assert "extern_kernels." not in modules[0].partition("def call")[2]
