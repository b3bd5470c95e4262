"""`torch.vmap` and `torch.func`, around the ops and inside a compiled function."""

import pytest
import torch

from fusion_backend import explain, ops
from fusion_backend.testing import interpret, record_launches
from tests.support.ops import OPS
from tests.support.running import INTERPRET, compiled


@pytest.mark.parametrize("name", OPS)
def test_per_sample_results_and_gradients(name, device):
    op, make = OPS[name]
    first, *rest = (tensor.to(device) for tensor in make())
    samples = torch.stack([first, first.flip(-1) / 2])

    def loss(x):
        result = op(x, *rest)
        return result.square().sum(), result

    def one_by_one(x):
        total, result = loss(x.requires_grad_())
        return torch.autograd.grad(total, x)[0], result

    with interpret():
        expected = [torch.stack(parts) for parts in zip(*map(one_by_one, samples.clone()), strict=True)]
        results = torch.vmap(lambda x: op(x, *rest))(samples)
        gradients, _ = torch.vmap(torch.func.grad(loss, has_aux=True))(samples)
    torch.testing.assert_close([gradients, results], expected, rtol=1e-2, atol=2e-3)


def test_a_transformed_op_compiles_whole(calls):
    gradient = torch.vmap(torch.func.grad(lambda x: ops.log_softmax(x)[0]))
    x = torch.randn(3, 8)
    with interpret():
        torch.testing.assert_close(compiled(gradient, fullgraph=True)(x), torch.eye(8)[0] - x.softmax(-1))


@pytest.mark.filterwarnings("ignore:.*not batch invariant")  # for the calls on mapped tensors
@pytest.mark.parametrize("trains", [False, True])
def test_a_product_of_captured_tensors_inside_vmap_is_invariant(trains, calls):
    def function(x, w):
        return torch.vmap(lambda row: row + (w @ w)[0])(x)

    x, w = torch.randn(3, 8), torch.randn(8, 8, requires_grad=trains)
    with record_launches() as launched:
        result = explain(function, options=INTERPRET | {"fusion.batch_invariant": True})(x, w).output
    assert [launch.kernel.name for launch in launched] == ["einsum_tiled"]
    torch.testing.assert_close(result, function(x, w))
    if trains:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (result, function(x, w))))
