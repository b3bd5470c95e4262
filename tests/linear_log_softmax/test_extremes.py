"""Logits that are huge, infinite or NaN."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses
from tests.support.heads import NAME, head_inputs, in_slabs, pick
from tests.support.running import compiled, gradients

SUMS = {
    "less_the_banned": lambda lp, banned, t: lp - lp * banned,
    "scaled_and_commuted": lambda lp, banned, t: -(banned * lp) / 2 + 0.5 * lp,
    "scaled_by_token": lambda lp, banned, t: (lp - lp * banned) * t,
    "three_parts": lambda lp, banned, t: 2 * lp - lp * banned - banned * lp,
}


def with_a_fill(summand, fill):
    def head(x, w, banned):
        log_probs = F.linear(x, w).masked_fill(banned > 0, fill).log_softmax(-1)
        return summand(log_probs, banned, x[:, :1]).sum(-1)

    return head


def banned_inputs():
    x, w, _ = head_inputs((5,))
    return x, w, (torch.arange(len(w)) % 3 == 0).float()


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.quick(2)
def test_a_sum_whose_terms_cancel_word_by_word(name, calls):
    assert_fuses(with_a_fill(SUMS[name], -1e9), *banned_inputs(), patterns=[NAME], rtol=1e-6)


def test_terms_that_cancel_only_by_their_data_are_a_miss(calls):
    head = with_a_fill(lambda lp, banned, t: lp * t - lp * banned * t.clone(), -1e9)
    [miss] = assert_fuses(head, *banned_inputs(), patterns=[], rtol=1e-6).misses
    assert "may cancel" in miss.reason


ADDENDS = {
    "a_prior": lambda z, banned: z.log_softmax(-1) - (-1e9 * banned - 7),
    "the_fill_by_word": lambda z, banned: z.log_softmax(-1) + 1e9 * banned,
    "the_fill_under_a_weight": lambda z, banned: (z.log_softmax(-1) + 1e9) * banned,
}


@pytest.mark.parametrize("name", ADDENDS)
def test_a_number_that_is_added_to_each_logit_is_a_miss(name, calls):
    def head(x, w, banned):
        logits = F.linear(x, w).masked_fill(banned > 0, -1e9)
        return logits.logsumexp(-1), ADDENDS[name](logits, banned).sum(-1)

    [miss] = assert_fuses(head, *banned_inputs(), patterns=[], rtol=1e-6).misses
    assert "may cancel" in miss.reason


def test_a_sum_of_logits_that_leaves_out_their_huge_maximum(calls):
    def head(x, w, forced):
        logits = F.linear(x, w).masked_fill(forced > 0, 1e9)
        return logits.logsumexp(-1), (logits * (1 - forced)).sum(-1)

    assert_fuses(head, *banned_inputs(), patterns=[NAME], rtol=1e-6, atol=1e-5)


def ignoring(logits, y):
    return F.cross_entropy(
        logits[:, :-1].flatten(0, 1), torch.full_like(y[:, 1:], -100).flatten(), reduction="sum"
    )


READERS = {
    "log_probs": lambda logits, y: pick(logits.log_softmax(-1), y),
    "logsumexp": lambda logits, y: pick(logits, y) - logits.logsumexp(-1),
    "sliced_before": lambda logits, y: (
        pick(logits[:, :-1].log_softmax(-1), y[:, 1:]) + pick(logits, y)[:, 1:]
    ),
    "sliced_after": lambda logits, y: pick(logits.log_softmax(-1)[:, :-1], y[:, 1:]),
    "ignored": lambda logits, y: ignoring(logits, y) + pick(logits, y),
    "both": lambda logits, y: (pick(logits[:, :2].log_softmax(-1), y[:, :2]), logits.logsumexp(-1)),
}


@pytest.mark.parametrize("slabs", [False, True])
@pytest.mark.parametrize("name", READERS)
@pytest.mark.quick(2)
def test_gradients_are_nan_just_where_eagers_are(name, slabs, calls):
    def head(x, w, y, by_token, by_word):
        return READERS[name](F.linear(x, w) + by_token * by_word, y)

    x, w, y = head_inputs(trains=True)
    by_word = torch.ones(len(w)).index_fill(0, torch.tensor(3), 1e30).requires_grad_()
    fused = compiled(head)
    for token, number in [(0, 1e30), (-1, 1e30), (0, torch.nan), (-1, torch.nan)]:
        by_token = torch.zeros(*y.shape, 1)
        by_token[1, token] = number  # That makes one of its logits infinite, or all NaN.
        with in_slabs() if slabs else contextlib.nullcontext():
            actual = gradients(fused, x, w, y, by_token, by_word)
        expected = gradients(head, x, w, y, by_token, by_word)
        assert [own.isnan().tolist() for own in actual] == [own.isnan().tolist() for own in expected]
    assert NAME in calls
