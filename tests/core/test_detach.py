"""A `detach` stops the gradient that it stops in eager, wherever it stands in a block with several results."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain
from tests.support.heads import head_inputs
from tests.support.mhc.spellings import gates, mhc_inputs, sinkhorn
from tests.support.patterns import registered, two
from tests.support.running import INTERPRET, gradients

pytestmark = pytest.mark.usefixtures("calls")


def masked_scores(q, k):
    return (q @ k.mT / 4).masked_fill(torch.ones(40, 40, dtype=torch.bool).triu(1), -torch.inf)


def maximum_first(cut, q, k, v):
    s = masked_scores(cut("q", q), cut("k", k))
    peak = s.detach().amax(-1)
    return s.softmax(-1) @ cut("v", v), peak


def maximum_last(cut, q, k, v):
    s = masked_scores(cut("q", q), cut("k", k))
    return s.softmax(-1) @ cut("v", v), s.detach().amax(-1)


def with_logsumexp(cut, q, k, v):
    s = cut("scores", masked_scores(cut("q", q), cut("k", k)))
    total = cut("summed", s).logsumexp(-1)
    return cut("weights", s.softmax(-1)) @ cut("v", v), total


def head(cut, x, w, labels):
    logits = cut("x", x) @ cut("w", w).T
    total = cut("summed", logits).logsumexp(-1)
    return total, cut("rows", logits).log_softmax(-1).gather(-1, labels[..., None])


def pre_step(cut, x, w, scale, base):
    flat = x.flatten(1)
    norm = cut("norm", cut("squared", flat).square().mean(-1, keepdim=True).rsqrt())
    pre, post, comb = gates(cut("product", cut("x", flat) @ cut("w", w).T) * norm, scale, base, 4)
    return (
        cut("post", post) * 2,
        sinkhorn(cut("comb", comb)),
        (cut("pre", pre)[..., None] * cut("mixed", x)).sum(1),
    )


def post_step(cut, y, x, post, comb):
    return cut("spread", cut("post", post)[..., None] * cut("y", y)[:, None]) + cut("comb", comb).mT @ cut(
        "x", x
    )


def contraction(cut, a, b, bias):
    return F.silu(
        cut("sums", torch.einsum("bmk,bnk->bmn", cut("a", a), cut("b", b))).sum(0) + cut("bias", bias)
    )


def random(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


HEADS = random(*[(1, 2, 40, 16)] * 3)
BLOCKS = {
    maximum_first: (HEADS, ["k v", "q"]),
    maximum_last: (HEADS, ["k v"]),
    with_logsumexp: (HEADS, ["summed k", "summed v", "weights v k", "weights", "scores", "q k"]),
    head: (head_inputs, ["summed w", "rows x", "summed"]),
    pre_step: (
        lambda: mhc_inputs(3, dtype=torch.float32),
        ["post w", "post x", "norm", "squared", "product", "comb mixed", "pre", "pre mixed w"],
    ),
    post_step: (random((3, 32), (3, 4, 32), (3, 4), (3, 4, 4)), ["spread", "post x", "y comb"]),
    contraction: (random((3, 16, 24), (3, 20, 24), (20,)), ["sums", "a", "b bias"]),
}


def in_no_grad(x):
    with torch.no_grad():
        return x * 1.0


def compare(function, inputs):
    """Returns the patterns that fused."""
    inputs = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    reports = []

    def fused(*args):
        reports.append(explain(function, options=INTERPRET, fullgraph=True)(*args))
        return reports[0].output

    actual, expected = gradients(fused, *inputs), gradients(function, *inputs)
    assert [t.requires_grad for t in actual] == [t.requires_grad for t in expected]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return [match.pattern for match in reports[0].matches]


def cut_at(block, places, stop=torch.detach):
    names = places.split()
    return lambda *inputs: block(lambda name, x: stop(x) if name in names else x, *inputs)


@pytest.mark.parametrize(
    ("block", "places"), [(maximum_first, "k v"), (maximum_last, "k v"), (with_logsumexp, "summed k")]
)
@pytest.mark.quick(1)
def test_attention_fuses_beside_a_detached_result(block, places):
    assert compare(cut_at(block, places), HEADS()) == ["attention"]


@pytest.mark.parametrize(
    ("block", "places"),
    [pair for block, (_, places) in BLOCKS.items() for pair in itertools.product([block], places)],
)
@pytest.mark.quick(2)
def test_each_family_keeps_each_detach(block, places):
    compare(cut_at(block, places), BLOCKS[block][0]())


@pytest.mark.parametrize(
    "stop",
    [in_no_grad, torch.tensor, lambda x: x.new_tensor(x), lambda x: x.data, lambda x: (x * 1).detach_()],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.quick(1)
def test_other_ways_to_stop_a_gradient(stop):
    compare(cut_at(maximum_first, "k v", stop), HEADS())


def test_a_users_pattern_keeps_a_detach_in_its_second_result():
    def pattern(gate, up):
        product = F.silu(gate) * up
        return product.detach().exp().sum(-1).sqrt(), product * gate

    def lookalike(gate, up):
        product = F.silu(gate) * up
        return product.detach().exp().sum(-1).sqrt(), product * gate.detach()

    with registered(pattern):
        assert compare(pattern, two()) == ["mine"]
        compare(lookalike, two())
