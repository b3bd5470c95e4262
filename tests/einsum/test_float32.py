"""A float32 product runs on the tensor cores in bfloat16 pieces, and must lose nothing by that."""

import pytest
import torch

from fusion_backend import ops
from fusion_backend.testing import assert_snapshot, compile_kernels, interpret, record_launches


def product(a, b, device):
    with interpret():
        return ops.matmul_persistent(a.to(device), b.to(device)).cpu()


@pytest.mark.parametrize("size", [1.0, 1e-33, 1e-38, 1e-41, 1e37])
def test_every_bit_of_either_operand_counts(size, device):
    x, identity = (1 + torch.rand(48, 48)) * size, torch.eye(48)
    assert torch.equal(product(x, identity, device), x)
    assert torch.equal(product(identity, -x, device), -x)


@pytest.mark.parametrize(
    ("left", "right"), [(1, 1), (1e-30, 1e30), (1e18, 1e18), (1e-17, 1e-17), (1e-41, 1e20), (1e37, 1e-43)]
)
def test_a_sum_is_within_a_few_roundings(left, right, device):
    a, b = torch.randn(20, 96) * left, torch.randn(96, 40) * right
    error = product(a, b, device) - a.double() @ b.double()
    assert (error.abs() <= 4 * 2**-24 * (a.double().abs() @ b.double().abs())).all()


def test_the_largest_number_does_not_overflow(device):
    x = torch.full((16, 16), torch.finfo(torch.float32).max)
    assert torch.equal(product(x, torch.eye(16), device), x)


def test_both_ends_of_the_range_in_one_row(device):
    x = (
        (1 + torch.rand(40, 40, dtype=torch.float64))
        .mul(2.0 ** torch.randint(-149, 127, (40, 40)).double())
        .float()
    )
    assert torch.equal(product(x, torch.eye(40), device), x)
    assert torch.equal(product(torch.eye(40), x, device), x)


def test_large_terms_cancel(device):
    a = torch.tensor([1 + 2**-7 - 2**-20, -1.0]).repeat(16, 16) * 2.0**127
    torch.testing.assert_close(
        product(a, torch.ones(32, 16), device), a.double().sum(1).float().expand(16, 16), rtol=1e-4, atol=0
    )


def test_an_infinity_times_a_subnormal_is_infinite(device):
    a, b = torch.full((16, 16), 1e-44), torch.ones(16, 16)
    b[3, 5] = torch.inf
    assert torch.equal(product(a, b, device), a @ b)


def test_an_overflow_changes_no_bit_of_another_row(device):
    a, b = torch.randn(20, 96), torch.randn(96, 40)
    before = product(a, b, device)
    a[7] *= 1e36
    assert torch.equal(product(a, b, device)[:7], before[:7])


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


def test_the_second_pass_is_not_pipelined():
    """The next tile would overwrite one that it still reads, which the interpreter cannot show."""
    [binary] = compile_kernels(ops.matmul_persistent, torch.empty(16, 256), torch.empty(256, 32))
    first, second = binary.ttgir.split("scf.if", 1)
    assert "async_copy" in first
    assert "async_copy" not in second


def test_snapshot():
    with record_launches(run=False) as launched, interpret():
        ops.matmul_persistent(torch.empty(512, 256), torch.empty(1024, 256).T)
    assert_snapshot([launch.kernel for launch in launched], "float32")
