"""What Dynamo can put in a graph that changes the meaning of the nodes after it."""

import pytest
import torch
from torch.autograd import forward_ad

from fusion_backend import explain, ops
from fusion_backend._torch import fx_nodes
from fusion_backend._torch.modes import Modes, modes_by_node
from fusion_backend.testing import interpret
from tests.support.mhc.post import post_inputs, post_step
from tests.support.mhc.spellings import mhc_inputs, product_then_norm
from tests.support.running import INTERPRET


def switched_by_hand(x):
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.set_autocast_enabled("cpu", True)
    inside = x @ x
    torch.set_autocast_enabled("cpu", False)
    torch.set_autocast_dtype("cpu", torch.bfloat16)
    return inside, x @ x


def dtype_from_a_disabled_block(x):
    with torch.autocast("cpu", torch.float16, enabled=False), torch.autocast("cpu"):
        inside = x @ x
    return inside, x @ x


def unsupported_dtype(x):
    with torch.autocast("cpu", torch.float64):
        return x @ x


def inference_switched_off(x):
    with torch.no_grad():
        with torch.inference_mode(False):
            inside = x @ x
        return inside, x @ x


@pytest.mark.filterwarnings("ignore:In CPU autocast")
@pytest.mark.parametrize(
    "function", [switched_by_hand, dtype_from_a_disabled_block, unsupported_dtype, inference_switched_off]
)
def test_modes_are_those_that_dynamo_traced_under(function):
    checked = []

    def check(gm, inputs):
        before = Modes.current()
        for node, modes in modes_by_node(gm.graph, before).items():
            if fx_nodes.target_name(node) == "matmul":
                value, cast = fx_nodes.example(node), dict(modes.autocast)["cpu"]
                checked.append((value.dtype, value.requires_grad) == (cast or torch.float32, modes.grad))
        assert Modes.current() == before
        return gm

    torch.compile(function, backend=check)(torch.randn(2, 2, requires_grad=True))
    assert checked
    assert all(checked)


def test_forward_mode_gradients_are_kept(calls):
    def function(y, x, post, comb):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(post_step(forward_ad.make_dual(y, y), x, post, comb)).tangent

    inputs = post_inputs(2, dtype=torch.float32)
    report = explain(function, options=INTERPRET)(*inputs)
    torch.testing.assert_close(report.output, function(*inputs))
    assert "forward-mode" in report.misses[0].reason


def test_an_op_refuses_a_tangent():
    y, *rest = post_inputs(2, dtype=torch.float32)
    with interpret(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.mhc_post(forward_ad.make_dual(y, y), *rest)


def test_a_gradient_taken_inside_the_graph_finds_its_tensor(calls):
    def function(x, w):
        gates = product_then_norm(x, w)[:, :4].sigmoid()
        return torch.autograd.grad((gates[..., None] * x).sum(1).square().sum(), gates)[0]

    inputs = [t.requires_grad_() for t in mhc_inputs(2, dtype=torch.float32)[:2]]
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        torch.testing.assert_close(explain(function, options=INTERPRET)(*inputs).output, function(*inputs))
