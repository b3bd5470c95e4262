"""What the pattern takes, what it leaves, and that the graph around it keeps its meaning."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain
from fusion_backend.testing import (
    assert_accurate,
    assert_fuses,
    assert_snapshot,
    in_float64,
    record_launches,
    through_inductor,
)
from tests.support.contractions import (
    LONG_SUMS,
    PER_HEAD,
    long_sum,
    long_sum_inputs,
    per_head,
    per_head_inputs,
    random,
)

INTERPRET = {"fusion.interpret": True}


def assert_one_kernel_on(function, *args, **compile_kwargs):
    """The function is one launch of ours, which reads the arguments where they lie and writes the result."""
    with record_launches() as launched:
        report = assert_fuses(function, *args, patterns=["einsum"], **compile_kwargs)
    [launch] = launched
    used = {t.untyped_storage().data_ptr() for t in launch.arguments if isinstance(t, torch.Tensor)}
    assert used == {t.untyped_storage().data_ptr() for t in (*args, report.output)}
    return report


@pytest.mark.parametrize("name", LONG_SUMS)
@pytest.mark.quick(2)
def test_a_long_sum_is_one_kernel_in_any_spelling(name):
    assert_one_kernel_on(LONG_SUMS[name], *long_sum_inputs(), dynamic=list(LONG_SUMS).index(name) % 2 == 1)


@pytest.mark.parametrize("name", PER_HEAD)
@pytest.mark.quick(5)
def test_a_per_head_product_is_one_kernel_in_any_spelling(name):
    assert_one_kernel_on(PER_HEAD[name], *per_head_inputs(6), dynamic=list(PER_HEAD).index(name) % 2 == 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_deepseek_v4_grouped_linear(dynamic):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4GroupedLinear

    layer = DeepseekV4GroupedLinear(16, 24, 3).bfloat16().requires_grad_(False)
    report = assert_fuses(layer, random(2, 5, 3, 16), patterns=["einsum"], dynamic=dynamic)
    assert "modeling_deepseek_v4.py" in report.matches[0].source


def test_every_token_count_is_fused():
    compiled = torch.compile(per_head, backend="fusion", options=INTERPRET)
    for tokens in (34, 65, 1, 133):
        x, w = per_head_inputs(tokens)
        with record_launches() as launched:
            result = compiled(x, w)
        assert len(launched) == 1
        assert_accurate(result, per_head(x, w), in_float64(per_head, x, w))


def test_inductor_picks_the_schedule_at_run_time():
    with through_inductor() as modules:
        compiled = torch.compile(long_sum, backend="fusion", options=INTERPRET)
        for b in (3, 40):
            a, other = random(b, 5, 64), random(b, 7, 64)
            for tensor in (a, other):
                torch._dynamo.mark_dynamic(tensor, 0)
            assert_accurate(compiled(a, other), long_sum(a, other), in_float64(long_sum, a, other))
    [module] = modules
    assert all(name in module for name in ("einsum_tiled", "einsum_split", "einsum_merge"))


def test_a_size_taken_as_aligned_is_guarded():
    compiled = torch.compile(long_sum, backend="fusion", options=INTERPRET, dynamic=True)
    for k in (16, 23):
        a, b = random(3, 5, k), random(3, 7, k)
        assert_accurate(compiled(a, b), long_sum(a, b), in_float64(long_sum, a, b))


@pytest.mark.parametrize(("alpha", "beta"), [(0.25, -3.0), (2.0, 0.0)])
def test_addbmm_keeps_its_scalars(alpha, beta):
    c = random(5, 7) if beta else torch.full((5, 7), torch.nan, dtype=torch.bfloat16)
    report = assert_fuses(
        lambda c, a, b: torch.addbmm(c, a, b.mT, alpha=alpha, beta=beta),
        *(c, *long_sum_inputs()),
        patterns=["einsum"],
    )
    assert report.output.isfinite().all()


def test_float32_bias_and_activation_are_in_the_kernel():
    def layer(x, w, bias):
        return F.silu(per_head(x, w) + bias).contiguous()

    report = assert_one_kernel_on(layer, *per_head_inputs(), torch.randn(3, 6) * 100)
    assert_snapshot(report.kernels, "per_head_bias_silu")


def test_a_split_sum_adds_its_addend_in_the_merge():
    args = random(33, 5, 64), random(33, 7, 64), torch.randn(5, 7)
    report = assert_fuses(lambda a, b, c: long_sum(a.float(), b.float()) + c, *args, patterns=["einsum"])
    assert_snapshot(report.kernels, "long_sum_split")


def test_accumulating_into_an_argument():
    def accumulate(d, a, b):
        d += long_sum(a, b)

    assert_fuses(accumulate, torch.randn(5, 7), *long_sum_inputs(), patterns=["einsum"])


def test_accumulating_into_an_intermediate():
    def accumulate(a, b):
        d = long_sum(a, b)
        d += long_sum(a, b.neg())
        return d.addbmm_(a, b.mT)

    with record_launches() as launched:
        assert_fuses(accumulate, *long_sum_inputs(dtype=torch.float32), patterns=["einsum"] * 3)
    assert len(launched) == 3


def dequantised(x, scale, block):
    return (x.float().unflatten(-1, (-1, block)) * scale[..., None]).flatten(-2).bfloat16()


@pytest.mark.parametrize("block", [32, 16, 4], ids=["per_row", "per_block", "per_small_block"])
def test_float8_operands_with_scales(block):
    def product(x, w, x_scale, w_scale):
        return per_head(dequantised(x, x_scale, block), dequantised(w, w_scale, block))

    x, w = random(5, 3, 32, dtype=torch.float8_e4m3fn), random(3, 6, 32, dtype=torch.float8_e5m2)
    assert_one_kernel_on(product, x, w, torch.rand(5, 3, 32 // block), torch.rand(3, 6, 32 // block))


def test_a_scale_that_brings_an_operand_into_range_stays_on_it():
    def product(x, w):
        return per_head((x * 1e-6).half(), w)

    x, w = per_head_inputs(dtype=torch.float32)
    assert assert_fuses(product, x * 1e6, w.half(), patterns=["einsum"]).output.isfinite().all()


def test_float16_operands_are_not_rounded_with_only_some_of_their_scales():
    def product(x, w, per_channel, per_row):
        return per_head((x * per_channel * per_row).half(), w)

    scales = torch.full((16,), 1e6), torch.full((5, 1, 1), 1e-6)
    assert_fuses(product, *per_head_inputs(dtype=torch.float16), *scales, patterns=["einsum"])


def test_rounding_to_float8_is_kept():
    def product(x, w):
        return per_head(x.to(torch.float8_e5m2).bfloat16(), w).to(torch.float8_e5m2)

    x, w = (tensor.round() for tensor in per_head_inputs())
    report = explain(product, options=INTERPRET)(x * 9, w)
    assert len(report.matches) == 1
    assert torch.equal(report.output.float(), product(x * 9, w).float())


def test_three_operands_go_in_pairs():
    def product(x, w, v):
        return torch.einsum("bhr,hdr,hed->bhe", x, w, v)

    with record_launches() as launched:
        assert_fuses(product, *per_head_inputs(), random(3, 4, 6), patterns=["einsum"])
    assert [launch.kernel.source.split("\n")[0].count("*") for launch in launched] == [1, 1]


LOOKALIKES = {
    "swapped_axes": (1, lambda a, b: torch.einsum("bmk,kbn->nm", a, b)),
    "diagonal": (0, lambda a, b: torch.einsum("bmk,bkk->mb", a, b)),
    "summed_over_rows": (0, lambda a, b: torch.bmm(a, b).sum(1)),
    "summed_over_all": (0, lambda a, b: torch.bmm(a, b).mean()),
    "activation_before_the_sum": (0, lambda a, b: torch.bmm(a, b).relu().sum(0)),
    "added_to_its_transpose": (1, lambda a, b: (y := long_sum(a, b)) + y.T),
    "flipped": (1, lambda a, b: long_sum(a.flip(0), b).flip(1)),
    "repeated_heads": (1, lambda a, b: per_head(a, b[:2].repeat(2, 1, 1))),
    "interleaved_heads": (1, lambda a, b: per_head(a, b[:2].repeat_interleave(2, 0))),
    "sliced_and_expanded": (1, lambda a, b: long_sum(a, b)[:1].expand(4, 4).contiguous()),
    "itself": (1, lambda a, b: long_sum(a, a)),
    "expanded": (0, lambda a, b: long_sum(a[:1].expand(4, 4, 4), b[:, :, :1].expand(4, 4, 4))),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_square_shapes_hide_no_mistake(name, calls):
    count, function = LOOKALIKES[name]
    args = random(4, 4, 4, dtype=torch.float32), random(4, 4, 4, dtype=torch.float32)
    assert_fuses(function, *args, patterns=["einsum"] * count, rtol=1.3e-6, atol=1e-5)


def test_ordinary_layers_are_left_alone_in_silence():
    def block(x, w, scale):
        normed = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * scale
        q = F.linear(normed, w, scale).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = torch.softmax(q @ q.mT / 4, -1) @ q
        y = mixed.transpose(1, 2).flatten(2) @ w
        return torch.bmm(y, x.mT), torch.einsum("bsk,nk->bsn", x, w), (x * y).sum(-1)

    args = [random(*shape, dtype=torch.float32) for shape in [(2, 5, 16), (16, 16), (16,)]]
    report = explain(block, options=INTERPRET | {"fusion.disable": ["attention", "projection"]})(*args)
    assert (report.matches, report.misses, report.kernels) == ([], [], [])


def test_float64_is_a_miss():
    report = assert_fuses(long_sum, *long_sum_inputs(dtype=torch.float64), patterns=[])
    assert "computes in torch.float64" in report.misses[0].reason


def test_autocast():
    def product(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return x.transpose(0, 1) @ w.mT

    report = assert_fuses(product, *per_head_inputs(dtype=torch.float32), patterns=["einsum"])
    assert report.output.dtype == torch.bfloat16


def test_nan_and_infinity_reach_the_result():
    a, b = long_sum_inputs()
    a[0, 1, 2], b[1, 3, 4] = torch.nan, torch.inf
    assert_fuses(long_sum, a, b, patterns=["einsum"])


def test_no_tokens():
    assert assert_fuses(per_head, *per_head_inputs(0), patterns=[]).output.shape == (0, 3, 6)


def test_writes_and_outside_uses_are_respected():
    def model(a, b, c):
        doubled = a * 2
        a.add_(1)  # between a scale and its product
        first = long_sum(doubled, b)
        b.mul_(3)  # between a product and the code after it
        c.neg_()
        second = long_sum(a, b)
        return first + c, second, second.relu()

    assert_fuses(model, *long_sum_inputs(dtype=torch.float32), torch.randn(5, 7), patterns=["einsum"] * 2)


def test_products_that_meet_or_feed_each_other():
    def model(x, w):
        y = per_head(x, w) * 2 + per_head(x, w)
        return torch.einsum("bhd,hdr->bhr", (y * 0.5).contiguous(), w)

    with record_launches() as launched:
        assert_fuses(model, *per_head_inputs(), patterns=["einsum"] * 3)
    assert len(launched) == 3


def without_gradient(x, w, bias):
    with torch.no_grad():
        y = per_head(x, w)
    return y + bias + per_head(x.detach(), w)


TRAINED = {
    "bias": lambda x, w, bias: (per_head(x * 0.5, w) + bias).flatten(1),
    "learned_scale": lambda x, w, bias: per_head(x, w * bias[..., None]).tanh(),
    "learned_summed_scale": lambda x, w, bias: long_sum(x * bias[:, :1], x * bias[0, 0] * w[0, 0]),
    "learned_step_scale": lambda x, w, bias: long_sum(x * x[:, :1, :1].sin(), x.cos() * bias[:, :1]),
    "no_grad_and_detach": without_gradient,
    "checkpoint": lambda x, w, bias: checkpoint(per_head, x, w, use_reentrant=False) + bias,
}


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.quick(1)
def test_gradients(name):
    args = [t.requires_grad_() for t in (*per_head_inputs(dtype=torch.float32), torch.randn(3, 6))]
    report = explain(TRAINED[name], options=INTERPRET)(*args)
    upstream = torch.randn_like(report.output)
    with record_launches() as launched:
        ours = torch.autograd.grad(report.output, args, upstream, allow_unused=True, materialize_grads=True)
    theirs = torch.autograd.grad(TRAINED[name](*args), args, upstream, materialize_grads=True)
    assert report.matches
    assert launched
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_frozen_weight_costs_no_kernel():
    x, w = per_head_inputs()
    report = assert_fuses(per_head, x.requires_grad_(), w, patterns=["einsum"])
    with record_launches() as launched:
        report.output.backward(torch.ones_like(report.output))
    assert len(launched) == 1
    torch.testing.assert_close(x.grad, w.float().sum(1).bfloat16().expand_as(x))


def test_batch_invariance_forbids_a_split_by_the_size_of_the_output():
    args = random(33, 5, 64), random(33, 7, 64)
    options = {"fusion.batch_invariant": True}
    report = assert_fuses(long_sum, *args, patterns=["einsum"], options=options)
    assert [kernel.name for kernel in report.kernels] == ["einsum_tiled"]


def test_a_declared_range_of_widths_gets_no_guard_on_its_alignment():
    a, b = random(3, 16, 32), random(3, 24, 32)
    for tensor in (a, b):
        torch._dynamo.mark_dynamic(tensor, 2, min=2, max=512)
    assert_fuses(lambda a, b: torch.einsum("bmk,bnk->mn", a, b), a, b, patterns=["einsum"])
