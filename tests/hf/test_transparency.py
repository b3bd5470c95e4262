"""What works on a model also works after `hf.compile`."""

import copy
import pickle

import pytest
import torch

import fusion_backend
from fusion_backend import hf
from tests.support.hf import IDS, Toy, cache_of, greedy, model_of, paired, t5
from tests.support.running import INTERPRET

pytestmark = pytest.mark.filterwarnings("error:.*not batch invariant")
INVARIANT = INTERPRET | {"fusion.batch_invariant": True}


def replica_of(module, change):
    """As `nn.DataParallel` makes one for another GPU, with `change` of each weight."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child, change))
    for name, weight in module.named_parameters(recurse=False):
        setattr(replica, name, change(weight))
    return replica


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_replica_runs_its_own_weights_and_compiles_nothing_new(duplicate, runs):
    plain = Toy()
    model = duplicate(hf.compile(copy.deepcopy(plain)))
    for factor, stance in [(2, "default"), (3, "fail_on_recompile")]:
        ours, eager = (replica_of(own, torch.tensor(factor).mul) for own in (model, plain))
        with torch.compiler.set_stance(stance):
            assert torch.equal(ours(IDS), eager(IDS))
        assert ours.get_compiled_call(None) is ours
    assert torch.equal(model(IDS), plain(IDS))
    assert len(runs) == 3


@pytest.mark.gpu
def test_data_parallel_gives_eagers_gradients():
    plain, ids = model_of("llama", "cuda", use_cache=False).requires_grad_(), IDS.cuda().repeat(4, 1)
    models = plain, hf.compile(copy.deepcopy(plain))
    for model in models:
        torch.nn.DataParallel(model, device_ids=[0, 0])(ids).logits.sum().backward()
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in models), rtol=1e-3, atol=1e-3)


TRACERS = {
    "export": lambda model: torch.export.export(model, (IDS,), strict=False).module(),
    "strict_export": lambda model: torch.export.export(model, (IDS,), strict=True).module(),
    "fullgraph": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    "jit": lambda model: torch.jit.trace(model, IDS, check_trace=False),
}


@pytest.mark.parametrize("name", TRACERS)
def test_a_tracer_that_allows_no_break_sees_the_plain_model(name, runs):
    model, other = Toy(), IDS.flip(1)
    expected = model(other)
    assert torch.equal(TRACERS[name](hf.compile(model))(other), expected)
    assert not runs
    assert torch.equal(model(other), expected)
    assert len(runs) == 1
    with pytest.warns(UserWarning, match="not batch invariant: .* without the options of hf.compile"):
        assert torch.equal(TRACERS[name](hf.compile(model, options=INVARIANT))(other), expected)


def test_an_outer_whole_graph_that_is_invariant_too_gets_no_warning(runs):
    model = hf.compile(Toy(), options=INVARIANT)
    torch.compile(model, backend=fusion_backend.backend, options=INVARIANT, fullgraph=True)(IDS)
    assert len(runs) == 1


@pytest.mark.parametrize("name", ["export", "strict_export", "fullgraph"])
@pytest.mark.slow
def test_a_language_model_is_traced_whole(name):
    model = model_of("llama", num_hidden_layers=1, use_cache=False)
    expected = model(IDS).logits
    torch.testing.assert_close(TRACERS[name](hf.compile(model))(IDS).logits, expected)


@pytest.mark.parametrize("extra", [{}, {"triton.cudagraphs": True}, INVARIANT])
@pytest.mark.quick(1)
def test_a_guard_filter_reaches_every_compile(extra, runs):
    calls = []

    def keep_all(guards):
        calls.append(guards)
        return [True] * len(guards)

    options = extra | {"guard_filter_fn": keep_all}
    report_on = fusion_backend.explain(Toy(), options=options)
    model, cache = hf.compile(Toy(), options=options), cache_of("int8", model_of("llama"), 4)
    for run in (report_on, report_on, model, lambda ids: model(ids, cache), copy.deepcopy(model)):
        calls.clear()
        run(IDS)
        assert calls
    assert "guard_filter_fn" in options


def test_cuda_graphs_from_inductors_configuration_allocate_no_cache(runs):
    def update(x):
        return cache.update(x[:, None], x[:, None], 0)[0][:, 0, : x.shape[1]]

    model, cache = hf.compile(Toy(update)), cache_of("int8", model_of("llama", num_hidden_layers=1), 16)
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        model(IDS, cache)
        model(IDS[:, :1], cache)
    assert [patches.get("triton.cudagraphs", True) for patches in runs] == [False, True]
    assert all(map(torch._dynamo.utils.get_static_address_type, cache.layers[0].tensors()))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int8", "StaticCache", None])
def test_generate_under_inductors_cuda_graphs_gives_eagers_tokens(kind):
    model, prompt = model_of("llama", "cuda", num_hidden_layers=1), torch.randint(1, 64, (2, 10)).cuda()
    expected = greedy(model, prompt, 8, kind and cache_of(kind, model, 24), disable_compile=True)
    hf.compile(model)
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        for _ in range(3):
            assert torch.equal(greedy(model, prompt, 8, kind and cache_of(kind, model, 24)), expected)


@pytest.mark.parametrize("kind", ["int8", "StaticCache"])
@pytest.mark.slow
def test_an_encoder_decoder_model_generates_with_cuda_graphs(kind, device, left):
    model, prompt = t5(device, layers=1), torch.randint(1, 16, (2, 12), device=device)
    options = {"output_logits": True, "return_dict_in_generate": True}
    length = 12 if kind == "StaticCache" else 16
    expected = greedy(model, prompt, 5, paired(kind, model, 10, length), disable_compile=True, **options)
    hf.compile(model, options=INTERPRET | {"triton.cudagraphs": True})
    for _ in range(3):
        actual = greedy(model, prompt, 5, paired(kind, model, 10, length), **options)
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-2, rtol=0)
