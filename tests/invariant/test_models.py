"""Tiny forms of the models that `test_gpu.py` runs whole."""

from unittest import mock

import pytest
import torch

from fusion_backend.testing import assert_accurate, interpret, through_inductor
from tests.support.invariant import models
from tools.cases.invariant import llama


@pytest.mark.parametrize("name", ["gpt2", "attention_block"])
@pytest.mark.quick(1)
def test_a_sample_has_the_same_bits_alone_and_in_a_batch(name, device, left):
    with interpret():
        found = models.digests(name, [1, 2], False, device=device, tiny=True)
    assert len(set(found.values())) == 1, found


def test_a_token_has_the_same_logits_from_prefill_and_decode(device, left):
    model = llama(device, **models.TINY_LLAMA)
    assert torch.equal(*models.prefill_and_decode(model, 40, [0, 39], capacity=48, batch=2))


@(pytest.mark.gpu if torch.cuda.is_available() else pytest.mark.slow)
def test_a_model_over_a_static_cache_at_another_length(device):
    """The second call has symbolic sizes. The mask is computed in the graph, from positions."""
    from transformers import Qwen3Config, Qwen3ForCausalLM, StaticCache

    config = Qwen3Config(**models.TINY_LLAMA, head_dim=16)
    model = Qwen3ForCausalLM(config).to(device).eval().requires_grad_(False)
    run = models.compiled(model, device)
    for tokens in (5, 7):
        ids = torch.randint(config.vocab_size, (1, tokens), device=device)
        logits = run(ids, past_key_values=StaticCache(config=config, max_cache_len=32)).logits
        torch.testing.assert_close(logits, model(ids).logits, rtol=1e-4, atol=1e-5)


def test_a_mask_from_positions_with_symbolic_sizes(device):
    def attend(q, k):
        mask = torch.arange(k.shape[2], device=device) <= torch.arange(q.shape[2], device=device)[:, None]
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)

    q, k = torch.randn(1, 1, 5, 16, device=device), torch.randn(1, 1, 32, 16, device=device)
    torch._dynamo.mark_dynamic(q, 2)
    torch.testing.assert_close(models.compiled(attend, device)(q, k), attend(q, k))


@pytest.mark.parametrize("tokens", [5, 20], ids=["decode", "prefill"])
def test_inductor_launches_the_kernels_and_knows_what_they_write(tokens, monkeypatch):
    def block(x, w):
        y = torch.nn.functional.linear(x.softmax(-1), w)
        return torch.nn.functional.scaled_dot_product_attention(y, x, x), x.mean(2)

    x, w = torch.randn(3, 1, tokens, 16), torch.randn(16, 16)
    torch._dynamo.mark_dynamic(x, 0)
    log = mock.Mock()  # It warns when it cannot analyse a kernel, and then takes every input as written.
    monkeypatch.setattr("torch._higher_order_ops.triton_kernel_wrap.log", log)
    with through_inductor() as modules:
        actual = models.compiled(block, "cpu")(x, w)
    assert_accurate(actual, block(x, w), block(x.double(), w.double()))
    assert all(f"def {name}(" in modules[0] for name in ("softmax", "row_sum", "attention_tiled"))
    log.warning.assert_not_called()
    assert "extern_kernels." not in modules[0].partition("def call")[2]


def test_inductor_knows_what_a_long_softmax_writes(monkeypatch):
    """It prefetches, and waits in a `while` loop."""
    x, log = torch.randn(1, 33000), mock.Mock()
    monkeypatch.setattr("torch._higher_order_ops.triton_kernel_wrap.log", log)
    with through_inductor() as modules:
        torch.testing.assert_close(models.compiled(lambda x: x.log_softmax(1), "cpu")(x), x.log_softmax(1))
    assert "prefetch.global.L2" in modules[0]
    log.warning.assert_not_called()


def test_a_warm_cache_tells_rerouted_ops_apart(device):
    """Their nodes look alike, and their template ops are first made while the graph is traced."""
    x = torch.randn(3, 8, device=device)
    for function in (torch.softmax, torch.log_softmax, torch.softmax):
        torch.compiler.reset()
        torch.testing.assert_close(models.compiled(lambda x, f=function: f(x, 1), device)(x), function(x, 1))
