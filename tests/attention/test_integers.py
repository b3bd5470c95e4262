"""Integer arithmetic in masks and biases wraps just where eager's does."""

import sys

import pytest
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.testing import assert_fuses

pytestmark = pytest.mark.usefixtures("left")

KEYS, MAX, MIN = 40, sys.maxsize, -sys.maxsize - 1


def inputs(device, queries=KEYS):
    return [torch.randn(1, 1, length, 16, device=device) for length in (queries, KEYS, KEYS)]


def positions(q):
    return torch.arange(KEYS - q.shape[-2], KEYS, device=q.device)[:, None], torch.arange(
        KEYS, device=q.device
    )


def attending(change):
    """Attention whose scores go through `change(scores, i, j, *more)`."""
    return lambda q, k, v, *more: change(q @ k.mT / 4, *positions(q), *more).softmax(-1) @ v


def hiding(mask):
    return attending(lambda s, i, j, *more: s.masked_fill(mask(i, j, *more), -torch.inf))


def biased(bias):
    return attending(lambda s, i, j, *more: s + bias(i, j, *more))


def fuses(function, *args, **kwargs):
    return assert_fuses(function, *args, patterns=["attention"], rtol=1e-5, atol=1e-5, **kwargs)


MASKS = {
    "no_window": lambda i, j: j - i > MAX,
    "no_window_behind": lambda i, j: (i - j >= MAX) | (j > i),
    "least": lambda i, j: j - i <= MIN,
    "a_key_wraps": lambda i, j: j + (MAX - 20) < 0,
    "a_query_wraps": lambda i, j: j > i + (MAX - 20),
    "int32_wraps": lambda i, j: j.int() + (2**31 - 20) < 0,
    "cast_wraps": lambda i, j: (j + (2**31 - 20)).int() < 0,
    "past_int32": lambda i, j: j.int() > 2**32 + 20,
    "far_diagonal": lambda i, j: (i + j >= 0).triu(2**62 + 2**61),
}


@pytest.mark.parametrize("queries", [KEYS, 1])
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.quick(3)
def test_a_mask_with_constants_at_the_ends(name, queries, device):
    fuses(hiding(MASKS[name]), *inputs(device, queries))


@pytest.mark.parametrize("queries", [KEYS, 1])
@pytest.mark.parametrize(
    ("mask", "numbers"),
    [
        (lambda i, j, n: j > n[0], [MAX]),
        (lambda i, j, n: j - i > n[0], [MAX]),
        (lambda i, j, n: j - i < n[0], [MIN]),
        (lambda i, j, n: j + n[0] > n[1], [-(2**62), MAX]),
        (lambda i, j, n: j + n[0] > n[1], [2**62, 2**62 + 20]),
        (lambda i, j, n: j.int() + n[0].int() < 0, [2**31 - 20]),
    ],
)
@pytest.mark.quick(2)
def test_a_mask_with_data_at_the_ends(mask, numbers, queries, device):
    fuses(hiding(mask), *inputs(device, queries), torch.tensor(numbers, device=device))


@pytest.mark.parametrize("spelling", ["mask", "bias", "shape"])
@pytest.mark.quick(1)
def test_a_symbolic_offset_near_the_end_of_int32(spelling, device):
    def attend(q, k, v, n):
        n = n.shape[0] if spelling == "shape" else n
        j = torch.arange(n, n + KEYS, device=q.device)
        s = q @ k.mT / 4
        s = s + j % 7 if spelling == "bias" else s.masked_fill(j > j[:, None], -torch.inf)
        return s.softmax(-1) @ v

    tensors = inputs(device)
    for n in [5, 2**31 - 20, 2**40, *[-20, -(2**31) - 20] * (spelling != "shape")]:
        args = *tensors, torch.empty(n, 0, device=device) if spelling == "shape" else n
        fuses(attend, *args, dynamic=True)


NARROW = {
    "equals_255": (torch.int8, lambda x: x == 255),
    "below_200": (torch.int8, lambda x: x < 200),
    "above_minus_1": (torch.uint8, lambda x: x > -1),
    "int16_past_its_end": (torch.int16, lambda x: x >= 2**16 - 1),
    "beside_a_wide_scalar": (torch.int8, lambda x: x == x[0].long() + 256),
    "beside_a_half_scalar": (torch.int32, lambda x: x + 2049 > x[5].half() + 2048),
    "least_over_3": (torch.int32, lambda x: (x // 3) % 7),
    "least_int64_over_3": (torch.int64, lambda x: x.div(3, rounding_mode="floor") % 7),
    "least_int8_over_3": (torch.int8, lambda x: x // 3 % 5),
    "large_divisor": (torch.int32, lambda x: x % (2**30 - 1) % 5 + x // (2**30 - 1)),
    "wrapping_arithmetic": (torch.int8, lambda x: (x * 3 + 200 - x.abs() + (-x)) / 64),
    "wrapping_unsigned": (torch.uint8, lambda x: (5 - x * x - 300) / 64),
}


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.quick(3)
def test_narrow_integers_at_their_ends(name, device):
    dtype, bias = NARROW[name]
    ends = torch.iinfo(dtype)
    numbers = [ends.min, ends.min + 1, ends.min + 2, ends.max, ends.max - 1, 0, 1, -1 * dtype.is_signed]
    x = torch.tensor(numbers, dtype=dtype, device=device).repeat(KEYS // 8)
    fuses(biased(lambda i, j, x: bias(x)), *inputs(device), x)


@pytest.mark.parametrize("queries", [KEYS, 1])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.quick(1)
def test_a_bias_that_is_a_sum_of_integers(dtype, queries, device):
    counts = torch.randint(-2, 3, (queries, KEYS, 4), device=device).to(dtype)
    assert not fuses(biased(lambda i, j, counts: counts.sum(-1)), *inputs(device, queries), counts).misses


def test_a_condition_that_is_used_many_times_is_read_once():
    i, j = (tm.index(ix.Axis(name, KEYS)) for name in "ij")
    mask = causal = tm.apply("le", j, i)
    for _ in range(12):
        mask = tm.apply("logical_and", mask, mask)
    bias = tm.where(mask, tm.const(0.0, torch.float32), -torch.inf)
    assert masks.conjuncts(mask) == masks.unmasked(bias + bias + (bias + bias), frozenset())[0] == [causal]


def test_a_mask_that_is_joined_with_its_transpose_many_times(device):
    def symmetric(i, j, mask):
        for _ in range(24):
            mask = mask & mask.mT
        return ~mask

    mask = (torch.rand(KEYS, KEYS, device=device) < 0.8).fill_diagonal_(True)
    fuses(hiding(symmetric), *inputs(device), mask)
