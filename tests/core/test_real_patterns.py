"""Users' patterns of the kinds that real kernels have, and the report on one that matches nothing."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain
from fusion_backend.testing import assert_fuses
from tests.support.patterns import registered, swiglu, swiglu_op, two
from tests.support.running import INTERPRET, assert_gradients

pytestmark = pytest.mark.usefixtures("calls")


def swiglu_to_fp8(gate, up):
    groups = swiglu(gate, up).unflatten(-1, (-1, 4))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    return (groups / scales).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


ENDINGS = {
    "groups": lambda g, u: tuple(t.float() for t in swiglu_to_fp8(g, u)),
    "flatten": lambda g, u: swiglu(g, u).flatten(),
    "unsqueeze": lambda g, u: swiglu(g, u)[None],
    "transposed and flattened": lambda g, u: swiglu(g, u).mT.flatten(),
}


@pytest.mark.parametrize("shape", [(4, 8), (2, 3, 12)])
@pytest.mark.parametrize("name", ENDINGS)
def test_a_pattern_that_ends_in_a_view(name, shape, calls):
    with registered(swiglu_to_fp8 if name == "groups" else ENDINGS[name]):
        assert_fuses(ENDINGS[name], *two(*shape), patterns=["mine"], rtol=0.07 if name == "groups" else 1e-6)
    assert not {"silu", "amax"}.intersection(calls)


def test_a_pattern_that_ends_in_slices(calls):
    def halves(gate, up):
        return swiglu(gate, up).chunk(2, -1)

    with registered(halves):
        assert_fuses(lambda g, u: torch.atan2(*halves(g, u)), *two(), patterns=["mine"], rtol=1e-6)
    assert "silu" not in calls


def linear_loss(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def loss_inputs(*tokens):
    return (
        torch.randn(*tokens, 8).requires_grad_(),
        torch.randn(11, 8).requires_grad_(),
        torch.randint(11, tokens),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loss_over_flattened_logits(dynamic):
    def model(x, weight, labels):
        return F.cross_entropy((x @ weight.T).view(-1, 11), labels.view(-1))

    with registered(linear_loss, lambda: loss_inputs(6)) as seen:
        assert_gradients(model, *loss_inputs(2, 3), patterns=["mine"], dynamic=dynamic)
    assert {(x.dim(), labels.dim()) for x, _, labels in seen} == {(2, 1)}


def test_a_loss_over_tokens_in_another_order_does_not_match():
    def model(x, weight, labels):
        return F.cross_entropy((x @ weight.T).transpose(0, 1).reshape(-1, 11), labels.view(-1))

    with registered(linear_loss, lambda: loss_inputs(6)):
        assert_fuses(model, *loss_inputs(3, 3), patterns=["linear_log_softmax"], rtol=1e-6)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotary(q, k, cos, sin):
    return rotated(q, cos[:, None], sin[:, None]), rotated(k, cos[:, None], sin[:, None])


def rotary_inputs():
    return torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8), torch.randn(2, 3, 8), torch.randn(2, 3, 8)


def test_a_rotary_over_queries_and_keys_together():
    def model(q, k, cos, sin):
        for _ in range(2):
            q, k = rotary(q.tanh(), k.tanh(), cos, sin)
        return q, k

    with registered(rotary, rotary_inputs) as seen:
        assert_gradients(model, *(t.requires_grad_() for t in rotary_inputs()), patterns=["mine"] * 2)
    assert {(q.shape[1], k.shape[1]) for q, k, *_ in seen} == {(4, 2)}


def test_a_rotary_by_other_angles_for_the_keys_does_not_match():
    def model(q, k, cos, sin):
        return rotated(q, cos[:, None], sin[:, None]), rotated(k, sin[:, None], cos[:, None])

    with registered(rotary, rotary_inputs):
        assert_fuses(model, *rotary_inputs(), patterns=[], atol=1e-6)


def test_a_pure_custom_op(calls):
    def pattern(gate, up):
        return swiglu_op(gate, up).tanh()

    with registered(pattern, replacement=lambda g, u: swiglu(g, u).tanh()):
        assert_fuses(
            lambda g, u: pattern(g + 1, u) * swiglu_op(u, u).cos(), *two(), patterns=["mine"], rtol=1e-5
        )
    assert calls.count("swiglu") == 1


def test_a_pattern_on_bits():
    def unpacked(packed, scale):
        return ((~packed >> 4) & 7) * scale

    def inputs():
        return torch.randint(256, (4, 8), dtype=torch.uint8), torch.randn(4, 8)

    with registered(unpacked, inputs):
        assert_fuses(lambda p, s: unpacked(p, s).cos(), *inputs(), patterns=["mine"], atol=1e-6)


@pytest.mark.parametrize(("dtype", "patterns"), [(torch.float8_e4m3fn, ["mine"]), (torch.float8_e5m2, [])])
def test_bytes_viewed_as_another_float_do_not_match(dtype, patterns):
    def scaled(codes, scale, dtype=torch.float8_e4m3fn):
        return codes.view(dtype).float() * scale

    def inputs():
        return torch.randint(100, (4, 8), dtype=torch.uint8), torch.randn(4, 8)

    with registered(lambda c, s: scaled(c, s), inputs):
        assert_fuses(lambda c, s: scaled(c, s, dtype), *inputs(), patterns=patterns, rtol=1e-6)


def test_an_argument_that_was_upcast_from_float8():
    gate, up = two()
    with registered(swiglu):
        assert_fuses(
            lambda g, u: swiglu(g.float(), u), gate.to(torch.float8_e4m3fn), up, patterns=["mine"], rtol=1e-6
        )


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_pattern_that_writes_at_any_number_of_positions(count):
    def written(cache, positions, new):
        return cache.index_copy(0, positions, new.tanh())

    def inputs(count=3):
        return torch.randn(9, 8), torch.randperm(9)[:count], torch.randn(count, 8)

    with registered(written, inputs):
        assert_fuses(written, *inputs(count), patterns=["mine"], atol=1e-6)


def weighted(blocks, weights):
    return (torch.stack(blocks) * weights.softmax(0)[:, None, None]).sum(0)


@pytest.mark.parametrize("pattern", [weighted, lambda blocks, weights: sum(blocks).tanh() * weights[0]])
def test_a_list_of_tensors(pattern):
    def inputs():
        return [torch.randn(4, 8) for _ in range(3)], torch.randn(3)

    with registered(pattern, inputs, when=lambda blocks, weights: len(blocks) == 3) as seen:
        assert_fuses(lambda b, w: pattern([t.cos() for t in b], w), *inputs(), patterns=["mine"], atol=1e-6)
    assert all(type(blocks) is list for blocks, _ in seen)


@pytest.mark.parametrize(
    ("pattern", "inputs", "words"),
    [
        (lambda pair: pair[0].exp(), lambda: [[*two()]], r"argument 0\[1\]"),
        (lambda pairs: pairs[0][0].exp(), lambda: [[two()]], "argument 0 .* is a list that nests tensors"),
    ],
)
def test_an_error_names_the_list(pattern, inputs, words):
    with pytest.raises(ValueError, match=words), registered(pattern, inputs):
        pass


def norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


NEAREST = {
    "calls `gelu` where the pattern calls `silu`": (swiglu, lambda g, u: (u * F.gelu(g)).sum()),
    "calls `tanh`, which the pattern does not": (swiglu, lambda g, u: F.silu(g).tanh() * u),
    "calls `add` with other=1e-05, and the pattern with 1e-06": (
        norm,
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * w,
    ),
    "calls `mean` with dim=[-2], and the pattern with [-1]": (
        norm,
        lambda x, w: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * w,
    ),
    "lacks the pattern's `add`": (norm, lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) * w),
    "calls `slice`, which the pattern does not": (swiglu, lambda g, u: F.silu(g)[1:] * u[1:].cos()),
    "one of the pattern's results": (lambda g, u: (F.silu(g) * g, F.silu(u) * u), lambda g, u: F.silu(g) * g),
    "other views or casts": (swiglu, lambda g, u: F.silu(g).half() * u),
}


@pytest.mark.parametrize("difference", NEAREST)
def test_the_report_shows_the_nearest_code(difference):
    pattern, model = NEAREST[difference]
    with registered(pattern):
        [miss] = explain(model, options=INTERPRET)(*two()).misses
    assert (miss.pattern, miss.source.partition(":")[0]) == ("mine", __file__)
    assert difference in miss.reason


def test_there_is_no_nearest_code_if_another_graph_matches_or_none_is_near():
    def model(g, u):
        near = F.gelu(g) * u
        torch._dynamo.graph_break()
        return swiglu(near, u)

    with registered(swiglu):
        assert not assert_fuses(model, *two(), patterns=["mine"], rtol=1e-6).misses
        assert not explain(torch.atan2, options=INTERPRET)(*two()).misses
