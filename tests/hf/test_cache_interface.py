"""What `transformers` and autograd expect of a cache."""

import copy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from fusion_backend import hf
from fusion_backend._torch.rerouting import rerouting
from tests.support.hf import CACHES, cache_of, greedy, logits_over, model_of, over, paired, t5
from tests.support.running import INTERPRET, compiled


def sampled_logits(model, prompt, cache=None, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    return torch.stack(greedy(model, prompt, 4, cache, **options).logits)


def assert_near(actual, expected, share=0.03):
    """To within the error of 8-bit codes."""
    assert (actual - expected).norm() < share * expected.norm()


def test_flash_attention_reads_no_empty_slot(monkeypatch):
    def flash(module, query, key, value, padding, scaling, **kwargs):
        """As `transformers` calls that kernel: only a padding mask tells it how many keys there are."""
        length = key.shape[2] if padding is None else padding.shape[1]
        causal = torch.ones(query.shape[2], length, dtype=torch.bool).tril(length - query.shape[2])
        key, value = key[:, :, :length], value[:, :, :length]
        out = F.scaled_dot_product_attention(query, key, value, causal, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    model, prompt = model_of("llama"), torch.randint(1, 64, (2, 6))
    expected = sampled_logits(model, prompt)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", flash)
    model.config._attn_implementation = "flash_attention_2"
    assert_near(sampled_logits(model, prompt, cache_of("int8", model, 24)), expected)


def test_bloom_with_padding(device):
    config = transformers.BloomConfig(
        vocab_size=64, hidden_size=32, n_head=2, initializer_range=0.1, eos_token_id=None
    )
    model, prompt = transformers.BloomForCausalLM(config).to(device), torch.randint(64, (2, 6), device=device)
    options = {"attention_mask": torch.ones_like(prompt).triu()}
    actual = sampled_logits(model.eval(), prompt, cache_of("int8", model, 24), **options)
    assert_near(actual, sampled_logits(model, prompt, **options))


@pytest.mark.parametrize("cross_length", [5, 9])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_cross_attention_reads_the_encoders_tokens_and_no_empty_slot(cross_length, options, device):
    model = t5(device)
    cache = paired("int8", model, 8, cross_length)
    for length in (5, 3):
        prompt = torch.randint(1, 16, (2, length), device=device)
        assert_near(sampled_logits(model, prompt, cache, **options), sampled_logits(model, prompt, **options))
        cache.reset()


def test_an_encoder_decoder_models_mistaken_caches_are_named():
    model, prompt = t5(), torch.randint(1, 16, (2, 5))
    with pytest.raises(ValueError, match="Give each its own, in an EncoderDecoderCache"):
        greedy(model, prompt, 3, cache_of("int8", model, 32))
    with pytest.raises(ValueError, match=r"5 tokens .* max_cache_len=4"):
        greedy(model, prompt, 3, paired("int8", model, 8, 4))


@pytest.mark.parametrize("kind", CACHES)
def test_samples_are_selected_and_repeated(kind, device):
    model, tokens = model_of("gemma2", device), torch.randint(1, 64, (3, 15), device=device)
    expected = logits_over(cache_of(kind, model, 16), model, tokens, [14, 1])[:, -1:]
    cache = cache_of(kind, model, 16)
    cache.batch_repeat_interleave(5)  # It has no batch yet.
    model(tokens[:, :14], **over(cache))
    cache.batch_select_indices(torch.tensor([2, 0]))
    cache.batch_repeat_interleave(3)
    cache.batch_select_indices(torch.arange(6) != 1)
    kept = [2, 2, 0, 0, 0]
    assert cache.batch_size == len(kept)
    torch.testing.assert_close(model(tokens[kept, 14:], **over(cache)).logits, expected[kept])


@pytest.mark.parametrize("chunks", [[20], [5, 1, 13, 1]])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_gradients_reach_the_keys_and_values_of_every_call(name, chunks, device):
    model, tokens = model_of(name, device).requires_grad_(), torch.randint(1, 64, (2, 20), device=device)
    weights = [weight for name, weight in model.named_parameters() if "k_proj" in name or "v_proj" in name]
    cache, grad = cache_of("int8", model, 24), torch.randn(2, 20, 64, device=device)
    expected = torch.autograd.grad(model(tokens).logits, weights, grad)
    for _ in range(2):
        actual = torch.autograd.grad(logits_over(cache, model, tokens, chunks), weights, grad)
        for pair in zip(actual, expected, strict=True):
            assert_near(*pair, share=0.05)
        assert torch.equal(copy.deepcopy(cache).layers[0].keys, cache.layers[0].keys)
        cache.reset()


def test_a_full_cache_inside_an_encoder_decoder_cache_is_refused(without_inductor):
    model, prompt = t5(layers=1), torch.randint(1, 16, (1, 5))
    model(prompt, decoder_input_ids=prompt[:, :3], **over(cache := paired("int8", model, 4, 5)))
    hf.compile(model, options=INTERPRET)
    with pytest.raises(ValueError, match=r"^5 tokens .* max_cache_len=4"):
        model(prompt, None, prompt[:, :2], **over(cache))
    assert cache.get_seq_length() == 3


def test_a_full_cache_is_refused_while_another_thread_compiles():
    model, tokens = model_of("llama"), torch.randint(1, 64, (1, 4))
    model(tokens, **over(cache := cache_of("int8", model, 4)))
    has_begun, may_end = threading.Event(), threading.Event()

    def compile_slowly():
        with rerouting(lambda *call: NotImplemented):
            has_begun.set()
            may_end.wait(60)

    (thread := threading.Thread(target=compile_slowly)).start()
    try:
        assert has_begun.wait(60)
        assert torch.compiler.is_compiling()
        with pytest.raises(ValueError, match="max_cache_len=4"):
            model(tokens[:, :1], **over(cache))
    finally:
        may_end.set()
        thread.join()


def overfill(name, device):
    """Gemma 2's one layer is a ring, in which no position is out of range."""
    model = model_of(name, device, num_hidden_layers=1)
    tokens, step = torch.randint(64, (1, 15), device=device), compiled(model, fullgraph=True)
    model(tokens, **over(cache := cache_of("int8", model, 16)))
    print("finite:", step(tokens[:, :1], **over(cache)).logits.isfinite().all().item(), flush=True)
    return step(tokens[:, :1], **over(cache)).logits.cpu()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.quick(1)
def test_a_graph_that_the_host_cannot_check_asserts_past_the_capacity(name, calls, capsys):
    with pytest.raises(RuntimeError, match=r"the cache is full.* max_cache_len"):
        overfill(name, "cpu")
    assert "finite: True" in capsys.readouterr().out


@pytest.mark.slow
def test_inductor_keeps_that_assert_and_no_other_comes_first():
    with pytest.raises(RuntimeError, match="the cache is full"):
        overfill("llama", "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_that_assert_fires_on_a_gpu(name):
    """In another process, because it ends CUDA's context."""
    script = f"from {__name__} import overfill; overfill({name!r}, 'cuda')"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert "finite: True" in done.stdout, done.stderr
    assert done.returncode
    assert "the cache is full" in done.stdout + done.stderr
