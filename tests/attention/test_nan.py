"""NaN and infinities appear where eager has them and nowhere else, in results and in gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses
from tests.support.attention.blocks import distance, operands, repeated, scores_of
from tests.support.running import assert_gradients

pytestmark = pytest.mark.usefixtures("left")
KERNELS = {"decoding": (2, {}), "prefill": (20, {}), "invariant": (2, {"fusion.batch_invariant": True})}


def nan_to_num(q, k, v):
    return scores_of(q, k).softmax(-1).nan_to_num() @ repeated(v, q)


def zeroed_rows(q, k, v):
    is_padding = torch.arange(q.shape[2], device=q.device)[:, None] == 1
    return scores_of(q, k).softmax(-1).masked_fill(is_padding, 0) @ repeated(v, q)


def zeroed_result(q, k, v):
    scores = scores_of(q, k)
    return torch.where(scores.amax(-1, keepdim=True).isnan(), 0, scores.softmax(-1) @ repeated(v, q))


def with_statistics(q, k, v):
    scores = scores_of(q, k)
    return scores.softmax(-1) @ repeated(v, q), scores.amax(-1), scores.logsumexp(-1)


def spoilt(queries, what, device):
    """The second query of the first head, or some of the second cache head, is not finite."""
    q, k, v = operands(queries, 90, batch=1, device=device)
    if "query" in what:
        q[0, 0, 1, 3] = math.inf if "infinite" in what else math.nan
    if "twice" in what:  # The scores are then a mix of NaN and both infinities.
        q[0, 0, 1, 4] = math.inf
    if "key" in what:
        k[0, 1, 70, 3] = math.nan
    if "value" in what:
        v[0, :, 70, 3] = math.nan
    return q, k, v


@pytest.mark.parametrize(
    "what", ["query and key", "infinite query", "infinite query twice", "query and value"]
)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("function", [nan_to_num, zeroed_rows, zeroed_result, with_statistics])
@pytest.mark.quick(4)
def test_results(function, kernel, what, device):
    queries, options = KERNELS[kernel]
    assert_fuses(function, *spoilt(queries, what, device), patterns=["attention"], atol=2e-6, options=options)


@pytest.mark.parametrize("function", [nan_to_num, with_statistics])
def test_a_nan_query_in_prefill(function, device):
    assert_fuses(function, *spoilt(20, "query", device), patterns=["attention"], atol=2e-6)


@pytest.mark.parametrize("function", [nan_to_num, zeroed_rows, zeroed_result])
@pytest.mark.quick(1)
def test_the_gradients_of_a_nan_query(function, device):
    assert_gradients(
        function, *(t.requires_grad_() for t in spoilt(20, "query", device)), patterns=["attention"]
    )


MASKS = {
    "filled": lambda scores, allowed, added, back: scores.masked_fill(~allowed, -math.inf),
    "added": lambda scores, allowed, added, back: scores + added,
    "both": lambda scores, allowed, added, back: (scores + added).masked_fill(back < 0, -math.inf),
    "by position": lambda scores, allowed, added, back: scores + torch.where(back >= 131, 0, -math.inf),
}
WEIGHTS = {
    "softmax": lambda scores: scores.softmax(-1),
    "zeroed": lambda scores: scores.softmax(-1).nan_to_num(),
}


def dead_row(queries, device):
    """The first query of the first sample has no live key, and the others have none among the first 64."""
    q, k, v = (t.requires_grad_() for t in operands(queries, 132, (2, 1), device=device))
    allowed = (torch.arange(132, device=device) >= 64).repeat(2, 1, queries, 1)
    allowed[0, 0, 0] = False
    return q, k, v, allowed, torch.where(allowed, 0, -math.inf)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("weigh", WEIGHTS)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.quick(2)
def test_a_dead_row_has_eagers_gradients(mask, weigh, queries, device):
    def attend(q, k, v, allowed, added):
        return WEIGHTS[weigh](MASKS[mask](scores_of(q, k), allowed, added, distance(q, k))) @ repeated(v, q)

    assert_gradients(attend, *dead_row(queries, device), patterns=["attention"])


def test_a_dead_row_of_sdpa_has_finite_gradients(device):
    def attend(q, k, v, _, added):
        return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), added)

    assert_gradients(attend, *dead_row(20, device), patterns=["attention"])
