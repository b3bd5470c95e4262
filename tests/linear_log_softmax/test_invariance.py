"""Under `fusion.batch_invariant`, a log-probability has one set of bits by every route and in every batch."""

import functools

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain
from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.testing import assert_batch_invariant
from tests.support import heads
from tests.support.heads import INVARIANT, NAME, SPELLINGS, assert_trains, head_inputs, in_slabs, pick
from tests.support.running import INTERPRET, left_to_inductor

OPTIONS = INTERPRET | INVARIANT
pytestmark = pytest.mark.filterwarnings("error:.*not batch invariant")


def fused(function, *inputs, **kwargs):
    report = explain(function, options=OPTIONS, **kwargs)(*inputs)
    assert [match.pattern for match in report.matches] == [NAME], report
    return report.output


def unfused(function, *inputs):
    report = explain(function, options=OPTIONS | {"fusion.disable": [NAME]})(*inputs)
    assert "log_softmax" in {kernel.name for kernel in report.kernels}
    return report.output


@pytest.mark.parametrize(
    ("words", "dtype"),
    [(1001, torch.bfloat16), (5001, torch.float32), (32768, torch.float16), (40965, torch.bfloat16)],
)
@pytest.mark.quick(1)
def test_each_route_has_the_bits_of_the_full_log_softmax(words, dtype, calls, monkeypatch):
    x, w, y = head_inputs((4,), 8, words, dtype)
    expected = unfused(heads.log_probs, x, w, y)
    assert torch.equal(fused(heads.less_logsumexp, x, w, y), expected)
    monkeypatch.setattr(tiles, "FEW_TOKENS", 0)
    assert torch.equal(fused(heads.log_probs, x, w, y), expected)

    def negated_loss(x, w, y):
        return -F.cross_entropy(F.linear(x, w).float(), y, reduction="none")

    assert torch.equal(fused(negated_loss, x, w.requires_grad_(), y), expected)


HOLES = {
    "16-bit softmax": lambda logits, bias: logits.log_softmax(-1),
    "temperature": lambda logits, bias: (logits / 0.7).float().log_softmax(-1),
    "float32 temperature": lambda logits, bias: (logits.float() / 0.7).log_softmax(-1),
    "scale and bias": lambda logits, bias: (logits * 1.3 + bias).log_softmax(-1, dtype=torch.float32),
    "tensor temperature": lambda logits, bias: (logits / (bias[0].float().abs() + 1)).float().log_softmax(-1),
    "float32 tensor": lambda logits, bias: (logits.float() / (bias[0].float().abs() + 1)).log_softmax(-1),
    "constants": lambda logits, bias: logits.clamp(-1.7, 2.3).float().log_softmax(-1),
    "sigmoid": lambda logits, bias: (logits.float().sigmoid() * 5).log_softmax(-1),
    "soft cap": lambda logits, bias: (torch.tanh(logits / 3.0) * 3.0).float().log_softmax(-1),
}


@pytest.mark.parametrize("name", HOLES)
@pytest.mark.slow
def test_the_code_before_the_softmax_rounds_as_inductor_rounds_it(name, device):
    def function(x, w, y, bias):
        return pick(HOLES[name](F.linear(x, w, bias), bias), y)

    x, w, y = head_inputs((40,), words=1100, dtype=torch.bfloat16, device=device)
    inputs = x, w, y, torch.randn_like(w[:, 0])
    # For the CPU, older versions of Inductor skip a rounding that they are asked to emulate.
    is_sloppy = device == "cpu" and torch.__version__ < "2.14"
    with left_to_inductor(run_eagerly=is_sloppy):
        assert torch.equal(fused(function, *inputs), unfused(function, *inputs))


@pytest.mark.parametrize(
    "name", ["log_probs", "completion", "entropy", "learned_scales", "looped", "classes_second"]
)
@pytest.mark.slow
def test_a_sample_has_the_same_bits_in_any_batch(name, calls):
    x, w, y = head_inputs(dtype=torch.bfloat16)
    assert_batch_invariant(functools.partial(fused, SPELLINGS[name]), x, w, y, sizes=[3], batched=[0, 2])


@pytest.mark.slow
def test_one_token_has_the_bits_that_it_has_among_many(calls):
    def function(x, w, y, temperature):
        logits = F.linear(x, w).float() / temperature[:, None]
        return pick(logits.log_softmax(-1), y), -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

    inputs = *head_inputs((2,), dtype=torch.bfloat16), torch.rand(2) + 0.5
    assert_batch_invariant(
        functools.partial(fused, function, dynamic=True), *inputs, sizes=[9], batched=[0, 2, 3]
    )


@pytest.mark.parametrize("name", ["every_argument", "completion", "soft_cap", "learned_scales", "z_loss"])
@pytest.mark.slow
def test_gradients(name, calls):
    inputs = head_inputs(trains=True)
    with in_slabs():
        assert_trains(SPELLINGS[name], *inputs, options=INVARIANT)
    assert_trains(SPELLINGS[name], *inputs, options=INVARIANT)


def test_one_tokens_soft_labels_are_not_taken_for_weights_that_all_tokens_share(calls):
    def function(x, w, target):
        return (F.linear(x, w).log_softmax(-1) * target).sum(-1)

    x, w, _ = head_inputs((1,))
    assert not explain(function, options=OPTIONS)(x, w, torch.rand(1, len(w))).matches
