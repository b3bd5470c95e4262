"""Indices and integers at the ends of their range give eager's result, or raise where it does."""

import contextlib
import random

import pytest
import torch

from fusion_backend import listening
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.indices import USES, attend, positions, qkv
from tests.support.properties import programs
from tests.support.running import compiled

pytestmark = pytest.mark.usefixtures("without_inductor")

KEYS, ENTRIES = 24, 12
DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def ends(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return [least, least + 1, least + KEYS // 2, most - KEYS // 2, most - 1, most]


def assert_equals_eager(function, pattern, calls):
    """`function` fuses, and for the inputs of each of `calls` has eager's result or its error."""
    fused = compiled(function, dynamic=False)
    with listening.collecting() as report:
        for inputs in calls:
            try:
                expected = function(*inputs)
            except (IndexError, RuntimeError):
                with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
                    fused(*inputs)
            else:
                assert_accurate(fused(*inputs), expected, in_float64(function, *inputs), rtol=1e-4, atol=1e-5)
    assert {match.pattern for match in report.matches} == {pattern}, report


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", USES)
@pytest.mark.quick(1)
def test_an_index_at_an_end_in_respelt_code(name, seed):
    rng, use = random.Random(f"{name} {seed}"), USES[name]
    program = programs.Program(use.function, *use.inputs(0))
    edges = [0, use.size - 1, use.size, -1, -use.size, -use.size - 1]
    far = [*(end for dtype in DTYPES for end in ends(dtype)), *(2**bits + 1 for bits in (8, 16, 32))]
    for _ in range(rng.randint(1, 3)):
        program.change(programs.respell, rng)
    numbers = [*rng.sample(edges, 2), *rng.sample(far, 4)]
    print(program, numbers)
    calls = []
    for number in numbers:
        with contextlib.suppress(RuntimeError, ValueError):  # The indices' dtype cannot hold it.
            calls.append(program.in_its_order(use.inputs(number)))
    assert_equals_eager(program.module.forward, use.pattern, calls)


# Eager's division by 0 raises, and that of the least integer by -1 ends the process.
OPERATIONS = [
    *("({a} + {b})", "({a} - {b})", "({a} * {b})", "({a} ^ {b})", "torch.maximum({a}, {b})"),
    *("({a} + {n})", "({n} - {a})", "({a} * {n})", "({a} & {n})", "{a}.clamp(max={n})"),
    *("({a} // {d})", "({a} % {d})", "{a}.div({d}, rounding_mode='trunc')", "({a} >> 3)", "({a} << 5)"),
    *("(-{a})", "{a}.abs()", "{a}.to({dtype})", "{a}.to({dtype})", "torch.where({a} < {n}, {a}, {b})"),
]
ROLES = [
    "attend(q, k, v, live=(j == i) | ({a} < {n}))",
    "attend(q, k, v, live=(j == i) | ({a} >= {b}))",
    "attend(q, k, v, live=(j <= i) & ({a} > {b}))",
    "attend(q, k, v, {a} % 7)",
    "attend(q, k, v, {a}.sign())",
    "attend(q, k, v, table[{a}.long() % 12])",
    "attend(q, k, v, table[{a}.long().clamp(max=11)])",
]


def filled(rng, template, depth):
    """`template` with drawn numbers, and with expressions of up to `depth` operations for `a` and `b`."""
    a, b = (
        filled(rng, rng.choice(OPERATIONS), depth - 1)
        if depth and rng.random() < 0.7
        else rng.choice(["i", "j", "(j - i)", "per_key", "per_key", "one"])
        for _ in "ab"
    )
    n = rng.choice([*ends(rng.choice(DTYPES)), -1, 3])
    return template.format(a=a, b=b, n=n, d=rng.choice([3, -3, 16, 126]), dtype=rng.choice(DTYPES))


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.quick(2)
def test_random_integer_arithmetic_in_attention(seed):
    rng = random.Random(seed)
    dtypes, tensors = rng.choices(DTYPES, k=2), [*qkv(rng.choice([1, KEYS]), KEYS), torch.randn(ENTRIES)]

    def integers(count, dtype):
        return torch.tensor(rng.choices([*ends(dtype), 0, 1, 5], k=count), dtype=dtype)

    source = filled(rng, rng.choice(ROLES), depth=2)
    while not runs(source, *tensors, *(torch.ones(1, dtype=dtype) for dtype in dtypes)):
        source = filled(rng, rng.choice(ROLES), depth=2)
    calls = [[*tensors, integers(KEYS, dtypes[0]), integers(1, dtypes[1])] for _ in range(3)]
    print(source, *(call[-2:] for call in calls))
    assert_equals_eager(function_of(source), "attention", calls)


def function_of(source):
    block = eval(f"lambda q, k, v, table, per_key, one, i, j: {source}", {"attend": attend, "torch": torch})
    return lambda q, k, *others: block(q, k, *others, *positions(q, k))


def runs(source, *inputs):
    """Eager refuses some constants that a dtype cannot hold."""
    with contextlib.suppress(IndexError, RuntimeError):
        return function_of(source)(*inputs) is not None
    return False
