"""The kinds of fault in `tests/faults.md`, on each of a head's three routes."""

import contextlib
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.testing import (
    assert_accurate,
    assert_fuses,
    in_float64,
    record_launches,
    through_inductor,
)
from tests.support import heads
from tests.support.heads import NAME, SPELLINGS, assert_trains, head_inputs, in_slabs, pick
from tests.support.running import assert_gradients, compiled, gradients

TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}


@pytest.fixture(params=["inference", "slabs", "kept"])
def trains(request, calls):
    with in_slabs() if request.param == "slabs" else contextlib.nullcontext():
        yield request.param != "inference"


def check(function, *inputs, **kwargs):
    if any(tensor.requires_grad for tensor in inputs):
        return assert_trains(function, *inputs, **kwargs)
    return assert_fuses(function, *inputs, patterns=[NAME], **TOLERANCE, **kwargs)


def check_call(fused, function, *inputs):
    """For a function that is compiled already."""
    trains = any(getattr(given, "requires_grad", False) for given in inputs)
    run = gradients if trains else lambda function, *inputs: function(*inputs)
    with record_launches() as launched:
        actual = run(fused, *inputs)
    assert "logit_statistics" in {launch.kernel.name for launch in launched}
    oracle = in_float64(lambda *inputs: run(function, *inputs), *inputs)
    assert_accurate(actual, run(function, *inputs), oracle, rtol=1e-4, atol=1e-5)


def everything(x, w, y, bias=0):
    """Each statistic."""
    logits = F.linear(x, w).float() + bias
    log_probs = logits.log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return pick(log_probs, y), logits.logsumexp(-1), entropy, log_probs.mean(-1)


@pytest.mark.parametrize(
    ("tokens", "depth", "words"),
    [
        ((19,), 35, 261),
        ((131,), 70, 517),
        ((1,), 16, 37),
        ((16,), 16, 16),
        ((1, 1), 3, 2),
        ((2, 1, 3), 8, 256),
        ((), 8, 20),
    ],
)
@pytest.mark.quick(1)
def test_odd_and_square_sizes(tokens, depth, words, trains):
    with mock.patch.object(tiles, "SLAB", max(words // 3, 7)):
        check(everything, *head_inputs(tokens, depth, words, trains=trains))


@pytest.mark.slow
def test_no_tokens(trains):
    inputs = head_inputs((0,), trains=trains)
    for function in (heads.log_probs, heads.loss):
        run = gradients if trains else lambda function, *inputs: function(*inputs)
        torch.testing.assert_close(run(compiled(function), *inputs), run(function, *inputs), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["log_probs", "shifted_logits", "soft_cap", "every_argument", "entropy"])
@pytest.mark.quick(2)
def test_sixteen_bits(name, dtype, trains):
    check(SPELLINGS[name], *head_inputs((4, 8), 32, dtype=dtype, trains=trains))


@pytest.mark.slow
def test_autocast(trains):
    def function(x, w, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(F.linear(x, w, w[:, 0]).flatten(0, 1), y.flatten(), reduction="none")

    report = check(function, *head_inputs((4, 8), trains=trains))
    assert trains or report.kernels[0].name == "linear_logit_summaries"


@pytest.mark.parametrize("name", ["shifted_logits", "loss", "completion", "every_argument", "indexed"])
@pytest.mark.quick(1)
def test_one_dynamic_graph_serves_every_batch_and_length(name, trains):
    fused = compiled(SPELLINGS[name], dynamic=True)
    check_call(fused, SPELLINGS[name], *head_inputs((2, 7), trains=trains))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in [(3, 45), (5, 6)]:
            check_call(fused, SPELLINGS[name], *head_inputs(tokens, trains=trains))


@pytest.mark.slow
def test_each_token_count_and_vocabulary_in_turn(trains):
    fused = compiled(heads.log_probs)
    for tokens, words in [(34, 37), (65, 37), (1, 37), (133, 37), (133, 50), (7, 21)]:
        check_call(fused, heads.log_probs, *head_inputs((tokens,), words=words, trains=trains))


@pytest.mark.slow
def test_a_dynamic_graph_that_outgrows_the_limit_goes_over_to_slabs(calls, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_KEPT_BYTES", 10 * 37 * 4)
    fused = compiled(heads.log_probs, dynamic=True)
    for tokens, first in [(10, "logit_summaries"), (11, "linear_logit_summaries")]:
        with record_launches(run=False) as launched:
            fused(*head_inputs((tokens,), trains=True))
        assert launched[0].kernel.name == first


@pytest.mark.slow
def test_a_temperature_that_changes_is_not_stale(trains):
    def function(x, w, y, temperature):
        return pick((F.linear(x, w) / temperature).log_softmax(-1), y)

    fused, inputs = compiled(function), head_inputs(trains=trains)
    for temperature in (0.7, 1.3, 0.2, torch.tensor(0.5), torch.tensor(2.0)):
        check_call(fused, function, *inputs, temperature)


LOWEST = torch.finfo(torch.float32).min
# For 4 tokens and 600 words, of which the first 256 make whole parts. The labels are 300 or more.
BIASES = {
    "a part masked by the lowest float": lambda bias: bias[:256].fill_(LOWEST),
    "a part masked by -inf": lambda bias: bias[:256].fill_(-torch.inf),
    "all masked": lambda bias: bias.fill_(-torch.inf),
    "masked labels": lambda bias: bias[300:].fill_(-torch.inf),
    "one infinite": lambda bias: bias[5].fill_(torch.inf),
    "one NaN": lambda bias: bias[5].fill_(torch.nan),
    "all huge": lambda bias: bias.fill_(1e37),
    "all very negative": lambda bias: bias.fill_(-1e37),
    "far apart": lambda bias: bias.normal_(0, 1e4),
}


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.quick(2)
def test_extreme_logits_give_what_eager_gives(name, trains):
    x, w, y = head_inputs((4,), words=600, trains=trains)
    BIASES[name](bias := torch.zeros(600))
    inputs = x, w, y // 2 + 300, bias
    if not trains:
        check(everything, *inputs)
    elif name != "one infinite":  # Its results are NaN, and fewer of its gradients than eager's.
        with mock.patch.object(tiles, "SLAB", 256):
            for at in (
                0,
                2,
                3,
            ):  # Each alone, so that one's NaN hides nothing. Eager's logsumexp absorbs 1e37.
                check(lambda *inputs, at=at: everything(*inputs)[at], *inputs)


@pytest.mark.parametrize("scale", [1e-30, 1e4, 1e30])
@pytest.mark.slow
def test_hidden_states_of_any_magnitude(scale, trains):
    x, w, y = head_inputs(trains=trains)
    check(heads.log_probs, (x.detach() * scale).requires_grad_(trains), w, y)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.slow
def test_every_label_is_ignored(reduction, trains):
    x, w, y = head_inputs((6,), trains=trains)
    check(lambda x, w, y: F.cross_entropy(x @ w.T, y, reduction=reduction), x, w, y.fill_(-100))


@pytest.mark.parametrize("name", ["shifted_logits", "in_place", "completion"])
@pytest.mark.quick(1)
def test_a_nan_in_a_token_that_is_sliced_off_reaches_no_other(name, trains, calls):
    x, w, y = head_inputs(trains=trains)
    function = SPELLINGS[name]
    expected = gradients(function, x, w, y)[:-1] if trains else function(x, w, y)  # The weight's is NaN.
    x.detach()[:, -1] = torch.nan
    actual = gradients(compiled(function), x, w, y)[:-1] if trains else compiled(function)(x, w, y)
    torch.testing.assert_close(actual, expected)
    assert NAME in calls


@pytest.mark.slow
def test_strides_offsets_and_new_data(trains):
    x, w, y = head_inputs((6,), trains=trains)
    fused = compiled(heads.log_probs)
    shifted = torch.full([x.numel() + 9], torch.nan)[1 : x.numel() + 1].view_as(x).copy_(x.detach())
    layouts = [(x, w), (shifted, w), (x[:1].expand_as(x), w.T.contiguous().T), (x.repeat(1, 2)[:, ::2], w)]
    for tensors in layouts:
        check_call(fused, heads.log_probs, *(t.detach().requires_grad_(trains) for t in tensors), y)
        w.detach().mul_(-0.9)


def _returned(x, w, y):
    logits = F.linear(x, w)
    return logits, pick(logits.float().log_softmax(-1), y)


def _with_the_best_word(x, w, y):
    logits = F.linear(x, w) / 0.7
    return pick(logits.log_softmax(-1), y), logits.argmax(-1)


def _two_temperatures(x, w, y):
    logits = F.linear(x, w)
    return pick(logits.log_softmax(-1), y) - pick((logits / 2).log_softmax(-1), y)


def _input_overwritten(x, w, y):
    x = x * 2
    logits = F.linear(x.detach(), w.detach()) * w[0, 0]
    x.add_(1)
    return pick(logits.log_softmax(-1), y), x


def _labels_overwritten(x, w, y):
    log_probs, y = F.linear(x, w).log_softmax(-1), y.clone()
    first = pick(log_probs, y.clone())
    y[:, 0] = 3
    return first, pick(log_probs, y)


def _logits_overwritten(x, w, y):
    logits = F.linear(x, w)
    logits[..., 3] = -5.0
    return pick(logits.log_softmax(-1), y)


def _detached_total(x, w, y):
    logits = F.linear(x, w)
    return pick(logits, y) - logits.logsumexp(-1).detach()


def _detached_probabilities(x, w, y):
    log_probs = F.linear(x, w).log_softmax(-1)
    return (log_probs.exp().detach() * log_probs).sum(-1) + pick(log_probs, y)


def _detached_logits(x, w, y):
    logits = F.linear(x, w)
    return pick(logits.detach().log_softmax(-1), y) * pick(logits.log_softmax(-1), y)


def _chained(x, w, y):
    return heads.log_probs(x * heads.log_probs(x, w, y)[..., None] / 4, w, y)


def _over_tokens(x, w, y):
    return pick(F.linear(x, w).log_softmax(1), y)


def _over_everything(x, w, y):
    logits = F.linear(x, w)
    return pick(logits, y) - logits.logsumexp((-1, -2))[:, None]


def _another_tokens_total(x, w, y):
    logits = F.linear(x, w)
    return pick(logits, y) - logits.flip(1).logsumexp(-1)


def _gathered_along_tokens(x, w, y):
    return F.linear(x, w).log_softmax(-1).gather(1, y[..., None] % 5)


def _the_largest(x, w, y):
    log_probs = F.linear(x, w).log_softmax(-1)
    return log_probs.amax(-1) + pick(log_probs, y)


def _own_maximum(x, w, y):
    logits = F.linear(x, w)
    largest = logits.max(-1, keepdim=True).values
    return pick(logits - largest - (logits - largest).exp().sum(-1, keepdim=True).log(), y)


def _best_words(x, w, y):
    logits = F.linear(x, w)
    return logits.log_softmax(-1).gather(-1, logits.topk(3).indices)


def _mask_for_each_token(x, w, y):
    allowed = torch.arange(len(w)) <= y[..., None]
    return pick(F.linear(x, w).masked_fill(~allowed, -torch.inf).log_softmax(-1), y)


def _low_rank_update(x, w, y):
    return pick((F.linear(x, w) + F.linear(x[..., :4] * 2, w[:, 4:8])).log_softmax(-1), y)


def _learned_class_weights(x, w, y):
    return (F.linear(x, w).log_softmax(-1) * w[:, 0]).sum(-1)


def _fixed_words(x, w, y):
    log_probs = F.linear(x, w).log_softmax(-1)
    return log_probs[..., 3] - log_probs[..., -1]


def _negative_indices(x, w, y):
    return F.linear(x[0], w).log_softmax(-1)[torch.arange(5), y[0] - len(w)]


def _masked_tokens(x, w, y):
    return (heads.log_probs(x, w, y) * (y > 9)).sum(-1) / (y > 9).sum(-1).clamp(min=1)


def _distribution(x, w, y):
    return torch.distributions.Categorical(logits=F.linear(x, w), validate_args=False).log_prob(y)


def _chosen_by_a_result(x, w, y):
    log_probs = F.linear(x, w).log_softmax(-1)
    first = pick(log_probs, y)
    return first, pick(log_probs, torch.where(first < -4, y // 2, y))


def _normalised_twice(x, w, y):
    log_probs = F.linear(x, w).log_softmax(-1)
    return pick(log_probs, y) + log_probs.logsumexp(-1), ((log_probs - 1).exp() * log_probs).sum(-1)


def _scaled_while_flat(x, w, y):
    return pick((F.linear(x, w).flatten() / 2).view(*y.shape, -1).log_softmax(-1), y)


# With the number of fused heads.
RELATIVES = {
    _returned: 1, _with_the_best_word: 1, _two_temperatures: 2, _input_overwritten: 1, _labels_overwritten: 1,
    _logits_overwritten: 1, _detached_total: 1, _detached_probabilities: 0, _detached_logits: 1, _chained: 2,
    _over_tokens: 0, _over_everything: 0, _another_tokens_total: 1, _gathered_along_tokens: 0, _the_largest: 0,
    _own_maximum: 0, _best_words: 1, _mask_for_each_token: 1, _low_rank_update: 1, _learned_class_weights: 0,
    _fixed_words: 1, _negative_indices: 1, _masked_tokens: 1, _distribution: 1, _chosen_by_a_result: 1,
    _normalised_twice: 1, _scaled_while_flat: 1,
}  # fmt: skip


@pytest.mark.parametrize("function", RELATIVES, ids=lambda function: function.__name__)
@pytest.mark.quick(4)
def test_relatives_and_lookalikes_equal_eager(function, calls):
    with in_slabs():
        assert_gradients(function, *head_inputs(trains=True), patterns=[NAME] * RELATIVES[function])


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.slow
def test_a_frozen_input_an_unused_result_and_a_checkpoint(frozen, calls):
    inputs = head_inputs(trains=True)
    inputs[frozen].requires_grad_(False)
    with in_slabs():
        assert_trains(
            lambda *inputs: checkpoint(everything, *inputs, use_reentrant=False)[0],
            *inputs,
            plain=heads.log_probs,
        )


def test_a_custom_backward_on_the_logits_is_kept(calls):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def function(x, w, y):
        return pick(Reversed.apply(F.linear(x, w)).log_softmax(-1), y)

    assert_gradients(function, *head_inputs(trains=True), patterns=[])


@pytest.mark.slow
def test_odd_parameter_names(calls):
    def function(given):
        x, w, y, bias = given.values()
        return pick((F.linear(x, w) + bias).log_softmax(-1), y)

    given = dict(
        zip(['a "quoted" name', "two\nlines", "lambda", "tl"], [*head_inputs(), torch.randn(37)], strict=True)
    )
    assert_fuses(function, given, patterns=[NAME], **TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, heads.INVARIANT, {"fusion.verify": True}], ids=str)
@pytest.mark.parametrize("route", [in_slabs, contextlib.nullcontext])
def test_inside_inductors_module(route, options):
    with route(), through_inductor() as modules:
        assert_trains(heads.every_argument, *head_inputs(trains=True), options=options, dynamic=True)
    assert "logit_statistics" in modules[0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, heads.INVARIANT], ids=str)
def test_inductor_holds_one_slab_at_a_time(options, monkeypatch):
    monkeypatch.setattr(tiles, "FEW_TOKENS", 0)
    monkeypatch.setattr("fusion_backend.lowerings.linear_log_softmax.op.WHOLE_SOFTMAX", 32)
    monkeypatch.setattr("fusion_backend.lowerings.linear_log_softmax.op.SOFTMAX_CHUNK", 32)
    with in_slabs(32), through_inductor() as modules:
        assert_trains(heads.loss, *head_inputs((23,), words=6 * 32, trains=True), options=options)
    forward, backward = (len(re.findall(r"empty_strided_cpu\(\(23, 32\)", module)) for module in modules)
    assert (forward, backward) == (1 if options else 0, 1)
    assert not any("(23, 192)" in module for module in modules)


def test_a_weight_that_is_expanded_and_then_cast(calls):
    def function(x, w, y):
        return pick(torch.bmm(x, w.half().T.expand(2, -1, -1).float()).log_softmax(-1), y)

    assert_fuses(function, *head_inputs(), patterns=[NAME], atol=1e-5)
