"""Small unedited `transformers` models with experts."""

import torch
import transformers

COMMON = {
    "vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "num_hidden_layers": 1, "num_experts_per_tok": 2, "initializer_range": 0.2, "pad_token_id": None,
    "bos_token_id": 0, "eos_token_id": 1, "use_cache": False,
}  # fmt: skip
QWEN = {"num_experts": 4, "moe_intermediate_size": 16}
MODELS = {
    "Qwen3Moe": QWEN,
    "GptOss": {"num_local_experts": 4, "intermediate_size": 16},
    "Mixtral": {"num_local_experts": 4, "intermediate_size": 16},
    "DeepseekV4": {
        "n_routed_experts": 4, "moe_intermediate_size": 16, "q_lora_rank": 16, "o_groups": 1, "o_lora_rank": 16,
        "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "hc_sinkhorn_iters": 2, "swiglu_limit": 1.0,
    },
    "Qwen3Next": QWEN | {"shared_expert_intermediate_size": 16, "layer_types": ["full_attention"]},
}  # fmt: skip


def moe_model(name, device="cpu", dtype=torch.bfloat16, **settings):
    kind = getattr(transformers, f"{name}ForCausalLM")
    torch.manual_seed(0)
    model = kind._from_config(kind.config_class(**COMMON | MODELS[name] | settings), dtype=dtype)
    for own, parameter in model.named_parameters():
        if own.endswith("proj_bias"):
            parameter.data.normal_(std=0.5)
    return model.to(device)
