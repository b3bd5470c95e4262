"""A small Llama."""

import pytest

transformers = pytest.importorskip("transformers")


def llama(device, attention="sdpa", layers=1):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=32, num_hidden_layers=layers, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.1, pad_token_id=0, eos_token_id=None,
        attn_implementation=attention,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).to(device).eval().requires_grad_(False)
