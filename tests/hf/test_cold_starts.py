"""How many graphs `generate` compiles, and the allocation of a static cache ahead of its prefill."""

import pytest
import torch
import transformers

from fusion_backend import hf
from tests.support.hf import IDS, WITH_STATES, Toy, cache_of, greedy, model_of, model_with_states, over
from tests.support.running import INTERPRET

LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def graphs(runs):
    return len({*map(id, runs)})


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "StaticCache"),
        ("llama", None),
        *(
            pytest.param(name, kind, marks=pytest.mark.slow)
            for name in ("gemma2", "gpt_oss", "Lfm2", "Qwen3_5", "NemotronH")
            for kind in ("StaticCache", "int8", None)
        ),
    ],
)
def test_generate_compiles_two_graphs_for_new_caches_and_used_ones(name, kind, runs):
    has_states = name in WITH_STATES
    model = model_with_states(name) if has_states else model_of(name, num_hidden_layers=1 + (name != "llama"))
    prompt = torch.randint(1, 64, (2, 5))
    options = LOGITS | {"attention_mask": torch.ones_like(prompt).triu()}
    first, second, twin = (kind and cache_of(kind, model, 10) for _ in range(3))
    expected = greedy(model, prompt, 4, twin, **options).logits
    hf.compile(model, fullgraph=True, options=INTERPRET if has_states else {})
    for cache in (first, first, second):
        if cache is not None:
            cache.reset()
        torch.testing.assert_close(
            greedy(model, prompt, 4, cache, **options).logits, expected, atol=1e-3, rtol=0
        )
    assert graphs(runs) == 2


class Layered(Toy):
    """Its layers cache these numbers of heads."""

    def __init__(self, heads=(2, 2, 2), between=lambda: None):
        super().__init__()
        self.heads, self.between = heads, between

    def forward(self, input_ids, cache):
        x, found = self.embed(input_ids)[:, None], []
        for at, heads in enumerate(self.heads):
            found.append(cache.update(*[x.expand(-1, heads, -1, -1) + at] * 2, at)[0] * 2)
            self.between()
        return found


def new_cache():
    return transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=3), 4)


@torch.no_grad()
def assert_fills_as_eager(model, ids=IDS):
    ours, theirs = new_cache(), new_cache()
    torch.testing.assert_close(model(ids, ours), Layered.forward(model, ids, theirs))
    torch.testing.assert_close(*([layer.keys for layer in cache.layers] for cache in (ours, theirs)))


@pytest.mark.parametrize(
    "between", [lambda: None, lambda: torch._dynamo.graph_break()], ids=["whole", "broken"]
)
def test_layers_of_one_kind_may_differ(between, runs):
    model = hf.compile(Layered((2, 1, 2), between))
    for _ in range(2):
        assert_fills_as_eager(model)


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_a_later_cache_may_have_another_batch_or_dtype(stance, runs):
    assert_fills_as_eager(model := hf.compile(Layered()))
    with torch.compiler.set_stance(stance):
        assert_fills_as_eager(model, IDS.repeat(2, 1))
        assert_fills_as_eager(model.bfloat16())


def test_models_do_not_make_each_others_sizes_symbolic(runs):
    for ids in (IDS, IDS[:, :2]):
        (model := hf.compile(Toy()))(ids)
    model(IDS)
    assert graphs(runs) == 3


@pytest.mark.slow
@torch.no_grad()
def test_a_model_that_asks_whether_its_cache_is_allocated_gets_eagers_answer(runs):
    """HRM attends in both directions within a prefix, but only over a cache that is not allocated."""
    config = transformers.HrmTextConfig(
        vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2, head_dim=8, num_hidden_layers=1,
        H_cycles=1, L_cycles=1, initializer_range=0.5,
    )  # fmt: skip
    model = transformers.HrmTextForCausalLM(config).eval()

    def logits(prefix):
        return model(IDS, token_type_ids=prefix, **over(cache_of("StaticCache", model, 4))).logits

    expected = logits(torch.ones_like(IDS))
    assert not torch.allclose(expected, logits(torch.zeros_like(IDS)))
    hf.compile(model)
    torch.testing.assert_close(logits(torch.ones_like(IDS)), expected)
