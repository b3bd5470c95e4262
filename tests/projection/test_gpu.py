"""Launches that overlap, at the sizes of real models."""

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.testing import assert_accurate, assert_fuses, in_float64
from tests.support import formats, projections
from tests.support.projections import (
    ONE,
    attention_inputs,
    gated,
    mlp_inputs,
    queries_keys_values,
    randn,
    rms,
)
from tests.support.running import compiled

pytestmark = pytest.mark.gpu
ON_GPU = {"dtype": torch.bfloat16, "device": "cuda"}


def layers(x, gain, weight, bias, cos, sin, keys, values, length, out, first, second, down):
    """Each launch reads what the one before it wrote, and Inductor gives it the memory that that one read."""
    for _ in range(3):
        q = queries_keys_values()(x, gain, weight, bias, cos, sin, keys, values, length)
        mixed = F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), out)
        x = x + F.linear(gated(x, gain, first, second), down)
    return x


@pytest.mark.parametrize("batch", [1, 5, 32, 64])
def test_a_chain_of_launches_is_right_and_repeats_its_bits_in_a_graph_on_a_side_stream(batch):
    given = attention_inputs(batch, width=2048, heads=(32, 8), size=64, length=0, **ON_GPU)
    given += [
        randn(n, k, scale=k**-0.5, **ON_GPU)
        for n, k in [(2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
    ]
    state, initial = given[6:9], [tensor.clone() for tensor in given[6:9]]
    oracle, eager = in_float64(layers, *given), layers(*[tensor.clone() for tensor in given])
    fused, graph = compiled(layers), torch.cuda.CUDAGraph()
    with fusion_backend.listening.collecting() as report:
        first = fused(*given)
    assert [match.pattern for match in report.matches].count("projection") == 12
    assert_accurate(first, eager, oracle)
    with torch.cuda.graph(graph):
        result = fused(*given)
    for _ in range(50):
        for tensor, old in zip(state, initial, strict=True):
            tensor.copy_(old)
        graph.replay()
        assert torch.equal(result, first)


@pytest.mark.parametrize("tokens", [1, 8])
def test_a_weight_that_the_kernel_before_writes_is_read_afterwards(tokens):
    """That kernel is ours, and lets the next one start before it has written anything."""

    rows, *others = mlp_inputs(64, columns=8192, width=2048, **ON_GPU)
    x, gain, graph = randn(tokens, 8192, **ON_GPU), randn(8192, **ON_GPU), torch.cuda.CUDAGraph()
    fused = compiled(gated, dynamic=False)

    def both():
        weight = fused(rows, *others)
        return weight, fused(x, gain, weight, weight)

    both()
    with torch.cuda.graph(graph):
        weight, result = both()
    for _ in range(20):
        rows.normal_()
        graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(result, fused(x, gain, weight, weight))


@pytest.mark.parametrize("tokens", [1, 24])
@pytest.mark.parametrize("rotate", [projections.after_a_norm, projections.by_pairs])
def test_heads_of_128(tokens, rotate):
    given = attention_inputs(tokens, width=2048, heads=(32, 4), size=128, **ON_GPU)
    assert_fuses(queries_keys_values(rotate), *given, patterns=ONE)


@pytest.mark.parametrize("tokens", [1, 24])
@pytest.mark.parametrize("block", [projections.with_an_adapter, projections.after_two_norms])
def test_a_width_that_is_no_power_of_two(block, tokens):
    assert_fuses(block, *mlp_inputs(tokens, columns=5000, width=2880, **ON_GPU), patterns=ONE)


@pytest.mark.parametrize("tokens", [1, 24])
def test_quantised_weights_repeat_their_bits(tokens):
    linear, *given = formats.linear_over(
        "two_in_a_byte", rows=tokens, outputs=4096, width=4096, device="cuda"
    )

    def twice(x, weight):
        return linear(rms(linear(rms(x, 2), weight), 2), weight)

    first, fused = assert_fuses(twice, *given, patterns=ONE * 2).output, compiled(twice)
    assert all(torch.equal(fused(*given), first) for _ in range(20))


def test_offsets_past_two_to_the_31():
    x, weight = randn(1, 8192, **ON_GPU), torch.empty(2**18 + 8, 8192, **ON_GPU).normal_(std=0.01)
    ours = compiled(lambda x, weight: F.linear(rms(x, 1), weight))(x, weight)
    torch.testing.assert_close(ours[:, -16:], F.linear(rms(x, 1), weight[-16:]), atol=0.02, rtol=0.02)
