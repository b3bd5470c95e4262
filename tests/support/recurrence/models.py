"""Small unedited hybrid models with random weights. Each has two recurrent layers, then one of attention."""

import torch
import transformers

COMMON = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2,
    "head_dim": 16, "num_hidden_layers": 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    "use_cache": False, "initializer_range": 0.1,
}  # fmt: skip
LAYERS = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
DELTA = LAYERS | {
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 8,
}  # fmt: skip
KIMI = LAYERS | {
    "linear_num_heads": 2, "linear_head_dim": 16, "mlp_layer_types": ["dense"] * 3, "kv_lora_rank": 16,
    "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16,
}  # fmt: skip
NEMOTRON = {
    "layers_block_type": ["mamba", "mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2,
    "ssm_state_size": 16, "chunk_size": 16,
}  # fmt: skip
BAMBA = {
    "attn_layer_indices": [2], "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_expand": 2, "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}  # fmt: skip
MINIMAX = LAYERS | {"block_size": 8, "num_local_experts": 2, "experts_implementation": "batched_mm"}
MODELS = {
    "Qwen3.5": ("Qwen3_5ForCausalLM", DELTA),
    "Qwen3-Next": ("Qwen3NextForCausalLM", DELTA | {"mlp_only_layers": [0, 1, 2]}),
    "Kimi Linear": ("KimiLinearForCausalLM", KIMI),
    "Nemotron-H": ("NemotronHForCausalLM", NEMOTRON),
    "Bamba": ("BambaForCausalLM", BAMBA),
    "MiniMax": ("MiniMaxForCausalLM", MINIMAX),
    "Mamba-1": ("MambaForCausalLM", {"num_hidden_layers": 1, "state_size": 4}),
}


def hybrid(name, device="cpu", **settings):
    kind, own = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    torch.manual_seed(0)
    return kind(kind.config_class(**COMMON | own | settings)).to(device)
