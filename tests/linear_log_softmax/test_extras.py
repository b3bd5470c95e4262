"""The most likely word, an entropy that is safe at -inf, and a LoRA adapter."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain
from fusion_backend.lowerings.linear_log_softmax import op, tiles
from fusion_backend.testing import assert_accurate, assert_fuses, in_float64
from tests.support.heads import (
    INVARIANT,
    NAME,
    adapted,
    assert_trains,
    head_inputs,
    in_blocks,
    in_slabs,
    pick,
)
from tests.support.running import INTERPRET, compiled, gradients

pytestmark = pytest.mark.usefixtures("calls")
LOWEST = torch.finfo(torch.float32).min


def stores_logits(report):
    return "linear_logit_summaries" not in {kernel.name for kernel in report.kernels}


# Each takes the product and the logits, which are the product at a temperature.
BEST = {
    "product": lambda product, logits: product.argmax(-1),
    "logits": lambda product, logits: torch.argmax(logits.detach().float(), dim=1, keepdim=True),
    "max": lambda product, logits: logits.max(-1).indices,
    "some tokens": lambda product, logits: logits[1:].T.argmax(0),
    "log_softmax": lambda product, logits: logits.log_softmax(-1, dtype=torch.float32).argmax(-1),
    "softmax": lambda product, logits: logits.float().softmax(-1).argmax(-1),
}


def hard_to_rank(dtype=torch.bfloat16, words=600):
    """The sums are exact in float32, and many tie once they are rounded. The last rows are not finite."""
    x, w = torch.randint(1, 3, (9, 16)).to(dtype), torch.randint(60, 63, (words, 16)).to(dtype)
    w[:, :3] = 1
    w[[300, 310, 590], 0] = 0
    w[:, 1], w[[280, 520], 1] = -1, 1
    w[:, 2] = -1
    x[-4, 0], x[-3, 1], x[-2, 2], x[-1, 3] = torch.inf, torch.inf, torch.inf, torch.nan
    return x, w, torch.randint(words, (9,))


def with_best(best):
    def function(x, w, y):
        product = F.linear(x, w)
        logits = product / 0.7
        return best(product, logits), pick(logits.float().log_softmax(-1), y)

    return function


@pytest.mark.parametrize("name", BEST)
@pytest.mark.quick(1)
def test_the_most_likely_word_has_eagers_ties_and_nans(name):
    function, inputs = with_best(BEST[name]), hard_to_rank()
    report = explain(function, options=INTERPRET)(*inputs)
    assert not stores_logits(report), report
    assert "argmax" not in str(report.misses)
    assert torch.equal(report.output[0], function(*inputs)[0])


@pytest.mark.slow
def test_under_invariance_the_most_likely_word_is_found_slab_by_slab(monkeypatch, calls):
    monkeypatch.setattr(tiles, "FEW_TOKENS", 0)
    for limit in ("WHOLE_SOFTMAX", "SOFTMAX_CHUNK"):
        monkeypatch.setattr(op, limit, 128)
    function, inputs = with_best(BEST["logits"]), hard_to_rank()
    with in_slabs(256):
        best, _ = torch.compile(function, backend="fusion", options=INTERPRET | INVARIANT)(*inputs)
    assert torch.equal(best, function(*inputs)[0])
    assert "argmax" not in calls


OTHER_RANKINGS = {
    "over tokens": lambda product, logits: logits.argmax(0),
    "over all": lambda product, logits: logits.argmax(),
    "the least": lambda product, logits: logits.argmin(-1),
    "negated": lambda product, logits: (-logits).argmax(-1),
    "some words": lambda product, logits: logits[:, 5:].argmax(-1),
    "reversed": lambda product, logits: logits.flip(-1).argmax(-1),
    "rounded further": lambda product, logits: logits.bfloat16().argmax(-1),
    "as a label": lambda product, logits: pick(logits, logits.argmax(-1)),
}


@pytest.mark.parametrize("name", OTHER_RANKINGS)
@pytest.mark.quick(1)
def test_another_ranking_reads_stored_logits(name):
    inputs = head_inputs((37,))
    assert stores_logits(assert_fuses(with_best(OTHER_RANKINGS[name]), *inputs, patterns=[NAME], atol=1e-5))


# Each takes the probabilities, their logarithms, the logits and the mask of banned words.
SAFE = {
    "nan_to_num": lambda p, lp, z, banned: -(p * lp).nan_to_num().sum(-1),
    "nan_to_num first": lambda p, lp, z, banned: -(lp.exp() * torch.nan_to_num(lp, neginf=0.0)).sum(-1),
    "the same mask": lambda p, lp, z, banned: -(p * lp.masked_fill(banned, 0)).sum(-1),
    "the mask last": lambda p, lp, z, banned: -torch.where(~banned, p * lp, 0).sum(-1),
    "isinf": lambda p, lp, z, banned: -(p * lp.masked_fill(lp.isinf(), 0)).sum(-1),
    "isfinite": lambda p, lp, z, banned: z.logsumexp(-1) - (p * z.masked_fill(~z.isfinite(), 0)).sum(-1),
    "zero probability": lambda p, lp, z, banned: -(p * lp.masked_fill(p == 0, 0)).sum(-1),
    "where": lambda p, lp, z, banned: torch.where(p > 0, -p * lp, 0).sum(-1),
    "clamp": lambda p, lp, z, banned: -(p * lp.clamp(min=-100)).sum(-1),
    "clamped logits": lambda p, lp, z, banned: z.logsumexp(-1) - (p * z.clamp(min=LOWEST)).sum(-1),
    "Categorical": lambda p, lp, z, banned: torch.distributions.Categorical(
        logits=z, validate_args=False
    ).entropy(),
}
UNSAFE = {
    "a clamp that bites": lambda p, lp, z, banned: -(p * lp.clamp(min=-4)).sum(-1),
    "logits clamped early": lambda p, lp, z, banned: (p * z.clamp(min=-100)).sum(-1),
    "a threshold": lambda p, lp, z, banned: torch.where(p > 0.01, p * lp, 0).sum(-1),
    "a hidden threshold": lambda p, lp, z, banned: torch.where((lp - 99).exp() > 0, p * lp, 0).sum(-1),
    "another fill": lambda p, lp, z, banned: (p * lp).nan_to_num(nan=1.0).sum(-1),
    "another mask": lambda p, lp, z, banned: (p * lp.masked_fill(banned.roll(1), 0)).sum(-1),
    "no probability": lambda p, lp, z, banned: lp.nan_to_num(neginf=0.0).sum(-1),
}


def entropy_of(form):
    def function(x, w, banned):
        logits = F.linear(x, w).masked_fill(banned, -torch.inf) / 0.7
        return form(logits.softmax(-1), logits.log_softmax(-1), logits, banned)

    return function


@pytest.mark.parametrize("name", SAFE)
@pytest.mark.parametrize("route", [in_slabs, contextlib.nullcontext])
@pytest.mark.quick(1)
def test_a_safe_entropy_equals_eagers_and_so_does_its_gradient(name, route, calls):
    x, w, _ = head_inputs((4,), words=300, trains=True)
    function, words = entropy_of(SAFE[name]), torch.arange(300)
    spoilt = x.detach().clone()
    spoilt[1, 0], spoilt[2] = torch.nan, spoilt[2] * 1e3
    with route(256) if route is in_slabs else route():
        fused = compiled(
            lambda *inputs: function(*inputs) / 2
        )  # Eager's gradient of `LOWEST` must not overflow.
        for hidden, banned in [(x, words < 0), (x, words < 270), (x, words >= 0), (spoilt, words % 2 == 0)]:
            inputs = hidden.requires_grad_(), w, banned
            expected = gradients(lambda *inputs: function(*inputs) / 2, *inputs)
            atol = 1e-2 if hidden is spoilt else 1e-5
            torch.testing.assert_close(
                gradients(fused, *inputs), expected, equal_nan=True, rtol=1e-4, atol=atol
            )
    assert NAME in calls


@pytest.mark.parametrize("name", UNSAFE)
@pytest.mark.quick(1)
def test_a_guard_that_changes_the_sum_is_a_miss(name):
    x, w, _ = head_inputs()
    inputs = x, w, torch.arange(37) % 3 == 0
    report = explain(entropy_of(UNSAFE[name]), options=INTERPRET)(*inputs)
    assert (report.matches, [miss.pattern for miss in report.misses]) == ([], [NAME])


def adapter_inputs(dtype, adapter_dtype, trains):
    x, w, y = head_inputs((4, 8), 32, 40, dtype, trains)
    down, up = (
        (torch.randn(shape) / 3).to(adapter_dtype).requires_grad_(trains) for shape in [(4, 32), (40, 4)]
    )
    return x, w.requires_grad_(False), down, up, y


def adapted_loss(x, w, down, up, y):
    losses = F.cross_entropy(adapted(x, w, down, up).float().flatten(0, 1), y.flatten(), reduction="none")
    return losses.mean(), losses.detach()


DTYPES = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)]


@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
@pytest.mark.parametrize("route", [in_slabs, in_blocks, contextlib.nullcontext])
@pytest.mark.quick(1)
def test_an_adapter_joins_the_product(dtypes, route, calls):
    inputs = adapter_inputs(*dtypes, trains=True)
    with route(16):
        actual = gradients(compiled(adapted_loss), *inputs)
    eager, oracle = (
        gradients(adapted_loss, *inputs),
        in_float64(lambda *own: gradients(adapted_loss, *own), *inputs),
    )
    assert_accurate(actual[1:], eager[1:], oracle[1:], atol=1e-5)  # One number's error says little.
    torch.testing.assert_close(actual[0], actual[1].mean())
    assert calls.count("linear") == (2 if route is contextlib.nullcontext else 1)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.quick(1)
def test_an_adapter_of_a_weight_that_trains_too(first):
    def function(x, w, down, up, y):
        update = 0.5 * (x @ down.T @ up.T) if first else None
        logits = F.linear(x, w, w[:, 0]) + (update if first else x @ down.T @ up.T / 4)
        return pick(torch.tanh(logits).log_softmax(-1), y)

    x, w, *rest = adapter_inputs(torch.float32, torch.float32, trains=True)
    with in_slabs():
        report = assert_trains(function, x, w.requires_grad_(), *rest)
    assert not stores_logits(report)
    assert not report.misses


# Each takes the plain logits and the adapter's update, and gives the logits and what is ranked.
UPDATES = {
    "ranked after": lambda plain, update: ((logits := plain + update), logits),
    "ranked before": lambda plain, update: (plain + update, plain),
    "used twice": lambda plain, update: ((logits := (plain + update) * plain), logits),
    "added twice": lambda plain, update: ((logits := plain + update + update), logits),
    "not linear": lambda plain, update: ((logits := plain + update.tanh()), logits),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.quick(1)
def test_an_adapter_joins_only_if_nothing_else_sees_the_plain_logits_or_the_update(name):
    def function(x, w, down, up, y):
        logits, ranked = UPDATES[name](F.linear(x, w), x @ down.T @ up.T)
        return pick(logits.log_softmax(-1), y), ranked.argmax(-1)

    inputs = adapter_inputs(torch.float32, torch.float32, trains=False)
    report = assert_fuses(
        function, *inputs, patterns=[NAME], atol=1e-4, options={"fusion.disable": ["projection"]}
    )
    assert stores_logits(report) == (name != "ranked after")


@pytest.mark.slow
def test_an_adapters_roundings_make_eagers_ties():
    def function(x, w, y):
        logits = F.linear(x, w) + F.linear(x[:, 4:8], w[:, 8:12]) * 0.3
        return logits.argmax(-1), pick(logits.float().log_softmax(-1), y)

    inputs = hard_to_rank()
    assert torch.equal(compiled(function)(*inputs)[0], function(*inputs)[0])


def test_under_invariance_an_adapter_is_added_as_it_is_without_the_head():
    def function(x, w, down, up, y):
        return pick(adapted(x, w, down, up).float().log_softmax(-1), y)

    inputs = adapter_inputs(torch.bfloat16, torch.float32, trains=False)
    fused, whole = (
        torch.compile(
            function, backend="fusion", options=INTERPRET | INVARIANT | {"fusion.disable": disabled}
        )
        for disabled in ([], [NAME])
    )
    assert torch.equal(fused(*inputs), whole(*inputs))
