"""Attention put together at random from masks, holes and sizes, forward and backward. `-m slow` draws many more."""

import math
import random

import pytest
import torch

from tests.support.attention.blocks import distance, learned, operands, repeated, scores_of
from tests.support.running import assert_gradients

pytestmark = pytest.mark.usefixtures("without_inductor")


def conditions(draw, q, k):
    """Functions from `q`, `k` and the mask tensors to where a key is allowed, and those tensors."""
    batch, heads, queries, keys = *q.shape[:3], k.shape[2]
    position, width, ahead = torch.arange(keys), draw.randint(1, keys), draw.randint(-3, 3)
    documents = (torch.rand(batch, max(queries, keys)) < 0.03).cumsum(1)
    tensors = [
        position >= torch.randint(keys, (batch, 1, 1, 1)),
        torch.randint(keys + 1, (batch, 1, 1, 1)),
        documents[:, None, -queries:, None] == documents[:, None, None, -keys:],
        (torch.rand(heads, queries, keys // 40 + 1) < 0.5)[..., position // 40],
        torch.rand(batch, 1, queries, 1) < 0.8,
    ]
    choices = [
        lambda q, k, data: distance(q, k) >= ahead,
        lambda q, k, data: distance(q, k) < width,
        lambda q, k, data: distance(q, k).abs() % 50 < 9,
        lambda q, k, data: torch.arange(k.shape[2]) < data[1],
        *(lambda q, k, data, at=at: data[at] for at in (0, 2, 3, 4)),
    ]
    return draw.sample(choices, draw.randint(0, 3)), tensors


def drawn(draw):
    heads = draw.choice([(1, 1), (2, 2), (3, 1), (4, 2), (64, 1)])
    queries = draw.choice([1, 3, 9] if heads[0] == 64 else [1, 5, 17, 32, 64, 75])
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16])
    q, k, v = operands(
        queries,
        draw.choice([2, 33, 64, 128, 301]),
        heads,
        draw.choice([8, 16, 40]),
        dtype,
        draw.randint(1, 2),
    )
    masks, data = conditions(draw, q, k)
    has_sinks, is_capped, adds = (draw.random() < 0.4 for _ in range(3))
    # Without a sink, a row of -inf is NaN.
    fill = draw.choice([torch.finfo(dtype).min, *[-math.inf] * (2 * has_sinks)])

    def attend(q, k, v, sinks, *data):
        scores = scores_of(q, k)
        scores = scores.tanh() * 3 if is_capped else scores
        allowed = torch.ones((), dtype=torch.bool)
        for mask in masks:
            allowed = allowed & mask(q, k, data)
        hidden = torch.where(allowed, 0, torch.full((), fill, dtype=dtype))
        scores = scores + hidden if adds else scores.masked_fill(~allowed, fill)
        if not has_sinks:
            return scores.softmax(-1) @ repeated(v, q)
        joined = torch.cat([sinks.view(-1, 1, 1).expand(*q.shape[:3], 1), scores], -1)
        return joined.softmax(-1)[..., 1:] @ repeated(v, q)

    return attend, [*learned([q, k, v, torch.randn(heads[0]).to(dtype)]), *data]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 6)) for n in range(200)])
@pytest.mark.quick(3)
def test_random_attention_has_eagers_values_and_gradients(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    attend, inputs = drawn(draw)
    options = {"fusion.batch_invariant": draw.random() < 0.25}
    assert_gradients(attend, *inputs, patterns=["attention"], options=options, dynamic=draw.random() < 0.1)
