"""A float32 product runs on the tensor cores in bfloat16 pieces, and must lose nothing by that."""

import pytest
import torch

from fusion_backend import ops
from fusion_backend.testing import assert_snapshot, compile_kernels, interpret, record_launches


def product(a, b, device):
    with interpret():
        return ops.matmul_persistent(a.to(device), b.to(device)).cpu()


@pytest.mark.parametrize("size", [1.0, 1e-33, 1e37])
def test_every_bit_of_either_operand_counts(size, device):
    x, identity = (1 + torch.rand(48, 48)) * size, torch.eye(48)
    assert torch.equal(product(x, identity, device), x)
    assert torch.equal(product(identity, -x, device), -x)


@pytest.mark.parametrize(("left", "right"), [(1, 1), (1e-30, 1e30), (1e18, 1e18), (1e-17, 1e-17)])
def test_a_sum_is_within_a_few_roundings(left, right, device):
    a, b = torch.randn(20, 96) * left, torch.randn(96, 40) * right
    error = product(a, b, device) - a.double() @ b.double()
    assert (error.abs() <= 4 * 2**-24 * (a.double().abs() @ b.double().abs())).all()


def test_the_largest_number_does_not_overflow(device):
    x = torch.full((16, 16), torch.finfo(torch.float32).max)
    assert torch.equal(product(x, torch.eye(16), device), x)


def test_infinities_and_nans_go_where_they_do_in_eager(device):
    a, b = torch.randn(20, 40), torch.randn(40, 24).round()  # Lower pieces of 0 meet the infinities.
    a[1, 3], a[2, 35], a[4, 0], b[7, 5] = torch.inf, -torch.inf, torch.nan, torch.inf
    a.view(torch.int32)[6, 2] = 0x7F800001  # a NaN whose high half is an infinity
    torch.testing.assert_close(product(a, b, device), a @ b, equal_nan=True)


@pytest.mark.parametrize("capability", [100, 80, 89, 90])
@pytest.mark.quick(1)
def test_the_largest_tile_fits(capability):
    a = torch.empty(2048, 2048)
    [binary] = compile_kernels(ops.matmul_persistent, a, a.T, capability=capability)
    assert not binary.spilled_bytes


def test_snapshot():
    with record_launches(run=False) as launched, interpret():
        ops.matmul_persistent(torch.empty(512, 256), torch.empty(1024, 256).T)
    assert_snapshot([launch.kernel for launch in launched], "float32")
