"""Patterns from plain PyTorch: a captured number, a list of tensors, the logger and a snapshot."""

import logging
from unittest import TestCase

import pytest
import torch

import fusion_backend
from fusion_backend.testing import assert_fuses, assert_snapshot

captured = []


def my_norm(parts, eps):
    captured.append(eps)
    return torch.nn.functional.rms_norm(total := sum(parts), total.shape[-1:], eps=eps)


@fusion_backend.register_pattern(
    name="norm", example_inputs=lambda: ([torch.randn(4, 8), torch.randn(4, 8)], 1e-6), replacement=my_norm
)
def norm(parts, eps):
    total = parts[0] + parts[1]
    return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps)


try:
    with TestCase().assertLogs("fusion_backend", logging.INFO) as logs:
        assert_fuses(lambda a, b: norm([a, b], 0.25), *torch.randn(2, 3, 5, 7), patterns=["norm"], atol=1e-6)
finally:
    fusion_backend.unregister_pattern("norm")
assert set(captured) == {0.25}
assert any("norm" in line for line in logs.output)

inputs = torch.randn(2, 3, 4, 16)
report = assert_fuses(lambda a, b: torch.einsum("bmk,bnk->mn", a, b), *inputs, patterns=["einsum"], atol=1e-5)
with pytest.raises(AssertionError, match=r"snapshots.absent\.txt"):
    assert_snapshot(report.kernels, "absent")
