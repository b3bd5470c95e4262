"""Two-layer `transformers` models with hyper-connections, and random weights."""

import torch
import transformers
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextModel

COMMON = {
    "vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "q_lora_rank": 16,
    "moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2, "index_n_heads": 2,
    "index_head_dim": 16, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1, "use_cache": False,
    "initializer_range": 0.1, "experts_implementation": "batched_mm",
}  # fmt: skip
LATENT = {
    "intermediate_size": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "num_key_value_heads": 2,
}


class Logits(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, tokens):
        return self.lm(tokens)[0]


def small_model(family, checkpointing=False):
    if family == "deepseek_v4":
        settings = {
            "head_dim": 16,
            "o_groups": 1,
            "o_lora_rank": 16,
            "layer_types": ["sliding_attention"] * 2,
        }
        config = transformers.DeepseekV4Config(
            **COMMON, **settings, mlp_layer_types=["moe"] * 2, hc_sinkhorn_iters=4
        )
        return Logits(transformers.DeepseekV4ForCausalLM(config))
    if family == "hy_v4":
        config = transformers.HYV4Config(
            **COMMON, **LATENT, qk_rope_head_dim=8, mlp_layer_types=["dense"] * 2
        )
        return Logits(transformers.HYV4ForCausalLM(config))
    # Its sparse attention breaks the graph, and Dynamo compiles nothing of a checkpoint with a break in it.
    layers = ["linear_attention" if checkpointing else "full_attention"] * 2
    settings = {"index_kpool": 2, "linear_head_dim": 16, "linear_num_heads": 2, "hc_sinkhorn_iters": 4}
    config = transformers.Glm5NextTextConfig(**COMMON, **LATENT, **settings, layer_types=layers)
    return Logits(Glm5NextTextModel(config))  # Its last hidden state stands in for the logits.
