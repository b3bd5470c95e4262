"""Decodes a token of a `transformers` model over the int8 cache."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fusion_backend
from fusion_backend.hf import Int8Cache

config = LlamaConfig(
    vocab_size=16, hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
model, ids = LlamaForCausalLM(config).eval().requires_grad_(False), torch.randint(16, (1, 4))
cache = Int8Cache(model.config, max_cache_len=8)
model(ids[:, :3], past_key_values=cache)
report = fusion_backend.explain(model, options={"fusion.interpret": True})(ids[:, 3:], past_key_values=cache)
assert "quantized_attention" in [match.pattern for match in report.matches]
assert cache.get_seq_length() == 4
torch.testing.assert_close(report.output.logits, model(ids).logits[:, 3:], atol=1e-2, rtol=0)
