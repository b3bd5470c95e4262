"""What fuses, what is a miss and what is another convolution."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses
from tests.support.convolutions import SPELLINGS, conv, inputs, next_chunk, padded, prefill, step
from tests.support.running import assert_gradients, left_to_inductor

NAME = ["short_convolution"]
SHIFTED = "F.pad that repeats"  # Its copy has the tokens side by side.
pytestmark = pytest.mark.usefixtures("left")


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(6)
def test_each_spelling_fuses_and_trains(name, device):
    with left_to_inductor(run_eagerly=device == "cpu") as calls:
        report = assert_fuses(SPELLINGS[name], *inputs(tokens=9, device=device), patterns=NAME, atol=1e-5)
    assert bool(report.kernels) == (name != SHIFTED)
    assert {"conv1d", "arange"}.isdisjoint(calls)  # The second would be a gather of the input.
    assert_gradients(SPELLINGS[name], *inputs(tokens=9, device=device, trains=True), patterns=NAME)


@pytest.mark.parametrize(("function", "tokens"), [(step, 1), (step, 3), (next_chunk, 19)])
@pytest.mark.parametrize("kept", [3, 4])
@pytest.mark.quick(3)
def test_a_state_is_read_where_it_lies_and_then_updated(function, tokens, kept, device):
    state = torch.randn(2, 24, kept, device=device)
    report = assert_fuses(function, *inputs(tokens=tokens, device=device), state, patterns=NAME, atol=1e-5)
    [kernel] = report.kernels
    assert "history" in kernel.source
    assert "sigmoid" in kernel.source


@pytest.mark.parametrize("name", ["a slice that is returned", "F.pad, GELU", "dilated", "one sample"])
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.quick(3)
def test_tokens_that_lie_side_by_side_take_the_kernels_only_under_batch_invariance(name, invariant, calls):
    x, w, b = inputs(tokens=9, trains=True)
    options = {"fusion.batch_invariant": invariant}
    report = assert_gradients(SPELLINGS[name], x.mT.contiguous().mT, w, b, patterns=NAME, options=options)
    assert bool(report.kernels) == invariant


def test_a_state_that_is_updated_in_training(calls):
    state, given = torch.randn(2, 24, 4), inputs(trains=True)
    assert_gradients(lambda *args: next_chunk(*args, state.to(args[0].dtype).clone()), *given, patterns=NAME)


OTHERS = {
    "centred": lambda x, w, b: conv(x.mT, w[..., :3], b, 1),
    "the same length": lambda x, w, b: conv(x.mT, w, b, "same"),
    "centred by F.pad": lambda x, w, b: conv(F.pad(x.mT, (2, 1)), w, b),
    "one token ahead": lambda x, w, b: padded(x, w, b)[..., 1 : x.shape[1] + 1] * 2,
    "the last tokens": lambda x, w, b: F.silu(padded(x, w, b)[..., -x.shape[1] :]),
    "the rest is used too": lambda x, w, b: ((y := padded(x, w, b))[..., :-3].sin(), y.sum()),
    "every second token": lambda x, w, b: padded(x, w, b)[..., ::2].sin(),
    "a stride": lambda x, w, b: conv(F.pad(x.mT, (3, 0)), w, b, stride=2),
    "two channels a group": lambda x, w, b: F.conv1d(x.mT, w.view(12, 2, 4), groups=12),
    "two filters a channel": lambda x, w, b: F.conv1d(x.mT[:, :12], w, b, groups=12),
    "transposed": lambda x, w, b: F.conv_transpose1d(x.mT, w, b, groups=24)[..., :-3].sin(),
    "two dimensions": lambda x, w, b: F.conv2d(x.mT.unflatten(2, (3, 7)), w.view(24, 1, 2, 2), groups=24),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OTHERS)
def test_another_convolution_is_left_alone(name, calls):
    assert not assert_fuses(OTHERS[name], *inputs(), patterns=[], atol=1e-5).misses


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"dtype": torch.float64}, "float64"),
        ({"taps": 17}, "span 17 tokens"),
    ],
)
def test_a_miss_says_why(sizes, reason, calls):
    [miss] = assert_fuses(prefill, *inputs(**sizes), patterns=[], atol=1e-5).misses
    assert (miss.pattern, reason in miss.reason) == (NAME[0], True)
