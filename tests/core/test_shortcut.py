"""An eager call that skips its checks gives what the full call gives."""

from unittest import mock

import pytest
import torch

from fusion_backend import arguments, ops
from fusion_backend.codegen import shortcut
from fusion_backend.testing import interpret
from tests.support.attention.caches import assert_attends, decode_inputs
from tests.support.mhc.spellings import mhc_inputs


@pytest.fixture(autouse=True)
def interpreted():
    shortcut.forget()
    with interpret():
        yield


def test_a_second_call_skips_the_checks_and_reads_its_own_data(device):
    with mock.patch.object(arguments, "check_floats", wraps=arguments.check_floats) as check:
        for x in torch.randn(3, 4, 2, 8, device=device):
            torch.testing.assert_close(ops.mean_dim(x, (1, 2)), x.mean((1, 2)))
    assert check.call_count == 1


def test_several_results_keep_their_shapes_and_are_new_each_time(device):
    x, *weights = mhc_inputs(2, 1, device=device)
    first, again, other = (ops.mhc_pre_big_fuse(given, *weights) for given in (x, x.clone(), x * 0))
    assert type(again) is tuple
    assert [(t.shape, t.stride()) for t in again] == [(t.shape, t.stride()) for t in first]
    assert all(map(torch.equal, first, again))
    assert not other[2].any()


def test_a_lazily_negated_view_keeps_its_sign(device):
    z = torch.randn(3, 8, dtype=torch.complex64, device=device)
    for x in (z.imag, z.conj().imag):
        torch.testing.assert_close(ops.mean_dim(x, 1), x.mean(1))


def test_a_second_einsum_writes_its_own_destination_and_still_refuses_an_overlap(device):
    for adds in (False, True) * 2:
        a, b, d = torch.randn(3, 8, 8, device=device)
        expected, version = a @ b + d * adds, d._version
        assert ops.einsum("ik,kj->ij", a, b, d, d if adds else None) is d
        torch.testing.assert_close(d, expected)
        assert d._version > version
    with pytest.raises(ValueError, match="d overlaps a"):
        ops.einsum("ik,kj->ij", a, b, a)


def test_a_product_follows_the_precision_that_is_set_now(device):
    a, b = torch.eye(64, device=device) * 2049, torch.eye(64, device=device)
    torch.set_float32_matmul_precision("high")
    try:
        assert not torch.equal(ops.matmul_persistent(a, b), a)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(ops.matmul_persistent(a, b), a)


def test_other_layouts_and_constants_take_their_own_route(device):
    x = torch.randn(4, 4, 4, device=device)
    views = [x, x.mT, x.half(), torch.randn(65, device=device)[1:].view_as(x)]
    for view in views * 2:
        for dim, keepdim in [(1, False), (1, True), (2, False), (None, False), ((0, 2), False)]:
            torch.testing.assert_close(ops.mean_dim(view, dim, keepdim), view.mean(dim, keepdim))
    for bad in (1.0, True):
        with pytest.raises(TypeError, match="dim must be an int"):
            ops.mean_dim(x, bad)


def test_work_around_the_op_is_never_skipped(device):
    for x in torch.randn(2, 300, 4, device=device):
        torch.testing.assert_close(ops.log_softmax(x, 0), x.log_softmax(0))
        torch.testing.assert_close(ops.mean_dim(x.int(), 1, dtype=x.dtype), x.int().float().mean(1))
        torch.testing.assert_close(shortcut.call(_doubled_mean, x), 2 * x.mean(1))


def _doubled_mean(x):
    return 2 * ops.mean_dim(x, 1)


def test_tensors_that_were_one_at_first_are_told_apart_later(device):
    q, k, v, ks, vs, used = inputs = decode_inputs((5,), 8, (2, 1), 32, device=device)
    ops.attention(q, k, k, ks, ks, used)
    assert_attends(ops.attention(*inputs), *inputs)
    assert_attends(ops.attention(q, v, k, vs, ks, used), q, v, k, vs, ks, used)


def test_a_known_shape_still_gets_its_gradient(device):
    x = torch.randn(3, 8, device=device)
    ops.mean_dim(x, 1)
    ops.mean_dim(x.requires_grad_(), 1).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 1 / 8))
