"""What only a GPU shows: races, long sequences, large offsets and CUDA graphs."""

import copy

import pytest
import torch
import transformers

from fusion_backend import hf
from tests.support.hf import KEYWORD
from tests.support.recurrence.layers import assert_accurate_layer, layer, results, with_kernels
from tests.support.recurrence.models import hybrid

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["gated_delta", "kda", "mamba", "gla"])
def test_the_bits_repeat_on_a_full_gpu(kind):
    inputs = layer(kind, length=1000, heads=(32, 16), sizes=(128, 128), batch=4, device="cuda")
    first = results(with_kernels, *inputs)
    for _ in range(20):
        torch.testing.assert_close(results(with_kernels, *inputs), first, rtol=0, atol=0)


def test_errors_do_not_build_up_over_a_long_sequence():
    tensors, options = layer("gated_delta", length=4096, heads=(1, 1), sizes=(128, 128), device="cuda")
    assert_accurate_layer(tensors | {"decay": tensors["decay"] / 1000}, options, trains=False)


def test_offsets_past_32_bits():
    tensors, options = layer(
        "gated_delta", length=200, heads=(32, 16), sizes=(128, 128), batch=3, device="cuda"
    )
    memory = torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device="cuda")
    spread = {
        name: memory[at * 2**20 :].as_strided(tensors[name].shape, (2**30, *tensors[name].stride()[1:]))
        for at, name in enumerate("kv")
    }
    for name, view in spread.items():
        view.copy_(tensors[name])
    expected = results(with_kernels, tensors, options)
    torch.testing.assert_close(results(with_kernels, tensors | spread, options), expected)


def test_more_sequences_than_a_second_grid_axis_holds():
    tensors, options = layer("gated_delta", length=20, heads=(1, 1), batch=70000, device="cuda")
    last = {name: tensor[-2:] for name, tensor in tensors.items()}
    found, expected = (with_kernels(own, options) for own in (tensors, last))
    torch.testing.assert_close([result[-2:] for result in found], expected)


def test_a_graph_captured_on_a_side_stream_sees_new_data():
    tensors, options = layer("gated_delta", length=200, heads=(32, 16), sizes=(128, 128), device="cuda")
    with_kernels(tensors, options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = with_kernels(tensors, options)
    tensors["v"].normal_()
    graph.replay()
    torch.testing.assert_close(found, with_kernels(tensors, options), rtol=0, atol=0)


@torch.no_grad()
def test_one_graph_prefills_65536_tokens():
    model = hybrid("Qwen3.5", "cuda", num_hidden_layers=1, layer_types=["linear_attention"]).eval()
    compiled = hf.compile(copy.deepcopy(model), dynamic=True, fullgraph=True)
    tokens = torch.randint(1, 64, (1, 65536), device="cuda")
    compiled(tokens[:, :300].clone())
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["Qwen3.5", "Kimi Linear", "Nemotron-H"])
@torch.no_grad()
def test_replayed_decode_steps_have_eagers_logits(name):
    """The cache serves a second sequence, from whose first step on the graph is replayed."""
    model = hybrid(name, "cuda", use_cache=True).eval()
    compiled = hf.compile(copy.deepcopy(model), mode="reduce-overhead")
    sequences = torch.randint(1, 64, (2, 2, 28), device="cuda")

    def logits(model):
        cache, found = transformers.StaticCache(model.config, 32), []
        for tokens in sequences:
            for piece in tokens.split([20] + [1] * 8, 1):
                found.append(model(piece.clone(), **{KEYWORD: cache}).logits.clone())
            cache.reset()
        return found

    torch.testing.assert_close(logits(compiled), logits(model), atol=1e-4, rtol=1e-4)
