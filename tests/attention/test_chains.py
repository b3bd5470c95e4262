"""Blocks that share their scores, and SDPA over one key: neither fuses, and the search soon says why."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.matching import inlining
from fusion_backend.patterns.attention import find_attention, find_quantised_attention
from fusion_backend.testing import assert_fuses
from tests.support.attention.blocks import operands, repeated
from tests.support.searching import graph_of


def online_softmax(q, k, v, count):
    largest, total, out = torch.full_like(q[..., :1], -math.inf), 0, 0
    for keys, values in zip(k.chunk(count, 2), v.chunk(count, 2), strict=True):
        scores = q @ keys.mT / 4
        new = torch.maximum(largest, scores.amax(-1, keepdim=True))
        weights, decay, largest = (scores - new).exp(), (largest - new).exp(), new
        total, out = total * decay + weights.sum(-1, keepdim=True), out * decay + weights @ values
    return out / total


def scores_added_up(q, k, v, count):
    scores = 0
    for _ in range(count):
        scores = scores + q @ k.mT / 4
        q = scores.softmax(-1) @ v
    return q


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(online_softmax, torch.float32), (scores_added_up, torch.float32), (scores_added_up, torch.int8)],
)
@pytest.mark.quick(1)
def test_a_chain_twice_as_long_takes_little_more_work(function, dtype):
    def written_out(count):
        torch.compiler.reset()
        q, k, v = operands(20, 16 * count, (2, 2))
        graph = graph_of(lambda q, k, v: function(q, k * 0.1, v * 0.1, count), q, k.to(dtype), v.to(dtype))
        search = find_quantised_attention if dtype == torch.int8 else find_attention
        with mock.patch.object(inlining, "inlined", wraps=inlining.inlined) as inlined:
            misses = list(search(graph))
        assert len(misses) == count
        assert "scores of other blocks" in misses[-1].reason
        return inlined.call_count

    assert written_out(10) < 1.5 * written_out(5)


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.quick(1)
def test_sdpa_over_one_key_joined_to_an_empty_cache(queries):
    def attend(q, k, v, empty):
        keys, values = (repeated(torch.cat([empty, new], 2), q) for new in (k, v))
        return F.scaled_dot_product_attention(q, keys, values)

    q, k, v = operands(queries, 1)
    [miss] = assert_fuses(attend, q, k, v, k[:, :, :0], patterns=[]).misses
    assert "a single key" in miss.reason
