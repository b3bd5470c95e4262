"""What only a GPU shows: real shapes, races, streams, CUDA graphs and memory.

`compute-sanitizer python -m pytest tests/attention/test_gpu.py -k edges` checks the accesses. Set
`PYTORCH_NO_CUDA_MEMORY_CACHING=1` for it, so that each tensor is an allocation of its own.
"""

import pytest
import torch
import triton

from fusion_backend import ops
from fusion_backend.testing import assert_accurate, assert_fuses, in_float64
from tests.support.attention.blocks import BLOCKS, learned, operands
from tests.support.attention.caches import TOLERANCE, assert_attends, decode_inputs, poisoned
from tests.support.attention.spellings import SPELLINGS, causal_queries, grouped_mix, grouped_scores, plain
from tests.support.running import assert_gradients, gradients
from tools.cases import models

pytestmark = pytest.mark.gpu


def inputs_of(lengths, capacity, heads=(16, 8), size=128, **options):
    return decode_inputs(lengths, capacity, heads, size, device="cuda", **options)


def assert_repeats(function, *inputs):
    first = function(*inputs)
    assert all(torch.equal(first, function(*inputs)) for _ in range(20))
    return first


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("parts", [16, 32, 64, 128])
def test_the_listed_shapes(dtype, parts):
    for capacity, lengths in [(129, (0, 129)), (513, (513, 129)), (11053, (2053, 6053)), (129, (7, 7))]:
        inputs = poisoned(inputs_of(lengths, capacity, dtype=dtype))
        assert_attends(ops.attention(*inputs, parts), *inputs)


@pytest.mark.parametrize(
    ("group", "size"), [(1, 128), (3, 96), (8, 64), (16, 256), (16, 128), (40, 128), (4, 512)]
)
def test_each_tile_is_right_and_repeats_on_a_full_gpu(group, size):
    inputs = poisoned(inputs_of((9000, 7, 8191, 4000), 9000, (4 * group, 4), size))
    assert_attends(assert_repeats(ops.attention, *inputs), *inputs)


def test_a_million_tokens():
    inputs = inputs_of((2**20,), 2**20, (2, 1))
    inputs[0] *= 4  # A sharp softmax, so that the result is not close to 0.
    for parts in (None, 1):
        assert_attends(ops.attention(*inputs, parts), *inputs)


def test_more_sequences_than_a_second_grid_axis_holds():
    inputs = inputs_of((3,) * 70000, 3, (2, 1), 32)
    assert_attends(ops.attention(*inputs), *inputs)


def test_edges():
    inputs = q, k, v, ks, vs, used = inputs_of((0, 1, 129), 129)
    odd = [t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t) for t in (k, v)]
    for parts in (None, 128):
        aligned = ops.attention(*inputs, parts)
        assert_attends(aligned, *inputs)
        assert torch.equal(ops.attention(q, *odd, ks, vs, used, parts), aligned)


def test_a_row_has_the_same_bits_in_any_batch():
    inputs = inputs_of((700,) * 2049, 700, (4, 2), 64, dtype=torch.float32)
    rows = [ops.attention(*(t[:batch] for t in inputs), 16)[0] for batch in (1, 255, 256, 2049)]
    assert all(torch.equal(row, rows[0]) for row in rows)


def test_a_graph_captured_short_replays_long_on_a_side_stream():
    inputs = inputs_of((1, 5), 5000)
    ops.attention(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = ops.attention(*inputs)
    for lengths in ((5000, 33), (0, 4097)):
        inputs[5].copy_(torch.tensor(lengths))
        graph.replay()
        assert_attends(out, *inputs)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_at_full_size(name):
    function, prepare = SPELLINGS[name]
    inputs = prepare(*inputs_of((6053, 7, 2053), 6056))
    assert_fuses(function, *inputs, patterns=["quantized_attention"], **TOLERANCE)
    if name != "updated_in_place":
        assert_repeats(torch.compile(function, backend="fusion"), *inputs)


def test_sixteen_causal_queries_in_groups_of_eight():
    q, *cache = inputs_of((3000, 16), 3000, (16, 2))
    queries = torch.randn_like(q[:, None].expand(-1, 16, -1, -1))
    assert_fuses(causal_queries, queries, *cache, patterns=["quantized_attention"], **TOLERANCE)


def test_no_copy_of_the_cache_is_made_even_when_it_is_updated_in_place():
    inputs = inputs_of((30000, 7), 2**15)
    compiled = torch.compile(SPELLINGS["updated_in_place"][0], backend="fusion")
    compiled(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(*inputs)
    assert torch.cuda.max_memory_allocated() - before < inputs[1].numel() / 16


@pytest.mark.parametrize("offsets", [(0, 1), (1, 0), (2, 1)])
def test_a_compiled_graph_takes_values_at_another_offset_on_its_second_call(offsets):
    q, k, v, *rest = inputs_of((100, 7), 129)
    compiled = torch.compile(plain, backend="fusion")
    for offset in offsets:
        moved = v.new_empty(v.numel() + offset)[offset:].view(v.shape).copy_(v)
        assert_attends(compiled(q, k, moved, *rest), q, k, v, *rest)


def _sliced(q, k, v, ks, vs, used, n):
    return plain(q, k[:, :n], v[:, :n], ks[:, :n], vs[:, :n], used)


@pytest.mark.parametrize("kind", ["lengths", "slice", "op"])
def test_a_decode_loop_compiles_nothing_after_its_third_step(kind, monkeypatch):
    q, *cache, used = inputs_of((20, 20), 300)
    masked = torch.compile(plain, backend="fusion", mode="reduce-overhead")
    sliced = torch.compile(_sliced, backend="fusion")
    steps = {
        "lengths": lambda n: masked(q, *cache, used),
        "slice": lambda n: sliced(q, *cache, used, n),
        "op": lambda n: ops.attention(q, *(t[:, :n] for t in cache), used),
    }
    for step in range(200):
        if step == 3:
            monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled"))
        with torch.compiler.set_stance("default" if step < 3 else "fail_on_recompile"):
            out = steps[kind](20 + step)
        assert_attends(out, q, *cache, used)
        used += 1


@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        *((name, 64, torch.bfloat16) for name in BLOCKS),
        ("a_finite_mask_as_data", 128, torch.float16),
        ("soft_cap", 256, torch.bfloat16),
        ("compressed_tokens_joined_on", 512, torch.bfloat16),
        ("causal", 576, torch.bfloat16),
        ("sinks_joined_on", 96, torch.float32),
        ("causal", 512, torch.float32),
    ],
)
def test_each_block_trains_and_repeats_its_bits(name, size, dtype):
    function, prepare = BLOCKS[name]
    queries, heads = 77 if name == "multiply_and_sum" else 601, (64, 1) if size > 256 else (16, 4)
    inputs = learned(prepare(*operands(queries, heads=heads, size=size, dtype=dtype, device="cuda")))
    assert_gradients(function, *inputs, patterns=["attention"])
    run = torch.compile(function, backend="fusion")
    first = gradients(run, *inputs)
    assert all(all(map(torch.equal, first, gradients(run, *inputs))) for _ in range(20))


@pytest.mark.parametrize("queries", [1, 601])
@pytest.mark.parametrize("name", ["causal", "sinks_joined_on", "a_finite_mask_as_data", "with_the_logsumexp"])
def test_inference_with_symbolic_lengths(name, queries):
    function, prepare = BLOCKS[name]
    inputs = prepare(*operands(queries, 601, (16, 4), 128, torch.bfloat16, batch=3, device="cuda"))
    assert_fuses(function, *inputs, patterns=["attention"], dynamic=True)


def test_queries_past_two_to_the_31():
    q, k, v = operands(2**18 + 64, 64, (64, 1), 128, torch.bfloat16, batch=1, device="cuda")

    def attend(q, k, v):
        return (q @ k.mT / 11).tanh().softmax(-1) @ v

    out = torch.compile(attend, backend="fusion")(q, k, v)[:, -1:, -70:]
    last = q[:, -1:, -70:], k, v
    assert_accurate(out, attend(*last), in_float64(attend, *last))


def test_a_squared_distance_over_65536_tokens():
    def attend(q, k, v, ks, vs, used):
        distance = torch.arange(k.shape[1], device="cuda") - (k.shape[1] - 1)
        scores = grouped_scores(q, k * ks[..., None]) - distance * distance / 2**30
        return grouped_mix(scores.softmax(-1), v * vs[..., None], q)

    inputs = inputs_of((65536,), 65536, dtype=torch.float32)
    assert_fuses(attend, *inputs, patterns=["quantized_attention"], atol=1e-5)


def test_gpt_oss_prefills_65536_tokens_in_memory_that_follows_the_length():
    model, peaks = models.model("gpt-oss").eval().requires_grad_(False), []
    run = torch.compile(models.logits, backend="fusion", dynamic=False)
    for length in (16384, 65536):
        tokens = torch.randint(
            8192, (1, length), device="cuda", generator=torch.Generator("cuda").manual_seed(0)
        )
        run(model, tokens)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        logits = run(model, tokens)
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert logits.isfinite().all()
    models.check(models.logits, logits[:, :1024], [model, tokens[:, :1024]])
    assert peaks[1] < 4.2 * peaks[0], peaks
    print("peak bytes", peaks)
