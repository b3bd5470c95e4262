"""Compiles a `transformers` model in place, and generates over each quantised cache."""

import copy
import inspect

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

from fusion_backend import hf, testing

config = LlamaConfig(
    vocab_size=16, hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
)
model, ids = LlamaForCausalLM(config).eval().requires_grad_(False), torch.randint(3, 16, (1, 4))
expected, names = model(ids).logits, list(model.state_dict())

for format, tolerance in {"int8": 1e-2, "fp8": 2e-2, "int4": 5e-2}.items():
    cache = hf.QuantizedCache(model.config, max_cache_len=4, format=format)
    torch.testing.assert_close(model(ids, past_key_values=cache).logits, expected, atol=tolerance, rtol=0)
    with pytest.raises(ValueError, match="max_cache_len"):
        model(ids, past_key_values=cache)
    cache.reset()
    assert model(ids.expand(2, 4), past_key_values=cache).logits.shape == (2, 4, 16)


def generate(model):
    keyword = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
    cache = hf.QuantizedCache(model.config, max_cache_len=16, format="int8")
    return model.generate(ids, max_new_tokens=2, do_sample=False, **{keyword: cache})


plain = copy.deepcopy(model)
assert hf.compile(model, options={"fusion.interpret": True}) is model
assert list(model.state_dict()) == names
with testing.record_launches() as launched:
    assert torch.equal(generate(model), generate(plain))
assert launched
