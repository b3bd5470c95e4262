"""Skeletons whose kernel is generated."""

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.patterns import mhc
from fusion_backend.skeleton import Group, Hole, Index, Operand, Sum, skeleton
from fusion_backend.testing import (
    assert_accurate,
    assert_batch_invariant,
    assert_fuses,
    assert_snapshot,
    compile_kernels,
    in_float64,
    record_launches,
)
from tests.support import skeletons
from tests.support.formats import assert_reads_in_place
from tests.support.mhc import post
from tests.support.running import INTERPRET, assert_gradients, compiled
from tests.support.skeletons import BLOCKS, inputs, k, n, registered, t

NAME = ["block"]
pytestmark = pytest.mark.usefixtures("left")


@pytest.fixture(params=BLOCKS)
def function(request):
    declared, own = BLOCKS[request.param]
    with registered(declared):
        yield own


def test_each_form_is_one_kernel(function, device):
    given = inputs(2, 9, dtype=torch.bfloat16, device=device)
    assert len(assert_fuses(function, *given, patterns=NAME, atol=1e-6).kernels) == 1


@pytest.mark.parametrize("tokens", [(), (1,), (70,)])
@pytest.mark.quick(2)
def test_few_and_many_tokens_in_float32(function, tokens, device):
    assert_fuses(function, *inputs(*tokens, columns=32, device=device), patterns=NAME, atol=1e-5)


@pytest.mark.quick(2)
def test_nan_and_infinity_are_eagers(function, device):
    x, weight, other = inputs(5, device=device)
    x[1, 3], weight[2, 7] = torch.nan, torch.inf if function is skeletons.swiglu else weight[2, 7]
    assert_fuses(function, x, weight, other, patterns=NAME, atol=1e-5)


@pytest.mark.quick(2)
def test_gradients(function, device):
    assert_gradients(function, *inputs(2, 3, device=device, trains=True), patterns=NAME)


@pytest.mark.quick(1)
def test_one_graph_serves_any_token_count(function, device):
    fused = compiled(function, dynamic=True)
    with fusion_backend.listening.collecting() as report:
        for given in (inputs(2, 3, device=device), inputs(5, 7, device=device)):
            torch.testing.assert_close(fused(*given), function(*given), atol=1e-4, rtol=1e-4)
    assert [match.pattern for match in report.matches] == NAME


@pytest.mark.filterwarnings("error:.*not batch invariant")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.quick(2)
def test_batch_invariance(function, dtype, device):
    """Tensor cores round a 16-bit product alike in steps of any length. The interpreter rounds once a step."""
    depth = 32 if (device, dtype) == ("cpu", torch.bfloat16) else 200
    options = INTERPRET | {"fusion.batch_invariant": True}
    fused = torch.compile(function, backend=fusion_backend.backend, options=options)
    given = inputs(2, depth=depth, dtype=dtype, device=device)
    with fusion_backend.listening.collecting() as report:
        assert_batch_invariant(
            fused, *given, sizes=(3, 70) if device == "cpu" else (3, 70, 4100), batched=[0]
        )
    assert [match.pattern for match in report.matches] == NAME * 2


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 3001])
def test_a_full_gpu_is_right_and_repeats_its_bits(function, tokens):
    columns = 128 if "route" in function.__name__ else 512
    given = inputs(tokens, columns=columns, depth=1024, dtype=torch.bfloat16, device="cuda")
    fused = compiled(function)
    first, *others = (fused(*given) for _ in range(20))
    assert_accurate(first, function(*given), in_float64(function, *given))
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


def test_the_kernel_of_a_gated_mlp():
    given = [torch.empty(4096, 2048, dtype=torch.bfloat16) for _ in range(3)]
    with registered(skeletons.gated):
        [binary] = compile_kernels(compiled(skeletons.swiglu), *given)
    assert_snapshot([binary.kernel], "gated_mlp")
    assert not binary.spilled_bytes


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_kernels_fit_each_gpu(function, dtype, capability):
    columns = 256 if "route" in function.__name__ else 512
    given = [torch.empty(rows, 1024, dtype=dtype) for rows in (8192, columns, columns)]
    assert not any(
        "atom." in own.ptx for own in compile_kernels(compiled(function), *given, capability=capability)
    )


def test_a_gain_makes_no_copy_of_the_weight():
    given = inputs(3)
    with registered(skeletons.normed), record_launches() as launched:
        assert_fuses(skeletons.norm_then_linear, *given, patterns=NAME, atol=1e-5)
    assert_reads_in_place(launched, (given[1],))


def test_quantised_weights_are_decoded_in_the_kernel():
    def decoded(packed, scales):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(scales.dtype) - 8
        return (codes.unflatten(1, (-1, 32)) * scales[..., None]).flatten(1)

    def mlp(x, gate, up, scales):
        return skeletons.swiglu(x, decoded(gate, scales), decoded(up, scales))

    gate, up = (torch.randint(256, (24, 32), dtype=torch.uint8) for _ in range(2))
    x, scales = torch.randn(3, 64).half(), torch.rand(24, 2).half() / 30
    with registered(skeletons.gated), record_launches() as launched:
        assert_fuses(mlp, x, gate, up, scales, patterns=NAME)
    assert_reads_in_place(launched, (gate,), (up,))


def unit(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize(
    ("declared", "block"),
    [
        (skeletons.normed, lambda x, w: F.linear(unit(x).half(), w.half())),
        (skeletons.normed_router, lambda x, w: F.linear(unit(x).half(), w.half()).softmax(-1)),
        (skeletons.distances, lambda x, w: unit(x).half() @ unit(w).half().T),
    ],
)
@pytest.mark.parametrize("scale", [1e5, 1e-8])
@pytest.mark.quick(2)
def test_an_input_is_not_rounded_to_float16_before_its_norm(declared, block, scale, device):
    x, weight, _ = inputs(5, device=device)
    with registered(declared):
        assert_fuses(block, x * scale, weight, patterns=NAME, atol=1e-5)


@pytest.mark.parametrize(
    ("declared", "block", "scales"),
    [
        (skeletons.normed, lambda x, w: F.linear(unit(x), w), (1e18, 1e21)),
        (skeletons.normed, lambda x, w: F.linear(unit(x), w) * 1e30, (1e-17, 1e-30)),
        (skeletons.normed, lambda x, w: F.linear(F.rms_norm(x, (40,), w[0], 1.0), w), (1e-25, 1e25)),
        (skeletons.normed, lambda x, w: (unit(x)[:, None] * w).mean(-1), (1e18, 1e21)),
        (skeletons.normed_router, lambda x, w: F.linear(unit(x), w).amax(-1), (1e18, 1e21)),
        (skeletons.distances, lambda x, w: F.normalize(x) @ F.normalize(w).T * 1e36, (1e-30, 1e-30)),
    ],
    ids=["overflow", "flush", "gain", "spelt out", "router", "cosine"],
)
def test_a_norm_comes_before_its_product_as_in_eager(declared, block, scales, device):
    x, weight = (tensor * scale for tensor, scale in zip(inputs(5, device=device), scales, strict=False))
    with registered(declared):
        fused = assert_fuses(block, x, weight, patterns=NAME, atol=1e-5, rtol=1e-4).output
    assert (fused.isfinite() & (fused != 0)).all()


def test_when_passes_over_a_block_in_silence():
    with registered(skeletons.gated, when=lambda match: match.at.dtype == torch.float16):
        assert not assert_fuses(skeletons.swiglu, *inputs(3), patterns=["projection"], atol=1e-5).misses


def test_a_skeletons_names_do_not_meet_the_kernels():
    row, step, column = Group("total"), Index("step"), Index("k")

    @skeleton
    def odd(y: Operand, x: Hole, out: Hole, tl: Hole):
        return tl(Sum(step, y[row, step] * x[column, step]), Sum(step, y[row, step] * out[column, step]))[
            row, column
        ]

    with registered(odd, "a name with spaces"):
        assert_fuses(skeletons.halves, *inputs(3), patterns=["a name with spaces"], atol=1e-5, dynamic=True)


def test_two_products_in_a_chain_need_a_kernel_of_their_own():
    r = Index("rank", max=64)

    @skeleton
    def adapter(x: Operand, down: Hole, between: Hole, up: Hole):
        return Sum(r, between(Sum(k, x[t, k] * down[r, k]))[t, r] * up[n, r])

    def adapt(x, down, up):
        return F.linear(x, down).relu() @ up

    with registered(adapter):
        [miss] = assert_fuses(adapt, *inputs(3), patterns=[], atol=1e-5).misses
    assert "two products in a chain" in miss.reason


def test_a_formula_whose_sums_differ_needs_a_kernel_of_its_own():
    with registered(mhc.post_step):
        [miss] = assert_fuses(post.post_step, *post.post_inputs(3), patterns=["mhc_post"]).misses
    assert "its sums differ" in miss.reason
