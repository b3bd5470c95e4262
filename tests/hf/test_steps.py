"""Which calls replay CUDA graphs, and what the host does in a decode step. `test_steps_gpu.py` has real replays."""

import inspect
from unittest import mock

import pytest
import torch
import transformers
from transformers.generation.utils import DeferredStopCheck

from fusion_backend import hf
from fusion_backend._torch import inductor
from fusion_backend.hf import compiling
from tests.support.hf import IDS, Toy, cache_of, greedy, model_of, over

ONE = IDS[:, :1]


class Caching(Toy):
    def forward(self, input_ids, cache=None, attention_mask=None, position_ids=None):
        x = self.embed(input_ids)[:, None]
        keys = (x if cache is None else cache.update(x, x, 0)[0]) * 2
        return keys, keys[..., 1:], keys.sum(2)


def caching(kind="StaticCache", name="llama", **settings):
    config = model_of(name, "meta", num_hidden_layers=1)
    return hf.compile(Caching(), **settings), cache_of(kind, config, 8)


def replayed(runs):
    return [patches.get("triton.cudagraphs", False) for patches in runs]


@pytest.mark.parametrize("kind", ["StaticCache", "int8"])
def test_by_default_only_a_step_over_a_static_cache_replays(kind, runs):
    (model, static), dynamic = caching(kind), transformers.DynamicCache()
    for cache in (static, dynamic, None):
        for ids in (ONE, ONE, IDS):
            model(ids, cache)
    assert replayed(runs) == [False, True, False] + [False] * 6


@pytest.mark.parametrize(
    "settings", [{"options": {"triton.cudagraphs": False}}, {"mode": "max-autotune-no-cudagraphs"}]
)
def test_a_user_may_opt_out(settings, runs):
    model, cache = caching(**settings)
    for _ in range(2):
        model(ONE, cache)
    assert replayed(runs) == [False, False]


def test_a_step_that_no_later_one_repeats_records_nothing(runs):
    model, cache = caching()
    model(IDS, cache)
    model(ONE, cache, torch.ones(1, 4))
    model(ONE, cache, torch.ones(1, 8))
    cache.reorder_cache(torch.tensor([0]))
    model(ONE, cache)
    model(ONE, cache)
    assert replayed(runs) == [False, False, True, False, True]


def test_a_step_of_an_offloaded_model_does_not_replay(runs):
    model, cache = caching()
    model.hf_device_map = {"embed": "cpu", "layers": 0}
    for _ in range(2):
        model(ONE, cache)
    assert replayed(runs) == [False, False]


def test_a_step_with_a_backward_pass_does_not_replay(runs):
    model, cache = caching()
    with torch.no_grad():
        model.requires_grad_()(IDS, cache)
    assert model(ONE, cache)[0].requires_grad
    assert replayed(runs) == [False, False]


def test_over_a_sliding_window_a_step_replays_if_it_is_given_its_masks_and_positions(runs):
    model, cache = caching(name="gemma2")
    model(IDS, cache)
    model(ONE, cache)
    model(ONE, cache, torch.ones(1, 1, 1, 8), ONE)
    assert replayed(runs) == [False, False, True]


def test_a_replay_overwrites_no_earlier_result(monkeypatch):
    def into_fixed_memory(module, inputs, patches):
        fixed = []

        def replay(*args):
            results = module(*args)
            fixed[:] = fixed or results
            return [own.copy_(result) for own, result in zip(fixed, results, strict=True)]

        return replay if patches["triton.cudagraphs"] else module

    monkeypatch.setattr(inductor, "compile_graph", into_fixed_memory)
    (model, cache), (_, twin) = caching(), caching()
    seen = []
    model.embed.register_forward_hook(lambda *args: seen.append(args[2]))
    actual = [model(ids, cache) for ids in IDS.split(1, 1)]
    with torch.compiler.set_stance("force_eager"):
        expected = [model(ids, twin) for ids in IDS.split(1, 1)]
    torch.testing.assert_close((actual, seen[:3]), (expected, seen[3:]), check_stride=True)
    keys, view, _ = actual[-1]
    assert view.data_ptr() == keys[..., 1:].data_ptr()


def test_a_step_does_not_read_the_caches_length_and_still_stops_at_the_capacity(runs, monkeypatch):
    model, cache = caching("int8")
    reads, read = [], torch.Tensor.__int__
    monkeypatch.setattr(torch.Tensor, "__int__", lambda tensor: (reads.append(tensor), read(tensor))[1])

    def assert_steps_fit(count):
        reads.clear()
        for step in range(count):
            with torch.compiler.set_stance("force_eager" if step == 1 else "default"):
                model(ONE, cache)
        assert not reads
        with pytest.raises(ValueError, match="9 tokens do not fit"):
            model(ONE, cache)

    model(IDS, cache)
    assert_steps_fit(5)
    cache.crop(-2)
    assert_steps_fit(2)
    cache.reset()
    assert_steps_fit(8)


def test_tokens_that_the_host_has_not_counted_are_not_overwritten():
    cache, states = caching("int8")[1], torch.ones(1, 1, 1, 4)
    cache.update(states, states, 0)
    cache.layers[0].cumulative_length.fill_(8)  # as the replays of a user's own CUDA graph do
    with pytest.raises(RuntimeError, match="the cache is full"):
        cache.update(states, states, 0)
    cache.check_room(0)
    cache.layers[0].cumulative_length.fill_(7)
    cache.update(states, states, 0)


def test_a_steps_masks_are_made_in_its_graph_unless_other_code_would_see_them(monkeypatch):
    model = hf.compile(model_of("llama", num_hidden_layers=1))
    cache, hooks = cache_of("StaticCache", model, 8), torch.nn.modules.module
    monkeypatch.setattr(compiling, "with_masks", deferred := mock.Mock(wraps=compiling.with_masks))

    @torch.compiler.set_stance("force_eager")
    def deferred_steps():
        cache.reset()
        deferred.reset_mock()
        greedy(model, IDS, 3, cache)
        return deferred.call_count

    assert deferred_steps() == 2
    given = model.prepare_inputs_for_generation(IDS, 1, attention_mask=torch.ones_like(IDS), **over(cache))
    assert given["attention_mask"].tolist() == [[[[True] * 3 + [False] * 5]]]
    for register in (
        model.register_forward_pre_hook,
        model.register_forward_hook,
        hooks.register_module_forward_hook,
    ):
        with register(lambda *_: None):
            assert deferred_steps() == 0
    model.forward = model.forward.__wrapped__
    assert deferred_steps() == 0


@pytest.mark.skipif(
    "is_compiled" not in inspect.signature(DeferredStopCheck.is_supported).parameters,
    reason="this release checks late only on MPS",
)
@pytest.mark.parametrize("kind", ["StaticCache", "int8"])
@pytest.mark.quick(1)
def test_generate_checks_for_the_end_one_step_late(kind, runs, monkeypatch):
    model, prompt = model_of("llama", num_hidden_layers=1), torch.randint(1, 64, (1, 4))
    end = {"eos_token_id": int(greedy(model, prompt, 3, cache_of(kind, model, 12))[0, -1])}
    expected = greedy(model, prompt, 6, twin := cache_of(kind, model, 12), **end)
    config, is_supported = transformers.CompileConfig(), DeferredStopCheck.is_supported
    config._compile_all_devices = True  # Both make this CPU pass for a GPU.
    monkeypatch.setattr(
        DeferredStopCheck, "is_supported", lambda _, *a, **k: is_supported(torch.device("cuda"), *a, **k)
    )
    monkeypatch.setattr(
        torch, "Event", type("Event", (torch.cpu.Event,), {"__init__": lambda *_, **__: None})
    )
    with pytest.warns(UserWarning, match="compile_config is ignored"):
        actual = greedy(
            hf.compile(model), prompt, 6, cache := cache_of(kind, model, 12), compile_config=config, **end
        )
    assert torch.equal(actual, expected)
    assert len(runs) == expected.shape[1] - 4 + 1
    assert cache.get_seq_length() == twin.get_seq_length()
