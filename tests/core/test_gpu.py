"""What only a GPU shows of the ecosystem's habits."""

import concurrent.futures
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from fusion_backend import explain, ops
from fusion_backend.lowerings.attention.functions import attention_reference
from fusion_backend.testing import assert_accurate, assert_fuses, in_float64
from tests.support.alignment import moved
from tests.support.attention.caches import TOLERANCE, decode_inputs
from tests.support.attention.scalars import SCALES, attend, cache_inputs
from tests.support.contractions import long_sum
from tests.support.mhc.post import layers, post_inputs, post_step
from tests.support.mhc.spellings import mhc_inputs

pytestmark = pytest.mark.gpu


def test_the_profiler_shows_the_reports_kernel_names():
    inputs = mhc_inputs(64, hidden=256, device="cuda")
    fast = torch.compile(layers, backend="fusion")
    fast(*inputs, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fast(*inputs, 1)
        torch.cuda.synchronize()
    shown = {event.name for event in profile.events() if "mhc" in event.name}
    assert shown == {kernel.name for kernel in explain(layers)(*inputs, 1).kernels} != set()


def test_two_threads_compile_and_run_at_once():
    together = threading.Barrier(
        2, timeout=300
    )  # PyTorch refuses a compiled call while any thread traces with FX.

    def work(hidden):
        inputs = [t.cuda() for t in post_inputs(33, hidden=hidden)]
        fast = torch.compile(post_step, backend="fusion", dynamic=False)
        together.wait()
        fast(*inputs)
        together.wait()
        for _ in range(20):
            assert_accurate(fast(*inputs), post_step(*inputs), in_float64(post_step, *inputs))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [128, 384]))


@pytest.fixture
def first_of_two():
    """A mesh whose other rank is imagined. Blocks that need no communication give true results on it."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield dist.init_device_mesh("cuda", (2,))
    dist.destroy_process_group()


def decode(q, k, v, ks, vs):
    keys, values = ((c * s.unsqueeze(-1)).to(q.dtype).transpose(1, 2) for c, s in ((k, ks), (v, vs)))
    return F.scaled_dot_product_attention(q.unsqueeze(2), keys, values)


def test_sdpa_on_dtensors_fuses_by_head(first_of_two):
    inputs = decode_inputs((1024, 1024), 1024, (8, 8), 64, device="cuda")
    pairs = zip(inputs[:5], [Shard(1), *[Shard(2)] * 4], strict=True)
    report = explain(decode)(*(distribute_tensor(t, first_of_two, [p], src_data_rank=None) for t, p in pairs))
    assert [match.pattern for match in report.matches] == ["quantized_attention"], report
    expected = attention_reference(*inputs, 64**-0.5)[:, :4]
    torch.testing.assert_close(report.output.to_local()[:, :, 0], expected, atol=1e-2, rtol=1e-2)


def test_layers_on_dtensors_train_by_token(first_of_two):
    def model(*inputs):
        return layers(*inputs, 1, sublayer=torch.tanh)

    x, *weights = mhc_inputs(64, hidden=256, dtype=torch.float32, sigma=0.02, device="cuda")
    pairs = zip((x, *weights), [Shard(0), *[Replicate()] * 3], strict=True)
    sharded = [distribute_tensor(t, first_of_two, [p], src_data_rank=None).requires_grad_() for t, p in pairs]
    report = explain(model)(*sharded)
    assert len(report.matches) == 2, report
    own = [t.to_local().detach().requires_grad_() for t in sharded]
    actual = torch.autograd.grad(report.output.to_local().square().sum(), sharded)
    for ours, theirs in zip(actual, torch.autograd.grad(model(*own).square().sum(), own), strict=True):
        torch.testing.assert_close(ours.to_local(), theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item())


def large_inputs():
    """The cost model fuses their `long_sum`, and on Hopper its kernel takes descriptors."""
    return [torch.randn(129, rows, 128, device="cuda", dtype=torch.bfloat16) for rows in (128, 384)]


class LongSum(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return long_sum(x, self.weight)


@pytest.mark.parametrize(
    "options",
    [{}, {"triton.cudagraphs": True}, {"cpp_wrapper": True}, {"fusion.batch_invariant": True}],
    ids=str,
)
def test_a_parameter_moves_and_a_misaligned_layer_shares_the_graph(options):
    x, weight = large_inputs()
    first, second = LongSum(weight), LongSum(moved(-weight))
    assert explain(first, options=options)(x).kernels
    fast = torch.compile(lambda layer, x: layer(x), backend="fusion", options=options)

    def check(layer):
        for _ in range(3):  # A CUDA graph is warmed up, recorded and replayed.
            result = fast(layer, x).clone()
        assert_accurate(result, layer(x), in_float64(layer, x))

    check(first)
    check(second)
    first.weight.data = moved(weight)
    check(first)


@pytest.mark.parametrize("options", [{}, {"cpp_wrapper": True}], ids=str)
def test_a_misaligned_buffer_of_a_kernel_without_descriptors(options):
    y, x, post, comb = (t.cuda() for t in post_inputs(33, hidden=256))
    fast = torch.compile(post_step, backend="fusion", options=options)
    for streams in (x, moved(x)):
        streams = torch.nn.Parameter(streams, requires_grad=False)
        inputs = y, streams, post, comb
        assert_accurate(fast(*inputs), post_step(*inputs), in_float64(post_step, *inputs))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("invariant", [False, True])
def test_the_cpp_wrapper(invariant, dynamic):
    options = {"cpp_wrapper": True, "fusion.batch_invariant": invariant}
    assert_fuses(long_sum, *large_inputs(), patterns=["einsum"], options=options, dynamic=dynamic)


def test_the_cpp_wrapper_with_a_block_too_large_for_one_copy():
    a, b = (torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in "ab")
    fast = torch.compile(ops.matmul_persistent, backend="fusion", options={"cpp_wrapper": True})
    assert torch.equal(fast(a, b), ops.matmul_persistent(a, b))


@pytest.mark.parametrize("name", [*SCALES, "a float32 tensor"])
def test_a_scale_from_the_cpu(name):
    root = torch.tensor(4.0)
    scale = SCALES.get(name, lambda scores: scores / root)
    inputs = cache_inputs("cuda")
    assert_fuses(lambda *a: attend(scale, *a), *inputs, patterns=["quantized_attention"], **TOLERANCE)


def test_a_constant_outside_the_normal_range():
    def function(q, k, v, s):
        return attend(lambda scores: scores.clamp(min=1e-40), q, k, v, s)

    assert_fuses(function, *cache_inputs("cuda"), patterns=["quantized_attention"], **TOLERANCE)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Inductor runs everything on one stream")
def test_a_kernel_is_launched_on_the_users_stream():
    def function(a, b):
        with torch.cuda.stream(side):
            return long_sum(a, b)

    side, (a, b) = torch.cuda.Stream(), large_inputs()
    fast, negated = torch.compile(function, backend="fusion", fullgraph=True), -a
    expected, exact = long_sum(a, b).cpu(), in_float64(long_sum, a, b).cpu()
    torch.cuda.synchronize()
    fast(negated, b)
    torch.cuda.synchronize()
    torch.cuda._sleep(2**31)  # A kernel on the default stream would not have run when the result is read.
    result = fast(a, b)
    with torch.cuda.stream(side):
        assert_accurate(result.cpu(), expected, exact)


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_kernels_compiled_ahead_of_time_are_saved_and_loaded(tmp_path):
    inputs, file = tuple(large_inputs()), str(tmp_path / "function")
    ahead = torch.compile(long_sum, backend="fusion", fullgraph=True).aot_compile((inputs, {}))
    ahead.save_compiled_function(file)
    with open(file, "rb") as saved:
        result = torch.compiler.load_compiled_function(saved)(*inputs)
    assert torch.equal(result, explain(long_sum)(*inputs).output)
