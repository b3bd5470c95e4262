"""`hf.compile`."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations import moe

from fusion_backend import hf, listening
from tests.support.hf import IDS, Toy, cache_of, greedy, model_of, over
from tests.support.moe_models import moe_model
from tests.support.running import INTERPRET

pytestmark = pytest.mark.filterwarnings("error:.*not batch invariant")
INVARIANT = INTERPRET | {"fusion.batch_invariant": True}


def breaks(x):
    torch._dynamo.graph_break()  # here
    return x.cos()


def branches(x):
    return x.cos() if x.amax() > -9 else x  # here


def calls_disabled(x):
    return torch.compiler.disable(torch.cos)(x)  # here


@pytest.mark.parametrize("kind", ["int8", "StaticCache", None])
@pytest.mark.quick(1)
def test_prefill_and_each_step_of_generate_run_as_one_graph(kind, runs):
    model, prompt = model_of("llama", num_hidden_layers=1), torch.randint(1, 64, (2, 10))
    padding = torch.ones_like(prompt).triu()
    expected = greedy(model, prompt, 3, kind and cache_of(kind, model, 12), attention_mask=padding)
    assert hf.compile(model, options=INTERPRET) is model
    assert "logits_to_keep" in inspect.signature(model.forward).parameters
    config, cache = transformers.CompileConfig(), kind and cache_of(kind, model, 12)
    config._compile_all_devices = True  # as on a GPU, where `generate` compiles its steps over a static cache
    with listening.collecting() as report, warnings.catch_warnings(record=True, action="always") as caught:
        actual = greedy(model, prompt, 3, cache, attention_mask=padding, compile_config=config)
    assert torch.equal(actual, expected)
    assert len(runs) == 3
    assert not report.breaks
    assert any("compile_config is ignored" in str(w.message) for w in caught) == bool(kind)
    if kind == "int8":
        assert [match.pattern for match in report.matches].count("quantized_attention") == 2
        with pytest.raises(ValueError, match="max_cache_len=12"):
            model(prompt[:, :1], **over(cache))


@pytest.mark.slow
def test_the_encoder_and_the_model_without_its_head_are_compiled_too(runs):
    config = transformers.T5Config(
        vocab_size=16, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    expected = greedy(model, IDS, 2, min_new_tokens=2)
    assert torch.equal(greedy(hf.compile(model), IDS, 2, min_new_tokens=2), expected)
    assert len(runs) == 3
    hf.compile(model_of("llama", num_hidden_layers=1)).model(IDS)
    assert len(runs) == 4


@pytest.mark.parametrize("layer", [breaks, branches, calls_disabled])
def test_a_graph_break_warns_with_its_line(layer, runs):
    model, line = Toy(layer), inspect.getsourcelines(layer)[1] + 1
    expected = model(IDS)
    assert torch.equal(hf.compile(model, options=INTERPRET)(IDS), expected)
    hf.compile(
        model, options=INVARIANT
    )  # By now Dynamo has given up on `forward`, and would not say so again.
    for _ in range(2):
        with pytest.raises(
            UserWarning, match=f"test_compile.py:{line}: not batch invariant: .* graph breaks"
        ):
            model(IDS)
    with pytest.warns(UserWarning, match="not batch invariant"):
        assert torch.equal(model(IDS), expected)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        hf.compile(model, options=INVARIANT, fullgraph=True)(IDS)


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: torch._dynamo.config.patch(disable=True),
        lambda: FlopCounterMode(display=False),
    ],
    ids=["force_eager", "eager_on_recompile", "disabled", "dispatch_mode"],
)
def test_a_skipped_call_warns(context, runs):
    model = Toy()
    expected = model(IDS)
    hf.compile(model, options=INVARIANT)
    with context(), pytest.warns(UserWarning, match="not batch invariant: .* skipped"):
        assert torch.equal(model(IDS), expected)
    assert not runs


def test_the_recompile_limit_warns_and_earlier_graphs_stay(runs):
    model = hf.compile(Toy(), options=INVARIANT)
    with torch._dynamo.config.patch(recompile_limit=1):
        model(IDS)
        for _ in range(2):
            with pytest.warns(UserWarning, match="not batch invariant: .* recompile_limit of 1"):
                model(IDS, name="other")
        model(IDS)
        hf.compile(Toy(torch.sin), options=INVARIANT)(IDS)
    assert len(runs) == 3


def test_the_default_recompile_limit_is_raised_during_a_call(runs):
    model = hf.compile(Toy(), options=INVARIANT)
    for length in range(9):
        model(IDS, name="x" * length)
    assert (len(runs), torch._dynamo.config.recompile_limit) == (9, 8)


def test_the_models_own_error_is_raised_and_leaves_no_trace(runs):
    def layer(x):
        if x.shape[1] == 2:
            raise KeyError("two tokens")
        return x.cos()

    model = hf.compile(Toy(layer), options=INVARIANT)
    with pytest.raises(KeyError, match="two tokens"):
        model(IDS[:, :2])
    runs.clear()
    model(IDS)
    assert len(runs) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate, runs):
    model = hf.compile(Toy())
    twin = duplicate(model)
    model.embed.weight.zero_()
    assert torch.equal(twin(IDS), twin.embed(IDS).cos().cos())
    assert (len(runs), list(twin.state_dict())) == (1, ["embed.weight"])
    assert twin.get_compiled_call(None) is twin


def test_an_outer_compile_does_not_take_over(runs):
    torch.compile(hf.compile(Toy(), options=INVARIANT), backend="eager")(IDS)
    assert [patches["emulate_precision_casts"] for patches in runs] == [True]


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}])
@pytest.mark.slow
def test_no_cuda_graph_allocates_a_cache(settings, runs):
    def update(x):
        return cache.update(x[:, None], x[:, None], 0)[0][:, 0, : x.shape[1]]

    model, config = hf.compile(Toy(update), **settings), model_of("llama", num_hidden_layers=1).config
    cache = hf.QuantizedCache(config, 16)
    for ids in (IDS[:, :1], IDS[:, :1], IDS):
        model(ids, cache)
    cache.reset()
    for _ in range(2):
        model(IDS.T, cache)
    assert all(map(torch._dynamo.utils.get_static_address_type, cache.layers[0].tensors()))
    cache = transformers.DynamicCache()
    for _ in range(2):
        model(IDS.T, cache)
    assert [patches["triton.cudagraphs"] for patches in runs] == [
        False,
        True,
        False,
        False,
        True,
        False,
        False,
    ]


@pytest.mark.skipif(
    not hasattr(transformers.GenerationMixin, "_optimize_model_for_decode"),
    reason="this release never switches",
)
def test_under_invariance_decoding_keeps_the_trainers_experts():
    model = model_of("gpt_oss", "meta", experts_implementation="grouped_mm")
    for options, expected in [(INVARIANT, "grouped_mm"), ({}, "batched_mm")]:
        with hf.compile(model, options=options)._optimize_model_for_decode():
            assert model.config._experts_implementation == expected


@pytest.mark.skipif(not hasattr(moe, "auto_experts_forward"), reason="this release never chooses by size")
@pytest.mark.usefixtures("left")
def test_under_invariance_scoring_keeps_the_trainers_experts_on_a_gpu_without_grouped_products(monkeypatch):
    # The CPU poses as an A100: that bandwidth, and no kernel for grouped products.
    monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cpu", lambda _: (2e12, False))
    model, ids = moe_model("Qwen3Moe"), torch.randint(64, (2, 5))
    model.model.layers[0].mlp.experts._is_expert_parallel = True  # Its masks round the grouped products.
    hf.compile(model, options=INVARIANT)
    with torch.no_grad():
        scored = model(ids).logits
    assert torch.equal(scored, model(ids).logits)


@pytest.mark.parametrize("chosen", ["eager", "batched_mm"])
def test_under_invariance_the_users_choice_of_experts_stays(chosen):
    model = hf.compile(moe_model("Qwen3Moe", experts_implementation=chosen), options=INVARIANT)
    assert model.config._experts_implementation == chosen


def test_bad_arguments_are_named_at_once():
    with pytest.raises(TypeError, match="PreTrainedModel, not a Linear"):
        hf.compile(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="backend='inductor'"):
        hf.compile(Toy(), backend="inductor")
    with pytest.raises(ValueError, match=r"unknown option 'fusion\.batch_invariance'"):
        hf.compile(Toy(), options={"fusion.batch_invariance": True})
    with pytest.raises(TypeError, match="full_graph"):
        hf.compile(Toy(), full_graph=True)
