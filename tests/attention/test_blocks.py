"""The `attention` pattern: what fuses, what it then gives forward and backward, and what is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusion_backend
from fusion_backend.lowerings.attention import tiles
from fusion_backend.lowerings.attention.backward import KeyGradients, QueryGradients
from fusion_backend.lowerings.attention.summary import MaskSummary
from fusion_backend.patterns.attention import library
from fusion_backend.testing import (
    assert_accurate,
    assert_fuses,
    assert_snapshot,
    compile_kernels,
    in_float64,
    record_launches,
)
from tests.support.attention import blocks
from tests.support.attention.blocks import BLOCKS, distance, learned, mix, operands, repeated, scores_of
from tests.support.running import assert_gradients, compiled, gradients

pytestmark = pytest.mark.usefixtures("without_inductor")
BACKWARD = ["query_gradients", "key_gradients"]
ONLY_OURS = {"fusion.disable": ["einsum"]}


def names(kernels):
    return [kernel.name.removeprefix("attention_") for kernel in kernels]


def trains(function, *inputs, count=1, **options):
    """Checks values and gradients, and that the kernels of both passes ran."""
    with record_launches() as launched:
        report = assert_gradients(function, *learned(inputs), patterns=["attention"] * count, **options)
    ran = names(launch.kernel for launch in launched)
    assert not report.misses
    assert set(ran) >= set(BACKWARD)
    return ran


def fuses(function, *inputs, **options):
    report = assert_fuses(function, *inputs, patterns=["attention"], atol=2e-6, **options)
    assert not report.misses
    return report


# What fuses


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.quick(5)
def test_each_block_trains_on_the_tiled_kernels(name):
    function, prepare = BLOCKS[name]
    assert "tiled" in trains(
        function, *prepare(*operands(batch=2 if "padd" in name or "data" in name else 1))
    )


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.quick(8)
def test_each_block_decodes_on_the_split_kernel(name):
    function, prepare = BLOCKS[name]
    assert "split" in names(fuses(function, *prepare(*operands(2, 90, dtype=torch.bfloat16))).kernels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", ["soft_cap_with_padding_and_sinks", "sinks_joined_on", "soft_cap", "sdpa_with_a_padding_mask"]
)
@pytest.mark.quick(1)
def test_sixteen_bits(name, dtype):
    function, prepare = BLOCKS[name]
    trains(function, *prepare(*operands(100, dtype=dtype)))


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size", "width"),
    [
        ((1, 1), 17, 17, 17, 17),
        ((3, 1), 7, 133, 96, 5),
        ((2, 2), 1, 40, 576, 512),
        ((2, 1), 20, 33, 576, 576),
    ],
)
def test_odd_and_square_sizes(heads, queries, keys, size, width):
    trains(blocks.causal, *operands(queries, keys, heads, size, torch.bfloat16, batch=1, width=width))


def test_many_heads_on_keys_that_are_their_values(monkeypatch):
    """Each program then has one position, and several share a block of keys."""
    monkeypatch.setattr(tiles, "FEWEST_ROWS_PER_PART", 256)
    q, k, _ = operands(9, 77, (64, 1), dtype=torch.bfloat16, batch=1)
    trains(lambda q, k, sinks: blocks.sinks_joined_on(q, k, k, sinks), q, k, torch.randn(64).bfloat16())


def test_one_dynamic_graph_serves_every_length_and_batch():
    function, prepare = BLOCKS["sinks_joined_on"]
    run = compiled(function, dynamic=True)
    for at, (batch, queries, keys) in enumerate([(3, 34, 37), (2, 65, 133), (5, 2, 70)]):
        inputs = learned(prepare(*operands(queries, keys, batch=batch)))
        with (
            torch.compiler.set_stance("fail_on_recompile" if at else "default"),
            record_launches() as launched,
        ):
            actual = gradients(run, *inputs)
        assert ("tiled" if queries > 8 else "split") in names(launch.kernel for launch in launched)
        oracle = in_float64(lambda *own: gradients(function, *own), *inputs)
        assert_accurate(actual, gradients(function, *inputs), oracle, atol=1e-5, rtol=1e-4)


def test_a_symbolic_number_of_heads_trains_under_a_padding_mask():
    function, prepare = BLOCKS["a_finite_fill_with_padding"]
    trains(function, *prepare(*operands(9, 33, (6, 1))), dynamic=True)


def test_strides_offsets_and_autocast():
    def attend(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return blocks.causal(*inputs)

    q, k, v = operands(20, 45)
    odd = v.new_empty(v.numel() + 1)[1:].view(v.shape).copy_(v)
    fuses(attend, q.mT.contiguous().mT, k[:1, :, 3:43].expand(2, -1, -1, -1), odd[:, :, :40])


def test_recent_keys_and_pages_are_read_in_place(calls):
    def attend(q, pool, table, new):
        keys = torch.cat([pool[table].flatten(1, 2), new], 1).transpose(1, 2)
        return mix(scores_of(q, keys), keys)

    q, pool, new = torch.randn(2, 4, 1, 16), torch.randn(9, 8, 2, 16), torch.randn(2, 3, 2, 16)
    fuses(attend, q, pool, torch.randint(9, (2, 5)), new)
    assert "cat" not in calls


def test_layers_share_the_summary_of_their_mask():
    def layers(q, k, v, mask):
        return blocks.a_finite_mask_as_data(blocks.a_finite_mask_as_data(q, k, v, mask), v, k, mask)

    inputs = BLOCKS["a_finite_mask_as_data"][1](*operands(20))
    with record_launches() as launched:
        assert_fuses(layers, *inputs, patterns=["attention"] * 2, atol=2e-6)
    assert names(launch.kernel for launch in launched) == ["mask_summary", "tiled", "tiled"]


def test_a_mask_that_changes_between_layers_is_summarised_again():
    def layers(q, k, v, mask):
        first = blocks.sdpa_with_a_padding_mask(q, k, v, mask)
        return blocks.sdpa_with_a_padding_mask(first, k, v, mask.logical_not_())

    assert_fuses(
        layers,
        *BLOCKS["sdpa_with_a_padding_mask"][1](*operands(20)),
        patterns=["attention"] * 2,
        atol=2e-6,
    )


def test_a_frozen_cache_a_detached_query_and_a_checkpoint():
    q, k, v = operands(20)
    with record_launches() as launched:
        assert_gradients(blocks.causal, q.requires_grad_(), k, v, patterns=["attention"])
    assert names(launch.kernel for launch in launched) == ["tiled", "query_gradients"]
    assert_gradients(
        lambda q, k, v: blocks.causal(q.detach(), k, v), *learned([q, k, v]), patterns=["attention"]
    )
    trains(
        lambda *inputs: checkpoint(blocks.causal, *inputs, use_reentrant=False),
        q,
        k,
        v,
        plain=blocks.causal,
    )


@pytest.mark.parametrize(
    "name",
    ["a_temperature_per_head_and_a_bias_per_key", "a_bias_of_queries_by_keys", "a_finite_mask_as_data"],
)
def test_the_backward_ops_have_references_to_retreat_to(name, monkeypatch):
    monkeypatch.setattr(tiles, "FEWEST_ROWS_PER_PART", 20)
    for op in (MaskSummary, QueryGradients, KeyGradients):
        monkeypatch.setattr(
            op, "run", lambda op, tensors, sizes=(): [t.contiguous() for t in op.reference(*tensors)]
        )
    function, prepare = BLOCKS[name]
    with record_launches() as launched:
        assert_gradients(function, *learned(prepare(*operands(20))), patterns=["attention"])
    assert names(launch.kernel for launch in launched) == ["tiled"]


def test_a_user_may_register_the_name():
    fusion_backend.register_search("attention")(lambda graph: ())
    try:
        assert_fuses(blocks.causal, *operands(20), patterns=[], options=ONLY_OURS)
    finally:
        fusion_backend.unregister_pattern("attention")
    fuses(blocks.causal, *operands(20))


# Masks and ranges


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9, "sdpa"])
def test_a_row_with_no_live_key_gives_what_eager_gives(fill, queries):
    def attend(q, k, v, allowed):
        if fill == "sdpa":
            return blocks.sdpa_with_a_padding_mask(q, k, v, allowed)
        return mix(scores_of(q, k).masked_fill(~allowed, fill), v)

    allowed = torch.arange(90) < torch.arange(queries)[:, None]
    row = fuses(attend, *operands(queries, 90), allowed).output[:, :, 0]
    assert row.isnan().all() == (fill == -math.inf)
    assert (row == 0).all() == (fill == "sdpa")


def test_nan_in_a_mask_reaches_its_row():
    q, k, v, mask = BLOCKS["a_finite_mask_as_data"][1](*operands(70))
    mask[0, 0, 3, 69] = math.nan
    assert fuses(blocks.a_finite_mask_as_data, q, k, v, mask).output[0, :, 3].isnan().all()


@pytest.mark.parametrize("name", ["sinks_joined_on", "sdpa_with_a_padding_mask", "a_finite_mask_as_data"])
@pytest.mark.quick(1)
def test_masked_tiles_are_not_read(name):
    """No query sees the first 128 keys of the second sample. NaN there would spread through a product."""
    function, prepare = BLOCKS[name]
    q, k, v, *rest = prepare(*operands(20, 400))
    run, spoilt = compiled(function), [t.clone() for t in (k, v)]
    for tensor in spoilt:
        tensor[1, :, :128] = math.nan
    clean, found = (gradients(run, *learned([q, *cache, *rest])[:3], *rest) for cache in ((k, v), spoilt))
    assert all(map(torch.equal, clean[:2], found[:2]))


def test_masked_tiles_between_live_ones_are_not_read():
    """The queries see the first 4 keys and the last 40."""
    q, k, v = operands(20, 400)
    run, spoilt = compiled(blocks.first_tokens_and_a_window), [t.clone() for t in (k, v)]
    for tensor in spoilt:
        tensor[:, :, 64:320] = math.nan
    clean, found = (gradients(run, q.requires_grad_(), *cache) for cache in ((k, v), spoilt))
    assert all(map(torch.equal, clean, found))
    trains(blocks.first_tokens_and_a_window, *operands(300, heads=(1, 1), batch=1))


def test_scores_near_the_end_of_float32():
    """Each query then takes one value. Only that value's gradient is more than rounding."""
    q, k, v = operands(20)
    assert_gradients(blocks.causal, q * 1e15, k * 1e15, v.requires_grad_(), patterns=["attention"])


@pytest.mark.parametrize("cap", [50.0, 1e12])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.bfloat16).min])
def test_scores_as_large_as_their_soft_cap(cap, fill):
    """The second sample's first rows have no live key, so some programs read the mask and some skip it."""

    def attend(q, k, v, allowed):
        scores = (torch.tanh(scores_of(q, k) / cap) * cap).masked_fill(~allowed, fill)
        return mix(scores, v), scores.logsumexp(-1)

    q, k, v = operands(70, dtype=torch.bfloat16)
    fuses(attend, q * cap, k, v, blocks.padded_mask(q, k))


@pytest.mark.parametrize(
    ("fill", "first", "second"), [(-1e9, 0.5, 0.3), (-3e38, 2.0, 0.25), (-math.inf, 1e-25, 1e-25)]
)
def test_two_scales_after_a_mask(fill, first, second):
    """A mask that overflows on the way makes a row with no live key NaN. No scale makes -inf NaN."""

    def attend(q, k, v, mask):
        return mix((q @ repeated(k, q).mT + mask) * first * second, v)

    q, k, v = operands(20)
    fuses(attend, q, k, v, torch.where(blocks.padded_mask(q, k), 0.0, fill))


def test_a_scale_stays_on_its_operand():
    q, k, v = operands(20)
    trains(lambda q, k, v: mix(q / 1e20 @ repeated(k / 1e20, q).mT, v), q.abs() * 1e20, k.abs() * 1e20, v)


def test_small_float16_gradients_do_not_flush_to_zero():
    def attend(q, k, v):
        return blocks.sdpa_with_a_padding_mask(q, k, v, distance(q, k) >= 0) * 2e-4

    q, k, v = operands(20, dtype=torch.float16)
    trains(attend, q, k, v, rtol=0, atol=0)


def _weights_returned(q, k, v):
    weights = scores_of(q, k).softmax(-1)
    return weights @ repeated(v, q), weights.mean(1)


def _weighed(weigh):
    return lambda q, k, v: weigh(scores_of(q, k)) @ repeated(v, q)


def _keys_overwritten(q, k, v):
    scores = q[:, ::2] @ k.mT
    k.zero_()
    return mix(scores, v)


# What does not fuse


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_weights_returned, "must be written out"),
        (_weighed(lambda s: s.softmax(-2)), "not a softmax"),
        (_weighed(lambda s: s.softmax(-1).square()), "not a softmax"),
        (_weighed(lambda s: s.softmax(-1).mT), "not a softmax"),
        (_weighed(lambda s: s.cumsum(-1).softmax(-1)), "an operation that the kernels lack"),
        (_weighed(lambda s: s.double().softmax(-1).float()), "float64"),
        (_weighed(lambda s: F.dropout(s.softmax(-1), 1 - 1e-9)), "dropout"),
        (_keys_overwritten, "modified in place"),
        (
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
            "PyTorch's own kernel",
        ),
        (lambda q, k, v: blocks.full(*(t.repeat(1, 1, 1, 37) for t in (q, k, v))), "more than 576"),
    ],
)
def test_a_miss_says_why_and_keeps_eagers_result(function, reason):
    [miss] = assert_fuses(function, *operands(20), patterns=[], options=ONLY_OURS).misses
    assert miss.pattern == "attention"
    assert reason in miss.reason


@pytest.mark.parametrize(
    ("weigh", "reason"),
    [
        (lambda s, gate: s.softmax(-1) * gate, "learned gate"),
        (
            lambda s, gate: (e := (s - s.amax(-1, True)).exp()) / (e.sum(-1, True) + gate.exp()),
            "largest score",
        ),
    ],
)
def test_a_gradient_that_the_kernels_lack(weigh, reason):
    """A few queries recompute it in PyTorch. For many that would be slower than not fusing."""

    def attend(q, k, v, gate):
        return weigh(scores_of(q, k), gate) @ repeated(v, q)

    gate = torch.tensor([0.0, 1, 2, 3]).view(4, 1, 1)
    assert_gradients(attend, *learned([*operands(3, 20), gate]), patterns=["attention"])
    report = assert_gradients(attend, *learned([*operands(130, 20), gate]), patterns=[], options=ONLY_OURS)
    assert reason in report.misses[0].reason


def test_sdpa_with_a_dense_bias_stays_unless_the_bias_is_learned():
    inputs = *operands(20, heads=(2, 2), dtype=torch.bfloat16), torch.randn(2, 20, 20).bfloat16()
    [miss] = assert_fuses(F.scaled_dot_product_attention, *inputs, patterns=[]).misses
    assert "PyTorch's own kernel" in miss.reason
    trains(F.scaled_dot_product_attention, *inputs)


def test_a_router_is_neither_a_match_nor_a_miss():
    def route(x, router, experts):
        return F.linear(x, router).softmax(-1) @ experts

    inputs = torch.randn(20, 16), torch.randn(12, 16), torch.randn(12, 16)
    assert not assert_fuses(route, *inputs, patterns=[], options=ONLY_OURS).misses


@pytest.mark.parametrize(
    ("name", "is_called"),
    [("full", True), ("causal", True), ("grouped_einsum_with_tril", True), ("sinks_joined_on", False),
     ("soft_cap", False), ("alibi", False), ("with_the_logsumexp", False), ("first_tokens_and_a_window", False)],
)  # fmt: skip
def test_only_plain_attention_goes_to_pytorchs_kernel(name, is_called, calls, monkeypatch):
    monkeypatch.setattr(library, "DEVICE", "cpu")
    function, prepare = BLOCKS[name]
    report = fuses(function, *prepare(*operands(20, dtype=torch.bfloat16)))
    assert ("scaled_dot_product_attention" in calls) == is_called
    assert bool(report.kernels) != is_called


def _real_size(name, size):
    function, prepare = BLOCKS[name]
    heads = (64, 1) if size > 256 else (16, 2)
    inputs = learned(prepare(*operands(256, heads=heads, size=size, dtype=torch.bfloat16)))
    return lambda: gradients(compiled(function), *inputs)


@pytest.mark.parametrize("name", ["sinks_joined_on", "sdpa_with_a_padding_mask"])
def test_snapshots(name):
    with record_launches(run=False) as launched:
        _real_size(name, 64)()
    assert_snapshot([launch.kernel for launch in launched], name)


@pytest.mark.parametrize(
    ("name", "size", "capability"),
    [("a_finite_mask_as_data", 64, 90), ("soft_cap", 256, 89), ("causal", 128, 80), ("causal", 64, 100)],
)
@pytest.mark.quick(1)
def test_the_kernels_compile_with_no_atomics(name, size, capability):
    for binary in compile_kernels(_real_size(name, size), capability=capability):
        assert "atom." not in binary.ptx
        assert ".tf32" not in binary.ptx
