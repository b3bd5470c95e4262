"""Whole `transformers` models, unedited, under `hf.compile`."""

import copy

import pytest
import torch

import fusion_backend
from examples.on_policy import sample, score
from fusion_backend import hf, listening
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.hf import greedy
from tests.support.recurrence.models import hybrid
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("left")
FAMILIES = ["Qwen3.5", "Qwen3-Next", "Kimi Linear", "Nemotron-H", "Bamba"]


def recurrences(report):
    """How many fused, and why the others did not."""
    count = sum(match.pattern == "recurrence" for match in report.matches)
    return count, [miss.reason for miss in report.misses if miss.pattern == "recurrence"]


def logits_and_gradients(model, tokens):
    logits = model(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    return [logits, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_layer_fuses_with_eagers_logits_and_gradients(name, device):
    model, tokens = hybrid(name, device).train(), torch.randint(1, 64, (2, 21), device=device)
    exact = in_float64(logits_and_gradients, copy.deepcopy(model).double(), tokens)
    eager = logits_and_gradients(model, tokens)
    hf.compile(model, fullgraph=True, options=INTERPRET)
    with listening.collecting() as report:
        ours = logits_and_gradients(model, tokens)
    assert recurrences(report) == (2, [])
    assert_accurate(ours, eager, exact, rtol=1e-4, atol=1e-5)


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["Qwen3.5", "Kimi Linear", "Nemotron-H"])
@torch.no_grad()
def test_one_dynamic_graph_serves_every_length(name, device):
    model = hybrid(name, device).eval()
    compiled = hf.compile(copy.deepcopy(model), dynamic=True, fullgraph=True, options=INTERPRET)
    with listening.collecting() as report:
        compiled(torch.randint(1, 64, (3, 21), device=device))
    assert recurrences(report) == (2, [])
    for shape in [(2, 3), (4, 16), (2, 65)]:
        tokens = torch.randint(1, 64, shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(compiled(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_generate_fuses_the_prompt_and_each_step(name, device):
    model, prompt = hybrid(name, device).eval(), torch.randint(1, 64, (2, 9), device=device)
    settings = {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
    expected = greedy(model, prompt, 3, use_cache=True, disable_compile=True, **settings)
    hf.compile(model, fullgraph=True, options=INTERPRET)
    with listening.collecting() as report:
        actual = greedy(model, prompt, 3, use_cache=True, **settings)
    assert recurrences(report) == (4, [])
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("name", "reason"), [("MiniMax", "fusion_backend.recurrence"), ("Mamba-1", "a scan")]
)
@torch.no_grad()
def test_a_model_that_does_not_fuse_gets_a_miss(name, reason, device):
    model, tokens = hybrid(name, device).eval(), torch.randint(1, 64, (2, 11), device=device)
    expected = model(tokens).logits
    with listening.collecting() as report:
        actual = hf.compile(model, options=INTERPRET)(tokens).logits
    count, [found] = recurrences(report)
    assert count == 0
    assert reason in found
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_another_model_of_the_class_is_unrolled_and_gets_the_remedy(device):
    first, second = (hybrid("Bamba", device, num_hidden_layers=2).eval() for _ in range(2))
    tokens = torch.randint(1, 64, (2, 5), device=device)
    hf.compile(first, options=INTERPRET)(tokens)
    count, [reason] = recurrences(fusion_backend.explain(second, options=INTERPRET)(tokens))
    assert count == 0
    assert "hf.compile" in reason


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5", "Nemotron-H"])
def test_training_with_padding_under_autocast_and_checkpointing(name, device):
    model, tokens = hybrid(name, device).train(), torch.randint(1, 64, (2, 11), device=device)
    mask = torch.arange(11, device=device) >= torch.tensor([[0], [4]], device=device)

    def gradient(model, autocast=True):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(tokens, mask, labels=tokens.masked_fill(~mask.roll(1, 1), -100)).loss
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

    exact, eager = gradient(model, False), gradient(model)
    model.gradient_checkpointing_enable()
    with listening.collecting() as report:
        ours = gradient(hf.compile(model, options=INTERPRET))
    assert recurrences(report) == (2, [])
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


@pytest.mark.gpu if torch.cuda.is_available() else pytest.mark.slow
@pytest.mark.filterwarnings("error:.*not batch invariant")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("Qwen3.5", torch.bfloat16),
        ("Qwen3.5", torch.float32),
        ("Kimi Linear", torch.bfloat16),
        ("Bamba", torch.float32),
    ],
    ids=str,
)
def test_left_padded_sampling_has_the_trainers_bits(name, dtype, device):
    model = hybrid(name, device, use_cache=True).to(dtype)
    hf.compile(model, options=INTERPRET | {"fusion.batch_invariant": True})
    prompts = [torch.randint(1, 64, (length,), device=device) for length in (14, 4)]
    answers, logits = sample(model, prompts, 3)
    assert torch.equal(score(model, prompts, answers), logits)
