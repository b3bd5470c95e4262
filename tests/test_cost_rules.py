"""What each family takes on a GPU, and what it leaves to Inductor. The tensors are on the meta device."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import registry
from fusion_backend._torch import fx_nodes
from fusion_backend._torch.modes import Modes
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match
from fusion_backend.matching.trace import Trace
from fusion_backend.options import Options
from tests.support import moe, skeletons
from tools.cases import attention_blocks, experts, formats, indexer, mhc, spellings
from tools.cases.sweep.products import FORMATS


def verdict(pattern, function, *inputs, dynamic=False, **options):
    """ "fused", or the reason of the pattern's one miss."""
    [search], found = [own.search for own in registry.patterns() if own.name == pattern], []

    def backend(gm, _):
        found.extend(search(Graph(Trace(fx_nodes.copied(gm).graph, Modes.current()), Options(**options))))
        return gm.forward

    torch.compiler.reset()
    torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)
    [only] = found
    return "fused" if isinstance(only, Match) else only.reason


def empty(*shape, dtype=torch.bfloat16, trains=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trains)


def attend(q, k, v):
    return (q @ k.mT / 8).tanh().softmax(-1) @ v


@pytest.mark.parametrize(
    ("name", "pattern", "is_fused"),
    [
        ("latent-float8_e4m3fn", "quantized_attention", True),
        ("latent-bfloat16", "attention", True),
        ("scaled_latent-whole", "quantized_attention", True),
        ("scaled_latent-chosen", "quantized_attention", True),
        ("channels_first", "attention", True),
        ("blocks_of_34_bytes", "einsum", True),
        ("channel_mix", "einsum", False),
    ],
)
def test_the_benchmarks_spellings(name, pattern, is_fused):
    [block] = [own for own in spellings.BLOCKS if own.name == name]
    found = verdict(pattern, block.function, *block.inputs_on("meta"))
    assert found == "fused" if is_fused else "is estimated at" in found


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", attention_blocks.BLOCKS)
@pytest.mark.quick(4)
def test_attention_at_the_sizes_of_models_is_fused(name, trains):
    own = attention_blocks.BLOCKS[name]
    heads = own.heads, own.cache_heads, own.cache_heads
    inputs = [empty(own.batch, count, own.tokens, own.size, trains=trains) for count in heads]
    assert verdict("attention", own.__call__, *inputs, *[empty(own.heads)] * own.sinks) == "fused"


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4, 4, 1000, 128), torch.float32), ((1, 16, 512, 256), torch.bfloat16)],
    ids=["wide float32 heads", "few long walks"],
)
def test_attention_that_would_train_slower_is_left_unless_it_must_be_invariant(shape, dtype):
    inputs = [empty(*shape, dtype=dtype, trains=True) for _ in "qkv"]
    assert "Inductor's kernels are estimated at" in verdict("attention", attend, *inputs)
    assert verdict("attention", attend, *inputs, batch_invariant=True) == "fused"


@pytest.mark.parametrize("coded", ["bias", "query"])
def test_codes_outside_the_cache_do_not_hide_a_miss(coded):
    def function(q, k, v, codes):
        if coded == "query":
            return attend(codes.to(q.dtype) / 64, k, v)
        return (q @ k.mT + codes.to(q.dtype) / 64).softmax(-1) @ v

    q, k, v = (empty(2, 4, rows, 8) for rows in (32, 8, 8))
    assert "fewer than 9 keys" in verdict("attention", function, q, k, v, empty(*q.shape, dtype=torch.int8))


def test_scores_that_would_fill_the_memory_are_never_written():
    inputs = [empty(1, 8, 32768, 128, dtype=torch.float32, trains=True) for _ in "qkv"]
    assert verdict("attention", attend, *inputs) == "fused"


def test_the_copies_of_a_shared_head_count():
    q, cache = empty(32, 64, 1, 512), empty(32, 1, 500, 512)
    assert verdict("attention", attend, q, cache, cache) == "fused"
    assert "estimated at" in verdict("attention", attend, q.transpose(1, 2), cache, cache)


def test_the_index_of_a_gather_is_no_copy():
    def attend_to_chosen(q, cache, picks):
        rows = cache.gather(1, picks[..., None].expand(-1, -1, 576))
        return (q @ rows.mT / 24).softmax(-1) @ rows[..., :512]

    inputs = empty(1, 128, 576), empty(1, 8192, 576), empty(1, 1024, dtype=torch.int64)
    assert "estimated at" in verdict("attention", attend_to_chosen, *inputs)


def test_a_symbolic_length_is_taken_to_be_long():
    inputs = [empty(2, 4, 512, 128) for _ in "qkv"]
    assert "estimated at" in verdict("attention", attend, *inputs)
    assert verdict("attention", attend, *inputs, dynamic=True) == "fused"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.quick(3)
def test_a_quantised_weight_is_decoded_in_registers_for_16_bits_only(name):
    store, decode = FORMATS[name]
    with torch.device("meta"):
        weight = store(4096, 4096)

    def linear(x, *weight):
        return F.linear(x, decode(*weight).to(x.dtype))

    assert verdict("einsum", linear, empty(3, 4096), *weight) == "fused"
    assert "is estimated at" in verdict("einsum", linear, empty(3, 4096, dtype=torch.float32), *weight)


@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.parametrize("name", formats.WEIGHT_GROUPS)
@pytest.mark.quick(2)
def test_the_benchmarks_weights_are_fused(name, rows):
    inputs = formats.linear_inputs(name, formats.WEIGHT_GROUPS[name], rows, 14336, "meta")
    assert verdict("einsum", lambda *inputs: formats.linear(name, *inputs), *inputs) == "fused"


def test_a_small_post_step_is_left_unless_a_pre_step_follows():
    def inputs(tokens):
        gates = empty(tokens, 4, 1, dtype=torch.float32), empty(tokens, 4, 4, dtype=torch.float32)
        return [
            torch.empty_like(t, device="cpu") for t in (empty(tokens, 4096), empty(tokens, 4, 4096), *gates)
        ]

    assert "one kernel of it too" in verdict("mhc_post", mhc.post, *inputs(1))
    assert verdict("mhc_post", mhc.post, *inputs(1024)) == "fused"
    parameters = mhc.pre_inputs(1, 4096, "cpu")[1:]
    assert verdict("mhc_post", mhc.post_then_pre, *inputs(1), *parameters) == "fused"


@pytest.mark.parametrize(
    ("tokens", "streams", "dtype", "is_fused"),
    [
        (2048, 8, torch.float32, False),
        (2048, 8, torch.bfloat16, True),
        (2048, 4, torch.float32, True),
        (8, 8, torch.float32, True),
    ],
)
def test_eight_wide_streams_train_fused_in_bfloat16_only(tokens, streams, dtype, is_fused):
    def step(x, weight):
        logits = F.linear(F.rms_norm(x.flatten(1).float(), (streams * 4096,)), weight)
        pre, post, comb = logits.split([streams, streams, streams**2], -1)
        comb = comb.unflatten(-1, (streams, streams)).softmax(-1)
        return post.sigmoid(), comb / comb.sum(-2, keepdim=True), (pre.sigmoid()[..., None] * x).sum(1)

    weight = empty(streams * (streams + 2), streams * 4096, dtype=torch.float32, trains=True)
    found = verdict("mhc_pre", step, empty(tokens, streams, 4096, dtype=dtype, trains=True), weight)
    assert found == "fused" if is_fused else "backward pass is faster" in found


@pytest.mark.parametrize(
    ("tokens", "taps", "trains", "is_fused"),
    [(4096, 4, True, True), (100, 4, True, False), (4096, 8, True, False), (100, 8, False, True)],
)
def test_a_convolution_whose_tokens_lie_side_by_side(tokens, taps, trains, is_fused):
    inputs = empty(2, 256, tokens, trains=trains), empty(256, 1, taps)
    found = verdict("short_convolution", lambda x, w: F.conv1d(x, w, groups=256), *inputs)
    assert found == "fused" if is_fused else "too small or has too many taps" in found


@pytest.mark.parametrize(
    ("name", "tokens", "columns", "depth", "is_fused"),
    [
        ("swiglu", 16, 8192, 2048, True),
        ("swiglu", 512, 8192, 2048, False),
        ("swiglu", 4096, 1024, 256, True),
        ("norm_then_linear", 16, 6144, 2048, False),
        ("distance", 512, 512, 1024, False),
        ("rotary", 16, 1024, 2048, False),
        ("index", 4096, 4096, 512, True),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick(4)
def test_a_registered_skeleton(name, tokens, columns, depth, is_fused, dynamic):
    declared, function = skeletons.BLOCKS[name]
    inputs = empty(tokens, depth), empty(columns, depth), empty(columns, depth)
    with skeletons.registered(declared):
        found = verdict("block", function, *inputs, dynamic=dynamic)
    assert found == "fused" if is_fused else "are estimated at" in found


def test_training_counts_the_sums_twice_and_batch_invariance_counts_nothing():
    inputs = empty(16, 2048), empty(8192, 2048, trains=True), empty(8192, 2048)
    with skeletons.registered(skeletons.gated):
        assert "are estimated at" in verdict("block", skeletons.swiglu, *inputs)
        assert verdict("block", skeletons.swiglu, *inputs, batch_invariant=True) == "fused"


@pytest.mark.parametrize(("queries", "keys"), [(4096, 4096), (1, 131072), (1, 100)])
@pytest.mark.parametrize(("dynamic", "trains"), [(False, False), (True, False), (False, True)])
@pytest.mark.quick(2)
def test_an_indexer_fuses_at_any_length(queries, keys, dynamic, trains):
    inputs = empty(queries, 64, 128, trains=trains), empty(keys, 128), empty(queries, 64)
    assert verdict("indexer", indexer.causal, *inputs, dynamic=dynamic) == "fused"


@pytest.mark.parametrize(
    ("tokens", "dtype", "options", "is_fused"),
    [
        (2, torch.float32, {}, False),
        (8, torch.float32, {}, True),
        (2, torch.bfloat16, {}, True),
        (2, torch.float32, {"dynamic": True}, True),
        (2, torch.float32, {"batch_invariant": True}, True),
    ],
)
def test_gathered_experts_fuse_but_for_a_few_rows_in_float32(tokens, dtype, options, is_fused):
    found = verdict(
        "experts", moe.by_bmm, *moe.inputs(tokens, chosen=3, dtype=dtype, device="meta"), **options
    )
    assert found == "fused" if is_fused else "as fast" in found


def test_a_product_that_must_be_widened_is_compared_with_the_users_own():
    def block(x, weight):
        return F.linear(F.rms_norm(x, (256,)).half(), weight)

    with skeletons.registered(skeletons.normed):
        found = verdict(
            "block", block, empty(4096, 256, dtype=torch.float32), empty(4096, 256, dtype=torch.half)
        )
    assert "are estimated at" in found


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("name", "tokens", "trains", "is_fused"),
    [
        ("qwen3", 65536, True, True),
        ("wide", 32768, False, True),
        ("wide", 4096, True, True),
        ("wide", 32768, True, False),
        ("mixtral", 4096, False, True),
        ("mixtral", 16384, False, False),
        ("mixtral", 2048, True, False),
    ],
)
def test_sorted_experts_fuse_unless_their_products_are_nearly_all(name, tokens, trains, is_fused):
    count, chosen, width, inner = experts.SHAPES[name]
    shapes = (tokens, width), (count, 2 * inner, width), (count, width, inner), (tokens, chosen)
    inputs = *(empty(*shape, trains=trains) for shape in shapes), empty(tokens, chosen, dtype=torch.int64)
    found = verdict("experts", experts.mix, *inputs)
    assert found == "fused" if is_fused else "grouped products are as fast" in found
