"""The kinds of fault that fusers have, for the pre step."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusion_backend
from fusion_backend.lowerings.mhc.functions import pre_reference
from fusion_backend.testing import (
    assert_fuses,
    record_launches,
    through_inductor,
)
from tests.support.mhc.layouts import LAYOUTS, assert_equals_eager
from tests.support.mhc.spellings import (
    TOLERANCE,
    block,
    gates,
    mhc_inputs,
    multiply_and_sum,
    product_then_norm,
    sinkhorn,
)
from tests.support.running import INTERPRET, assert_gradients, compiled

pre_step = block()


def fuses(function, *args, count=1, **kwargs):
    kwargs["options"] = {"fusion.disable": ["projection"]} | kwargs.get("options", {})
    return assert_fuses(function, *args, patterns=["mhc_pre"] * count, **TOLERANCE, **kwargs)


# A constant is assumed


def test_constants_are_the_users():
    fuses(lambda *a: pre_reference(*a, 0.3, 0.05, 0.02, 2.0, 3), *mhc_inputs(5, sigma=0.2))


def test_a_float_argument_that_changes_is_not_stale(calls):
    def with_eps(x, w, scale, base, eps):
        return *block(normalise=lambda logits: sinkhorn(logits, eps=eps))(x, w, scale, base), w * eps

    function, inputs = compiled(with_eps, dynamic=True), mhc_inputs(5)
    for eps in (0.1, 0.2, 0.3):
        assert_equals_eager(function(*inputs, eps), with_eps, *inputs, eps)
    assert "mhc_pre" in calls


# A scalar argument is dropped


@pytest.mark.parametrize(("beta", "bias"), [(0.5, 2.0), (0, float("nan"))])
def test_addmm_keeps_alpha_and_beta(beta, bias, calls):
    def logits(x, w):
        flat = F.rms_norm(x.flatten(1).float(), (128,))
        return torch.addmm(torch.full((24,), bias), flat, w.T, beta=beta, alpha=0.25)

    assert fuses(block(logits), *mhc_inputs(5)).output[1].isfinite().all()
    assert "addmm" not in calls


# A lookalike matches


def _mixing_tokens(logits):
    return sinkhorn(logits.softmax(0))


LOOKALIKES = {
    "softmax over columns": (1, block(normalise=lambda c: sinkhorn(c.softmax(-2)))),
    "softmax over tokens": (1, block(normalise=_mixing_tokens)),
    "tokens and streams swapped": (1, block(normalise=lambda c: sinkhorn(c.permute(1, 0, 2)))),
    "mix of another token": (1, block(collapse=lambda pre, x: multiply_and_sum(pre, x.flip(0)))),
    "mix with transposed weights": (1, block(collapse=lambda pre, x: multiply_and_sum(pre.T, x))),
    "mix over the hidden axis": (1, block(collapse=lambda pre, x: (pre.unsqueeze(-2) * x).sum(-1))),
    "mix of one stream twice": (
        1,
        block(collapse=lambda p, x: sum(p[:, i, None] * x[:, i // 2] for i in range(4))),
    ),
    "norm of another tensor": (
        0,
        block(lambda x, w: x.flatten(1).float() @ w.T / (x + 1).float().flatten(1).norm(dim=1, keepdim=True)),
    ),
    "norm of another token": (
        0,
        block(
            lambda x, w: x.flatten(1).float() @ w.T / x.flip(0).float().flatten(1).norm(dim=1, keepdim=True)
        ),
    ),
    "norm of one stream": (
        0,
        block(lambda x, w: x.flatten(1).float() @ w.T / x[:, 0].float().norm(dim=1, keepdim=True)),
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_equal_eager(name, calls):
    count, function = LOOKALIKES[name]
    fuses(function, *mhc_inputs(4, hidden=4), count=count)


def test_a_router_and_a_large_sinkhorn_are_not_hyper_connections(calls):
    def others(x, router, features):
        normed = F.rms_norm(x, (32,))
        return (normed @ router).softmax(-1), sinkhorn((normed @ features).view(1, 40, 40))

    assert not fuses(others, torch.randn(40, 32), torch.randn(32, 8), torch.randn(32, 40), count=0).misses


def test_square_linear_layers_are_not_a_sinkhorn(calls):
    """A narrow model's layers fit in the gates. How many do may differ between its prefill and its decode step."""

    def narrow(x, projection, first, second):
        hidden = F.linear(F.rms_norm(x, (64,)), projection)
        hidden = hidden + F.linear(F.silu(F.linear(hidden, first)), second)
        return hidden, hidden[:, :8] * 2

    fuses(narrow, torch.randn(6, 64), torch.randn(32, 64) / 8, *torch.randn(2, 32, 32) / 6, count=0)


# A default is misread


@pytest.mark.parametrize(
    ("count", "mean"),
    [
        (0, lambda s: s.mean()),
        (1, lambda s: s.mean(dim=[-1, 1], keepdim=True).squeeze(-1)),
        (1, lambda s: s.flatten(1).mean(1, True, dtype=torch.float32)),
    ],
)
def test_reduction_arguments(count, mean, calls):
    function = block(lambda x, w: x.flatten(1).float() @ w.T * mean(x.float().square()).rsqrt())
    fuses(function, *mhc_inputs(3), count=count)


# A match is silently lost


@pytest.mark.slow
def test_new_token_counts_fuse_and_need_no_recompile():
    with through_inductor() as modules:
        function = compiled(pre_step)
        for tokens, graphs in [(34, 1), (65, 2), (1, 3), (133, 3), (9, 3), (520, 3)]:
            inputs = mhc_inputs(tokens, hidden=8)
            assert_equals_eager(function(*inputs), pre_step, *inputs)
            assert len(modules) == graphs
    assert all("mhc_pre_finish" in module and "cpp_fused" not in module for module in modules)


@pytest.mark.slow
def test_another_width_recompiles_a_dynamic_graph(calls):
    function = compiled(pre_step, dynamic=True)
    for n, hidden in [(4, 32), (4, 48), (3, 32)]:
        inputs = mhc_inputs(7, n=n, hidden=hidden)
        assert_equals_eager(function(*inputs), pre_step, *inputs)
        assert "mhc_pre" in calls
        calls.clear()


# Precision is lost


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_product_keeps_all_of_float32(dtype, calls):
    def raw(x, w, scale, base):
        flat = x.flatten(1).float()
        m = flat @ w.T
        return m, sinkhorn((m[:, 8:] * 1e-8 / flat.norm(dim=1, keepdim=True)).view(-1, 4, 4))

    _, w, scale, base = mhc_inputs(1, hidden=8)
    w = torch.randint(2**23, 2**24, w.shape).float()
    assert torch.equal(fuses(raw, torch.eye(32, dtype=dtype).view(32, 4, 8), w, scale, base).output[0], w.T)
    assert "matmul" not in calls


def test_autocast_gives_eagers_dtypes(calls):
    def inside(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return block(lambda x, w: F.linear(F.rms_norm(x.flatten(1).float(), (128,)), w))(*inputs)

    fuses(inside, *mhc_inputs(5))
    with torch.autocast("cpu", torch.bfloat16):
        fuses(pre_step, *mhc_inputs(5))


def test_float64_is_left_to_inductor_with_a_reason(calls):
    inputs = [t.double() for t in mhc_inputs(3)]
    [miss] = fuses(lambda *a: pre_reference(*a, 1e-6, 1e-6, 1e-6, 1.0, 3), *inputs, count=0).misses
    assert "float64" in miss.reason


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize("where", [0, 1, 3])
def test_nan_and_infinity_spread_as_in_eager(where, value, calls):
    inputs = mhc_inputs(3)
    inputs[where].view(-1)[[5, -2]] = value
    fuses(pre_step, *inputs)


# A layout is assumed


@pytest.mark.parametrize("name", LAYOUTS)
def test_inputs_are_read_through_their_strides(name):
    with through_inductor():
        fuses(pre_step, *map(LAYOUTS[name], mhc_inputs(5)))


def test_a_storage_offset_on_the_second_call():
    function, inputs = compiled(pre_step), mhc_inputs(5)
    function(*inputs)
    shifted = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t) for t in mhc_inputs(5)]
    assert_equals_eager(function(*shifted), pre_step, *shifted)


def test_a_residual_expanded_from_one_stream(calls):
    x, *weights = mhc_inputs(2, 3)
    fuses(
        lambda x, *w: pre_step(x.unsqueeze(2).expand(-1, -1, 4, -1).contiguous(), *w),
        x[:, :, 0].clone(),
        *weights,
    )
    assert "sum" not in calls


def test_a_residual_with_batch_and_sequence_swapped(calls):
    fuses(lambda x, *w: pre_step(x.transpose(0, 1), *w), *mhc_inputs(2, 3))
    assert "sum" not in calls


# Empty or odd sizes


def test_no_tokens():
    fuses(pre_step, *mhc_inputs(0), count=0)


@pytest.mark.parametrize(("n", "hidden"), [(2, 1), (3, 100), (5, 7), (8, 70)])
def test_odd_sizes(n, hidden, calls):
    fuses(pre_step, *mhc_inputs(7, n=n, hidden=hidden))
    assert "softmax" not in calls


@pytest.mark.parametrize(("n", "words"), [(9, "at most 80"), (12, "values per token")])
def test_too_many_streams_is_a_miss(n, words, calls):
    [miss] = fuses(pre_step, *mhc_inputs(3, n=n), count=0).misses
    assert words in miss.reason


# Surgery breaks the graph


def test_a_write_to_the_residual_inside_the_block(calls):
    def writes(x, w, scale, base):
        pre, post, comb = gates(product_then_norm(x, w), scale, base, 4)
        x.mul_(2)
        return post, sinkhorn(comb), multiply_and_sum(pre, x)

    fuses(writes, *mhc_inputs(3))


def test_a_write_between_the_norm_and_the_product(calls):
    def writes(x, w):
        norm = x.flatten(1).norm(dim=1, keepdim=True)
        x[:, 0] += 1
        return x.flatten(1) @ w.T / norm

    [miss] = fuses(block(writes), *mhc_inputs(3, dtype=torch.float32), count=0).misses
    assert "Sinkhorn" in miss.reason


def test_a_write_to_a_parameter_after_the_product(calls):
    def writes(x, w, scale, base):
        m = product_then_norm(x, w)
        base.add_(1)
        pre, post, comb = gates(m, scale, base, 4)
        return post, sinkhorn(comb), multiply_and_sum(pre, x)

    fuses(writes, *mhc_inputs(3), count=0)


def test_a_write_through_a_view_of_an_intermediate(calls):
    def writes(logits):
        c = logits.exp()
        c[..., 0].fill_(0.5)
        return sinkhorn(c)

    assert "modified in place" in fuses(block(normalise=writes), *mhc_inputs(3)).misses[0].reason


def test_an_assignment_among_the_gates_is_fused(calls):
    def assigns(logits):
        c = logits.exp()
        c[..., 0] = 0.5
        return sinkhorn(c, 2)

    assert not fuses(block(normalise=assigns), *mhc_inputs(3)).misses
    assert "setitem" not in calls


def test_results_keep_their_aliasing(calls):
    def aliases(*inputs):
        post, comb, mixed = pre_step(*inputs)
        view, copy = comb.mT, comb.clone()
        comb[0] += 1
        return post, view, copy, mixed

    fuses(aliases, *mhc_inputs(3))


def test_intermediates_are_also_returned(calls):
    def leaks(x, w, scale, base):
        flat = F.rms_norm(x.flatten(1).float(), (128,))
        m = flat @ w.T
        pre, post, comb = gates(m, scale, base, 4)
        weighted = pre.unsqueeze(-1) * x
        return flat, m, pre, post, sinkhorn(comb, 2), sinkhorn(comb), weighted, weighted.sum(1)

    fuses(leaks, *mhc_inputs(3))
    assert "softmax" not in calls


def test_two_blocks_on_one_residual(calls):
    fuses(lambda x, w, s, b: (pre_step(x, w, s, b), pre_step(x, w.flip(0), s, b)), *mhc_inputs(3), count=2)
    assert "softmax" not in calls


def test_a_block_fed_by_its_own_output(calls):
    def twice(x, *weights):
        _, comb, mixed = pre_step(x, *weights)
        return pre_step(x.flip(1) * mixed.unsqueeze(1), *weights), comb

    report = fuses(twice, *mhc_inputs(3, dtype=torch.float32), count=2)
    assert len(report.kernels) == 3  # The two share the product, and differ in what is returned.


# Gradients are lost


def _trainable(*flags, tokens=3):
    return [
        t.requires_grad_(bool(flag))
        for t, flag in zip(mhc_inputs(tokens, dtype=torch.float32), flags, strict=True)
    ]


def _without_grad(logits):
    with torch.no_grad():
        return sinkhorn(logits)


def _frozen_product(x, w):
    with torch.no_grad():
        return product_then_norm(x, w)


GRADIENT_CASES = {
    "frozen weight": (pre_step, (1, 0, 1, 1)),
    "frozen residual": (pre_step, (0, 1, 0, 0)),
    "unused output": (lambda *a: pre_step(*a)[2], (1, 1, 1, 1)),
    "detached logits": (block(normalise=lambda c: sinkhorn(c.detach()) + c), (1, 1, 1, 1)),
    "detached weight": (block(lambda x, w: product_then_norm(x, w.detach())), (1, 1, 1, 1)),
    "detached mix": (block(collapse=lambda pre, x: multiply_and_sum(pre, x.detach())), (1, 1, 1, 1)),
    "rounds under no_grad": (block(normalise=_without_grad), (1, 1, 1, 1)),
    "product under no_grad": (block(_frozen_product), (1, 1, 1, 1)),
}


@pytest.mark.parametrize("name", GRADIENT_CASES)
@pytest.mark.quick(4)
def test_gradients(name, calls):
    function, flags = GRADIENT_CASES[name]
    assert_gradients(function, *_trainable(*flags), patterns=["mhc_pre"])


def test_a_detached_parameter_gets_no_gradient(calls):
    x, w, scale, base = _trainable(1, 1, 1, 1)
    compiled(lambda: pre_step(x, w, scale.detach(), base))()[1].square().sum().backward()
    assert "mhc_pre" in calls
    assert scale.grad is None
    assert base.grad.any()


def test_an_input_written_after_the_block_in_training_is_a_miss(calls):
    def updates(x, w, scale, base):
        results = pre_step(x, w, scale, base)
        base.add_(1)
        return results

    report = fusion_backend.explain(updates, options=INTERPRET)(*_trainable(1, 0, 0, 0))
    assert not report.matches
    assert "after the block" in report.misses[0].reason


def test_a_temporary_written_after_the_block_in_training():
    def updates(x, w, scale, base):
        bias = base.flip(0).cumsum(0)
        results = pre_step(x, w, scale, bias)
        return *results, bias.mul_(3)

    assert_gradients(updates, *_trainable(1, 0, 0, 0), patterns=["mhc_pre"])


def test_gradients_under_checkpointing():
    def checkpointed(*inputs):
        return checkpoint(pre_step, *inputs, use_reentrant=False)

    assert_gradients(checkpointed, *_trainable(1, 1, 1, 1), plain=pre_step, patterns=["mhc_pre"])


def test_gradients_through_inductor_with_symbolic_tokens():
    with through_inductor():
        assert_gradients(pre_step, *_trainable(1, 1, 1, 1, tokens=5), patterns=["mhc_pre"], dynamic=True)


# State goes stale


def test_a_weight_updated_in_place():
    function, inputs = compiled(pre_step), mhc_inputs(5)
    first = function(*inputs)
    kept = [t.clone() for t in first]
    inputs[1].mul_(-1.5)
    with record_launches() as launched:
        assert_equals_eager(function(*inputs), pre_step, *inputs)
    assert len(launched) == 2
    assert all(map(torch.equal, first, kept))


# The user's names become code


def test_names_do_not_reach_the_kernels(calls):
    def named(tl, weight, token, split):
        return pre_step(tl, weight, token, split)

    sources = [[k.source for k in fuses(f, *mhc_inputs(3)).kernels] for f in (named, pre_step)]
    assert sources[0] == sources[1]


def test_cpu_tensors_go_to_inductor_without_interpret(calls):
    with record_launches() as launched:
        report = fusion_backend.explain(pre_step)(*mhc_inputs(3))
    assert not report.matches + report.kernels + launched
    assert "fusion.interpret" in report.misses[0].reason
