"""Contractions whose scales keep their values within a dtype's range."""

import math

import torch

from fusion_backend import explain
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.contractions import long_sum
from tests.support.running import INTERPRET

INVARIANT = {"fusion.batch_invariant": True}


def assert_trains(function, *args, upstream, patterns, options=None):
    """With a gradient of `upstream` at each result, where eager's gradients are finite and not zero."""

    def trained(function, *args):
        args = [arg.detach().requires_grad_() for arg in args]
        result = function(*args)
        return result, *torch.autograd.grad(result, args, torch.full_like(result, upstream))

    def fused(*args):
        report = explain(function, options=INTERPRET | (options or {}))(*args)
        assert [match.pattern for match in report.matches] == patterns, report
        return report.output

    expected = trained(function, *args)
    assert all(tensor.isfinite().all() and tensor.any() for tensor in expected)
    exact = in_float64(lambda *args: trained(function, *args), *args)
    assert_accurate(trained(fused, *args), expected, exact, rtol=1e-5)


def positive(tensors, *magnitudes):
    return [(t.double().abs().add(1) * m).to(t.dtype) for t, m in zip(tensors, magnitudes, strict=True)]


# A function, its dtype, the magnitudes of its operands, and that of the gradient.
SCALED = {
    "a small gradient": (lambda a, b: long_sum(a * 1e-3, b), torch.float16, (300, 300), 1e-5),
    "a large gradient": (lambda a, b: long_sum(a, b * 1e3), torch.float16, (1e-3, 1e-3), 100),
    "both divided": (lambda a, b: long_sum(a / 1e20, b / 1e20), torch.float32, (1e20, 1e20), 1),
    "both multiplied": (lambda a, b: long_sum(a * 1e25, b * 1e25), torch.bfloat16, (1e-25, 1e-25), 1),
    "on the second": (lambda a, b: long_sum(a, b * 1e-30), torch.float32, (1e-30, 1e35), 1e20),
    "before a reshape": (lambda a, b: long_sum(a * 1e-3, b).T.flatten(), torch.float16, (300, 300), 1e-5),
    "in their order": (lambda a, b: long_sum(a / 1e30 * 1e25, b), torch.float32, (1e20, 1), 1),
    "spelt out": (
        lambda a, b: (a[:, :, None] * 1e-20 * b[:, None]).sum((0, 3)),
        torch.float32,
        (1e25, 1e20),
        1e-10,
    ),
}


def fused(function, patterns, options=None):
    """`function` compiled. A call checks that exactly `patterns` matched."""

    def call(*args):
        report = explain(function, options=INTERPRET | (options or {}))(*args)
        assert sorted(match.pattern for match in report.matches) == sorted(patterns), report
        return report.output

    return call


def with_gradients(function, upstream, count=None):
    """`function`, which also returns the gradients of `count` arguments, for seeded ones of about `upstream`."""

    def call(*args):
        leaves = [arg.detach().requires_grad_() for arg in args[:count]]
        results = function(*leaves, *args[len(leaves) :])
        results = results if isinstance(results, tuple) else (results,)
        random = torch.Generator().manual_seed(0)
        grads = [
            torch.randint(-4, 5, r.shape, generator=random).to(r) * 2.0 ** round(math.log2(upstream))
            for r in results
        ]
        return *results, *torch.autograd.grad(results, leaves, grads)

    return call
