"""The kinds of fault in `tests/faults.md`."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusion_backend
from fusion_backend.codegen.op import lookup, observing_plans
from fusion_backend.testing import (
    assert_accurate,
    assert_batch_invariant,
    assert_fuses,
    in_float64,
    interpret,
)
from tests.support.convolutions import SPELLINGS, conv, inputs, next_chunk, padded, prefill, step
from tests.support.running import INTERPRET, assert_gradients, compiled, gradients

NAME = ["short_convolution"]
INVARIANT = INTERPRET | {"fusion.batch_invariant": True}
pytestmark = pytest.mark.usefixtures("left")


@pytest.mark.parametrize(
    ("batch", "tokens", "channels", "taps"),
    [
        (1, 1, 8, 4),
        (1, 2, 9, 2),
        (2, 66, 9, 4),
        (1, 64, 8, 3),
        (1, 70, 8, 16),
        (1, 9, 600, 4),
        (8, 8, 8, 8),
    ],
)
@pytest.mark.quick(3)
def test_odd_and_square_sizes(batch, tokens, channels, taps, device):
    given = inputs(batch, tokens, channels, taps, device=device, trains=True)
    assert_gradients(prefill, *given, patterns=NAME)


def test_few_channels_become_shifted_products_of_any_length(calls):
    fast = compiled(prefill, dynamic=True)
    for at, tokens in enumerate((9, 20)):
        given = inputs(tokens=tokens, channels=3)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            torch.testing.assert_close(fast(*given), prefill(*given))
    assert {"conv1d", "short_convolution"}.isdisjoint(calls)


def test_an_empty_batch(device):
    assert not assert_fuses(prefill, *inputs(batch=0, device=device), patterns=[]).misses


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.quick(1)
def test_16_bits_and_autocast(dtype, device):
    assert_gradients(prefill, *inputs(dtype=dtype, device=device, trains=True), patterns=NAME)
    given = inputs(device=device)
    with torch.autocast(device, dtype):
        report = fusion_backend.explain(SPELLINGS["F.pad, GELU"], options=INTERPRET)(*given)
        expected = SPELLINGS["F.pad, GELU"](*given)
    assert [match.pattern for match in report.matches] == NAME
    assert_accurate(report.output, expected, in_float64(SPELLINGS["F.pad, GELU"], *given))


LAYOUTS = {
    "time first": lambda x, w, b: (x.transpose(0, 1).contiguous().transpose(0, 1), w, b),
    "cut from NaN": lambda x, w, b: (F.pad(x, (1, 2, 3, 4), value=torch.nan)[:, 3:-4, 1:-2], w, b),
    "one channel for all": lambda x, w, b: (x[..., :1].expand_as(x), w[:1].expand_as(w), b[:1].expand_as(b)),
    "taps first": lambda x, w, b: (x, w.transpose(0, 2).contiguous().transpose(0, 2), b),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.quick(2)
def test_inputs_are_read_through_their_strides(layout, device):
    given = [t.detach().requires_grad_() for t in LAYOUTS[layout](*inputs(tokens=9, device=device))]
    assert_gradients(prefill, *given, patterns=NAME)


@pytest.mark.parametrize("name", ["padding, a slice, SiLU", "a slice that is returned", "F.pad, GELU"])
@pytest.mark.quick(1)
def test_one_dynamic_graph_serves_every_batch_and_length(name, device):
    function, fast = SPELLINGS[name], compiled(SPELLINGS[name], dynamic=True, fullgraph=True)
    with fusion_backend.listening.collecting() as report:
        for at, (batch, tokens) in enumerate([(2, 9), (3, 2), (2, 67)]):
            given = inputs(batch, tokens, 8, device=device, trains=True)
            with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
                actual = gradients(fast, *given)
            torch.testing.assert_close(actual, gradients(function, *given), atol=1e-4, rtol=1e-4)
    assert [match.pattern for match in report.matches] == NAME


@pytest.mark.slow
def test_a_dynamic_graph_with_a_state_follows_the_number_of_taps_and_channels(device):
    fast = compiled(next_chunk, dynamic=True, fullgraph=True)
    for at, (tokens, channels, taps) in enumerate([(9, 8, 4), (19, 8, 4), (9, 8, 3), (9, 16, 4)]):
        given, state = (
            inputs(2, tokens, channels, taps, device=device),
            torch.randn(2, channels, 5, device=device),
        )
        with torch.compiler.set_stance("fail_on_recompile" if at == 1 else "default"):
            actual = fast(*given, ours := state.clone())
        torch.testing.assert_close((actual, ours), (next_chunk(*given, state), state))


def test_what_is_not_finite_reaches_only_the_tokens_that_read_it(device):
    x, w, b = inputs(1, 70, 8, device=device, trains=True)
    with torch.no_grad():
        x[0, 15, 0], x[0, 64, 1], x[0, 0, 2] = torch.nan, torch.inf, -torch.inf
    assert_gradients(SPELLINGS["F.pad with ones"], x, w, b, patterns=NAME)


def test_an_activation_with_a_pole_sees_no_token_that_eager_does_not_compute(device):
    """The sums that are skipped, before the first token and after the last, are 0 here."""
    x, w, _ = (t.abs().detach() for t in inputs(1, 9, 8, device=device))
    x[:, :3] = 0
    assert_gradients(
        lambda x, w: conv(x.mT, w, None).log(), x.requires_grad_(), w.requires_grad_(), patterns=NAME
    )


def writes_its_input(x, w, b):
    joined = F.pad(x.mT, (3, 0))
    x.mul_(2)
    return F.silu(conv(joined, w, b))


def writes_the_padding(x, w, b):
    joined = F.pad(x.mT, (3, 0))
    joined[..., 1] = 5
    return F.silu(conv(joined, w, b))


def writes_its_result(x, w, b):
    y = padded(x, w, b)[..., :-3]
    y[:, 2] += 1
    return F.silu(y)


def returns_the_sum_too(x, w, b):
    y = padded(x, w, b)[..., :-3]
    return y, F.silu(y)


def feeds_another(x, w, b):
    return prefill(prefill(x, w, b), w, None)


def shifts_its_result(x, w, b):
    y = conv(F.pad(x.mT, (3, 0)), w, b)
    return y[..., 1:] * y[..., :-1]


@pytest.mark.parametrize(
    "function",
    [
        writes_its_input,
        writes_the_padding,
        writes_its_result,
        returns_the_sum_too,
        feeds_another,
        shifts_its_result,
    ],
)
def test_writes_and_other_uses_are_respected(function, device):
    patterns = NAME * (2 if function is feeds_another else 1)
    assert_fuses(function, *inputs(tokens=9, device=device), patterns=patterns, atol=1e-5)


def test_as_strided_sees_the_tokens_past_a_slice(calls):
    def peeks(x, w, b):
        return padded(x, w, b)[..., :-3].as_strided((40,), (1,)) * 2

    assert_fuses(peeks, *inputs(), patterns=[], atol=1e-5)


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 2)])
@pytest.mark.quick(2)
def test_frozen_inputs(trained, device):
    given = [t.requires_grad_(at in trained) for at, t in enumerate(inputs(tokens=9, device=device))]
    assert_gradients(prefill, *given, patterns=NAME)


def pads_without_gradients(x, w, b):
    with torch.no_grad():
        joined = F.pad(x.mT, (3, 0))
    return conv(joined, w, b)


def detaches_its_gate(x, w, b):
    y = padded(x.detach(), w, b)[..., :-3]
    return y * y.detach().sigmoid()


@pytest.mark.parametrize("function", [pads_without_gradients, detaches_its_gate])
def test_gradients_stop_where_eagers_do(function, calls):
    assert_gradients(function, *inputs(tokens=9, trains=True), patterns=NAME)


def test_a_checkpoint(device):
    def checkpointed(*args):
        return checkpoint(prefill, *args, use_reentrant=False)

    assert_gradients(
        checkpointed, *inputs(tokens=9, device=device, trains=True), patterns=NAME, plain=prefill
    )


def test_an_input_and_a_state_may_be_refilled_before_the_backward_pass(device):
    def joined(x, w, state):
        return F.silu(conv(torch.cat([state, x], 1).mT, w, None))

    (x, w, _), state = inputs(tokens=9, device=device), torch.randn(2, 3, 24, device=device)
    expected = torch.autograd.grad(joined(x, w.requires_grad_(), state).sum(), w)
    total = compiled(joined)(x, w, state).sum()
    x.normal_(), state.normal_()
    torch.testing.assert_close(torch.autograd.grad(total, w), expected, atol=1e-4, rtol=1e-4)


def test_the_references_equal_the_kernels(device):
    """They stand in for a kernel that fails to compile, and give the gradient's own gradient."""
    ops, state = [], torch.randn(2, 2, 24, device=device)
    x, w, b = inputs(tokens=70, device=device, trains=True)
    with fusion_backend.testing.record_launches(run=False), observing_plans(lambda op, _: ops.append(op.key)):
        compiled(lambda x, w, b: F.silu(conv(torch.cat([state, x], 1).mT, w, b, dilation=2)))(x, w, b)
    forward, backward = map(lookup, dict.fromkeys(ops))
    given = [x.detach(), w.detach()[:, 0], b.detach(), state]
    with interpret():
        [y] = forward(*given)
        x_grad, shares = backward(*given, y)
    torch.testing.assert_close(forward.reference(*given), [y])
    expected = backward.reference(*given, y)
    assert shares.shape == expected[1].shape
    torch.testing.assert_close(
        (x_grad, shares.sum((0, 1))), (expected[0], expected[1].sum((0, 1))), atol=1e-3, rtol=1e-4
    )


def test_verification_passes(device):
    given, options = inputs(tokens=1, device=device), {"fusion.verify": True}
    assert_fuses(
        step, *given, torch.randn(2, 24, 4, device=device), patterns=NAME, atol=1e-5, options=options
    )


@pytest.mark.filterwarnings("error:.*not batch invariant")
def test_a_token_has_the_same_bits_in_any_batch_chunk_or_step(device):
    x, w, b = inputs(1, 13, 8, device=device)
    whole, chunk, one = (
        torch.compile(f, backend="fusion", options=INVARIANT) for f in (prefill, next_chunk, step)
    )
    assert_batch_invariant(lambda x: whole(x, w, b), x, sizes=(3,))
    expected, state = whole(x, w.clone().requires_grad_(), b), torch.zeros(1, 8, 4, device=device)
    pieces = [
        chunk(x[:, :10], w, b, state) / 2,
        *(one(token, w, b, state) for token in x[:, 10:].split(1, 1)),
    ]
    assert torch.equal(torch.cat(pieces, 1), expected)
