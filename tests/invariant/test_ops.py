"""`ops.log_softmax` and `ops.mean_dim`: on the GPU if there is one, else in the interpreter."""

import math

import pytest
import torch

import fusion_backend
from fusion_backend import ops
from fusion_backend.lowerings.invariant import functions, tiles
from fusion_backend.testing import (
    assert_accurate,
    assert_batch_invariant,
    in_float64,
    interpret,
    record_launches,
)
from tests.support.invariant.planning import replanned
from tests.support.running import gradients

PAIRS = {"log_softmax": (ops.log_softmax, torch.log_softmax), "mean": (ops.mean_dim, torch.mean)}
both = pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)


@pytest.fixture(autouse=True)
def interpreted():
    with interpret():
        yield


def check(ours, theirs, x, *args, **kwargs):
    with record_launches() as launched:
        actual = ours(x, *args, **kwargs)
    assert launched
    expected, oracle = theirs(x, *args, **kwargs), in_float64(lambda x: theirs(x, *args, **kwargs), x)
    assert_accurate(actual, expected, oracle)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.quick(9)
def test_any_dimension_of_odd_sizes(ours, theirs, dtype, dim, device):
    check(ours, theirs, torch.randn(3, 7, 100, device=device).to(dtype), dim)


@both
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 32000), 1), ((1, 40001), 1), ((33001, 2), 0), ((4, 1), 1), ((), 0)]
)
def test_rows_of_one_chunk_and_of_many(ours, theirs, shape, dim, device):
    check(ours, theirs, torch.randn(shape, device=device) + 3, dim)


def test_a_row_too_long_for_the_softmax_kernels(device, monkeypatch):
    monkeypatch.setattr(tiles, "LONGEST_SOFTMAX", 64)
    with replanned():
        check(ops.log_softmax, torch.log_softmax, torch.randn(3, 100, device=device), 1)


def test_a_long_row_has_the_same_bits_read_once_or_twice(device, monkeypatch):
    """In the interpreter programs run in turn, so a row's first chunk gives up waiting and the others do not."""
    x = torch.randn(2, 40001, device=device)
    x[1, :9000] = -math.inf
    with record_launches() as launched:
        once = ops.log_softmax(x)
        monkeypatch.setattr(tiles, "LONGEST_READ_ONCE", 0)
        with replanned():
            assert torch.equal(ops.log_softmax(x), once)
    assert [launch.kernel.name for launch in launched[::2]] == ["softmax_clear", "softmax_chunks"]


@pytest.mark.parametrize("dim", [None, (), (0, 2), [-1, -2], (2, 0, 1)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_mean_over_several_dimensions_or_all(dim, keepdim, device):
    check(ops.mean_dim, torch.mean, torch.randn(3, 7, 10, device=device) + 1, dim, keepdim)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.int64, torch.float32)],
)
def test_mean_in_another_dtype(given, dtype, device):
    check(ops.mean_dim, torch.mean, (torch.randn(5, 70, device=device) * 9).to(given), 1, dtype=dtype)


@both
@pytest.mark.parametrize("length", [300, 33000])
def test_the_layout_changes_no_bit(ours, theirs, length, device):
    x = torch.randn(1, length, device=device).repeat(2, 1)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    sliced = torch.cat([x, x], 1)[:, :length]
    expected = ours(x, 1)
    for other in (shifted, sliced, x.T.contiguous().T, x[:1].expand(2, -1)):
        assert torch.equal(ours(other, 1), expected)
    assert torch.equal(ours(x.T.contiguous(), 0).t(), expected)
    check(ours, theirs, x[:, :1].expand(-1, 50), 1)


@both
@pytest.mark.parametrize("length", [5, 300, 9000])
def test_the_bound_of_a_symbolic_length_changes_no_bit(ours, theirs, length, device, monkeypatch):
    x = torch.randn(2, length, device=device)
    expected = ours(x, 1)
    monkeypatch.setattr(functions, "_bound", lambda _: tiles.WHOLE_SOFTMAX)
    with replanned():
        assert torch.equal(ours(x, 1), expected)


@both
def test_a_row_has_the_same_bits_in_any_batch(ours, theirs, device):
    assert_batch_invariant(lambda x: ours(x, 1), torch.randn(4, 40, device=device), sizes=(255, 256, 2049))
    assert_batch_invariant(lambda x: ours(x, 1), torch.randn(2, 65536, device=device), sizes=(2,))


@both
@pytest.mark.parametrize("length", [10, 33000])
def test_infinities_and_nans_go_where_eager_puts_them(ours, theirs, length, device):
    x = torch.randn(4, length, device=device)
    x[0, :-2], x[1], x[2, 3], x[3, -1] = -math.inf, -math.inf, math.inf, math.nan
    check(ours, theirs, x, 1)


@both
@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_tensors(ours, theirs, shape, device):
    x = torch.randn(shape, device=device)
    torch.testing.assert_close(ours(x, 1), theirs(x, 1), equal_nan=True)


@both
@pytest.mark.parametrize("dim", [0, 1])
def test_gradients(ours, theirs, dim, device):
    x = torch.randn(6, 50, device=device, requires_grad=True)
    torch.testing.assert_close(gradients(ours, x, dim), gradients(theirs, x, dim))


@both
def test_compiled_for_any_size_it_has_the_eager_bits(ours, theirs, device, left):
    compiled = torch.compile(
        lambda x: ours(x, -1), backend=fusion_backend.backend, dynamic=True, fullgraph=True
    )
    for shape in [(3, 50), (5, 70), (2, 300)]:
        x = torch.randn(shape, device=device)
        assert torch.equal(compiled(x), ours(x, -1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.log_softmax(x, 2), IndexError, "dim 2 is out of range"),
        (lambda x: ops.log_softmax(x, (0, 1)), TypeError, "dim must be an int"),
        (lambda x: ops.log_softmax(x.double()), TypeError, "x must be bfloat16"),
        (lambda x: ops.log_softmax(x.tolist()), TypeError, "x must be a tensor"),
        (lambda x: ops.mean_dim(x, (1, -1)), ValueError, "twice"),
        (lambda x: ops.mean_dim(x, 1.0), TypeError, "dim must be an int"),
        (lambda x: ops.mean_dim(x.long(), 1), TypeError, "x must be bfloat16"),
        (lambda x: ops.mean_dim(x, 1, dtype=torch.int32), TypeError, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))
