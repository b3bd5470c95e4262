"""Attention over the formats of caches that people ship."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_flatten

from fusion_backend import explain
from fusion_backend.codegen.device import GPUS
from fusion_backend.testing import (
    assert_batch_invariant,
    assert_fuses,
    assert_snapshot,
    compile_kernels,
    in_float64,
    record_launches,
)
from tests.support.attention.caches import TOLERANCE
from tests.support.formats import (
    FORMATS,
    assert_reads_in_place,
    attention_over,
    latent_chosen_after_decoding,
    latent_chosen_before_decoding,
    latent_inputs,
    whole_latent,
    words,
)
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("without_inductor")


def fuses(function, *inputs, **options):
    with record_launches() as launched:
        report = assert_fuses(function, *inputs, patterns=["quantized_attention"], **TOLERANCE, **options)
    assert not report.misses
    return launched


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.quick(8)
def test_each_format_is_read_as_it_is_stored(name):
    function, q, keys, values, used = attention_over(name)
    assert_reads_in_place(fuses(function, q, keys, values, used), keys, values)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (latent_chosen_before_decoding, torch.uint8),
        (whole_latent, torch.uint8),
        (latent_chosen_after_decoding, torch.float8_e4m3fn),
    ],
)
def test_a_latent_is_read_in_place_and_gives_its_logsumexp(function, dtype):
    q, cache, *rest = latent_inputs(dtype=dtype)
    assert_reads_in_place(fuses(function, q, cache, *rest), (cache,))


@pytest.mark.parametrize("heads", [3, 70])
@pytest.mark.quick(1)
def test_a_wide_latent_is_decoded_once_for_both_products(heads):
    [walk, _] = fuses(whole_latent, *latent_inputs(heads=heads, tokens=45, width=512, batch=1))
    assert "v = k0" in walk.kernel.source


@pytest.mark.parametrize(("bits", "entries"), [(2, 4), (2, 3), (4, 16), (4, 11), (4, 20), (8, 256)])
@pytest.mark.quick(2)
def test_tables_of_any_size_and_zeros_that_decode_to_nan(bits, entries):
    def attend(q, words, table, divisor):
        codes = (words[..., None] >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(-2).long()
        cache = (table[codes.clamp(max=entries - 1)] / divisor).to(q.dtype)
        return F.scaled_dot_product_attention(q, cache.flip(2), cache)

    words = torch.randint(256, (1, 2, 37, 8 * bits), dtype=torch.uint8)
    divisor = (torch.rand(1, 2, 37, 4) + 1).repeat_interleave(16, -1)
    fuses(attend, torch.randn(1, 2, 1, 64).bfloat16(), words, torch.randn(entries), divisor)


@pytest.mark.parametrize("spelling", ["assignment", "index_copy_", "integer"])
def test_the_exact_new_token_written_over_the_decoded_cache(spelling):
    _, q, keys, values, _ = attention_over("int8")
    position, new = torch.tensor([5]), torch.randn(2, 2, 2, 1, 64).bfloat16()

    def attend(q, keys, values, new, position):
        k, v = ((codes * scale).to(q.dtype) for codes, scale in (keys, values))
        for cache, exact in zip((k, v), new, strict=True):
            if spelling == "assignment":
                cache[:, :, position] = exact
            elif spelling == "integer":
                cache[:, :, -75] = exact[:, :, 0]
            else:
                cache.index_copy_(2, position, exact)
        return F.scaled_dot_product_attention(q, k, v, torch.arange(80)[None] <= position, enable_gqa=True)

    assert_reads_in_place(fuses(attend, q, keys, values, new, position), keys, values)


def test_a_write_to_one_of_the_heads_that_share_a_cache_reaches_them_all():
    def attend(q, keys, values, new):
        k, v = ((codes * scale).to(q.dtype).expand(-1, 4, -1, -1) for codes, scale in (keys, values))
        k[:, 0, 5] = v[:, 0, 5] = new
        return (q @ k.mT / 8).softmax(-1) @ v

    _, q, keys, values, _ = attention_over("int8", heads=(4, 1), tokens=16, dtype=torch.float32)
    inputs = q, keys, values, torch.randn(64) * 9
    torch.testing.assert_close(compiled(attend)(*inputs), attend(*inputs), rtol=1e-4, atol=1e-4)


def test_a_long_way_to_the_queries_does_not_hide_the_codes():
    def attend(q, keys, values):
        k, v = (FORMATS["two_in_a_byte"][1](*cache).to(q.dtype)[:, :, :12] for cache in (keys, values))
        q = torch.cat([(part * 2).tanh() for part in q.split(1, -1)], -1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    fuses(attend, *attention_over("two_in_a_byte", heads=(2, 2), queries=12, tokens=16, size=32)[1:4])


def test_weights_zeroed_after_the_softmax_where_the_mask_was():
    def attend(q, keys, values, used):
        k, v = (FORMATS["two_in_a_byte"][1](*cache).repeat_interleave(2, 1) for cache in (keys, values))
        dead = torch.arange(80) >= used[:, None, None, None] - 7  # all of the first sequence
        weights = (q.float() @ k.mT / 8).masked_fill(dead, -math.inf).softmax(-1)
        return weights.masked_fill(dead, 0.0) @ v

    fuses(attend, *attention_over("two_in_a_byte")[1:])


SOME = [
    "two_in_a_byte",
    "with_zero_points",
    "nvfp4",
    "eight_in_a_word",
    "halves_joined",
    "in_groups_with_offsets",
]


@pytest.mark.parametrize("name", SOME)
@pytest.mark.quick(1)
def test_many_queries(name):
    fuses(*attention_over(name, queries=140, batch=1, tokens=48, size=32))


@pytest.mark.parametrize("name", SOME)
@pytest.mark.slow
def test_a_head_that_is_no_power_of_two_and_symbolic_sizes(name):
    fuses(*attention_over(name, heads=(6, 2), size=96, tokens=37, batch=3), dynamic=True)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.quick(1)
def test_queries_and_scales_get_their_gradients(name):
    function, q, keys, values, used = attention_over(name, queries=3, size=32, tokens=24, dtype=torch.float32)
    learned = [cache[1].float().requires_grad_() for cache in (keys, values)]

    def attend(q, key_scales, value_scales):
        return function(q, (keys[0], key_scales, *keys[2:]), (values[0], value_scales, *values[2:]), used)

    assert_gradients(attend, q.requires_grad_(), *learned, patterns=["quantized_attention"])


@pytest.mark.parametrize("name", SOME)
@pytest.mark.quick(1)
def test_bits_do_not_depend_on_the_batch(name):
    function, *inputs = attention_over(name, batch=3, size=32, tokens=40)
    leaves, layout = tree_flatten(inputs)
    fast = torch.compile(function, backend="fusion", options=INTERPRET | {"fusion.batch_invariant": True})
    assert_batch_invariant(lambda *own: fast(*layout.unflatten(own)), *leaves, sizes=(3,))


@pytest.mark.parametrize("name", ["two_in_a_byte", "scales_in_the_same_row"])
@pytest.mark.parametrize("offset", [4, 1])
@pytest.mark.quick(2)
def test_a_cache_in_the_rows_of_a_wider_tensor(name, offset):
    function, q, keys, values, used = attention_over(name)
    offset += offset % 2 * (name == "scales_in_the_same_row")  # PyTorch views only even bytes as float16.
    keys, values = ((F.pad(own[0], (offset, 0))[..., offset:], *own[1:]) for own in (keys, values))
    fuses(function, q, keys, values, used)


@pytest.mark.parametrize(
    "name", ["two_in_a_byte", "with_zero_points", "with_offsets", "in_groups_with_offsets"]
)
@pytest.mark.parametrize("magnitude", [1e-20, 1e15])
@pytest.mark.quick(2)
def test_scales_of_any_size_and_nan_past_the_length(name, magnitude):
    function, q, keys, values, used = attention_over(name)
    for cache in (keys, values):
        for part in cache[1 : 2 + name.endswith("with_offsets")]:
            part *= magnitude
    q /= magnitude
    expected = in_float64(function, q, keys, values, used) / magnitude
    for cache in (keys, values):
        cache[1][0, :, used[0] :] = math.nan
    found = compiled(function)(q, keys, values, used) / magnitude
    torch.testing.assert_close(found.double(), expected, rtol=2e-2, atol=5e-3)


@pytest.mark.parametrize("zero", [0, 8, 15])
@pytest.mark.parametrize("tokens", [10, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.quick(3)
def test_values_within_a_step_of_their_zero_point_are_as_accurate_as_eagers(zero, tokens, dtype):
    """The sum over the codes and the sum over the zero points cancel most there."""
    function, q, keys, (_, scale, _), used = attention_over("with_zero_points", tokens=tokens, dtype=dtype)
    codes = (zero + torch.randint(-1, 2, (2, *keys[0].shape))).clamp(0, 15).to(torch.uint8)
    values = codes[0] | codes[1] << 4, scale, torch.full_like(scale, zero)
    assert_fuses(function, q, keys, values, used, patterns=["quantized_attention"])


@pytest.mark.parametrize("name", ["with_zero_points", "with_offsets"])
@pytest.mark.parametrize(("code", "scale"), [(0, 1.0), (15, -1.0), (5, 1.0), (5, 0.0)])
@pytest.mark.quick(3)
def test_a_token_of_zeros_with_any_scale_does_not_spoil_small_values(name, code, scale):
    """Quantisers give such a token a scale of 1, which is far larger than the others' here."""
    function, q, keys, values, used = attention_over(name, tokens=32)
    for part in values[1 : 2 + (name == "with_offsets")]:
        part /= 1024
    for part, number in zip(
        values, (17 * code, scale, -code * scale if name == "with_offsets" else code), strict=True
    ):
        part[:, :, :4] = number
    assert_fuses(function, q, keys, values, used, patterns=["quantized_attention"])


@pytest.mark.parametrize("name", ["two_in_a_byte", "with_zero_points", "with_offsets"])
@pytest.mark.quick(1)
def test_scales_for_each_token_are_loaded_ahead_and_stay_out_of_the_products(name):
    function, q, *caches, used = attention_over(name, heads=(32, 8), tokens=1024, size=128)
    caches = [(codes, *(scale.bfloat16() for scale in scales)) for codes, *scales in caches]
    [walk, _] = compile_kernels(compiled(function), q, *caches, used)
    loop = walk.ttgir.partition("scf.for")[2].partition("scf.yield")[0]
    assert loop.count("tt.dot") == 1 + 4  # the keys, and one for each plane of the values
    assert "tt.load" not in loop
    assert "bf16x2" not in walk.ptx


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_infinity_in_the_last_value_stays_one(dtype):
    def attend(q, keys, values):
        k, v = (FORMATS["fp8_in_groups"][1](*cache).to(q.dtype) for cache in (keys, values))
        return (q @ k.mT / 8).softmax(-1) @ v

    _, q, keys, values, _ = attention_over("fp8_in_groups", heads=(2, 2), tokens=37, dtype=dtype)
    values[1][:, :, -1, 0] = math.inf
    fuses(attend, q, keys, values)


def scaled_by_channel_and_block(bits, queries):
    """As KIVI stores keys: no two codes of a word share a scale."""

    def attend(q, *caches):
        k, v = (
            (packed[..., None] >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(-2)
            * scale.repeat_interleave(32, 2)
            + offset.repeat_interleave(32, 2)
            for packed, scale, offset in caches
        )
        return F.scaled_dot_product_attention(q, k.to(q.dtype), v.to(q.dtype), enable_gqa=True)

    caches = [(words((1, 1, 2048, 128), 8 // bits), *torch.rand(2, 1, 1, 64, 128)) for _ in "kv"]
    return attend, torch.randn(1, queries, 1, 128).bfloat16(), *caches


@pytest.mark.parametrize(
    ("make", "capability"),
    [
        (lambda: scaled_by_channel_and_block(4, 64), 90),
        (lambda: scaled_by_channel_and_block(4, 4), 89),
        (lambda: scaled_by_channel_and_block(2, 4), 90),
        (lambda: (whole_latent, *latent_inputs(heads=64, tokens=1024, width=384, rotary=64)), 90),
    ],
)
@pytest.mark.quick(1)
def test_scales_that_are_loaded_for_each_element_fit_in_shared_memory(make, capability):
    function, *inputs = make()
    [walk, _] = compile_kernels(compiled(function), *inputs, capability=capability)
    assert walk.shared_memory <= GPUS[capability].shared_memory


def test_packed_codes_under_a_finite_mask_are_skipped_too():
    def attend(q, keys, values, mask):
        k, v = (FORMATS["two_in_a_byte"][1](*cache).to(q.dtype) for cache in (keys, values))
        return (q @ k.mT / 8 + mask).softmax(-1) @ v

    _, q, keys, values, _ = attention_over("two_in_a_byte", heads=(2, 2), tokens=200)
    [walk, _] = fuses(attend, q, keys, values, torch.where(torch.arange(200) < 70, 0.0, -1e9).to(q.dtype))
    assert "pending" in walk.kernel.source


def test_pages_of_packed_codes():
    def attend(q, pool, table):
        k, v = (FORMATS["two_in_a_byte"][1](*pool)[own].flatten(1, 2)[:, None].to(q.dtype) for own in table)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    pool = FORMATS["two_in_a_byte"][0]((12, 16, 64))
    launched = fuses(attend, torch.randn(2, 4, 1, 64).bfloat16(), pool, torch.randint(12, (2, 2, 5)))
    assert_reads_in_place(launched, pool)


def rotated(k, v, q, matrix):
    return F.scaled_dot_product_attention(q, k @ matrix, v)


def projected(k, _, q, matrix):
    return (q @ F.linear(k, matrix).mT).softmax(-1) @ F.linear(k, matrix.T)


def flexible(k, v, q, _):
    return flex_attention(q, k, v)


@pytest.mark.parametrize(
    ("rest", "cause"), [(rotated, "by a matrix"), (projected, "by a matrix"), (flexible, "`flex_attention`")]
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_cache_that_must_be_written_out_gets_a_miss(rest, cause):
    def attend(q, keys, values, matrix):
        return rest(*(FORMATS["int8"][1](*cache).to(q.dtype) for cache in (keys, values)), q, matrix)

    _, q, keys, values, _ = attention_over("int8", heads=(2, 2), tokens=16, size=32)
    report = explain(attend, options=INTERPRET)(q, keys, values, torch.randn(32, 32).bfloat16())
    [reason] = [miss.reason for miss in report.misses if miss.pattern == "quantized_attention"]
    assert cause in reason


@pytest.mark.parametrize("name", ["two_in_a_byte", "nvfp4", "eight_in_a_word", "with_zero_points", "latent"])
@pytest.mark.quick(1)
def test_the_kernels_compile_for_hopper_without_spills(name):
    if name == "latent":
        case = whole_latent, *latent_inputs(heads=64, tokens=1024, width=512, rotary=64)
    else:
        case = attention_over(name, heads=(32, 8), tokens=1024, size=128)
    assert not any(binary.spilled_bytes for binary in compile_kernels(compiled(case[0]), *case[1:]))


@pytest.mark.parametrize("name", ["two_in_a_byte", "nvfp4"])
def test_snapshot(name):
    assert_snapshot([fuses(*attention_over(name))[0].kernel], name)
