"""The indexers of unedited `transformers` models."""

import pytest
import torch
import transformers

import fusion_backend
from tests.support.mhc.models import COMMON, LATENT
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("left")

ONE_LAYER = COMMON | {"num_hidden_layers": 1, "index_n_heads": 8, "index_topk": 3}
SPARSE = LATENT | {"qk_rope_head_dim": 8, "mlp_layer_types": ["dense"]}
MODELS = {
    "DeepseekV32": SPARSE,
    "GlmMoeDsa": SPARSE,
    "DeepseekV4": {
        "head_dim": 16, "o_groups": 1, "o_lora_rank": 16, "layer_types": ["compressed_sparse_attention"],
        "mlp_layer_types": ["moe"], "hc_sinkhorn_iters": 2,
    },
}  # fmt: skip


@pytest.mark.parametrize(
    "name",
    ["DeepseekV32", *(pytest.param(name, marks=pytest.mark.slow) for name in ("GlmMoeDsa", "DeepseekV4"))],
)
def test_the_indexer_fuses_with_its_mask(name, device):
    kind = getattr(transformers, f"{name}ForCausalLM")
    model = kind(kind.config_class(**ONE_LAYER, **MODELS[name])).to(device).eval().requires_grad_(False)
    ids = torch.randint(64, (2, 24), device=device)
    report = fusion_backend.explain(model, options=INTERPRET)(ids)
    assert [match.pattern for match in report.matches].count("indexer") == 1, report
    assert any("first_live" in kernel.source for kernel in report.kernels)
    torch.testing.assert_close(report.output.logits, model(ids).logits, atol=1e-4, rtol=1e-4)
