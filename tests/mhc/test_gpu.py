"""The listed shapes, on a GPU."""

import pytest
import torch

import fusion_backend
from fusion_backend import ops
from fusion_backend.lowerings.mhc.functions import post_reference, pre_reference
from fusion_backend.testing import assert_accurate, assert_fuses
from tests.support.mhc.layouts import LAYOUTS
from tests.support.mhc.post import CHAIN, layers
from tests.support.mhc.relatives import RELATIVES
from tests.support.mhc.spellings import SPELLINGS, mhc_inputs
from tests.support.running import assert_gradients, gradients

pytestmark = pytest.mark.gpu

TOKENS = [1, 34, 65, 128, 133, 288, 577, 1010, 2722, 4572, 8192, 9217, 21111]
HIDDEN = [1280, 2560, 4096, 7168]
TOLERANCES = [(1e-5, 1e-6), (1e-5, 1e-6), (1e-2, 2e-3)]


def pre_step(x, w, scale, base):
    return pre_reference(x, w, scale, base, 1e-6, 1e-6, 1e-6, 1.0, 20)


def inputs_of(tokens, hidden, trained, n=4, dtype=torch.bfloat16):
    x, w, _, _ = mhc_inputs(
        tokens, n=n, hidden=hidden, dtype=dtype, sigma=0.02 if trained else 1e-4, device="cuda"
    )
    scale = torch.ones(3, device="cuda") if trained else torch.randn(3, device="cuda") * 0.1
    return x, w, scale, torch.randn(len(w), device="cuda") * 0.1


def check(results, x, *weights, trained):
    """Against eager float32 for small weights, and against float64 for trained-size ones."""
    weights = [t.double() for t in weights] if trained else weights
    for at in range(0, len(x), 2048):  # in pieces, to leave memory for other processes
        expected = pre_step(x[at : at + 2048].double() if trained else x[at : at + 2048], *weights)
        for ours, theirs, (rtol, atol) in zip(results, expected, TOLERANCES, strict=True):
            torch.testing.assert_close(ours[at : at + 2048].double(), theirs.double(), rtol=rtol, atol=atol)


def assert_repeats(function, *inputs):
    first = [t.clone() for t in function(*inputs)]
    for _ in range(20):
        assert all(map(torch.equal, first, function(*inputs)))


@pytest.mark.parametrize("hidden", HIDDEN)
def test_all_shapes_through_the_op_and_one_dynamic_graph(hidden):
    graphs = []

    def counting(gm, inputs):
        graphs.append(gm)
        return fusion_backend.backend(gm, inputs)

    function = torch.compile(pre_step, backend=counting, dynamic=True)
    for tokens in TOKENS:
        for trained in (False, True):
            inputs = inputs_of(tokens, hidden, trained)
            for run in (ops.mhc_pre_big_fuse, function):
                check(run(*inputs), *inputs, trained=trained)
        assert_repeats(function, *inputs)
    final = [gm for gm in graphs if "fusion.mhc_pre" in gm.code and "softmax" not in gm.code]
    assert len(final) == len(graphs) == 2  # Dynamo compiles a size of 1 apart.


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 1280), (133, 2560), (1010, 7168), (8192, 4096)])
def test_static_graphs(tokens, hidden, mode):
    function = torch.compile(pre_step, backend="fusion", dynamic=False, mode=mode)
    for trained in (False, True, False, True):
        inputs = inputs_of(tokens, hidden, trained)
        check(function(*inputs), *inputs, trained=trained)
    assert_repeats(function, *inputs)


@pytest.mark.parametrize(
    ("n", "hidden", "dtype"),
    [
        (2, 1000, torch.bfloat16),
        (3, 100, torch.float32),
        (5, 333, torch.float16),
        (8, 2048, torch.bfloat16),
        (8, 512, torch.float32),
    ],
)
def test_other_stream_counts_and_dtypes(n, hidden, dtype):
    for tokens in (2, 7, 300, 2500):
        inputs = inputs_of(tokens, hidden, True, n, dtype)
        check(ops.mhc_pre_big_fuse(*inputs), *inputs, trained=True)
        assert_repeats(ops.mhc_pre_big_fuse, *inputs)


@pytest.mark.parametrize("name", ["potentials", "by_transposing", "collapse_python_loop", "three_matrices"])
def test_other_holes(name):
    inputs = [t.requires_grad_() for t in mhc_inputs(50, n=3, hidden=200, sigma=0.03, device="cuda")]
    assert_gradients(SPELLINGS[name], *inputs, patterns=["mhc_pre"])


def test_layouts_and_an_offset_on_the_second_call():
    function = torch.compile(pre_step, backend="fusion", dynamic=False)
    inputs = inputs_of(40, 256, True)
    shifted = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t) for t in inputs]
    for given in (inputs, shifted, *([*map(LAYOUTS[name], inputs)] for name in ("sliced", "stride 0"))):
        for run in (ops.mhc_pre_big_fuse, function):
            check(run(*given), *given, trained=True)


def test_a_side_stream_and_a_cuda_graph():
    inputs, stream, graph = inputs_of(300, 1280, True), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    ops.mhc_pre_big_fuse(*inputs)
    with torch.cuda.graph(graph, stream=stream):  # A launch on another stream would not be captured.
        results = ops.mhc_pre_big_fuse(*inputs)
    for _ in range(2):
        inputs[0].normal_()
        graph.replay()
        check(results, *inputs, trained=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    inputs = [t.to("cuda:1") for t in inputs_of(40, 256, True)]
    for run in (ops.mhc_pre_big_fuse, torch.compile(pre_step, backend="fusion")):
        check(run(*inputs), *inputs, trained=True)


def test_offsets_past_32_bits():
    x, *weights = inputs_of(8, 256, True)
    x = x.repeat(2**18 + 1, 1, 1).requires_grad_()  # 2³¹ elements and eight tokens more
    post, comb, mixed = ops.mhc_pre_big_fuse(x, *weights)
    check([t[-8:] for t in (post, comb, mixed)], x[-8:], *weights, trained=True)
    out = ops.mhc_post(mixed, x, post, comb)
    [grad] = torch.autograd.grad(out, x, out)
    assert torch.equal(out[-8:], out[:8])
    assert torch.equal(grad[-8:], grad[:8])


@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [(1, 4096), (64, 1280), (133, 4096), (1010, 4096), (4572, 2560), (8192, 4096), (2722, 1000)],
)
def test_post_then_pre(tokens, hidden):
    def step(y, post, comb, x, *weights):
        x = post_reference(y, x, post, comb)
        return x, *pre_step(x, *weights)

    x, *weights = inputs_of(tokens, hidden, True)
    y, post, comb = (
        x[:, 0].flip(1),
        torch.rand(tokens, 4, 1, device="cuda"),
        torch.rand(tokens, 4, 4, device="cuda") / 2,
    )
    function = torch.compile(step, backend="fusion", dynamic=tokens == 4572)
    new, *results = function(y, post, comb, x, *weights)
    assert_accurate(
        new, post_reference(y, x, post, comb), post_reference(*(t.double() for t in (y, x, post, comb)))
    )
    check(results, new, *weights, trained=True)
    assert_repeats(function, y, post, comb, x, *weights)


@pytest.mark.parametrize(("n", "layout"), [(4, None), (3, None), (2, "sliced")])
def test_a_mix_with_earlier_gates(n, layout):
    def step(y, x, post, comb, earlier, *weights):
        x = post_reference(y, x, post, comb)
        return x, (earlier[..., None] * x).sum(1).to(x.dtype), *pre_step(x, *weights)[:2]

    x, *weights = inputs_of(2722, 1280, True, n)
    gates = [torch.rand(2722, n, width, device="cuda") / 2 for width in (1, n)]
    inputs = x[:, 0].flip(1), LAYOUTS[layout](x) if layout else x, *gates, gates[1][..., 0], *weights
    assert_fuses(step, *inputs, patterns=["mhc_post_pre"])
    assert_repeats(torch.compile(step, backend="fusion"), *inputs)


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 7168), (2722, 1280)])
def test_a_norm_after_the_mix_joins_the_kernel(tokens, hidden):
    def step(gain, *inputs):
        post, comb, mixed = pre_step(*inputs)
        return post, comb, torch.nn.functional.rms_norm(mixed, gain.shape, gain, 1e-6)

    inputs = (torch.randn(hidden, device="cuda", dtype=torch.bfloat16), *inputs_of(tokens, hidden, True))
    report = assert_fuses(step, *inputs, patterns=["mhc_pre"], rtol=1e-5, atol=1e-6)
    assert f"/ {hidden}.0" in report.kernels[-1].source


def test_overlapping_kernels_see_each_others_results():
    """In a CUDA graph each kernel starts before the last has ended, and the allocator reuses their memory."""

    def chain(x, *weights, pause=lambda: None):
        for _ in range(6):
            post, comb, mixed = ops.mhc_pre_big_fuse(x, *weights)
            pause()
            x = ops.mhc_post(mixed, x, post, comb)
            pause()
        return x

    for tokens in (1, 9, 128, 3000):
        inputs, graph = inputs_of(tokens, 2560, True), torch.cuda.CUDAGraph()
        chain(*inputs)
        with torch.cuda.graph(graph):
            out = chain(*inputs)
        for _ in range(10):
            inputs[0].normal_()
            graph.replay()
            assert torch.equal(out, chain(*inputs, pause=torch.cuda.synchronize))


@pytest.mark.parametrize(
    ("tokens", "n", "hidden", "dtype"),
    [(2100, 4, 1280, torch.bfloat16), (33, 3, 100, torch.float32), (600, 8, 256, torch.float16)],
)
def test_layers_train(tokens, n, hidden, dtype):
    inputs = [t.requires_grad_() for t in inputs_of(tokens, hidden, True, n, dtype)]
    assert_gradients(layers, *inputs, patterns=CHAIN)
    function = torch.compile(layers, backend="fusion")
    assert_repeats(lambda: torch.autograd.grad(function(*inputs), inputs, inputs[0]))


def test_float64_runs_under_inductor():
    inputs = [t.double() for t in inputs_of(5, 64, True)]
    assert_fuses(lambda *a: pre_reference(*a, 1e-6, 1e-6, 1e-6, 1.0, 2), *inputs, patterns=[], rtol=1e-12)


@pytest.mark.parametrize("name", RELATIVES)
def test_a_relative_trains_and_repeats_its_bits(name):
    function, inputs, patterns = RELATIVES[name]
    given = [tensor.cuda().requires_grad_() for tensor in inputs(2, 700, hidden=520, dtype=torch.float32)]
    assert_gradients(function, *given, patterns=patterns, rtol=1e-3, atol=1e-3)
    given[0] = given[0].detach().bfloat16().requires_grad_()
    fused = torch.compile(function, backend="fusion")
    first = gradients(fused, *given)
    assert all(all(map(torch.equal, first, gradients(fused, *given))) for _ in range(20))
