"""A scalar loss whose gradients are taken in the forward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusion_backend.testing import assert_accurate, in_float64, record_launches, through_inductor
from tests.support import heads
from tests.support.heads import (
    INVARIANT,
    NAME,
    SPELLINGS,
    assert_trains,
    head_inputs,
    in_blocks,
    log_probs,
    pick,
)
from tests.support.running import INTERPRET, assert_gradients, compiled, gradients


@pytest.fixture(autouse=True)
def blocks():
    with in_blocks():
        yield


def is_early(report):
    return "logit_gradients" in {kernel.name for kernel in report.kernels}


def masked_mean(x, w, y):
    chosen = log_probs(x, w, y)
    counts = y % 3 != 0
    return -(chosen * counts).sum() / counts.sum(), chosen.detach()


def clipped_policy(x, w, y):
    ratio = (log_probs(x, w, y)[:, 1:] + 4).exp()
    advantages = y[:, :1] - 18.5
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean(-1).mean()


def on_policy(x, w, y):
    chosen, entropy = heads.completion(x, w, y)
    return ((chosen - chosen.detach()).exp() * entropy).sum()


def counted_elsewhere(x, w, y):
    from transformers.loss.loss_utils import ForCausalLMLoss

    labels = y.masked_fill(y % 3 == 0, -100)
    return ForCausalLMLoss(F.linear(x, w), labels, len(w), num_items_in_batch=y.sum())


def with_a_learned_factor(x, w, y):
    return (log_probs(x, w, y) * x[..., 0]).sum()


EARLY = {
    name: SPELLINGS[name]
    for name in ("loss", "shifted_logits", "every_argument", "summed", "z_loss", "with_accuracy")
} | {
    function.__name__: function
    for function in (masked_mean, clipped_policy, on_policy, counted_elsewhere, with_a_learned_factor)
} | {
    f"mean_of_{name}": lambda x, w, y, name=name: SPELLINGS[name](x, w, y).mean()
    for name in ("soft_cap", "entropy", "safe_entropy", "several_labels", "banned_words", "in_place")
}  # fmt: skip


def _two_scalars(x, w, y):
    chosen = log_probs(x, w, y)
    return chosen.sum(), chosen.square().sum()


def _tokens_too(x, w, y):
    chosen = log_probs(x, w, y)
    return chosen.sum(), chosen


def _of_neighbours(x, w, y):
    chosen = log_probs(x, w, y)
    return (chosen[:, 1:] * chosen[:, :-1]).sum()


def _centred(x, w, y):
    chosen = log_probs(x, w, y)
    return (chosen * (chosen.detach() - chosen.detach().mean())).sum()


# Those whose gradients are not known while the first block is at hand, or that are more than the product's.
LATE = {
    "two scalars": _two_scalars,
    "the tokens too": _tokens_too,
    "neighbours": _of_neighbours,
    "centred": _centred,
    "whole sequences": lambda x, w, y: F.logsigmoid(log_probs(x, w, y).sum(-1) / 20).mean(),
    "the worst token": lambda x, w, y: log_probs(x, w, y).amin(),
    "tokens twice": lambda x, w, y: log_probs(x, w, y).flatten().repeat(2)[:13].sum(),
    "overlapping windows": lambda x, w, y: log_probs(x, w, y).unfold(1, 3, 1).sum(),
    "gathered tokens": lambda x, w, y: log_probs(x, w, y).gather(1, y % 5).sum(),
    "learned scales": lambda x, w, y: heads.learned_scales(x, w, y).sum(),
}


@pytest.mark.parametrize("name", EARLY)
@pytest.mark.quick(2)
def test_a_loss_takes_its_gradients_early(name, calls):
    assert is_early(assert_trains(EARLY[name], *head_inputs(trains=True)))


@pytest.mark.parametrize("name", LATE)
@pytest.mark.quick(1)
def test_any_other_waits_for_the_backward_pass(name, calls):
    assert not is_early(assert_trains(LATE[name], *head_inputs(trains=True)))


@pytest.mark.parametrize("is_one_sum", [False, True])
@pytest.mark.slow
def test_two_heads_under_one_scalar_both_fuse(is_one_sum, calls):
    def function(x, w, y):
        a, b = F.linear(x, w), F.linear(x.sin(), w)
        a, b = pick(a.log_softmax(-1), y), pick(b.log_softmax(-1), y)
        return (a + b).mean() if is_one_sum else a.mean() + b.mean()

    report = assert_gradients(function, *head_inputs(trains=True), patterns=[NAME, NAME])
    assert is_early(report)  # In one sum, only the later head knows all that it needs.


@pytest.mark.parametrize("on_the_loss", [False, True])
@pytest.mark.quick(1)
def test_a_hook_on_a_result_is_kept(on_the_loss, calls):
    def function(x, w, y):
        result = (heads.loss if on_the_loss else log_probs)(x, w, y)
        result.register_hook(lambda grad: grad * 3)
        return result.sum()

    # A tensor with a hook is never replaced. PyTorch 2.11 puts the hook on an alias of the result.
    hooks_the_result = torch.__version__ >= "2.14"
    assert_gradients(function, *head_inputs(trains=True), patterns=[] if hooks_the_result else [NAME])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scaled_loss_keeps_its_small_gradients(dtype, calls):
    def step(function):
        return lambda x, w, y: torch.autograd.grad(function(x, w, y) * 2.0**20, [x, w])

    def tiny(x, w, y):
        return (log_probs(x, w, y) * 2.0**-22).sum()

    inputs = head_inputs((9,), words=40, dtype=dtype, trains=True)
    with record_launches() as launched:
        actual = step(compiled(tiny))(*inputs)
    assert_accurate(actual, step(tiny)(*inputs), in_float64(step(tiny), *inputs))
    assert ("logit_gradients" in {launch.kernel.name for launch in launched}) == (dtype != torch.float16)


def test_gradients_accumulate_and_the_backward_pass_launches_nothing_and_repeats(calls):
    def accumulated(function):
        x, w, y = head_inputs(trains=True)
        for labels in (y, y // 2):
            loss = function(x, w, labels)
            with record_launches() as launched:
                (loss / 3).backward(retain_graph=True)
                loss.backward()
            assert not launched
        with torch.no_grad(), record_launches() as launched:
            loss = function(x, w, y)
        assert "logit_gradients" not in {launch.kernel.name for launch in launched}
        return loss, x.grad, w.grad

    actual = accumulated(compiled(heads.loss))
    torch.manual_seed(0)
    torch.testing.assert_close(actual, accumulated(heads.loss))
    assert "linear_loss" in calls


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.quick(1)
def test_a_frozen_input_under_a_checkpoint(frozen, inside, calls):
    def checkpointed(function):
        return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False)

    inputs = head_inputs(trains=True)
    inputs[frozen].requires_grad_(False)
    function = compiled(checkpointed(heads.loss)) if inside else checkpointed(compiled(heads.loss))
    torch.testing.assert_close(gradients(function, *inputs), gradients(heads.loss, *inputs))
    assert (NAME if inside else "linear_loss") in calls


@pytest.mark.parametrize("name", ["counted_elsewhere", "masked_mean", "loss"])
@pytest.mark.slow
def test_no_token_counts(name, calls):
    """An ignored label gives the gradient 0, where a mask gives 0 times infinity."""
    x, w, y = head_inputs(trains=True)
    y.fill_(-100 if name == "loss" else 0)
    actual, expected = gradients(compiled(EARLY[name]), x, w, y), gradients(EARLY[name], x, w, y)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert "linear_loss" in calls


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.slow
def test_a_nan_reaches_its_own_token_unless_that_is_sliced_off(position, calls):
    x, w, y = head_inputs(trains=True)
    x.detach()[0, position] = torch.nan
    function = heads.shifted_logits
    actual, expected = gradients(compiled(function), x, w, y), gradients(function, x, w, y)
    torch.testing.assert_close(actual[:2], expected[:2], equal_nan=True)  # The weight's is NaN.


@pytest.mark.parametrize("name", ["shifted_logits", "counted_elsewhere", "clipped_policy"])
@pytest.mark.slow
def test_one_dynamic_graph_serves_every_number_of_blocks(name, calls):
    fused = compiled(EARLY[name], dynamic=True)
    for at, tokens in enumerate([(2, 7), (3, 3), (4, 6)]):
        inputs = head_inputs(tokens, trains=True)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            torch.testing.assert_close(gradients(fused, *inputs), gradients(EARLY[name], *inputs))
    assert "linear_loss" in calls


@pytest.mark.slow
def test_a_label_out_of_range_is_an_error(calls):
    x, w, y = head_inputs(trains=True)
    y[1, 4] = len(w)  # The padding has such a word.
    with pytest.raises(Exception, match="out of"):
        compiled(heads.loss)(x, w, y)


def test_under_invariance_a_token_has_the_bits_of_inference(calls):
    def function(x, w, y):
        chosen = pick(F.linear(x, w, w[:, 0]).float().log_softmax(-1), y)
        return chosen.sum(), chosen.detach()

    x, w, y = head_inputs(dtype=torch.bfloat16, trains=True)
    report = assert_trains(function, x, w, y, options=INVARIANT)
    alone = torch.compile(function, backend="fusion", options=INTERPRET | INVARIANT)
    with torch.no_grad():
        assert torch.equal(report.output[1][1:], alone(x[1:], w, y[1:])[1])
    assert is_early(report)
    assert not report.misses


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, INVARIANT, {"fusion.verify": True}], ids=str)
def test_inside_inductors_module(options):
    with through_inductor() as modules:
        assert_trains(heads.every_argument, *head_inputs(trains=True), options=options, dynamic=True)
    assert "linear_loss" in modules[0]
