"""The caches as plain PyTorch, in unedited models."""

import pytest
import torch
import transformers

from fusion_backend import hf
from fusion_backend.hf.formats import FORMATS as CODECS
from tests.support.hf import CACHES, FORMATS, WINDOW, cache_of, greedy, logits_over, model_of, over


def tokens_of(batch, length, device="cpu"):
    return torch.randint(1, 64, (batch, length), device=device)


@pytest.mark.parametrize(
    ("format", "bound"), [("int8", 1 / 254), ("fp8", 1 / 28), ("int4", 1 / 15 + 1 / 128)]
)
@pytest.mark.parametrize("size", [2, 80, 128])
def test_a_format_is_within_half_a_step_at_any_magnitude(format, bound, size):
    """The bounds are shares of a head's largest element. int4's also allows for its rounded scales."""
    states = torch.randn(6, 50, size) * torch.tensor([0, 1e-30, 1e-3, 1, 6e4, 1e30])[:, None, None]
    error = (CODECS[format].decode(*CODECS[format].encode(states)) - states).abs()
    assert (error <= 1.001 * bound * states.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_format_does_not_hide_what_is_not_finite(format, value):
    states = torch.randn(2, 32)
    states[0, 5] = value
    assert CODECS[format].decode(*CODECS[format].encode(states)).isfinite()[:, 5].tolist() == [False, True]


@pytest.mark.slow
def test_inductor_chooses_int4_codes_for_the_scales_that_are_stored():
    states = torch.randn(50, 64) + 30
    eager = CODECS["int4"].encode(states)
    assert all(map(torch.equal, torch.compile(CODECS["int4"].encode)(states), eager))
    assert torch.equal(eager[1][:, 2:], states.view(50, 2, 32).amin(-1).bfloat16())


@pytest.mark.parametrize(("format", "size"), [("int8", 68), ("fp8", 68), ("int4", 40)])
def test_the_bytes_of_a_head_of_64(format, size):
    assert sum(part.nbytes for part in CODECS[format].encode(torch.randn(64))) == size


@pytest.mark.parametrize(
    ("kind", "bound"), [("int8", 0.03), ("fp8", 0.1), ("int4", 0.2), ("Int8Cache", 0.03)]
)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_the_logits_are_near_the_unquantised_ones(name, kind, bound, device):
    model, tokens = model_of(name, device), tokens_of(2, 20, device)
    logits = logits_over(cache_of(kind, model, 24), model, tokens, [17, 1, 1, 1])
    assert 0 < (logits - model(tokens).logits).norm() < bound * logits.norm()


@pytest.mark.parametrize("chunks", [[40], [1] * 40, [5, 1, 9, 1, 1, 20, 2, 1], [12, 12, 1, 13, 1, 1]])
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2"])
def test_a_window_layer_keeps_only_its_window_and_loses_nothing(name, chunks, device):
    model, tokens = model_of(name, device), tokens_of(2, 40, device)
    caches = cache_of("int8", model, 40), cache_of("Int8Cache", model, 40)
    torch.testing.assert_close(*(logits_over(cache, model, tokens, chunks) for cache in caches))
    assert [[layer.keys.shape[2] for layer in cache.layers] for cache in caches] == [[WINDOW, 40], [40, 40]]


@pytest.mark.parametrize("kind", CACHES)
def test_after_a_reset_it_is_as_new_at_any_batch_size(kind, device):
    model = model_of("gemma2", device)
    cache = cache_of(kind, model, 24)
    for batch in (2, 2, 3, 1):
        prompt = tokens_of(batch, 14, device)
        cache.reset()
        expected = logits_over(cache_of(kind, model, 24), model, prompt, [13, 1])
        assert torch.equal(logits_over(cache, model, prompt, [13, 1]), expected)
    with pytest.raises(ValueError, match=r"batch of 1, not of 2; reset\(\)"):
        model(tokens_of(2, 1, device), **over(cache))


@pytest.mark.parametrize("kind", CACHES)
def test_beams_take_their_scales_with_them(kind, device):
    model, tokens = model_of("gemma2", device), tokens_of(2, 14, device)
    swapped, direct = cache_of(kind, model, 24), cache_of(kind, model, 24)
    model(tokens, **over(swapped))
    swapped.reorder_cache(torch.tensor([1, 0]))
    model(tokens.flip(0), **over(direct))
    torch.testing.assert_close(*(model(tokens[:, :1], **over(cache)).logits for cache in (swapped, direct)))


def test_beam_search_finds_the_same_beams_with_and_without_a_ring(device):
    model, prompt = model_of("gemma2", device), tokens_of(2, 10, device)
    caches, options = [cache_of(kind, model, 16) for kind in ("int8", "Int8Cache")], {"disable_compile": True}
    assert torch.equal(*(greedy(model, prompt, 6, cache, num_beams=3, **options) for cache in caches))


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_conversation_that_outgrows_it_is_refused(name, kind, device):
    model = model_of(name, device)
    cache, eager = cache_of(kind, model, 16), {"disable_compile": True}
    with pytest.raises(ValueError, match=r"17 tokens .* max_cache_len=16"):
        model(tokens_of(1, 17, device), **over(cache))
    turn = greedy(model, tokens_of(1, 8, device), 5, cache, **eager)
    with pytest.raises(ValueError, match=r"18 tokens .* max_cache_len=16"):
        greedy(model, torch.cat([turn, turn[:, :5]], 1), 1, cache, **eager)
    assert cache.get_seq_length() == 12
    with pytest.raises(ValueError, match=r"17 tokens .* max_cache_len=16"):
        greedy(model, turn, 6, cache, **eager)
    assert cache.get_seq_length() == 16


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("helper", ["assistant_model", "prompt_lookup_num_tokens"])
def test_assisted_decoding_gives_the_plain_tokens(helper, kind, device):
    model, prompt = model_of("llama", device), tokens_of(1, 4, device).repeat(1, 3)
    assistant = model_of("llama", device, num_hidden_layers=1)
    assistant.generation_config.assistant_confidence_threshold = 0
    options = {helper: assistant if helper == "assistant_model" else 3, "disable_compile": True}
    plain, assisted = cache_of(kind, model, 24), cache_of(kind, model, 24)
    expected = greedy(model, prompt, 8, plain, disable_compile=True)
    assert torch.equal(greedy(model, prompt, 8, assisted, **options), expected)
    assert assisted.get_seq_length() == plain.get_seq_length()


def test_assisted_decoding_needs_the_tokens_before_a_window():
    model, prompt = model_of("gemma2"), tokens_of(1, 5).repeat(1, 3)
    with pytest.raises(ValueError, match="assisted decoding"):
        greedy(model, prompt, 8, cache_of("int8", model, 32), prompt_lookup_num_tokens=3)
    assisted = greedy(model, prompt, 8, cache_of("Int8Cache", model, 32), prompt_lookup_num_tokens=3)
    assert torch.equal(assisted, greedy(model, prompt, 8, cache_of("int8", model, 32)))


@pytest.mark.parametrize("kind", ["int8", "Int8Cache"])
def test_layers_that_share_another_layers_cache(kind):
    config = transformers.Gemma4TextConfig(
        vocab_size=64, vocab_size_per_layer_input=64, hidden_size=32, hidden_size_per_layer_input=8,
        intermediate_size=32, num_attention_heads=2, num_key_value_heads=1, head_dim=16, global_head_dim=32,
        num_hidden_layers=4, num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
    )  # fmt: skip
    model, tokens = transformers.Gemma4ForCausalLM(config).eval().requires_grad_(False), tokens_of(2, 20)
    cache = cache_of(kind, model, 24)
    for _ in range(2):
        logits = logits_over(cache, model, tokens, [15, 1, 3, 1])
        assert 0 < (logits - model(tokens).logits).norm() < 0.03 * logits.norm()
        assert sum(layer.keys is not None for layer in cache.layers) == 2
        cache.reset()


def test_bad_arguments_are_named():
    model = model_of("llama")
    with pytest.raises(ValueError, match="unknown format 'int2'; the valid ones are int8, fp8, int4"):
        hf.QuantizedCache(model.config, 4, format="int2")
    with pytest.raises(ValueError, match="max_cache_len must be at least 1"):
        hf.QuantizedCache(model.config, 0)
    with pytest.raises(ValueError, match="heads have 5"):
        cache_of("int4", model, 4).update(*torch.ones(2, 1, 1, 1, 5), 0)
    model(tokens_of(1, 3), **over(cache := cache_of("int8", model, 4)))
    for count in (-4, 1):
        with pytest.raises(ValueError, match="crop takes a count from -3 to 0"):
            cache.crop(count)
    model.config.layer_types = ["linear_attention"] * 2
    with pytest.raises(ValueError, match=r"no attention layer to quantise, only \['linear_attention'\]"):
        hf.Int8Cache(model.config, 4)
    model.config.layer_types = ["full_attention", "window_attention"]
    with pytest.raises(ValueError, match="cannot hold this model's 'window_attention' layers"):
        hf.Int8Cache(model.config, 4)
