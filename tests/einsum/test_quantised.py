"""Products with a quantised weight read its codes, in any format."""

import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from fusion_backend import explain, ops
from fusion_backend.testing import (
    assert_batch_invariant,
    assert_fuses,
    assert_snapshot,
    compile_kernels,
    record_launches,
)
from tests.support.formats import (
    FORMATS,
    assert_reads_in_place,
    in_groups,
    linear_over,
    nibbles,
    scales,
    words,
)
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("without_inductor")
INVARIANT = {"fusion.batch_invariant": True}


def fuses(function, x, weight, *rest, **options):
    with record_launches() as launched:
        report = assert_fuses(function, x, weight, *rest, patterns=["einsum"], **options)
    assert not report.misses
    assert_reads_in_place(launched, weight)
    return launched


def reasons(function, *inputs):
    report = explain(function, options=INTERPRET, dynamic=False)(*inputs)
    assert not report.matches
    return [miss.reason for miss in report.misses]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.quick(6)
def test_each_format_is_read_as_it_is_stored(name):
    fuses(*linear_over(name, rows=3, outputs=48, width=512))


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("exponents", [(120, 130), (0, 3), (250, 256)], ids=str)
@pytest.mark.quick(1)
def test_transformers_own_decoder_of_mxfp4_fuses(exponents):
    """It writes through a slice of all its result, and scales with `ldexp(..., out=)`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def linear(x, weight):
        return x @ convert_moe_packed_tensors(*weight)[0]

    # The codes stand for 0 and ±0.5, which the largest exponent leaves finite.
    weight = words((1, 48, 4, 32), 2) & 0x99, torch.randint(*exponents, (1, 48, 4), dtype=torch.uint8)
    fuses(linear, (torch.randn(2, 128) * 2.0 ** ((127 - exponents[0]) // 2)).bfloat16(), weight)


def test_a_write_through_a_slice_of_everything_reaches_each_later_use():
    def linear(x, weight):
        codes, scale = weight
        decoded = codes * scale
        before, whole, first = decoded.sum(), decoded[:], decoded[:1]
        torch.mul(whole, 3, out=whole)
        return x @ decoded.T, before, decoded[:], first + 0

    inputs = torch.randn(2, 64), (words((16, 64), 1), torch.rand(16, 1))
    torch.testing.assert_close(compiled(linear)(*inputs), linear(*inputs))


def test_no_constant_is_added_to_a_pair_of_short_integers():
    """`ptxas` would drop it. The interpreter cannot show that."""
    linear, *inputs = linear_over("floats_put_together", rows=1, outputs=14336, width=1024)
    [binary] = compile_kernels(compiled(linear), *inputs)
    assert "add.s16x2" not in binary.ptx


@pytest.mark.parametrize(
    ("rows", "outputs", "width", "dtype"),
    [
        (1, 37, 96, torch.float16),
        (100, 70, 160, torch.bfloat16),
        (5, 33, 64, torch.float32),
        (2, 16, 2304, torch.bfloat16),  # a split sum
    ],
)
def test_odd_sizes(rows, outputs, width, dtype):
    fuses(*linear_over("in_groups_with_offsets", rows, outputs, width, dtype))


def scaled_afterwards(x, weight, bias):
    codes, scale = weight
    return F.linear(x, codes.to(x.dtype)) * scale.T.to(x.dtype) + bias


def packed_along_the_outputs(x, weight, bias):
    codes, scale = weight
    decoded = (nibbles(codes).to(x.dtype) - 8) * scale.repeat_interleave(32, 0).to(x.dtype)
    return torch.addmm(bias, x, decoded, alpha=0.5)


def weight_first(x, weight, bias):
    return (FORMATS["int8"][1](*weight).to(x.dtype) @ x.T).T + bias


def chosen_experts(x, weight, bias):
    *stored, chosen = weight
    decoded = FORMATS["two_in_a_byte"][1](*(part[chosen] for part in stored))
    return torch.einsum("tk,tenk->ten", x, decoded.to(x.dtype)) + bias


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (scaled_afterwards, lambda: FORMATS["int8"][0]((64, 128))),
        (packed_along_the_outputs, lambda: (words((128, 64), 2), scales((4, 64), 1))),
        (weight_first, lambda: FORMATS["int8"][0]((64, 128))),
        (chosen_experts, lambda: (*FORMATS["two_in_a_byte"][0]((5, 64, 128)), torch.randint(-5, 5, (3, 2)))),
    ],
)
def test_other_layouts_and_spellings(function, make):
    fuses(function, torch.randn(3, 128).bfloat16(), make(), torch.randn(64).bfloat16())


@pytest.mark.parametrize("entries", [16, 17, 32])
@pytest.mark.quick(2)
def test_a_table_that_is_also_read_at_a_fixed_place(entries):
    def linear(x, weight):
        packed, table = weight
        return F.linear(x, (table[nibbles(packed).long()] * table[-1]).to(x.dtype))

    fuses(linear, torch.randn(4, 128).bfloat16(), (words((32, 128), 2), torch.randn(entries)))


def test_a_weight_at_an_odd_address():
    function, x, (codes, scale) = linear_over("two_in_a_byte")
    shifted = torch.cat([codes.flatten()[:1], codes.flatten()])[1:].view_as(codes)
    assert_fuses(function, x, (shifted, scale), patterns=["einsum"])


def test_a_weight_that_is_overwritten_before_the_product_keeps_its_old_value():
    def function(x, codes, scale):
        weight = (nibbles(codes).float() - 8) * scale
        codes.zero_()
        return F.linear(x, weight)

    _, x, weight = linear_over("two_in_a_byte", dtype=torch.float32)
    expected = function(x, *(part.clone() for part in weight))
    torch.testing.assert_close(compiled(function)(x, *weight), expected)


@pytest.mark.parametrize("order", [(200, 7, 40, 300), (7, 40, 200, 300)])
def test_a_symbolic_number_of_rows_is_ours_only_while_it_is_small(order):
    function, _, weight = linear_over("int8", dtype=torch.float32)
    fast = compiled(function)
    for rows in order:
        torch._dynamo.mark_dynamic(x := torch.randn(rows, 128), 0)
        with record_launches() as launched:
            torch.testing.assert_close(fast(x, weight), function(x, weight))
        assert bool(launched) == (rows <= 64)


@pytest.mark.parametrize("most", [64, 1024])
def test_a_declared_range_of_rows_is_ours_only_if_all_of_it_is_small(most):
    function, _, weight = linear_over("int8", dtype=torch.float32)
    torch._dynamo.mark_dynamic(x := torch.randn(8, 128), 0, min=2, max=most)
    with record_launches() as launched:
        torch.testing.assert_close(compiled(function)(x, weight), function(x, weight))
    assert bool(launched) == (most == 64)


def test_under_dynamic_shapes_only_the_width_is_fixed():
    function, x, weight = linear_over("nvfp4", outputs=48, dtype=torch.float32)
    fuses(function, x, weight, dynamic=True)
    fast = compiled(function, dynamic=True)
    fast(x, weight)
    _, x, weight = linear_over("nvfp4", rows=7, outputs=80, dtype=torch.float32)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fast(x, weight), function(x, weight))
    _, x, weight = linear_over("nvfp4", rows=7, outputs=80, width=64, dtype=torch.float32)
    torch.testing.assert_close(fast(x, weight), function(x, weight))


def test_what_is_left_to_inductor_says_why():
    assert "more than 128 rows" in reasons(*linear_over("int8", rows=129))[0]
    assert "multiple of 32" in reasons(*linear_over("int8", width=48))[0]
    function, x, weight = linear_over("int8")
    assert "backward pass" in reasons(function, x.requires_grad_(), weight)[0]


def test_pixels_are_no_weight():
    layer = torch.nn.Linear(64, 8).requires_grad_(False)
    assert not reasons(lambda pixels: layer(pixels / 255), words((4, 64), 1))


def test_under_batch_invariance_any_number_of_rows_is_ours():
    function, x, weight = linear_over("in_groups_with_offsets", rows=70)
    fuses(function, x, weight, options=INVARIANT)
    fast = torch.compile(lambda x: function(x, weight), backend="fusion", options=INTERPRET | INVARIANT)
    assert_batch_invariant(fast, x, sizes=(2, 70))


@pytest.mark.parametrize("capability", [90, 89, 100])
@pytest.mark.parametrize("name", ["nvfp4", "int8", "in_groups_with_offsets", "float8"])
@pytest.mark.quick(1)
def test_under_batch_invariance_every_tile_takes_its_elements_in_order(name, capability):
    """A `kWidth` above 2 permutes the sum, which the interpreter cannot show."""
    for rows in (2, 200):
        if name == "float8":
            function, weight = (
                functools.partial(ops.einsum, "mk,nk->mn"),
                torch.zeros(1024, 1024, dtype=torch.float8_e4m3fn),
            )
            x = torch.zeros(rows, 1024, dtype=weight.dtype)
        else:
            function, x, weight = linear_over(name, rows, outputs=1024, width=1024)
        fast = torch.compile(function, backend="fusion", dynamic=False, options=INTERPRET | INVARIANT)
        [binary] = compile_kernels(fast, x, weight, capability=capability)
        assert "mma" in binary.ptx
        assert set(re.findall(r"kWidth = (\d+)", binary.ttgir)) <= {"2"}


def test_under_batch_invariance_rows_and_scales_get_their_gradients():
    function, x, (codes, scale) = linear_over("two_in_a_byte", dtype=torch.float32)
    assert_gradients(
        lambda x, scale: function(x, (codes, scale)),
        x.requires_grad_(),
        scale.requires_grad_(),
        patterns=["einsum"],
        options=INVARIANT,
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.quick(1)
def test_each_format_compiles_for_hopper_without_spills(name):
    function, *inputs = linear_over(name, rows=16, outputs=14336, width=4096, device="meta")
    inputs = tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="cpu"), inputs)
    assert not any(binary.spilled_bytes for binary in compile_kernels(compiled(function), *inputs))


def test_a_table_compiles_in_a_kernel_with_bands():
    function, x, weight = linear_over("nvfp4", rows=40, outputs=1024, width=256)
    torch._dynamo.mark_dynamic(x, 0)
    [binary] = compile_kernels(compiled(function), x, weight)
    assert "band" in binary.kernel.source


def test_a_scale_is_loaded_once_where_its_group_is_longer_than_a_step():
    def linear(x, weight):
        return F.linear(x, in_groups(nibbles(weight[0]) - 8.0, weight[1]).to(x.dtype))

    weight = words((32, 1024), 2), scales((32, 1024), 512)
    [launch] = fuses(linear, torch.randn(2, 1024).bfloat16(), weight)
    assert re.search(r"scale_ptr \+ row \* 2 \+ step // 2\)", launch.kernel.source)


def test_snapshot():
    launched = fuses(*linear_over("halves_of_each_group", rows=16, outputs=64, width=512))
    assert_snapshot([launch.kernel for launch in launched], "quantised_weight")


WRAPPING = {
    "after a clamp": (torch.uint8, lambda x: (x >> 4).clamp(max=12) * 40),
    "after a choice": (torch.int8, lambda x: torch.where(x > 0, x >> 1, 90) + 100),
    "in a shift": (torch.int16, lambda x: (x & 15).clamp(min=2) << 13),
    "the lowest number": (torch.int8, lambda x: (x >> 1) + 128),
    "the lowest int32": (torch.int32, lambda x: ((x >> 1) + -(2**31)) >> 24),
    "an unsigned negation": (torch.uint8, lambda x: -(x >> 4)),
}


@pytest.mark.parametrize("name", WRAPPING)
def test_integers_wrap_in_their_own_type(name):
    dtype, decode = WRAPPING[name]

    def function(x, packed):
        return x @ decode(packed).float().T

    inputs = torch.eye(32), words((32, 32), 1, dtype)
    with record_launches() as launched:
        assert torch.equal(compiled(function)(*inputs), function(*inputs))
    assert launched


def test_one_byte_that_serves_a_whole_row():
    def function(x, packed):
        return x @ nibbles(packed.expand(32, 32)).half().T

    assert_fuses(function, torch.eye(64).half(), words((32, 1), 1), patterns=["einsum"])


def test_a_contraction_still_fuses_where_decoding_would_not():
    def function(x, codes):
        return torch.einsum("bhr,hdr->bhd", x, codes * 0.1)

    inputs = torch.randn(70, 4, 20), words((4, 16, 20), 1, torch.int8)
    assert_fuses(function, *inputs, patterns=["einsum"], atol=1e-4)


def random_decoding(rng):
    """Integer code on a word: a few masks, shifts, offsets, casts and choices."""
    steps = [
        rng.choice([
            lambda x, n: x & n, lambda x, n: x & (1 << n % 7 + 1) - 1, lambda x, n: x ^ n, lambda x, n: x | n,
            lambda x, n: x >> n % 9, lambda x, n: x >> n % 40, lambda x, n: x << n % 9, lambda x, n: ~x,
            lambda x, n: x - n, lambda x, n: x // (n + 1), lambda x, n: x % (n + 1),
            lambda x, n: torch.where(x > n % 9, x - 16, x), lambda x, n: torch.where(x > n % 9, x, n),
            lambda x, n: x.clamp(max=n), lambda x, n: x * n, lambda x, n: -x, lambda x, n: x + 128,
            lambda x, n: x.to((torch.int8, torch.uint8, torch.int16, torch.int32)[n % 4]),
        ])
        for _ in range(rng.randrange(1, 5))
    ]  # fmt: skip
    numbers = [rng.choice([1, 2, 3, 4, 7, 8, 15, 16, rng.randrange(127)]) for _ in steps]

    def decode(x):
        for step, number in zip(steps, numbers, strict=True):
            x = step(x, number)
        return x.float()

    return decode


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.parametrize("decoded", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.quick(5)
def test_any_integer_code_decodes_exactly_as_in_eager(seed, decoded):
    rng = random.Random(seed)
    low, high, join = random_decoding(rng), random_decoding(rng), rng.choice([torch.stack, torch.cat])
    dtype = rng.choice([torch.uint8, torch.int8, torch.int16, torch.int32])

    def function(x, packed):
        return x @ join([low(packed & 127), high(packed >> 2)], -1).flatten(1).T.to(x.dtype)

    inputs = torch.eye(32, dtype=decoded), words((32, 16), 1, dtype)
    with record_launches() as launched:
        assert torch.equal(compiled(function)(*inputs), function(*inputs))
    assert launched or function(*inputs).unique().numel() <= 2  # All bits were shifted out.
