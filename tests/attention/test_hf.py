"""`hf.Int8Cache` in an unmodified Llama."""

import copy

import pytest
import torch

import fusion_backend
from fusion_backend.hf import Int8Cache
from tests.support.attention.llama import llama, transformers


@pytest.mark.parametrize(("attention", "layers"), [("sdpa", 2), ("eager", 1)])
@pytest.mark.usefixtures("without_inductor")
def test_a_decode_step_fuses_in_every_layer(attention, layers, device):
    model, tokens = llama(device, attention, layers), torch.randint(64, (2, 10), device=device)
    padding = torch.ones(2, 24, dtype=torch.int64, device=device)
    padding[1, :3] = 0
    cache = Int8Cache(model.config, 24)
    model(tokens[:, :-1], padding[:, :9], past_key_values=cache)
    expected = model(tokens[:, -1:], padding[:, :10], past_key_values=(twin := copy.deepcopy(cache))).logits
    explain = fusion_backend.explain(model, fullgraph=True, options={"fusion.interpret": True})
    report = explain(tokens[:, -1:], padding[:, :10], past_key_values=cache)
    assert [match.pattern for match in report.matches].count("quantized_attention") == layers, report
    torch.testing.assert_close(report.output.logits, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(cache.layers[0].keys, twin.layers[0].keys)
    assert cache.get_seq_length() == 10


def test_its_logits_are_near_the_unquantised_ones_and_it_can_be_reset(device):
    model, tokens = llama(device), torch.randint(64, (2, 10), device=device)
    cache = Int8Cache(model.config, 24)
    first = model(tokens, past_key_values=cache).logits
    assert cache.layers[0].keys.dtype == torch.int8
    assert 0 < (first - model(tokens).logits).norm() < 0.03 * first.norm()
    cache.reset()
    assert torch.equal(model(tokens, past_key_values=cache).logits, first)


def test_beams_take_their_scales_with_them(device):
    model, tokens = llama(device), torch.randint(64, (2, 10), device=device)
    swapped, direct = Int8Cache(model.config, 24), Int8Cache(model.config, 24)
    model(tokens, past_key_values=swapped)
    swapped.reorder_cache(torch.tensor([1, 0]))
    model(tokens.flip(0), past_key_values=direct)
    torch.testing.assert_close(*(model(tokens[:, :1], past_key_values=c).logits for c in (swapped, direct)))


def test_what_it_cannot_hold_is_named():
    model = llama("cpu")
    with pytest.raises(ValueError, match="10 tokens do not fit"):
        model(torch.zeros(1, 10, dtype=torch.int64), past_key_values=Int8Cache(model.config, 4))
    model.config.layer_types = ["linear_attention"]
    with pytest.raises(ValueError, match="linear_attention"):
        Int8Cache(model.config, 4)


@pytest.mark.gpu
def test_generate_compiles_once_and_gives_eagers_tokens():
    model, prompt = llama("cuda"), torch.randint(1, 64, (2, 10), device="cuda")
    cache = Int8Cache(model.config, 256)

    def generate(count, **options):
        cache.reset()
        return model.generate(prompt, past_key_values=cache, max_new_tokens=count, do_sample=False, **options)

    expected, config = generate(20, disable_compile=True), transformers.CompileConfig(backend="fusion")
    generate(4, compile_config=config)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(generate(200, compile_config=config)[:, :30], expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(4, compile_config=config)
    assert any("attention_split" in event.key for event in profile.key_averages())
