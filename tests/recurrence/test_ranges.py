"""Inputs that break a naive chunked algorithm: steep decays, repeated keys, NaN and infinity."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.lowerings.recurrence.layer import Layer
from fusion_backend.lowerings.recurrence.op import Recurrence
from tests.support.recurrence.layers import KINDS, assert_accurate_layer, by_definition, layer, with_kernels

pytestmark = pytest.mark.usefixtures("as_if_large")
DTYPES = [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("kind", ["gated_delta", "kda", "mamba", "gla"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("steep", [-20.0, -1e4, -math.inf])
@pytest.mark.quick(3)
def test_steep_decays_among_gentle_ones(kind, dtype, steep, device):
    tensors, options = layer(kind, length=40, heads=(1, 1), dtype=dtype, device=device)
    tensors["decay"][torch.rand_like(tensors["decay"]) < 0.3] = steep
    assert_accurate_layer(tensors, options)


@pytest.mark.parametrize("kind", ["gated_delta", "kda"])
def test_the_tiny_gradient_of_steep_decays_is_not_lost_in_cancellation(kind, device):
    tensors, options = layer(kind, length=40, heads=(1, 1), device=device)
    assert_accurate_layer(tensors | {"decay": tensors["decay"] - 3}, options)


@pytest.mark.parametrize("kind", ["gated_delta", "kda", "delta"])
@pytest.mark.parametrize("beta", [1.0, 2.0])
@pytest.mark.quick(2)
def test_one_key_for_all_tokens(kind, beta, device):
    tensors, options = layer(kind, heads=(1, 1), dtype=torch.float32, device=device)
    tensors["k"][:] = tensors["k"][:, :1].clone()
    assert_accurate_layer(tensors | {"beta": tensors["beta"] * beta}, options)


def test_one_key_for_all_tokens_in_bfloat16(device):
    tensors, options = layer("delta", length=128, heads=(1, 1), sizes=(64, 64), state=False, device=device)
    tensors["k"][:] = tensors["k"][:, :1].clone()
    assert_accurate_layer(tensors, options, trains=False)


def test_tokens_that_write_nothing_have_a_gradient_for_beta(device):
    tensors, options = layer("gated_delta", length=40, heads=(1, 1), device=device)
    tensors["beta"][:, ::2] = 0
    assert_accurate_layer(tensors, options)


def test_the_padding_of_a_chunk_is_not_normalised(device):
    tensors, options = layer("gated_delta", length=41, heads=(1, 1), device=device)
    assert_accurate_layer(tensors, options | {"query_epsilon": 0.0, "key_epsilon": 0.0})


@pytest.mark.parametrize("kind", ["gated_delta", "kda", "mamba"])
@pytest.mark.parametrize("name", ["k", "v", "decay", "beta"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.quick(3)
def test_what_is_not_finite_reaches_no_earlier_token_and_no_other_head(kind, name, value, device):
    tensors, options = layer(kind, length=20, heads=(2, 2), sizes=(12, 20), device=device)
    tensors[name][(0, 13, 1, 2)[: tensors[name].dim()]] = value
    found, expected = with_kernels(tensors, options), by_definition(tensors, options)
    assert found[0][:, :13].isfinite().all()
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0.02, atol=0.05)


def test_a_query_that_is_nan_spoils_only_its_own_result(device):
    tensors, options = layer("gated_delta", length=20, heads=(2, 2), device=device)
    tensors["q"][0, 13, 1, 2] = math.nan
    found, expected = with_kernels(tensors, options), by_definition(tensors, options)
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick(1)
def test_under_batch_invariance_a_tokens_bits_depend_only_on_its_past(kind, device):
    size = 128 if device == "cuda" else 16  # Only a GPU has layouts, by which a sum could go.
    tensors, options = layer(kind, 12, sizes=(size, size), batch=2, state=False, device=device)

    def run(tensors):
        dtypes = tuple((name, tensor.dtype) for name, tensor in tensors.items())
        own = Layer(
            2,
            1,
            size,
            size,
            dtypes,
            **options | {"out_dtype": torch.float32},
            channel_decay=KINDS[kind][0] == "channel",
        )
        return Recurrence(own).as_batch_invariant()(*tensors.values())

    out, last_state = run(tensors)
    expected = by_definition(tensors, options | {"out_dtype": torch.float32})
    torch.testing.assert_close((out, last_state), expected, rtol=1e-4, atol=1e-4)
    # One sample alone: a prompt with left padding and its tokens last in memory, a decode step, then the rest.
    prompt = {name: F.pad(x[:1, :6].movedim(1, -1), (3, 0)).movedim(-1, 1) for name, x in tensors.items()}
    part, state = run(prompt)
    assert torch.equal(part[:, 3:], out[:1, :6])
    for tokens in (slice(6, 7), slice(7, 12)):
        part, state = run({name: x[:1, tokens] for name, x in tensors.items()} | {"state": state})
        assert torch.equal(part, out[:1, tokens])
        state = state.mT.contiguous().mT
    assert torch.equal(state, last_state[:1])
