"""The caches under the backend."""

import copy

import pytest
import torch
import transformers

import fusion_backend
from tests.support.attention.llama import llama
from tests.support.hf import CACHES, cache_of, greedy, model_of, over
from tests.support.running import compiled, left_to_inductor

pytestmark = pytest.mark.usefixtures("left")
QUICK = ("gemma2", "int4", 1)
STEPS = [
    pytest.param(name, kind, count, marks=() if (name, kind, count) == QUICK else pytest.mark.slow)
    for name in ("llama", "gpt_oss", "gemma2")
    for kind in CACHES
    for count in (1, 14)
]


@pytest.mark.parametrize(("name", "kind", "count"), STEPS)
def test_attention_fuses_in_every_layer(name, kind, count, device):
    """A step of `count` tokens in a left-padded batch, after the window has filled."""
    model, tokens = model_of(name, device), torch.randint(64, (2, 15 + count), device=device)
    padding = torch.ones_like(tokens)
    padding[1, :3] = 0
    cache = cache_of(kind, model, 32)
    model(tokens[:, :15], padding[:, :15], **over(cache))
    expected = model(tokens[:, 15:], padding, **over(twin := copy.deepcopy(cache))).logits
    explain = fusion_backend.explain(model, fullgraph=True, options={"fusion.interpret": device == "cpu"})
    with left_to_inductor(run_eagerly=device == "cpu") as calls:
        report = explain(tokens[:, 15:], padding, **over(cache))
    assert "rshift" not in calls  # Only the kernels unpack codes.
    assert [match.pattern for match in report.matches].count("quantized_attention") == 2, report
    torch.testing.assert_close(report.output.logits, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(cache.layers[0].keys, twin.layers[0].keys)
    assert cache.get_seq_length() == 15 + count


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.quick(1)
def test_compiled_generate_compiles_once_and_stops_at_the_capacity(kind, device):
    model, prompt = (
        model_of("gemma2", device, num_hidden_layers=1),
        torch.randint(1, 64, (1, 9), device=device),
    )
    config = transformers.CompileConfig(
        backend="fusion", mode=None, options={"fusion.interpret": device == "cpu"}
    )
    config._compile_all_devices = True
    expected = greedy(model, prompt, 7, cache := cache_of(kind, model, 15), disable_compile=True)
    cache.reset()
    with fusion_backend.listening.collecting() as report:
        turn = greedy(model, prompt, 2, cache, compile_config=config)
    assert [match.pattern for match in report.matches].count("quantized_attention") == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(greedy(model, turn, 5, cache, compile_config=config), expected)
        cache.reset()
        with pytest.raises(ValueError, match="max_cache_len=15"):
            greedy(model, prompt, 8, cache, compile_config=config)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.quick(1)
def test_attention_fuses_while_autograd_records_and_gives_eagers_gradients(name, device):
    model = model_of(name, device, num_hidden_layers=1).requires_grad_()
    tokens, weights = torch.randint(1, 64, (2, 15), device=device), [*model.model.layers.parameters()]

    def gradients(step):
        model(tokens[:, :14], **over(cache := cache_of("int8", model, 16)))
        return torch.autograd.grad(step(tokens[:, 14:], **over(cache)).logits.sum(), weights)

    with fusion_backend.listening.collecting() as report:
        actual = gradients(compiled(model, fullgraph=True))
    assert [match.pattern for match in report.matches] == ["quantized_attention"], report
    torch.testing.assert_close(actual, gradients(model), atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", CACHES)
def test_generate_with_cuda_graphs_compiles_once_and_gives_eagers_tokens(kind):
    model, prompt = llama("cuda"), torch.randint(1, 64, (2, 10), device="cuda")
    cache = cache_of(kind, model, 256)

    def generate(count, **options):
        cache.reset()
        return greedy(model, prompt, count, cache, **options)

    expected, config = generate(20, disable_compile=True), transformers.CompileConfig(backend="fusion")
    generate(4, compile_config=config)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(generate(200, compile_config=config)[:, :30], expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(4, compile_config=config)
    assert any("attention_split" in event.key for event in profile.key_averages())
    with pytest.raises(ValueError, match="max_cache_len=256"):
        generate(300, compile_config=config)
