"""What only a GPU shows: real sizes, memory, races, streams and large offsets."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain, ops
from fusion_backend.lowerings.linear_log_softmax import tiles
from fusion_backend.testing import assert_accurate, assert_batch_invariant, in_float64
from tests.support import heads
from tests.support.heads import INVARIANT, NAME, SPELLINGS, assert_trains, head_inputs, in_slabs, pick
from tests.support.running import gradients

pytestmark = pytest.mark.gpu
WORDS = 151936


def inputs(tokens, depth=2048, words=WORDS, trains=False):
    return head_inputs(tokens, depth, words, torch.bfloat16, trains, "cuda")


def fused(function, *args, options=None):
    """`function` compiled, once it is known to fuse."""
    report = explain(function, options=options or {})(*args)
    assert [match.pattern for match in report.matches] == [NAME], report
    torch.compiler.reset()
    return torch.compile(function, backend="fusion", options=options)


def extra_bytes(call):
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("name", ["loss", "completion", "soft_cap", "every_argument", "entropy"])
@pytest.mark.parametrize("route", ["slabs", "invariant"])
def test_training_is_right_and_repeats_its_bits(name, route, monkeypatch):
    for limit in ("FEWEST_BYTES", "MOST_KEPT_BYTES"):
        monkeypatch.setattr(f"fusion_backend.patterns.linear_log_softmax.cost.{limit}", 0)
    function, given = SPELLINGS[name], inputs((3, 701), 512, 50257, trains=True)
    options = INVARIANT if route == "invariant" else {}
    with in_slabs(tiles.SLAB) if route == "slabs" else contextlib.nullcontext():
        assert_trains(function, *given, options=options)
        compiled = fused(function, *given, options=options)
        first = gradients(compiled, *given)
        assert all(all(map(torch.equal, gradients(compiled, *given), first)) for _ in range(20))


@pytest.mark.parametrize("name", ["loss", "every_argument", "with_accuracy"])
@pytest.mark.parametrize(("words", "options"), [(50257, {}), (32000, {}), (50257, INVARIANT)], ids=str)
def test_a_loss_in_blocks_is_right_and_repeats_its_bits(name, words, options, monkeypatch):
    for limit in ("FEWEST_BYTES", "MOST_KEPT_BYTES"):
        monkeypatch.setattr(f"fusion_backend.patterns.linear_log_softmax.cost.{limit}", 0)
    function, given = SPELLINGS[name], inputs((3, 701), 512, words, trains=True)
    with heads.in_blocks(1024):
        report = assert_trains(function, *given, options=options)
        assert "logit_gradients" in {kernel.name for kernel in report.kernels}
        compiled = fused(function, *given, options=options)
        first = gradients(compiled, *given)
        assert all(all(map(torch.equal, gradients(compiled, *given), first)) for _ in range(20))


def test_the_most_likely_word_is_eagers_among_ties_and_nans():
    def function(x, w, y):
        logits = F.linear(x, w)
        return logits.argmax(-1), pick(logits.float().log_softmax(-1), y)

    x, w, y = inputs((4096,))
    x, w = (x * 2).round(), (w * 50).round()  # The sums are exact in any order.
    w[70001:, 0], x[5, 0], x[6, 1], x[7, 2] = 0, torch.inf, torch.nan, -torch.inf
    assert torch.equal(fused(function, x, w, y)(x, w, y)[0], function(x, w, y)[0])


def test_inference_past_two_to_the_31_logits_takes_a_tenth_of_their_memory():
    x, w, y = given = inputs((32768 + 5,))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        compiled = fused(heads.log_probs, *given)
        assert extra_bytes(lambda: compiled(*given)) < len(x) * WORDS * 2 / 10
        first, last = compiled(*given), (x[-64:], w, y[-64:])
        assert all(torch.equal(compiled(*given), first) for _ in range(20))
        assert_accurate(first[-64:], heads.log_probs(*last), in_float64(heads.log_probs, *last))


@pytest.mark.parametrize("options", [{}, INVARIANT], ids=str)
def test_returned_logits_have_no_copy_in_float32(options):
    def function(x, w, y):
        logits = F.linear(x, w)
        return F.cross_entropy(logits.float(), y), logits

    x, w, y = inputs((4096,), trains=True)
    compiled = torch.compile(function, backend="fusion", options=options)
    # A logit takes 2 bytes, and 2 more if the backward pass keeps its own, since the caller may overwrite it.
    # A float32 copy would make that 6.
    assert extra_bytes(lambda: compiled(x, w, y)) < len(x) * WORDS * 5


def test_a_loss_over_65536_tokens_takes_a_fifth_of_its_logits_memory():
    x, w, y = inputs((65536,), trains=True)
    compiled = fused(heads.loss, x, w, y)
    assert extra_bytes(lambda: torch.autograd.grad(compiled(x, w, y), [x, w])) < len(x) * WORDS * 2 / 5


@pytest.mark.parametrize("words", [32000, 50257, WORDS])
@pytest.mark.parametrize("trains", [False, True])
def test_under_invariance_the_bits_are_those_of_the_full_log_softmax(words, trains):
    x, w, y = given = inputs((600,), words=words, trains=trains)
    logits = torch.compile(lambda x, w: F.linear(x, w), backend="fusion", options=INVARIANT)(x, w)
    compiled = fused(heads.log_probs, *given, options=INVARIANT)
    assert torch.equal(compiled(*given), pick(ops.log_softmax(logits.float()), y))
    assert_batch_invariant(compiled, *given, sizes=(2, 255, 256, 2049), batched=[0, 2])


def test_a_cuda_graph_sees_new_data():
    x, w, y = inputs((600,), 256, 32000)
    compiled = fused(heads.log_probs, x, w, y, options=INVARIANT | {"triton.cudagraphs": True})
    for _ in range(4):
        x, y = torch.randn_like(x), y.roll(1)
        assert_accurate(compiled(x, w, y), heads.log_probs(x, w, y), in_float64(heads.log_probs, x, w, y))
