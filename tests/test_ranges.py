"""Floats are not reals: no rewrite may overflow, flush to zero, cancel constants or lose a type."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import explain
from fusion_backend.testing import assert_fuses
from tests.support.contractions import long_sum, long_sum_inputs, per_head
from tests.support.mhc.post import post_inputs
from tests.support.mhc.spellings import block, mhc_inputs
from tests.support.patterns import registered, rms_norm, two
from tests.support.ranges import INVARIANT, SCALED, assert_trains, positive
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("calls")


@pytest.mark.parametrize("name", SCALED)
def test_a_scale_stays_on_its_operand(name):
    function, dtype, magnitudes, upstream = SCALED[name]
    inputs = positive(long_sum_inputs(dtype=dtype), *magnitudes)
    assert_trains(function, *inputs, upstream=upstream, patterns=["einsum"])


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_scales_of_float8_operands_are_not_multiplied_together(blocks):
    def product(x, w, x_scale, w_scale):
        x, w = (t.float().unflatten(-1, (blocks, -1)) * s for t, s in ((x, x_scale), (w, w_scale)))
        return per_head(x.flatten(-2), w.flatten(-2))

    codes = [torch.full(shape, 448.0).to(torch.float8_e4m3fn) for shape in [(5, 3, 32), (3, 6, 32)]]
    scales = [torch.full((*t.shape[:2], blocks, 1), s) for t, s in zip(codes, (1e-23, 1e-22), strict=True)]
    assert assert_fuses(product, *codes, *scales, patterns=["einsum"], rtol=1e-5).output.all()


@pytest.mark.parametrize(
    ("function", "shapes", "patterns", "options"),
    [
        (torch.addbmm, [(5, 7), (3, 5, 16), (3, 16, 7)], ["einsum"], {}),
        (torch.addmm, [(5, 7), (5, 48), (48, 7)], [], INVARIANT),
    ],
)
def test_alpha_follows_the_sum_in_the_backward_pass(function, shapes, patterns, options):
    inputs = positive([torch.randn(shape).half() for shape in shapes], 1, 100, 100)
    assert_trains(
        lambda *args: function(*args, alpha=1e-3), *inputs, upstream=1e-5, patterns=patterns, options=options
    )


@pytest.mark.parametrize("options", [{}, INVARIANT])
def test_a_product_times_an_alpha_of_zero_spreads_no_nan(options):
    a, b = long_sum_inputs(dtype=torch.float32)
    a[0, 0, 0] = torch.nan
    report = assert_fuses(
        lambda c, a, b: torch.addbmm(c, a, b.mT, alpha=0),
        torch.randn(5, 7),
        a,
        b,
        patterns=[],
        options=options,
    )
    assert report.output.isfinite().all()


def test_a_comparison_in_place_gives_floats():
    def function(a, b):
        t = long_sum(a, b)
        return t.clone().gt_(0) + (t * 2).gt_(0)

    assert assert_fuses(function, *long_sum_inputs(), patterns=["einsum"]).output.max() == 2


def test_a_sum_of_floats_as_integers_is_exact_under_invariance():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not batch invariant")
        assert_fuses(
            lambda x: x.sum(-1, dtype=torch.int64),
            torch.randn(3, 40) * 1e9,
            patterns=[],
            options=INVARIANT,
        )


def test_a_post_steps_gate_and_its_scale_are_multiplied_in_float32():
    def step(y, x, post, comb):
        return post[..., None] * y[..., None, :] * 1e-4 + comb @ x

    inputs = positive([t.half() for t in post_inputs(3, hidden=8)], 1e4, 1e-2, 1e-4, 1e-2)
    assert_trains(step, *inputs, upstream=100, patterns=["mhc_post"])


def test_a_post_step_whose_scale_is_as_wide_as_its_gate_is_a_miss():
    def step(y, x, post, comb, scale):
        return post[..., None] * y[..., None, :] * scale + comb @ x

    inputs = positive(post_inputs(3, dtype=torch.float32), 1e-30, 1, 1e30, 1)
    [miss] = assert_fuses(step, *inputs, torch.tensor(1e20), patterns=[]).misses
    assert "Apply it to `post`" in miss.reason


def test_a_pre_steps_squares_keep_a_constant_that_holds_them_in_range():
    def logits(x, w):
        flat = x.flatten(-2)
        return flat @ w.T * (flat / 1e20 * flat).mean(-1, keepdim=True).rsqrt() * 1e-10

    x, *weights = mhc_inputs(3, dtype=torch.float32)
    [miss] = assert_fuses(block(logits), x * 1e20, *weights, patterns=[]).misses
    assert miss.pattern == "mhc_pre"


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


ROUNDS = 1.5 * 2**23
# A pattern, code that equals it over the reals, a dtype, and the magnitudes at which the two differ.
RISKY = {
    "a scale and a sum": (
        lambda a, b: (a @ b) * 1e-3,
        lambda a, b: (a * 1e-3) @ b,
        torch.float16,
        (300, 300),
    ),
    "in float32": (lambda a, b: (a @ b) / 1e20, lambda a, b: a @ (b / 1e20), torch.float32, (1e20, 1e20)),
    "into the sum": (lambda a, b: (a * 1e-4) @ b, lambda a, b: a @ b * 1e-4, torch.float16, (1e-4, 1e4)),
    "regrouped": (lambda a, b: a * a * b, lambda a, b: a * (a * b), torch.bfloat16, (1e25, 1e-25)),
    "a mean of two": (lambda a, b: (a + b) / 2, lambda a, b: a / 2 + b / 2, torch.float16, (14000, 14000)),
    "a norm's upcast": (lambda x, w: rms_norm(x, w, 1e-6), llama_norm, torch.float16, (300, 1)),
    "inside one op": (
        lambda x, w: rms_norm(x, 1, 1e-6) * w,
        lambda x, w: F.rms_norm(x, (8,), None, 1e-6) * w,
        torch.float16,
        (300, 1),
    ),
}


@pytest.mark.parametrize("name", RISKY)
def test_a_pattern_that_leaves_the_range_is_a_miss(name):
    pattern, function, dtype, magnitudes = RISKY[name]
    inputs = positive([t.to(dtype) for t in two(8, 8)], *magnitudes)
    assert not torch.allclose(pattern(*inputs), function(*inputs), rtol=0.25, atol=0)
    with registered(pattern, lambda: two(4, 4)):
        [miss] = assert_fuses(function, *inputs, patterns=[]).misses
    assert "overflow or flush to zero" in miss.reason


def test_a_pattern_whose_terms_overflow_before_they_cancel_is_a_miss():
    a, b = torch.tensor([[[256.0, 256.0]] * 3, [[256.0, -255.0]] * 3]).half()
    with registered(lambda a, b: (a * b).sum(-1)):
        report = assert_fuses(lambda a, b: (a.float() * b).sum(-1).half(), a, b, patterns=[])
    assert report.output.tolist() == [256] * 3
    assert "overflow or flush to zero" in report.misses[0].reason


def test_a_pattern_with_more_range_than_the_code_matches():
    with registered(llama_norm):
        assert_fuses(lambda x, w: rms_norm(x, w, 1e-6), *(t.half() for t in two()), patterns=["mine"])


def test_a_scale_enters_a_product_only_in_inference():
    def function(a, b):
        return a @ b / 16

    with registered(lambda a, b: (a / 16) @ b, lambda: two(4, 4)):
        assert_fuses(function, *two(8, 8), patterns=["mine"], atol=1e-6)
        assert_trains(function, *positive(two(8, 8), 1, 1e19), upstream=1e19, patterns=[])


def test_a_captured_scale_does_not_cross_a_product():
    with registered(lambda a, b, s: (a @ b) * s, lambda: (*two(4, 4), 2.0)) as seen:
        inputs = positive([t.half() for t in two(8, 8)], 300, 300)
        assert_fuses(lambda a, b: (a * 1e-3) @ b, *inputs, patterns=["mine"])
    assert {args[2] for args in seen} == {1.0}


@pytest.mark.parametrize(
    ("count", "pattern"),
    [
        (0, lambda a, b: a + b + 1),
        (0, lambda a, b: a + b + ROUNDS - (ROUNDS - 1)),
        (1, lambda a, b: b + (ROUNDS + a - (ROUNDS - 1))),
    ],
)
def test_constants_do_not_cancel(count, pattern):
    def rounding(a, b):
        return (a + ROUNDS) - (ROUNDS - 1) + b

    a, b = two()
    with registered(pattern):
        report = explain(rounding, options=INTERPRET)(a, b)
    assert torch.equal(report.output, rounding(a, b))
    assert len(report.matches) == count
