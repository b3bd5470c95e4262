"""The README's table of model families says what the report says of a small unedited model of each."""

import re

import pytest
import torch
import transformers
from transformers import DynamicCache

from fusion_backend import hf, listening
from fusion_backend.codegen import device
from tests.support import moe_models
from tests.support.docs import PAGES
from tests.support.hf import WITH_STATES, over
from tests.support.recurrence import models as hybrids
from tests.support.running import INTERPRET

# The page that a column of the table links to, by the patterns that count for that column.
PAGE_OF = {
    "attention": "attention",
    "projection": "projections",
    "linear_log_softmax": "log-probabilities",
    "experts": "experts",
    "recurrence": "recurrences",
    "short_convolution": "short-convolutions",
    "indexer": "indexers",
    "mhc_pre": "mhc",
    "mhc_post": "mhc",
    "mhc_post_pre": "mhc",
}
COMMON = moe_models.COMMON | {"intermediate_size": 48, "use_cache": True}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
SPARSE = WITH_STATES["DeepseekV32"] | ROUTED | {"num_key_value_heads": 2, "mlp_layer_types": ["sparse"]}
# Each family's class, and settings that give it one layer of each kind.
MODELS = {
    "Llama": ("Llama", {}),
    "Qwen3": ("Qwen3", {}),
    "Gemma 4": ("Gemma4", {
        "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32,
        "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16,
    }),
    "Phi-3": ("Phi3", {}),
    "Qwen3-MoE": ("Qwen3Moe", moe_models.MODELS["Qwen3Moe"]),
    "Mixtral": ("Mixtral", moe_models.MODELS["Mixtral"]),
    "gpt-oss": ("GptOss", moe_models.MODELS["GptOss"]),
    "Qwen3.5": ("Qwen3_5", hybrids.DELTA | TWO_LAYERS),
    "Bamba": ("Bamba", hybrids.BAMBA | {"num_hidden_layers": 2, "attn_layer_indices": [1]}),
    "Qwen3-Next": ("Qwen3Next", moe_models.MODELS["Qwen3Next"] | hybrids.DELTA | TWO_LAYERS),
    "Kimi Linear": ("KimiLinear", hybrids.KIMI | TWO_LAYERS | ROUTED | {
        "num_key_value_heads": 2, "mlp_layer_types": ["dense", "sparse"],
    }),
    "Nemotron-H": ("NemotronH", hybrids.NEMOTRON | ROUTED | {
        "num_hidden_layers": 3, "layers_block_type": ["mamba", "moe", "attention"],
        "moe_shared_expert_intermediate_size": 16,
    }),
    "DeepSeek V3.2": ("DeepseekV32", SPARSE),
    "GLM-5": ("GlmMoeDsa", SPARSE),
    "DeepSeek V4": ("DeepseekV4", moe_models.MODELS["DeepseekV4"] | {
        "layer_types": ["compressed_sparse_attention"], "index_n_heads": 8, "index_head_dim": 16, "index_topk": 3,
    }),
}  # fmt: skip
# The columns that a stage has no code for.
ABSENT = {
    "prefill": {"projections", "log-probabilities"},
    "decoding": {"log-probabilities"},
    "training": {"projections"},
}


def table():
    """For each family of the README, the pages of its ticked columns."""
    section = PAGES["README.md"].split("## Models")[1].split("\n## ")[0]
    header, _, *rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    pages = [re.search(r"docs/(.+)\.md", cell)[1] for cell in header[1:]]
    return {
        family.strip(): {page for page, cell in zip(pages, cells, strict=True) if cell.strip()}
        for families, *cells in rows
        for family in families.split(",")
    }


def report_on(family, stage):
    """Nothing is compiled: the graphs are searched as for `explain(gpu=...)`, but without the cost rules."""
    name, settings = MODELS[family]
    kind = getattr(transformers, f"{name}ForCausalLM")
    model = kind._from_config(kind.config_class(**COMMON | settings), dtype=torch.bfloat16)
    model.train(stage == "training").requires_grad_(stage == "training")
    ids = torch.randint(2, 64, (2, 40))
    arguments = {"use_cache": False} | ({"labels": ids} if stage == "training" else {})
    if stage == "decoding":
        # One prompt is padded, because an SDPA with no mask may stay with PyTorch.
        mask, cache = torch.arange(41) >= torch.tensor([[0], [3]]), DynamicCache(config=model.config)
        model(ids, attention_mask=mask[:, :-1], **over(cache))
        ids, arguments = ids[:, :1].clone(), {"attention_mask": mask} | over(cache)
    hf.compile(model, return_logits=False, options=INTERPRET)
    with device.previewing(device.NAMED["H100"]), listening.collecting() as report:
        model(ids, **arguments)
    return report


def test_the_table_has_these_families():
    assert table().keys() == MODELS.keys()


@pytest.mark.parametrize("stage", ABSENT)
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.quick(2)
def test_a_family_fuses_what_the_table_says(family, stage):
    report = report_on(family, stage)
    fused = {PAGE_OF.get(match.pattern, match.pattern) for match in report.matches}
    assert fused == table()[family] - ABSENT[stage], report
    assert not report.breaks, report
