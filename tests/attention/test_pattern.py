"""The `quantized_attention` pattern: what fuses, what it then gives, and what is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusion_backend
from fusion_backend.testing import (
    assert_accurate,
    assert_fuses,
    assert_snapshot,
    compile_kernels,
    in_float64,
    record_launches,
)
from tests.support.attention import spellings
from tests.support.attention.caches import TOLERANCE, decode_inputs, poisoned
from tests.support.attention.spellings import (
    SPELLINGS,
    grouped_mix,
    grouped_scores,
    heads_first,
    live,
    masked_scores,
    plain,
)
from tests.support.running import assert_gradients

pytestmark = pytest.mark.usefixtures("without_inductor")
INTERPRET = {"fusion.interpret": True}


def fuses(function, *inputs, count=1, **options):
    with record_launches() as launched:
        report = assert_fuses(
            function, *inputs, patterns=["quantized_attention"] * count, **TOLERANCE, **options
        )
    assert [launch.kernel.name for launch in launched].count("attention_merge") == count
    assert not report.misses
    return report


def compiled(function, options=(), **kwargs):
    return torch.compile(function, backend="fusion", options=INTERPRET | dict(options), **kwargs)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(16)
def test_each_spelling_fuses(name):
    function, prepare = SPELLINGS[name]
    fuses(function, *prepare(*decode_inputs()))


@pytest.mark.parametrize(
    "name", ["expanded_heads_and_a_bias", "bmm_over_flat_heads", "paged", "recent_tokens_joined_on"]
)
@pytest.mark.slow
def test_one_dynamic_graph_serves_every_batch_and_capacity(name):
    function, prepare = SPELLINGS[name]
    run = compiled(function, dynamic=True)
    for at, (lengths, capacity) in enumerate([((70, 7, 1, 9, 2), 88), ((130, 3), 136)]):
        inputs = prepare(*decode_inputs(lengths, capacity))
        with (
            torch.compiler.set_stance("fail_on_recompile" if at else "default"),
            record_launches() as launched,
        ):
            out = run(*inputs)
        assert launched
        assert_accurate(out, function(*inputs), in_float64(function, *inputs), **TOLERANCE)


def test_one_dynamic_graph_serves_2_to_16_causal_queries():
    q, *cache = decode_inputs((70,), heads=(3, 1))
    run, rows = compiled(spellings.causal_queries, dynamic=True), set()
    for count in (5, 2, 16):
        inputs = [torch.randn(1, count, *q.shape[1:]).to(q.dtype), *cache]
        with (
            torch.compiler.set_stance("fail_on_recompile" if rows else "default"),
            record_launches() as launched,
        ):
            out = run(*inputs)
        rows.add(launched[0].kernel)
        eager, exact = spellings.causal_queries(*inputs), in_float64(spellings.causal_queries, *inputs)
        assert_accurate(out, eager, exact, **TOLERANCE)
    assert len(rows) == 3  # a tile for each


@pytest.mark.parametrize("name", ["plain", "paged", "a_finite_bias_as_data", "the_new_token_joined_on"])
def test_snapshots(name):
    function, prepare = SPELLINGS[name]
    with record_launches(run=False) as launched:
        compiled(function)(*prepare(*decode_inputs(capacity=1024, heads=(16, 8), size=128)))
    assert_snapshot([launch.kernel for launch in launched], name)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("paged", 80),
        ("float8", 89),
        ("a_finite_bias_as_data", 90),
        ("scales_per_channel_group", 89),
        ("zero_points", 100),
    ],
)
@pytest.mark.quick(1)
def test_the_kernels_compile(name, capability):
    function, prepare = SPELLINGS[name]
    inputs = prepare(*decode_inputs(capacity=1024, heads=(16, 8), size=128))
    for binary in compile_kernels(compiled(function), *inputs, capability=capability):
        assert ".tf32" not in binary.ptx


def test_a_python_loop_over_sequences():
    def attend(q, k, v, ks, vs, lengths):
        rows = []
        for b, n in enumerate(lengths):
            keys, values = (
                (c[b, :n] * s[b, :n, :, None]).repeat_interleave(2, 1) for c, s in ((k, ks), (v, vs))
            )
            weights = torch.einsum("hd,thd->ht", q[b].float() / 6, keys).softmax(1)
            rows.append(torch.einsum("ht,thd->hd", weights, values))
        return torch.stack(rows)

    fuses(attend, *decode_inputs()[:5], [70, 7], count=2, dynamic=True)


@pytest.mark.parametrize(("heads", "size"), [((1, 1), 96), ((5, 5), 5), ((6, 2), 20)])
def test_odd_and_square_sizes(heads, size):
    fuses(plain, *decode_inputs((5, 2, 1, 4, 3), 5, heads, size))


def test_float32_keeps_its_precision():
    inputs = decode_inputs(dtype=torch.float32)
    for function in (plain, SPELLINGS["scales_after_the_products"][0]):
        exact = in_float64(function, *inputs)
        assert (fuses(function, *inputs).output - exact).abs().max() < 2e-6


def test_autocast():
    def attend(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return function(*inputs)

    function, prepare = SPELLINGS["expanded_heads_and_a_bias"]
    fuses(attend, *prepare(*decode_inputs(dtype=torch.float32)))


def test_strided_inputs():
    q, k, v, ks, vs, used = decode_inputs(capacity=90)
    odd = v.new_empty(v.numel() + 1)[1:].view(v.shape).copy_(v)
    fuses(
        plain,
        q.mT.contiguous().mT,
        k[:, 3:83],
        odd[:, :80],
        ks.mT.contiguous().mT[:, :80],
        vs[:1, :80].expand(2, -1, -1),
        used,
    )


def test_a_spelt_out_prefill_with_a_mask_per_query():
    def attend(q, k, v, ks, vs, mask):
        scores = q.float() @ heads_first(k, ks, torch.float32).mT / 6
        return scores.masked_fill(mask, -math.inf).softmax(-1) @ heads_first(v, vs, torch.float32)

    _, k, v, ks, vs, _ = decode_inputs((1,), 200, (1, 1))
    fuses(
        attend, torch.randn(1, 3, 50, 32), k, v, ks, vs, torch.arange(200) // 4 != torch.arange(50)[:, None]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_prefill_takes_the_tiled_kernels_forward_and_backward(dtype):
    def attend(q, k, v, ks, vs):
        keys, values = heads_first(k, ks, q.dtype), heads_first(v, vs, q.dtype)
        return F.scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)

    _, k, v, ks, vs, _ = decode_inputs((1,), 70, (4, 1))
    q, ks, vs = (t.requires_grad_() for t in (torch.randn(1, 4, 70, 32).to(dtype), ks, vs))
    report = assert_gradients(attend, q, k, v, ks, vs, patterns=["quantized_attention"])
    names = [kernel.name.removeprefix("attention_") for kernel in report.kernels]
    assert names == ["tiled", "query_gradients", "key_gradients"]


def test_a_squared_distance_does_not_wrap():
    def attend(q, k, v, ks, vs, used):
        distance = torch.arange(k.shape[1]) * 1024 - 66000
        scores = grouped_scores(q, k * ks[..., None]) - distance * distance / 2**30
        return grouped_mix(scores.softmax(-1), v * vs[..., None], q)

    fuses(attend, *decode_inputs(dtype=torch.float32))


def test_four_bit_codes_with_scales_that_are_powers_of_two():
    def attend(q, k, v, ks, vs):
        def decoded(codes, exponents):
            nibbles = torch.stack([codes.int() % 16, codes.int() // 16], -1).flatten(-2).long()
            scales = torch.exp2(exponents.float() - 127)
            return (table[nibbles].unflatten(-1, (2, -1)) * scales[..., None]).flatten(-2)

        return grouped_mix(grouped_scores(q, decoded(k, ks)).softmax(-1), decoded(v, vs), q)

    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = torch.randint(256, (2, 2, 80, 2, 32), dtype=torch.uint8)
    exponents = torch.randint(123, 127, (2, 2, 80, 2, 2), dtype=torch.uint8)
    fuses(attend, torch.randn(2, 4, 64).bfloat16(), *codes, *exponents)


def test_under_invariance_a_shared_cache_gives_the_same_bits_in_any_batch():
    def attend(q):
        keys, values = (heads_first(*pair, q.dtype).expand(len(q), -1, -1, -1) for pair in ((k, ks), (v, vs)))
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    _, k, v, ks, vs, _ = decode_inputs((1,), 70, (16, 1))
    q, run = torch.randn(9, 16, 2, 32), compiled(attend, {"fusion.batch_invariant": True}, dynamic=False)
    with record_launches() as launched:
        assert torch.equal(run(q)[:1], run(q[:1]))
    assert {launch.kernel.name for launch in launched} == {"attention_tiled"}


def test_a_cache_of_many_pieces_is_refused_before_its_softmax_is_rewritten(monkeypatch):
    def attend(q, k, v, ks, vs, used):
        k, v = (torch.cat([piece * 0.01 for piece in t.split(2, 1)], 1) for t in (k, v))
        return grouped_mix(grouped_scores(q, k).softmax(-1), v, q)

    monkeypatch.delattr("fusion_backend.patterns.attention.segments.TokenReductions._online")
    options = {"fusion.disable": _others()}
    [miss] = assert_fuses(attend, *decode_inputs(), patterns=[], **TOLERANCE, options=options).misses
    assert "joined from more than 4 tensors" in miss.reason


def test_is_causal_counts_from_the_top_left():
    def attend(q, k, v, ks, vs):
        return F.scaled_dot_product_attention(
            q, heads_first(k, ks, q.dtype), heads_first(v, vs, q.dtype), is_causal=True
        )

    fuses(attend, torch.randn(2, 2, 7, 32).half(), *decode_inputs()[1:5])


def test_integer_division_in_a_hole_rounds_down():
    def attend(q, k, v, ks, vs, used):
        distance = (torch.arange(k.shape[1]) - used[:, None])[:, None, None]
        scores = grouped_scores(q, k * ks[..., None]) + (distance // 3) % 4
        return grouped_mix(scores.softmax(-1), v * vs[..., None], q)

    assert " % 4" in fuses(attend, *decode_inputs()).kernels[0].source


# Masks


def zeroed_again(q, k, v, ks, vs, used):
    weights = masked_scores(q, k, ks, used).softmax(-1).masked_fill(~live(k, used)[:, None, None], 0)
    return grouped_mix(weights, v * vs[..., None], q)


def zeroed_by_row(q, k, v, ks, vs, used):
    weights = torch.where(used[:, None, None, None] > 0, masked_scores(q, k, ks, used).softmax(-1), 0)
    return grouped_mix(weights, v * vs[..., None], q)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (plain, "nan"),
        (spellings.with_sdpa, "zero"),
        (spellings.a_finite_fill, "mean"),
        (spellings.garbage_and_nan_zeroed, "zero"),
        (zeroed_again, "zero"),
        (zeroed_by_row, "zero"),
    ],
)
def test_a_fully_masked_row_gives_what_eager_gives(function, expected):
    inputs = decode_inputs((0, 7))
    row = fuses(function, *inputs).output[0].float()
    mean = (inputs[2] * inputs[4][..., None])[0].mean(0).repeat_interleave(2, 0)
    wanted = {"nan": mean * math.nan, "zero": mean * 0, "mean": mean}[expected]
    torch.testing.assert_close(row, wanted, equal_nan=True, **TOLERANCE)


def test_data_masked_by_minus_infinity_does_not_leak():
    inputs = decode_inputs()
    assert torch.equal(compiled(plain)(*poisoned(inputs)), compiled(plain)(*inputs))


def test_a_finite_mask_hides_neither_nan_nor_a_larger_score():
    function, prepare = SPELLINGS["a_finite_bias_as_data"]
    q, k, v, ks, vs, bias = prepare(*decode_inputs((5, 5, 5), 130, (1, 1)))
    vs[0, 129] = ks[1, 129] = math.nan
    bias[2], k[2, 129], ks[2, 129] = bias[2].clamp(min=-2e3), q[2].sign() * 127, 10
    out = fuses(function, q, k, v, ks, vs, bias).output
    assert out[:2].isnan().all()
    torch.testing.assert_close(out[2].float(), v[2, 129] * vs[2, 129], **TOLERANCE)


def _sinks_and_a_window(q, k, v, ks, vs, used):
    token = torch.arange(k.shape[1])
    mask = live(k, used) & ((token < 4) | (token > used[:, None] - 40))
    return spellings.sdpa(q, heads_first(k, ks, q.dtype), heads_first(v, vs, q.dtype), mask[:, None, None])


@pytest.mark.parametrize(
    ("case", "tiles"),
    [
        (SPELLINGS["plain"], 5),
        (SPELLINGS["soft_cap_and_sliding_window"], 1),
        (SPELLINGS["a_mask_as_data"], 5),
        (SPELLINGS["a_finite_fill"], 5),
        (SPELLINGS["a_finite_bias_as_data"], 5),
        ((_sinks_and_a_window, lambda *inputs: inputs), 2),
    ],
    ids=lambda case: case[0].__name__ if isinstance(case, tuple) else None,
)
def test_masked_tiles_are_not_read(case, tiles, monkeypatch):
    """300 tokens of 1024, in tiles of 64. Each tile that is read converts its values."""
    from fusion_backend._triton import ptx

    conversions, run = [], ptx.run
    monkeypatch.setattr(ptx, "run", lambda *args: conversions.append(1) or run(*args))
    function, prepare = case
    fuses(function, *prepare(*decode_inputs((300,), 1024, (2, 1))))
    assert len(conversions) == tiles


def test_a_scan_of_several_rounds(monkeypatch):
    monkeypatch.setattr("fusion_backend.lowerings.attention.parts.filling", lambda *_: 1)
    *inputs, _ = decode_inputs((1,), 4200, (2, 1))
    mask = torch.zeros(1, 4200, dtype=torch.int64)
    mask[0, [31 * 64, 32 * 64, 4199]] = 1
    fuses(spellings.a_mask_as_data, *inputs, mask)


def test_batch_invariance_ignores_batch_and_capacity():
    inputs = decode_inputs((9, 260, 200), 260, (2, 1), dtype=torch.float32)
    alone = [inputs[0][2:], *(t[2:, :200].clone() for t in inputs[1:5]), inputs[5][2:]]
    run = compiled(plain, {"fusion.batch_invariant": True})
    assert torch.equal(run(*inputs)[2:], run(*alone))


# Surgery and gradients


def test_layers_feed_each_other_and_share_a_cache():
    def attend(q, k, v, ks, vs, used):
        first = plain(q, k, v, ks, vs, used)
        return first, plain(first, k, v, ks, vs, used) + plain(q, v, k, vs, ks, used), k * ks[..., None]

    fuses(attend, *decode_inputs(dtype=torch.float32), count=3)


def test_a_result_that_is_divided_last_is_the_next_query():
    def attend(q, *cache):
        layer = spellings.softmax_spelt_out_and_divided_last
        return layer(layer(q, *cache).flatten(1, 2), *cache)

    fuses(attend, *decode_inputs(dtype=torch.float32), count=2)


def test_only_the_values_are_quantised():
    def attend(q, k, v, vs):
        return grouped_mix(grouped_scores(q, k).softmax(-1), v * vs[..., None], q)

    q, k, v, ks, vs, _ = decode_inputs()
    fuses(attend, q, k * ks[..., None], v, vs)


def test_the_length_may_change_after_the_mask_is_made():
    def attend(q, k, v, ks, vs, used):
        mask = live(k, used + 0)[:, None, None]
        used.add_(3)
        return spellings.sdpa(q, heads_first(k, ks, q.dtype), heads_first(v, vs, q.dtype), mask)

    fuses(attend, *decode_inputs())


@pytest.mark.parametrize(
    "function",
    [
        plain,
        spellings.with_sdpa,
        lambda q, k, v, ks, vs, used: plain(q, k, v, ks.detach(), vs, used),
        lambda *inputs: checkpoint(plain, *inputs, use_reentrant=False),
    ],
    ids=["plain", "sdpa", "detach", "checkpoint"],
)
@pytest.mark.quick(2)
def test_gradients(function):
    def gradients(function):
        torch.manual_seed(0)
        q, k, v, ks, vs, used = decode_inputs(dtype=torch.float32)
        leaves = [t.requires_grad_() for t in (q, ks, vs)]
        function(q, k, v, ks, vs, used).square().sum().backward()
        return [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]

    with record_launches() as launched:
        ours = gradients(compiled(function))
    assert launched
    torch.testing.assert_close(ours, gradients(function), atol=1e-4, rtol=1e-4)


# What is not fused


def _weights_returned(q, k, v, ks, vs, used):
    weights = masked_scores(q, k, ks, used).softmax(-1)
    return grouped_mix(weights, v * vs[..., None], q), weights


def _with_weights(weigh):
    return lambda q, k, v, ks, vs, used: grouped_mix(
        weigh(grouped_scores(q, k * ks[..., None])), v * vs[..., None], q
    )


def _cache_overwritten(q, k, v, ks, vs, used):
    weights = masked_scores(q, k, ks, used).softmax(-1)
    k.zero_()
    return grouped_mix(weights, v * vs[..., None], q)


def _with_sdpa(queries, **options):
    return lambda q, k, v, ks, vs, used: F.scaled_dot_product_attention(
        q[:, ::2, None].repeat(1, 1, queries, 1),
        heads_first(k, ks, q.dtype),
        heads_first(v, vs, q.dtype),
        **options,
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_weights_returned, "is also returned"),
        (_with_weights(lambda s: s.softmax(1)), "not a softmax of the scores over the cached tokens"),
        (_with_weights(lambda s: s.softmax(-1).square()), "not a softmax"),
        (_with_weights(lambda s: s.softmax(-1).flip(-1)), "softmax"),
        (_with_weights(lambda s: s.softmax(-1) * s.cumsum(-1)), "an operation that the kernels lack"),
        (_with_weights(lambda s: s.double().softmax(-1).float()), "computes in torch.float64"),
        (_cache_overwritten, "modified in place"),
        (_with_sdpa(1, dropout_p=1.0), "dropout"),
    ],
)
def test_a_miss_says_why_and_keeps_eagers_result(function, reason):
    report = assert_fuses(
        function, *decode_inputs(), patterns=[], **TOLERANCE, options={"fusion.disable": _others()}
    )
    [miss] = report.misses
    assert miss.pattern == "quantized_attention"
    assert reason in miss.reason


def test_a_length_that_the_host_reads_inside_the_graph_is_a_miss():
    def attend(q, k, v, ks, vs, used):
        n = int(used[0])
        return grouped_mix(grouped_scores(q, k[:, :n] * ks[0, 0, 0]).softmax(-1), v[:, :n] * vs[0, 0, 0], q)

    [miss] = assert_fuses(attend, *decode_inputs(), patterns=[], fullgraph=True).misses
    assert "Pass the length as an int" in miss.reason


def _others():
    return [p.name for p in fusion_backend.registry.patterns() if p.name != "quantized_attention"]


def _int8_weights(q, k, v, ks, vs, used):
    x = q.float() @ (k[0, :32, 0] * ks[0, :32, :1]).T
    experts = (x @ (k[1, :4, 0] * ks[1, :4, :1]).T).softmax(-1)
    return experts @ x[0], F.scaled_dot_product_attention(x, x, x), (x @ x.mT).softmax(-1) @ x


def _uint8_mask(q, k, v, ks, vs, used):
    x = q.float()
    return (x @ x.mT + (1 - (k[:, :4, 0, :4] > 0).byte().float()) * -1e4).softmax(-1) @ x


@pytest.mark.parametrize("function", [_int8_weights, _uint8_mask])
def test_ordinary_attention_is_neither_a_match_nor_a_miss(function):
    assert not assert_fuses(
        function, *decode_inputs(), patterns=[], options={"fusion.disable": _others()}
    ).misses


def test_an_empty_batch():
    inputs = decode_inputs(())
    assert compiled(plain)(*inputs).shape == inputs[0].shape
