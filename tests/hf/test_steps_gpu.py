"""`hf.compile(model)` with no arguments replays CUDA graphs, and no caller can tell."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusion_backend import hf
from tests.support.hf import cache_of, greedy, model_of, over

pytestmark = pytest.mark.gpu
ALL = {"output_logits": True, "output_hidden_states": True, "return_dict_in_generate": True}
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


@pytest.fixture
def graphs(monkeypatch):
    """Each CUDA graph that is replayed, in order."""
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda own: (found.append(own), replay(own))[1])
    return found


def pair(name="llama", **settings):
    plain = model_of(name, "cuda", num_hidden_layers=1 + (name != "llama"))
    return hf.compile(copy.deepcopy(plain), **settings), plain


def prompt_of(batch):
    return torch.randint(1, 64, (batch, 6), device="cuda")


def generated(model, prompt, cache=None, count=8, **options):
    """All that `generate` hands out."""
    cache = cache_of("StaticCache", model, 32) if cache is None else cache
    padding = torch.ones_like(prompt).triu()
    output = greedy(
        model, prompt, count, cache, attention_mask=padding, disable_compile=True, **ALL, **options
    )
    steps = output.hidden_states[1:]  # Those of the prompt's padding mean nothing.
    return output.sequences, output.logits, steps


def test_results_and_caches_stay_valid_through_new_caches_batch_sizes_and_another_model(graphs):
    calls = [(*models, prompt_of(batch)) for models in [pair(), pair()] for batch in (2, 2, 3)]
    calls = [(*call, cache_of("StaticCache", call[0], 32)) for call in calls[::2] + calls[1::2]]
    actual = [generated(ours, prompt, cache) for ours, _, prompt, cache in calls]
    assert len(graphs) >= 6 * len(calls)
    for own, (_, plain, prompt, cache) in zip(actual, calls, strict=True):
        torch.testing.assert_close(
            own, generated(plain, prompt, twin := cache_of("StaticCache", plain, 32)), **CLOSE
        )
        torch.testing.assert_close(cache.layers[0].keys, twin.layers[0].keys, **CLOSE)


@pytest.mark.parametrize(("name", "settings"), [("gemma2", {}), ("llama", {"dynamic": True})])
def test_few_graphs_serve_all_lengths(name, settings, graphs):
    """Gemma 2's window fills on the way."""
    (ours, plain), prompt = pair(name, **settings), prompt_of(2)
    torch.testing.assert_close(*(generated(model, prompt, count=24) for model in (ours, plain)), **CLOSE)
    assert len(graphs) >= 19
    assert len(set(graphs)) <= 2


def test_no_other_call_replays(graphs):
    (ours, plain), prompt = pair(), prompt_of(2)
    greedy(ours, prompt, 5)
    beams = (generated(model, prompt, num_beams=2)[0] for model in (ours, plain))
    assert torch.equal(*beams)
    generated(hf.compile(ours, options={"triton.cudagraphs": False}), prompt)
    assert not graphs


def test_threads_and_streams_share_a_model(graphs):
    (ours, plain), prompts = pair(), [prompt_of(2) for _ in range(3)]

    def on_a_stream(prompt):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            found = generated(ours, prompt, count=20)
        stream.synchronize()
        return found

    expected = [generated(plain, prompt, count=20) for prompt in prompts]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        pool.submit(on_a_stream, prompts[0]).result()
        torch.testing.assert_close([*pool.map(on_a_stream, prompts)], expected, **CLOSE)
    assert len(graphs) >= 3 * 19


@pytest.mark.parametrize("kind", ["StaticCache", "int8"])
@torch.no_grad()
def test_a_step_waits_for_nothing_and_fits_in_a_users_own_cuda_graph(kind):
    (ours, plain), prompt = pair(), prompt_of(2)
    cache, twin, token = cache_of(kind, ours, 32), cache_of(kind, ours, 32), prompt[:, :1].clone()
    for model, own in ((ours, cache), (plain, twin)):
        for ids in (prompt, token, token, token):
            model(ids, **over(own))
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours(token, **over(cache))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = ours(token, **over(cache)).logits
    plain(token, **over(twin))
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(logits, plain(token, **over(twin)).logits, atol=1e-2, rtol=0)
