"""The kinds of fault that the matching of experts can have. `tests/faults.md` lists them."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain, listening
from fusion_backend.testing import assert_accurate, assert_fuses, in_float64
from tests.support import moe
from tests.support.moe import ENDS, SPELLINGS, SUMS, by_bmm, by_sorting, grouped_mm, inputs, masked, swiglu
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("calls")

FUSED = {"patterns": ["experts"]}
INVARIANT = INTERPRET | {"fusion.batch_invariant": True}
both_spellings = pytest.mark.parametrize("block", [by_sorting, by_bmm])


def reasons(report):
    return [miss.reason for miss in report.misses if miss.pattern == "experts"]


@both_spellings
@pytest.mark.slow
def test_constants_are_the_users_and_do_not_go_stale(block):
    def function(limit, slope, *given):
        def activation(both):
            return F.leaky_relu(both[:, 8:].clamp(max=limit), slope) * (both[:, :8] + slope)

        return block(*given, activation=activation)

    fused, given = compiled(function), inputs()
    for numbers in [(0.25, 0.5), (0.5, 3.0), (0.125, 3.0)]:
        given[1].mul_(-1.25)
        found = fused(*numbers, *given), function(*numbers, *given), in_float64(function, *numbers, *given)
        assert_accurate(*found)


def test_a_products_own_bias_and_scalars_are_kept():
    def function(x, up, down, weights, ids):
        picks, rows = ids.flatten(), x.repeat_interleave(2, 0)[:, None]
        both = torch.baddbmm(up[picks, None, :, 0], rows, up[picks].mT, beta=0.5, alpha=3)
        out = torch.baddbmm(x[0] * math.nan, swiglu(both), down[picks].mT, beta=0)
        return torch.baddbmm(x[:, None], weights[:, None], out.view(5, 2, -1), alpha=0.25)

    assert_fuses(function, *inputs(dtype=torch.float32), **FUSED, atol=1e-5)


@pytest.mark.parametrize(
    "total",
    [
        lambda rows: rows.mean(-2, keepdim=True),
        lambda rows: rows.sum(dim=(1,), dtype=torch.float32),
        lambda rows: rows.sum((0, 1)),
        lambda rows: rows.sum(-1),
        lambda rows: rows.sum(),
        lambda rows: rows.amax(1),
    ],
)
@pytest.mark.slow
def test_the_dims_and_the_dtype_of_the_sum(total):
    block = functools.partial(
        by_sorting, total=lambda rows, order, x: total(rows[order.argsort()].view(5, 2, -1))
    )
    assert_fuses(block, *inputs(), **FUSED, atol=1e-2)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(1)
def test_one_dynamic_graph_serves_every_token_count(name):
    fused, (x, up, down, weights, ids) = compiled(SPELLINGS[name], dynamic=True), inputs(35)
    counters.clear()
    with listening.collecting() as report:
        for count in (5, 35, 3):
            given = x[:count].clone(), up, down, weights[:count].clone(), ids[:count].clone()
            assert_accurate(
                fused(*given), SPELLINGS[name](*given), in_float64(SPELLINGS[name], *given), atol=1e-2
            )
    assert [match.pattern for match in report.matches] == ["experts"], report
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_autocast_gives_eagers_dtype_and_gradients():
    def function(*given):
        with torch.autocast("cpu", torch.bfloat16):
            return by_bmm(*given)

    assert_fuses(function, *inputs(dtype=torch.float32), **FUSED)
    assert_gradients(function, *inputs(24, width=32, inner=16, dtype=torch.float32, trains=True), **FUSED)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.slow
def test_upcast_operands_keep_float32s_precision_before_a_later_cast(trains):
    def function(x, up, down, weights, ids):
        return by_bmm(x.float(), up.float(), down.float(), weights.float(), ids).to(x.dtype)

    (assert_gradients if trains else assert_fuses)(function, *inputs(trains=trains), **FUSED, rtol=0, atol=0)


def test_a_scale_before_the_experts_stays_there():
    x, up, down, weights, ids = inputs()
    assert_fuses(moe.weighted_first, x * 5e37, up * 16, down, weights * 1e-38, ids, **FUSED)


def test_float64_is_a_miss():
    [reason] = reasons(assert_fuses(by_bmm, *inputs(dtype=torch.float64), patterns=[]))
    assert "bfloat16" in reason


@both_spellings
@pytest.mark.quick(1)
def test_inputs_are_read_through_their_strides(block):
    x, up, down, weights, ids = inputs()
    x, weights, ids = torch.cat([x, x], 1)[:, 1::2], weights[:1].expand(5, 2), ids.T.contiguous().T.int()
    assert_fuses(block, x, up.mT.contiguous().mT, torch.cat([down, down])[1::2], weights, ids, **FUSED)


@both_spellings
@pytest.mark.parametrize("sizes", [(8, 8, 8, 8, 8), (7, 3, 3, 24, 40)], ids=str)
@pytest.mark.slow
def test_square_and_odd_sizes(block, sizes):
    assert_fuses(block, *inputs(*sizes), **FUSED)


def test_no_tokens():
    report = assert_fuses(moe.by_einsum, *inputs(0), patterns=[])
    assert not reasons(report)


@both_spellings
@pytest.mark.quick(1)
def test_what_is_not_finite_reaches_only_the_tokens_that_use_it(block):
    x, up, down, weights, _ = inputs()
    x[1, 3], up[2], down[3, 5, 0], weights[4, 0] = math.nan, math.nan, math.inf, math.nan
    assert_fuses(block, x, up, down, weights, torch.tensor([[0, 1]] * 2 + [[3, 0]] + [[1, 1]] * 2), **FUSED)


@pytest.mark.slow
def test_an_id_past_the_last_expert_adds_what_eager_adds():
    x, up, down, weights, ids = inputs(trains=True)
    ids[0], ids[2, 1] = torch.tensor([4, 2**40]), 4
    assert_gradients(masked, x, up.detach(), down.detach(), weights, ids, **FUSED)
    spoilt = weights.detach().index_fill(0, torch.tensor([0]), math.nan)
    assert_fuses(masked, x.detach(), up.detach(), down.detach(), spoilt, ids, **FUSED)


def bias_after_the_mask(x, up, down, weights, ids):
    keys, order = ids.flatten().sort()
    ends = ENDS["searchsorted"](keys, ids, len(up))
    out = grouped_mm(swiglu(grouped_mm(x[order // 2], up.mT, ends)), down.mT, ends)
    return SUMS["index_add"](out.masked_fill(keys[:, None] > 3, 0) + down[keys.clamp(0, 3), :, 0], order, x)


def test_an_id_past_the_last_expert_that_still_adds_a_bias():
    x, up, down, weights, ids = inputs()
    ids[0, 0], ids[1, 1] = 7, -3
    assert_fuses(bias_after_the_mask, x, up, down, weights, ids, **FUSED)
    report = explain(bias_after_the_mask, options=INTERPRET)(x.requires_grad_(), up, down, weights, ids)
    assert ["past the last expert" in reason for reason in reasons(report)] == [True]


@pytest.mark.parametrize(
    ("name", "number"), [("searchsorted", -2), ("smaller ids", -1), ("histc up to the count", 4)]
)
@pytest.mark.quick(1)
def test_an_id_outside_the_experts_that_eager_gives_a_group(name, number):
    *floats, ids = inputs()
    ids[3, 1] = number
    assert_fuses(functools.partial(by_sorting, ends=ENDS[name]), *floats, ids, **FUSED)


def with_an_unclamped_bias(x, up, down, weights, ids):
    def total(rows, order, x):
        return SUMS["index_add"](rows + down[ids.flatten()[order], :, 0], order, x)

    return by_sorting(x, up, down, weights, ids, total=total)


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (SPELLINGS["ends by added ones"], 4),
        (with_an_unclamped_bias, 4),
        (with_an_unclamped_bias, -1),  # Eager gives it the first expert's weights, and the last one's bias.
        (SPELLINGS["ends by histc"], -1),  # Eager shifts every group by a row.
    ],
)
@pytest.mark.quick(1)
def test_an_id_that_eager_refuses_or_garbles_is_an_error(function, number):
    *floats, ids = inputs()
    assert_fuses(function, *floats, ids, **FUSED)
    ids[3, 1] = number
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        compiled(function)(*floats, ids)


@pytest.mark.parametrize("target", range(5))
@both_spellings
@pytest.mark.quick(1)
def test_an_input_is_overwritten_inside_the_block(block, target):
    def function(*given):
        def activation(both):
            given[target].copy_(given[target].flip(0))
            return swiglu(both)

        return block(*given, activation=activation)

    given = inputs()
    copies = [[tensor.clone() for tensor in given] for _ in range(2)]
    found = compiled(function)(*copies[0]), function(*copies[1]), in_float64(function, *given)
    assert_accurate(*found)
    assert all(map(torch.equal, *copies))


@both_spellings
@pytest.mark.quick(1)
def test_an_intermediate_that_is_also_used_is_a_miss(block):
    def function(*given):
        kept = []
        out = block(*given, activation=lambda both: kept.append(swiglu(both)) or kept[0])
        return out, kept[0].float().square().sum()

    assert [
        "used outside" in reason for reason in reasons(assert_fuses(function, *inputs(), patterns=[]))
    ] == [True]


@both_spellings
@pytest.mark.slow
def test_layers_feed_each_other_and_share_their_routing(block):
    def function(x, *others):
        first = block(x, *others)
        return block(x + first, *others).mul_(2), first, block(x, *others)

    assert_fuses(function, *inputs(), patterns=["experts"] * 3)


def test_a_sum_into_an_input_is_kept():
    def function(out, *given):
        return by_sorting(*given, total=lambda rows, order, x: out.index_add_(0, order // 2, rows))

    assert reasons(assert_fuses(function, torch.randn(5, 16).bfloat16(), *inputs(), patterns=[]))


@both_spellings
@pytest.mark.parametrize("trained", range(4))
@pytest.mark.slow
def test_frozen_inputs(block, trained):
    given = inputs()
    given[trained].requires_grad_()
    assert_gradients(block, *given, **FUSED)


def without_gradient(both):
    with torch.no_grad():
        gate = both[:, :8].sigmoid()
    return gate * both[:, 8:]


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * 2)


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: -gradient)


def test_a_custom_function_that_returns_a_view_of_the_result():
    assert_gradients(lambda *given: Reversing.apply(by_sorting(*given)) * 2, *inputs(trains=True), **FUSED)


@both_spellings
@pytest.mark.parametrize(
    ("activation", "fuses"),
    [
        (lambda both: both[:, :8].detach() * both[:, 8:], True),
        (lambda both: swiglu(both).detach(), True),
        (without_gradient, True),
        (lambda both: Doubling.apply(swiglu(both)), False),
    ],
)
@pytest.mark.quick(1)
def test_gradients_stop_or_change_where_eagers_do(block, activation, fuses):
    function = functools.partial(block, activation=activation)
    assert_gradients(function, *inputs(trains=True), patterns=["experts"] * fuses)


@both_spellings
@pytest.mark.parametrize("detached", range(4))
@pytest.mark.slow
def test_a_detached_input_inside_a_checkpoint(block, detached):
    def plain(*given):
        return block(*(own.detach() if at == detached else own for at, own in enumerate(given))) + given[0]

    function = functools.partial(checkpoint, plain, use_reentrant=False)
    assert_gradients(lambda *given: function(*given), *inputs(trains=True), plain=plain, **FUSED)


@pytest.mark.slow
def test_the_tokens_and_their_routing_may_be_refilled_before_the_backward_pass():
    x, up, down, weights, ids = inputs()

    def gradient(function, *routed):
        out = function(routed[0], up, down, *routed[1:])
        for tensor in routed:
            tensor.zero_()
        return torch.autograd.grad(out, up, torch.ones_like(out))

    up.requires_grad_()
    found = [
        gradient(own, x.clone(), weights.clone(), ids.clone()) for own in (compiled(by_sorting), by_sorting)
    ]
    torch.testing.assert_close(*found, atol=0.1, rtol=0.05)


def test_training_saves_less_than_inductor():
    given = inputs(16, width=32, trains=True)

    def saved_bytes(function):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage()), id):
            function(*given)
        theirs = {tensor.untyped_storage().data_ptr() for tensor in given}
        return sum({own.data_ptr(): own.nbytes() for own in saved if own.data_ptr() not in theirs}.values())

    as_inductor = torch.compile(by_sorting, backend="aot_eager_decomp_partition")
    assert 0 < saved_bytes(compiled(by_sorting)) < saved_bytes(as_inductor) / 2


@pytest.mark.filterwarnings("error:.*not batch invariant")
@pytest.mark.parametrize("name", ["ends by histc", "sum by index_add", "weighted_first", "by_bmm"])
@pytest.mark.quick(1)
def test_under_invariance_a_token_has_the_same_bits_in_any_batch_and_in_training(name):
    x, up, down, weights, ids = inputs(70, width=64)
    results = []
    for count, trains in [(1, False), (70, False), (6, True)]:
        run = explain(SPELLINGS[name], options=INVARIANT)
        report = run(x[-count:].clone().requires_grad_(trains), up, down, weights[-count:], ids[-count:])
        assert [match.pattern for match in report.matches] == ["experts"], report
        results.append(report.output[-1])
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.slow
def test_verify_passes_and_names_do_not_reach_the_kernels():
    class Layer(torch.nn.Module):
        def forward(self, x, weights, ids):
            return masked(x, *self.parameters(), weights, ids)

    layer, (x, up, down, weights, ids) = Layer(), inputs()
    for name, weight in {'up"\nimport os': up, "lambda": down}.items():
        layer.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
    report = assert_fuses(layer, x, weights, ids, **FUSED, options={"fusion.verify": True})
    assert not any("import os" in kernel.source or "lambda" in kernel.source for kernel in report.kernels)
