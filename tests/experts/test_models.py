"""The experts of unedited `transformers` models, in prefill, decoding and training."""

import copy
from unittest import mock

import pytest
import torch

from fusion_backend import explain, registry
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.moe_models import MODELS, moe_model
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("left")

# The names of the stages, with the spelling that `transformers` 5.17 takes in each and the size of the batch.
STAGES = {
    "prefill": ("grouped_mm", (2, 5)),
    "decoding": ("batched_mm", (2, 1)),
    "training": ("grouped_mm", (2, 5)),
}
# Another pattern's roundings before the router could give a token other experts.
ONLY_EXPERTS = INTERPRET | {
    "fusion.disable": [own.name for own in registry.patterns() if own.name != "experts"]
}


def outcome(run, module, *args):
    """The first result, and if it has any, the gradients of the parameters and of the arguments."""
    args = [arg.detach().requires_grad_(arg.requires_grad) for arg in args]
    out = run(*args)
    out = out[0] if isinstance(out, tuple) else out
    leaves = [leaf for leaf in (*module.parameters(), *args) if leaf.requires_grad]
    seed = torch.linspace(-1, 1, out.numel(), device=out.device).view_as(out).bfloat16().to(out.dtype)
    return out, *(torch.autograd.grad(out, leaves, seed) if out.requires_grad else ())


def assert_experts_fuse(module, *args):
    reports, wide = [], copy.deepcopy(module).double()

    def fused(*args):
        reports.append(explain(module, options=INTERPRET, fullgraph=True)(*args))
        return reports[0].output

    found = outcome(fused, module, *args)
    assert [match.pattern for match in reports[0].matches].count("experts") == 1, reports[0]
    exact = in_float64(lambda *args: outcome(wide, wide, *args), *args)
    assert_accurate(found, outcome(module, module, *args), exact)


def experts_of(name, implementation, device, experts=4):
    module = moe_model(name, device, experts_implementation=implementation).model.layers[0].mlp.experts
    weights, ids = torch.rand(6, experts, device=device).topk(2)
    return module, torch.randn(6, 32, device=device).bfloat16(), ids, weights.bfloat16()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_the_experts_of_a_whole_model_fuse(name, stage, device):
    (implementation, shape), trains = STAGES[stage], stage == "training"
    model = moe_model(name, device, experts_implementation=implementation).train(trains)
    ids = torch.randint(64, shape, device=device)
    with torch.set_grad_enabled(trains):
        report = explain(model, options=ONLY_EXPERTS)(ids)
        expected = model(ids).logits
    assert [match.pattern for match in report.matches].count("experts") == 1, report
    assert "experts" not in [miss.pattern for miss in report.misses]
    found = [report.output.logits, expected]
    if trains:
        weight = model.model.layers[0].mlp.experts.gate_up_proj
        found = [torch.autograd.grad(logits.float().square().sum(), weight)[0] for logits in found]
    assert (found[0] - found[1]).float().norm() < 0.05 * found[1].float().norm()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.slow
def test_the_results_and_gradients_are_as_accurate_as_eagers(name, implementation, device):
    module, x, ids, weights = experts_of(name, implementation, device)
    weights = weights.float() if name == "Mixtral" else weights
    assert_experts_fuse(module, x.requires_grad_(), ids, weights.requires_grad_())


@pytest.mark.parametrize("name", ["GptOss", "Qwen3Moe"])
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.quick(1)
def test_an_empty_expert_and_ids_past_the_last(name, implementation, device):
    module, x, ids, weights = experts_of(name, implementation, device, experts=6)
    ids[ids == 1], ids[0] = 4, 5
    with mock.patch.object(
        module, "_is_expert_parallel", True, create=True
    ):  # Later versions mask only then.
        assert_experts_fuse(module, x.requires_grad_(), ids, weights.requires_grad_())


@pytest.mark.parametrize(
    ("implementation", "dtype", "setting"),
    [("eager", torch.bfloat16, '"grouped_mm"'), ("grouped_mm", torch.float16, '"batched_mm"')],
)
def test_another_implementation_is_a_miss_that_names_the_setting(implementation, dtype, setting):
    block = moe_model("Qwen3Moe", dtype=dtype, experts_implementation=implementation).model.layers[0].mlp
    with torch.no_grad():
        report = explain(block, options=INTERPRET)(torch.randn(1, 3, 32, dtype=dtype))
    [miss] = [miss for miss in report.misses if miss.pattern == "experts"]
    assert f"experts_implementation={setting}" in miss.reason
