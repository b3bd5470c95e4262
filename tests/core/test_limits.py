"""What is too large, or has sizes that are data, ends in one miss that says so."""

import contextlib

import pytest
import torch
import transformers

from fusion_backend import explain
from fusion_backend.matching import limits
from fusion_backend.matching.by_example import unify
from fusion_backend.report import ReportedNearest
from fusion_backend.testing import assert_fuses
from tests.support.attention.caches import TOLERANCE, decode_inputs
from tests.support.attention.spellings import grouped_mix, masked_scores
from tests.support.contractions import per_head, per_head_inputs
from tests.support.mhc.post import post_inputs, post_step
from tests.support.mhc.spellings import block, mhc_inputs, sinkhorn
from tests.support.patterns import registered, swiglu
from tests.support.running import INTERPRET
from tools.matching_cost import UNMATCHED, examples

pytestmark = pytest.mark.usefixtures("calls")


def rounds_of_gates(rounds):
    return block(normalise=lambda logits: sinkhorn(logits, rounds)), mhc_inputs(3), "mhc_pre"


def rounds_of_scores(rounds):
    def attend(q, k, v, ks, vs, used):
        scores = masked_scores(q, k, ks, used, -9.0)
        for _ in range(2 * rounds):
            scores = scores.tanh() * 1.5 + 0.25
        return grouped_mix(scores.softmax(-1), v * vs[..., None], q)

    return attend, decode_inputs(), "quantized_attention"


@pytest.mark.parametrize("limit", [128, pytest.param(limits.MOST_VALUES, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", [rounds_of_gates, rounds_of_scores])
@pytest.mark.quick(1)
def test_a_hole_past_the_limit_is_a_miss(family, limit, monkeypatch):
    monkeypatch.setattr(limits, "MOST_VALUES", limit)
    function, inputs, pattern = family(limit // 6 - 12)
    assert_fuses(function, *inputs, patterns=[pattern], **TOLERANCE)
    function, inputs, pattern = family(limit // 4)
    [miss] = assert_fuses(function, *inputs, patterns=[], options={"fusion.disable": ["einsum"]}).misses
    assert (miss.pattern, miss.reason) == (pattern, limits.TOO_LARGE)


def test_a_long_tail_after_a_contraction_is_left_to_inductor(calls):
    def function(x, w):
        y = per_head(x, w)
        for _ in range(50):
            y = y.tanh()
        return y

    report = explain(function, options=INTERPRET)(*per_head_inputs(dtype=torch.float32))
    assert [match.pattern for match in report.matches] == ["einsum"]
    assert calls.count("tanh") == 50


def test_a_search_for_numbers_gives_up(monkeypatch):
    def polynomial(x, a, b, c, d):
        return (((x * a).exp() * b).sin() * c).cos() * d

    def lookalike(x):
        return (((x * 0.2).exp() * 0.3).sin() * 0.5).cos().flip(0) * 0.7

    monkeypatch.setattr(limits, "MOST_PROOFS", 40)
    with registered(polynomial, lambda: (torch.randn(4), 2.0, 3.0, 4.0, 5.0)):
        [miss] = assert_fuses(lookalike, torch.randn(6), patterns=[]).misses
    assert "reached its limit" in miss.reason


def test_a_search_for_tensors_gives_up(monkeypatch):
    def tangle(x, y):
        x, y = x.exp(), y + 1
        for _ in range(4):
            x, y = x * y + x, y * x - y
        return x

    monkeypatch.setattr(limits, "MOST_CUTS", 8)
    with registered(tangle):
        misses = assert_fuses(tangle, *torch.rand(2, 6) / 8, patterns=[]).misses
    assert "reached its limit" in misses[-1].reason


SELECTING = {
    "mhc_pre": (block(), lambda: mhc_inputs(5), 1),
    "mhc_post": (post_step, lambda: post_inputs(5), 4),
    "einsum": (per_head, per_head_inputs, 1),
    "mine": (swiglu, lambda: [*torch.randn(2, 5, 8)], 2),
}


@pytest.mark.parametrize("pattern", SELECTING)
def test_a_token_count_that_is_data_is_a_miss(pattern):
    function, inputs, per_token = SELECTING[pattern]

    def selecting(keep, *inputs):
        rows = keep.nonzero()[:, 0]
        return function(*(tensor[rows] for tensor in inputs[:per_token]), *inputs[per_token:])

    with registered(swiglu):
        report = assert_fuses(selecting, torch.arange(5) != 2, *inputs(), patterns=[], fullgraph=True)
    [miss] = [miss for miss in report.misses if not isinstance(miss, ReportedNearest)]
    assert miss.pattern == pattern
    assert "read from a tensor's data" in miss.reason


def test_patterns_that_match_nothing_are_not_even_traced_on_an_ordinary_layer(monkeypatch):
    config = transformers.Qwen3Config(
        vocab_size=8, hidden_size=16, intermediate_size=24, num_attention_heads=2, num_key_value_heads=1,
        head_dim=8, num_hidden_layers=1, use_cache=False, attn_implementation="eager",
    )  # fmt: skip
    monkeypatch.setattr(
        unify.Attempt, "prove", lambda self, *_: pytest.fail(f"{self.formula.name} was traced")
    )
    with contextlib.ExitStack() as stack, torch.no_grad():
        for at, (function, shapes) in enumerate(UNMATCHED):
            stack.enter_context(registered(function, examples(shapes).copy, name=f"unmatched{at}"))
        report = explain(transformers.Qwen3Model(config), options=INTERPRET)(torch.zeros(2, 5).long())
    assert all(
        isinstance(found, ReportedNearest)
        for found in (*report.matches, *report.misses)
        if "unmatched" in found.pattern
    )
