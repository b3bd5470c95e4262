"""Small unedited `transformers` models with random weights."""

import torch
import transformers

COMMON = {
    "vocab_size": 64, "hidden_size": 32, "num_attention_heads": 4, "head_dim": 16, "sliding_window": 12,
    "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1, "use_cache": False, "initializer_range": 0.1,
    "num_hidden_layers": 2, "attn_implementation": "eager",
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
V4 = {
    "q_lora_rank": 16, "moe_intermediate_size": 16, "n_routed_experts": 2, "index_n_heads": 2, "index_head_dim": 16,
    "o_groups": 1, "o_lora_rank": 16, "hc_sinkhorn_iters": 2, "num_hidden_layers": 3, "layer_types": V4_LAYERS,
    "mlp_layer_types": ["moe"] * 3, "compress_rates": dict(zip(V4_LAYERS[1:], (4, 8), strict=True)),
}  # fmt: skip
MODELS = {
    "gpt_oss": ("GptOssForCausalLM", GROUPED | EXPERTS | {"num_local_experts": 2}),
    "gemma2": ("Gemma2ForCausalLM", GROUPED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}),
    "deepseek_v4": ("DeepseekV4ForCausalLM", EXPERTS | V4),
    "llama": ("LlamaForCausalLM", GROUPED | {"attn_implementation": "sdpa"}),
}


def small_model(name, device="cpu", **settings):
    kind, own = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    torch.manual_seed(0)
    return kind(kind.config_class(**COMMON | own | settings)).to(device)


def batch(length, padded, device="cpu"):
    """Tokens, and a mask with padding on the left or None."""
    tokens = torch.randint(2, 64, (2, length), device=device)
    mask = (torch.arange(length, device=device) >= torch.tensor([[0], [length // 4]], device=device)).long()
    return tokens, mask if padded else None
