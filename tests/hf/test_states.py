"""The caches in models that have other states too: those of recurrences, convolutions and indexers."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers.cache_utils import STATIC_LAYER_TYPE_MAPPING

from fusion_backend import hf
from fusion_backend.hf.formats import FORMATS
from fusion_backend.hf.layers import QuantizedLayer
from fusion_backend.hf.states import plain_tensors
from tests.support.hf import WITH_STATES, cache_of, greedy, logits_over, model_of, model_with_states, over
from tests.support.running import INTERPRET

HAS_STATIC_V4 = "compressed_sparse_attention" in STATIC_LAYER_TYPE_MAPPING
EAGER = {"disable_compile": True}


class RoundingCache(transformers.StaticCache):
    """The oracle: the layers of `transformers`, given keys and values that have been through a format."""

    def __init__(self, model, length, format):
        super().__init__(model.config, length)
        self.format = FORMATS[format]

    def update(self, keys, values, *args, **kwargs):
        rounded = [self.format.decode(*self.format.encode(states)) for states in (keys, values)]
        return super().update(*rounded, *args, **kwargs)


def sampled_logits(model, prompt, cache, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    padding = torch.ones_like(prompt).triu()
    return torch.stack(greedy(model, prompt, 4, cache, attention_mask=padding, **options).logits)


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("name", WITH_STATES)
def test_only_keys_and_values_are_rounded_and_a_reset_clears_every_state(name, format, device):
    model, classes = model_with_states(name, device), dict(STATIC_LAYER_TYPE_MAPPING)
    cache = cache_of(format, model, 16)
    assert classes == STATIC_LAYER_TYPE_MAPPING
    for _ in range(2):
        prompt = torch.randint(1, 64, (2, 11), device=device)
        expected = sampled_logits(model, prompt, RoundingCache(model, 16, format), **EAGER)
        torch.testing.assert_close(sampled_logits(model, prompt, cache, **EAGER), expected)
        assert (cache.get_seq_length(), cache.get_max_length()) == (14, 16)
        cache.reset()


def test_an_indexer_beside_a_window(device):
    model = model_of("deepseek_v4", device)
    if not HAS_STATIC_V4:
        with pytest.raises(ValueError, match="cannot hold this model's 'compressed_sparse_attention' layers"):
            cache_of("int8", model, 24)
        return
    prompt = torch.randint(1, 64, (2, 18), device=device)
    expected = sampled_logits(model, prompt, RoundingCache(model, 24, "int8"), **EAGER)
    for kind, slots in (("int8", 12), ("Int8Cache", 24)):
        actual = sampled_logits(model, prompt, cache := cache_of(kind, model, 24), **EAGER)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert [layer.keys.shape[2] for layer in cache.layers] == [slots] * 3


@pytest.mark.parametrize("name", ["Qwen3_5", "FalconH1", "DeepseekV32"])
def test_samples_take_their_states_with_them_also_into_a_copy(name, device):
    model, tokens = model_with_states(name, device), torch.randint(1, 64, (3, 11), device=device)
    expected = logits_over(cache_of("int8", model, 16), model, tokens, [10, 1])[:, -1:]
    model(tokens[:, :10], **over(cache := cache_of("int8", model, 16)))
    addresses = [tensor.data_ptr() for tensor in plain_tensors(cache.layers[0])]
    cache.reorder_cache(torch.tensor([1, 2, 0]))
    assert addresses == [tensor.data_ptr() for tensor in plain_tensors(cache.layers[0])]
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.arange(6) != 1)
    kept = [1, 2, 2, 0, 0]
    for own in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        torch.testing.assert_close(model(tokens[kept, 10:], **over(own)).logits, expected[kept])


@pytest.mark.parametrize("name", ["Qwen3_5", "FalconH1", "DeepseekV32"])
def test_what_it_cannot_do_is_refused_before_any_state_changes(name):
    model, tokens = model_with_states(name), torch.randint(1, 64, (2, 6))
    model(tokens, **over(cache := cache_of("int8", model, 8)))
    before = [tensor.clone() for layer in cache.layers for tensor in plain_tensors(layer)]
    with pytest.raises(ValueError, match=r"12 tokens .* max_cache_len=8"):
        model(tokens, **over(cache))
    with pytest.raises(ValueError, match="tokens cannot be taken out of the state"):
        cache.crop(-1)
    assert all(map(torch.equal, before, (t for layer in cache.layers for t in plain_tensors(layer))))
    cache.reset()
    with pytest.raises(ValueError, match=r"batch of 2, not of 1\. .* make a new cache"):
        model(tokens[:1], **over(cache))


@pytest.mark.parametrize("name", ["Lfm2", "FalconH1", "DeepseekV32"])
def test_prompt_lookup_gives_the_plain_tokens_or_an_error(name):
    """Before 5.27, `transformers` can take tokens out of no state but a convolution's."""
    model, prompt = model_with_states(name), torch.randint(1, 64, (1, 4)).repeat(1, 3)
    plain, assisted = cache_of("int8", model, 24), cache_of("int8", model, 24)
    expected = greedy(model, prompt, 6, plain, **EAGER)
    if name != "Lfm2" and not plain.is_croppable:
        with pytest.raises(ValueError, match=r"stateful|cannot be taken out"):
            greedy(model, prompt, 6, assisted, prompt_lookup_num_tokens=3, **EAGER)
        return
    assert torch.equal(greedy(model, prompt, 6, assisted, prompt_lookup_num_tokens=3, **EAGER), expected)
    assert assisted.get_seq_length() == plain.get_seq_length()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Lfm2", "FalconH1", "DeepseekV32"])
def test_a_compiled_model_fills_it_and_cuda_graphs_may_update_every_state(name, device, left):
    model, prompt = model_with_states(name, device), torch.randint(1, 64, (2, 6), device=device)
    expected = sampled_logits(model, prompt, cache_of("int8", model, 12), **EAGER)
    hf.compile(model, fullgraph=True, options=INTERPRET | {"triton.cudagraphs": device == "cuda"})
    actual = sampled_logits(model, prompt, cache := cache_of("int8", model, 12))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert isinstance(cache.layers[-1], QuantizedLayer)
    states = [tensor for tensor in plain_tensors(cache.layers[0]) if tensor.dim() > 1]
    assert states
    assert all(map(torch._dynamo.utils.get_static_address_type, states))
