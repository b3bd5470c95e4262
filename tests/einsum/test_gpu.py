"""The listed shapes at their real sizes, and what only a GPU can show."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusion_backend import explain, ops
from fusion_backend.codegen.device import GPUS
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.product import allows_tf32
from fusion_backend.codegen.products.tiles import Tables
from fusion_backend.testing import assert_accurate, assert_fuses, in_float64
from tests.support.contractions import pinned
from tools.cases.einsum import LONG_SUMS, difference, linear_inputs, long_sum_inputs, per_head_inputs, random

pytestmark = pytest.mark.gpu


def repeated(call):
    """The result of `call`, which gives the same bits 20 times."""
    first = call()
    assert all(torch.equal(first, call()) for _ in range(20))
    return first


@pytest.mark.parametrize(("m", "n", "k"), LONG_SUMS)
@pytest.mark.parametrize("b", [129, 4096, 8192])
def test_long_sums(b, m, n, k):
    expr, (x, y), c = "bmk,bnk->mn", long_sum_inputs(b, m, n, k), torch.randn(m, n, device="cuda")
    exact = torch.einsum(expr, x.float(), y.float())
    assert difference(repeated(lambda: ops.einsum(expr, x, y)), exact) < 1e-5
    assert difference(repeated(lambda: ops.einsum(expr, x, y, d := c.clone(), d)), exact + c) < 1e-5
    report = explain(lambda x, y: torch.einsum(expr, x, y), dynamic=(b, k) == (8192, 128))(x, y)
    assert [match.pattern for match in report.matches] == ["einsum"]
    assert difference(report.output, exact) < 1e-5


@pytest.mark.parametrize("expr", ["bhr,hdr->bhd", "bhd,hdr->bhr"])
@pytest.mark.parametrize("tokens", [128, 4096, 8192])
def test_per_head_products(expr, tokens):
    x, w = per_head_inputs(expr, tokens)
    expected = torch.einsum(expr, x, w)
    assert difference(repeated(lambda: ops.einsum(expr, x, w)), expected) < 1e-10
    alone = explain(lambda x, w: torch.einsum(expr, x, w))(x, w)
    if (expr.startswith("bhr") or tokens == 128) and torch.cuda.get_device_capability() == (9, 0):
        assert len(alone.matches) == 1
    else:
        assert "no copy of an operand" in alone.misses[0].reason
    merged = explain(lambda x, w: torch.einsum(expr, x, w).flatten(1))(x, w)
    assert len(merged.matches) == 1
    assert difference(alone.output, expected) < 1e-10
    assert difference(merged.output, expected.flatten(1)) < 1e-10


@pytest.mark.parametrize(
    ("tables", "dtype", "precision"),
    [
        (tiles.HALF, torch.bfloat16, torch.bfloat16),
        (tiles.HALF, torch.float16, torch.float16),
        (tiles.WIDENED, torch.bfloat16, torch.float32),
        (tiles.float32(GPUS[90]), torch.float32, torch.float32),
    ],
)
@pytest.mark.parametrize("kind", ["whole", "split"])
def test_every_tile_gives_the_same_bits_on_every_run(tables, dtype, precision, kind):
    depth = 1000 if kind == "whole" else 40000
    a, b = (tensor.to(dtype) for tensor in linear_inputs(1100, depth + 8, 2048))
    alone = dataclasses.replace(tables, whole=(), split=())
    calls = [
        pinned(
            "mk,kn->mn", a, b, dataclasses.replace(alone, **{kind: (row,)}), precision, torch.float32, True
        )
        for row in getattr(tables, kind)
    ]
    first, *others = (repeated(functools.partial(call, a, b)) for call in calls)
    bound = 1e-12 if precision == torch.float32 else torch.finfo(precision).eps ** 2 / 100
    assert difference(first, a.double() @ b.double()) < bound
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("name", tiles.HOPPER)
def test_every_tuned_tile_gives_the_bits_of_the_plain_one(name):
    """Over several tiles a program, ragged edges, and weights in both layouts."""
    row, split = tiles.HOPPER[name].stored, name.startswith("split/")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these tiles are for Hopper")
    a, b = linear_inputs(1100, 40008, 2056) if split else linear_inputs(4300, 1096, 2056)
    own, plain = (Tables((), (t,)) if split else Tables((t,), ()) for t in (row, tiles.HALF.whole[-1]))
    expected = pinned("mk,kn->mn", a, b, plain, invariant=True)(a, b)
    assert difference(expected, a.float() @ b.float()) < 1e-5
    for weight in (b, b.contiguous()):
        call = pinned("mk,kn->mn", a, weight, own, invariant=True)
        assert torch.equal(repeated(functools.partial(call, a, weight)), expected)


def test_a_new_thread_can_build_descriptors():
    a, b = linear_inputs(512, 1024, 4096)
    compiled = torch.compile(ops.matmul_persistent, backend="fusion")
    for function in (ops.matmul_persistent, compiled):
        expected = function(a, b)
        function(a, b)  # Leaves a free block. Allocating one would give the thread a CUDA context.
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(function, a, b).result(), expected)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_row_has_the_same_bits_in_any_batch(dtype, precision):
    a, b = (torch.randn(*shape, device="cuda").to(dtype) for shape in [(2049, 256), (256, 1024)])
    bias = torch.randn(1024, device="cuda")
    compiled = torch.compile(ops.matmul_persistent, backend="fusion", fullgraph=True)
    torch.set_float32_matmul_precision(precision)
    try:
        assert allows_tf32() == (precision == "high")
        full = ops.matmul_persistent(a, b, bias)
        assert_accurate(full, (a @ b + bias).to(dtype), a.double() @ b.double() + bias)
        for rows in (1, 255, 256, 2049):
            assert torch.equal(ops.matmul_persistent(a[-rows:], b, bias), full[-rows:])
            assert torch.equal(compiled(a[:rows], b, bias), full[:rows])
    finally:
        torch.set_float32_matmul_precision("highest")


def test_float32_is_exact():
    identity = torch.eye(256, device="cuda")
    assert torch.equal(ops.matmul_persistent(identity * 2049, identity), identity * 2049)


def test_upcast_operands_keep_float32_accuracy():
    def product(a, b):
        return torch.bmm(a.float(), b.float().mT).sum(0)

    assert_fuses(product, *long_sum_inputs(1024, 128, 384, 128), patterns=["einsum"])


def test_float8_with_block_scales():
    def product(x, w, x_scale, w_scale):
        x = (x.float().unflatten(-1, (-1, 128)) * x_scale[..., None]).flatten(-2).bfloat16()
        w = (w.float().unflatten(-1, (-1, 128)) * w_scale[..., None]).flatten(-2).bfloat16()
        return torch.einsum("bhr,hdr->bhd", x, w).contiguous()

    x, w = (random(*shape).to(torch.float8_e4m3fn) for shape in [(300, 16, 1024), (16, 256, 1024)])
    args = x, w, torch.rand(300, 16, 8, device="cuda"), torch.rand(16, 256, 8, device="cuda")
    assert_fuses(product, *args, patterns=["einsum"])
    compiled = torch.compile(product, backend="fusion")
    repeated(lambda: compiled(*args))
    wide = repeated(lambda: ops.einsum("bhr,hdr->bhd", x, w))
    assert difference(wide, torch.einsum("bhr,hdr->bhd", x.float(), w.float())) < 1e-5


def test_training_under_autocast():
    def gradients(function, a, b):
        result = function(a, b)
        return result, *torch.autograd.grad(result, (a, b), torch.ones_like(result))

    def product(a, b):
        with torch.autocast("cuda", torch.bfloat16):
            return torch.einsum("bmk,bnk->mn", a, b)

    a, b = (tensor.requires_grad_() for tensor in long_sum_inputs(512, 128, 384, 128))
    assert len(explain(product)(a.float(), b).matches) == 1
    ours = gradients(torch.compile(product, backend="fusion"), a, b)
    assert_accurate(ours, gradients(product, a, b), gradients(product, a.double(), b.double()))


def test_max_autotune_measures():
    def product(a, b):
        return torch.einsum("bmk,bnk->mn", a, b)

    assert_fuses(
        product, *long_sum_inputs(129, 128, 384, 128), patterns=["einsum"], mode="max-autotune-no-cudagraphs"
    )


def test_a_misaligned_second_call():
    def product(a, b):
        return torch.einsum("bmk,bnk->mn", a, b)

    compiled = torch.compile(product, backend="fusion")
    memory, b = random(129 * 128 * 128 + 1), random(129, 384, 128)
    for a in (memory[:-1].view(129, 128, 128), memory[1:].view(129, 128, 128)):
        for result in (compiled(a, b), ops.einsum("bmk,bnk->mn", a, b)):
            assert_accurate(result, product(a, b), in_float64(product, a, b))


def test_a_graph_captured_on_a_side_stream_sees_new_data():
    a, b = long_sum_inputs(129, 128, 384, 128)
    d = ops.einsum("bmk,bnk->mn", a, b)
    ops.einsum("bmk,bnk->mn", a, b, d)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.einsum("bmk,bnk->mn", a, b, d)
    a.neg_()
    graph.replay()
    assert torch.equal(d, ops.einsum("bmk,bnk->mn", a, b))


def test_offsets_past_two_to_the_31_and_many_programs():
    x, w = random(2**17 + 64, 128, 128), random(128, 128, 128)
    result = ops.einsum("bhr,hdr->bhd", x, w)
    assert difference(result[-256:], torch.einsum("bhr,hdr->bhd", x[-256:], w)) < 1e-6
