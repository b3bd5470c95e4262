"""Patterns see into einops, into other calls that Dynamo keeps whole, and into PyTorch's decompositions."""

import contextlib

import einops
import pytest
import torch
import torch.nn.functional as F
from einops.layers.torch import Rearrange, Reduce
from torch.utils._python_dispatch import TorchDispatchMode

from fusion_backend import explain
from fusion_backend.testing import assert_batch_invariant, assert_fuses, record_launches
from tests.support.contractions import long_sum_inputs
from tests.support.mhc.post import post_inputs, post_step
from tests.support.mhc.spellings import block, mhc_inputs, sinkhorn
from tests.support.patterns import registered, swiglu, two
from tests.support.running import INTERPRET, assert_gradients, compiled, gradients

pytestmark = pytest.mark.usefixtures("calls")

whole = torch.compiler.allow_in_graph
SPLIT, TOTAL = Rearrange("b t (h d) -> b h t d", h=2), Reduce("b m n -> m n", "sum")


def attention(q, k, v):
    k, v = (einops.repeat(t, "b t d -> b h t d", h=2) for t in (k, v))
    weights = einops.einsum(SPLIT(q), k, "b h i d, b h j d -> b h i j").tanh().softmax(-1)
    return einops.rearrange(einops.einsum(weights, v, "b h i j, b h j d -> b h i d"), "b h t d -> b t (h d)")


def packed_swiglu(gate, up):
    both, shapes = einops.pack([gate, up], "t *")
    return swiglu(*einops.unpack(both.cos(), shapes, "t *"))


EINOPS = {
    "attention": (attention, lambda: [torch.randn(2, 20, n) for n in (32, 16, 16)]),
    "einsum": (
        lambda a, b: TOTAL(einops.einsum(a, b, "b m k, b n k -> b m n")),
        lambda: long_sum_inputs(dtype=torch.float32),
    ),
    "mine": (packed_swiglu, two),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pattern", EINOPS)
def test_einops_in_each_family(pattern, dynamic):
    function, inputs = EINOPS[pattern]
    with registered(swiglu):
        report = assert_fuses(function, *inputs(), patterns=[pattern], dynamic=dynamic, rtol=1e-4, atol=1e-4)
    assert "/tests/" in report.matches[0].source


def test_einops_under_batch_invariance():
    def function(x, w):
        return einops.reduce(einops.einsum(x, w, "b k, n k -> b n"), "b n -> b", "mean")

    fused = torch.compile(function, backend="fusion", options=INTERPRET | {"fusion.batch_invariant": True})
    with record_launches() as launches:
        assert_batch_invariant(fused, torch.randn(4, 40), torch.randn(24, 40), sizes=(1, 4), batched=[0])
    assert {"einsum_tiled", "row_sum"} <= {launch.kernel.name for launch in launches}


def test_a_whole_block_in_one_call():
    pre_step = whole(block())
    inputs = [tensor.requires_grad_() for tensor in mhc_inputs(3, dtype=torch.float32)]
    assert_gradients(lambda *args: pre_step(*args), *inputs, patterns=["mhc_pre"])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Steep(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 5)


def hooked(x):
    x = x * 2
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def in_no_grad(x):
    with torch.no_grad():
        half = x / 2
    return x + half


def in_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.detach()).float()


HIDDEN = {
    "an identity with a gradient of its own": lambda x: Reversed.apply(x) * 2,
    "an autograd.Function": lambda x: Steep.apply(x),
    "a hook": hooked,
    "no_grad": in_no_grad,
    "autocast": in_autocast,
    "data": lambda x: x + x.data,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_call_that_hides_something_stays_whole(name, calls):
    hiding = whole(HIDDEN[name])

    def function(y, x, post, comb):
        return post_step(y, x, post, hiding(comb))

    inputs = [tensor.requires_grad_() for tensor in post_inputs(3, dtype=torch.float32)]
    torch.testing.assert_close(gradients(compiled(function), *inputs), gradients(function, *inputs))
    assert {"mhc_post", hiding.__name__} <= set(calls)


def writes_unseen(x):
    y = x * 2
    with torch._C.DisableTorchFunction():
        y.add_(1)
    return y


def writes_to_its_argument_unseen(x):
    with torch._C.DisableTorchFunction():
        x.mul_(2)
    return x + 1


def hooks_unseen(x):
    y = x * 2
    with torch._C.DisableTorchFunction():
        if y.requires_grad:
            y.register_hook(torch.neg)
    return y


def catches_the_refusal(x):
    y = x * 2
    with contextlib.suppress(Exception):
        y[0] = 0
        y.add_(1)
    return y


class Negating(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return -result if func is torch.ops.aten.sin.default else result


def in_a_dispatch_mode(x):
    with Negating():
        return x.detach().sin() + x


@pytest.mark.parametrize(
    "effect",
    [writes_unseen, writes_to_its_argument_unseen, hooks_unseen, catches_the_refusal, in_a_dispatch_mode],
)
def test_an_effect_that_the_listed_calls_lack_is_kept(effect):
    hiding = whole(effect)

    def function(x):
        own = x.cos()
        return hiding(own), own

    x = torch.randn(3, requires_grad=True)
    torch.testing.assert_close(gradients(compiled(function), x), gradients(function, x))


def test_a_call_that_stays_whole_is_reported():
    hiding = whole(in_no_grad)
    [found] = explain(lambda x: hiding(x), options=INTERPRET)(torch.ones(3)).breaks
    assert "keeps `in_no_grad` whole" in found.reason
    assert found.source.startswith(__file__)


def test_a_write_to_the_result_is_seen_through_its_views():
    doubled = whole(lambda x: (x * 2).transpose(0, 1))

    def function(gate, up):
        result = doubled(gate)
        view = result.T
        active = F.silu(view)
        result.add_(1)
        return active * up

    with registered(swiglu):
        torch.testing.assert_close(compiled(function)(*(inputs := two())), function(*inputs))


@pytest.mark.parametrize(
    ("activation", "trains"),
    [(F.mish, True), (F.hardswish, False), (F.elu, False), (lambda x: torch.logaddexp(x, -x), False)],
)
def test_an_op_with_no_rule_is_decomposed(activation, trains, calls):
    function = block(normalise=lambda logits: sinkhorn(activation(logits)))
    inputs = [tensor.requires_grad_(trains) for tensor in mhc_inputs(3, dtype=torch.float32)]
    report = (assert_gradients if trains else assert_fuses)(
        function, *inputs, patterns=["mhc_pre"], atol=1e-5
    )
    assert not report.misses
    assert "softmax" not in calls


def test_a_decomposition_with_a_kink_is_not_differentiated(calls):
    """At its limit `hardtanh` has the gradient 0, and the `clamp` that it decomposes into has 1."""
    function = block(normalise=lambda logits: sinkhorn(F.hardtanh(logits)))
    inputs = [tensor.requires_grad_() for tensor in mhc_inputs(3, dtype=torch.float32)]
    assert "hardtanh" in assert_gradients(function, *inputs, patterns=["mhc_pre"]).misses[0].reason
