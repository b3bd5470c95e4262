"""A caller may overwrite a result that fused code saves for its backward pass, and eager code does not."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain
from tests.support.patterns import registered
from tests.support.running import INTERPRET, gradients


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


region = torch.compiler.nested_compile_region(attend)
outer_region = torch.compiler.nested_compile_region(lambda q, k, v: region(q, k, v))


CASES = {
    "a region": (lambda *own: [region(*own)], lambda *own: [attend(*own)], {}),
    "a region twice": (
        lambda q, k, v: [region(q, k, v), region(k, q, v) * 2],
        lambda q, k, v: [attend(q, k, v), attend(k, q, v) * 2],
        {},
    ),
    "a region in a region": (lambda *own: [outer_region(*own)], lambda *own: [attend(*own)], {}),
    "two views": (lambda *own: [(out := attend(*own))[:, 0], out[:, 1]],) * 2 + ({},),
    "free strides": (lambda *own: [attend(*own)],) * 2 + ({"keep_output_stride": False},),
}


def assert_may_be_overwritten(function, plain, options, patterns):
    inputs = [torch.randn(1, 2, 16, 16, requires_grad=True) for _ in range(3)]

    def fused(*own):
        report = explain(function, options=INTERPRET | options)(*own)
        assert {match.pattern for match in report.matches} == patterns
        return [result.mul_(3) for result in report.output]

    expected = gradients(lambda *own: [result.mul_(3) for result in plain(*own)], *inputs)
    torch.testing.assert_close(gradients(fused, *inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick(1)
def test_the_result_of_attention(name):
    assert_may_be_overwritten(*CASES[name], {"attention"})


@pytest.mark.slow
def test_the_result_of_a_users_replacement():
    def function(*own):
        return [attend(*own)]

    def sdpa(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=1.0)

    with registered(attend, lambda: [torch.randn(1, 2, 8, 4)] * 3, sdpa):
        assert_may_be_overwritten(function, function, {}, {"mine"})
