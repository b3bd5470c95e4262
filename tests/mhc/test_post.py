import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain, ops
from fusion_backend.testing import assert_fuses, interpret, record_launches, through_inductor
from tests.support.mhc.layouts import LAYOUTS, assert_equals_eager
from tests.support.mhc.post import (
    CHAIN,
    OTHERS,
    SPELLINGS,
    STACKED,
    layers,
    new_stream,
    post_inputs,
    post_step,
    pre_step,
)
from tests.support.mhc.spellings import (
    COLLAPSES,
    TOLERANCE,
    block,
    gates,
    mhc_inputs,
    product_then_norm,
    sinkhorn,
)
from tests.support.running import INTERPRET, assert_gradients, compiled, gradients


@pytest.mark.parametrize("name", ["stack", "cat flat", "streams first"])
@pytest.mark.quick(1)
def test_other_arrangements_train_with_any_token_count(name, calls):
    function = (SPELLINGS | STACKED)[name]
    fused = compiled(function, dynamic=True)
    for tokens in (5, 7):
        inputs = [t.requires_grad_() for t in post_inputs(tokens, hidden=8, dtype=torch.float32)]
        torch.testing.assert_close(gradients(fused, *inputs), gradients(function, *inputs))
    assert calls.count("mhc_post") == 1


@pytest.mark.parametrize("name", SPELLINGS | OTHERS)
@pytest.mark.quick(12)
def test_each_spelling_fuses_whole(name, calls):
    with record_launches() as launched:
        assert_fuses((SPELLINGS | OTHERS)[name], *post_inputs(2, 3), patterns=["mhc_post"], **TOLERANCE)
    assert [launch.kernel.name for launch in launched] == ["mhc_post"]
    assert not {"matmul", "einsum", "sum", "baddbmm", "add"}.intersection(calls)


@pytest.mark.parametrize(
    ("tokens", "n", "hidden"), [((1,), 4, 32), ((), 2, 5), ((7,), 3, 100), ((2,), 8, 1100)]
)
def test_odd_sizes(tokens, n, hidden, calls):
    inputs = [t.requires_grad_() for t in post_inputs(*tokens, n=n, hidden=hidden)]
    assert_gradients(post_step, *inputs, patterns=["mhc_post"])


@pytest.mark.parametrize("name", LAYOUTS)
def test_inputs_are_read_through_their_strides(name, calls):
    inputs = [LAYOUTS[name](t).requires_grad_() for t in post_inputs(5, dtype=torch.float32)]
    assert_gradients(post_step, *inputs, patterns=["mhc_post"])


LOOKALIKES = {
    "any other outer product": (0, lambda y, x, p, c: p.exp()[..., None] * y[..., None, :] + x),
    "product on the right": (0, lambda y, x, p, c: p[..., None] * y[..., None, :] + x.float() * c),
    "comb on the hidden axis": (1, lambda y, x, p, c: p[..., None] * y[..., None, :] + x.float() @ c),
    "subtracted": (0, lambda y, x, p, c: c @ x.float() - p[..., None] * y[..., None, :]),
    "axes swapped": (1, lambda y, x, p, c: p[..., None, :] * y[..., None] + c.transpose(0, 1) @ x.float().mT),
    "one stream differs": (
        0,
        lambda *a: torch.stack([new_stream(*a, j) * (1 + j // 3) for j in range(4)], -2),
    ),
    "stacked out of order": (0, lambda *a: torch.stack([new_stream(*a, j) for j in (0, 2, 1, 3)], -2)),
    "stacked backwards": (1, lambda *a: torch.stack([new_stream(*a, j) for j in (3, 2, 1, 0)], -2)),
    "streams reversed": (1, lambda y, x, p, c: post_step(y, x.flip(1), p, c)),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_equal_eager(name, calls):
    count, function = LOOKALIKES[name]
    assert_fuses(function, *post_inputs(4, hidden=4), patterns=["mhc_post"] * count, **TOLERANCE)


def test_a_gated_add_keeps_its_length_symbolic(calls):
    inputs = torch.randn(3, 5, 16), torch.randn(3, 5, 1), torch.randn(3, 1, 16)
    assert_fuses(lambda x, gate, y: x + gate * y, *inputs, patterns=[], dynamic=True)


def test_a_spelt_out_step_with_its_streams_innermost_is_a_miss(calls):
    def step(y, x, post, comb):
        return (x[..., None] * comb[:, None]).sum(-2) + y[..., None] * post[:, None]

    y, x, *gates = post_inputs(3)
    [miss] = assert_fuses(step, y, x.mT.contiguous(), *gates, patterns=[], **TOLERANCE).misses
    assert "Store the residual as [..., n, H]" in miss.reason


def test_float64_is_a_miss(calls):
    report = assert_fuses(SPELLINGS["rounded gates"], *(t.double() for t in post_inputs(3)), patterns=[])
    assert "float64" in report.misses[0].reason


def test_a_write_to_the_streams_after_the_product(calls):
    def writes(y, x, post, comb):
        carried = comb @ x
        x.zero_()
        return carried + post[..., None] * y[..., None, :]

    report = assert_fuses(writes, *post_inputs(3, dtype=torch.float32), patterns=[])
    assert "modified in place" in report.misses[0].reason


@pytest.mark.parametrize("flags", [(1, 0, 0, 0), (0, 1, 0, 1), (0, 0, 1, 0)])
def test_frozen_inputs(flags, calls):
    inputs = [t.requires_grad_(bool(flag)) for t, flag in zip(post_inputs(3), flags, strict=True)]
    assert_gradients(post_step, *inputs, patterns=["mhc_post"])


@pytest.mark.parametrize(
    ("tokens", "n", "hidden"), [(1, 4, 32), (64, 4, 8), (7, 3, 100), (3, 8, 24), (260, 2, 8)]
)
@pytest.mark.quick(2)
def test_post_then_pre_is_one_op(tokens, n, hidden, calls):
    def step(y, post, comb, x, *weights):
        x = post_step(y, x, post, comb)
        return x, *pre_step(x, *weights)

    y, _, post, comb = post_inputs(tokens, n=n, hidden=hidden)
    inputs = mhc_inputs(tokens, n=n, hidden=hidden)
    with record_launches() as launched:
        x, *results = compiled(step)(y, post, comb, *inputs)
    assert calls.count("mhc_post_pre") == 1
    assert len(launched) == (2 if tokens <= 64 else 3)
    assert_equals_eager(x, post_step, y, inputs[0], post, comb)
    assert_equals_eager(results, pre_step, x, *inputs[1:])  # on the residual as it was rounded


@pytest.mark.parametrize(
    ("disabled", "patterns"),
    [
        ([], CHAIN),
        (["mhc_post_pre"], ["mhc_pre", "mhc_post"] * 2),
        (["mhc_post"], ["mhc_pre"] * 2),
        (["mhc_pre"], ["mhc_post"] * 2),
    ],
)
@pytest.mark.quick(1)
def test_layers_train_with_any_pattern_disabled(disabled, patterns, calls):
    inputs = [t.requires_grad_() for t in mhc_inputs(3, dtype=torch.float32)]
    assert_gradients(layers, *inputs, patterns=patterns, options={"fusion.disable": disabled})


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_layers_train_in_bfloat16(dynamic, calls):
    inputs = [t.requires_grad_() for t in mhc_inputs(2, 37, hidden=24)]
    assert_gradients(layers, *inputs, patterns=CHAIN, dynamic=dynamic)


@pytest.mark.slow
def test_layers_train_under_autocast(calls):
    def function(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return layers(*inputs, pre=block(collapse=COLLAPSES["einsum"]))

    inputs = [t.requires_grad_() for t in mhc_inputs(40, dtype=torch.float32)]
    assert_gradients(function, *inputs, patterns=CHAIN)
    assert "einsum" not in calls


def test_post_then_a_pre_step_without_a_mix(calls):
    def step(y, post, comb, x, w, scale, base):
        return sinkhorn(gates(product_then_norm(post_step(y, x, post, comb), w), scale, base, 4)[2])

    y, _, post, comb = post_inputs(3, dtype=torch.float32)
    inputs = [t.requires_grad_() for t in (y, post, comb, *mhc_inputs(3, dtype=torch.float32))]
    assert_gradients(step, *inputs, patterns=["mhc_post_pre"])


def test_a_residual_changed_between_the_steps_keeps_them_apart(calls):
    def step(y, post, comb, x, *weights):
        x = post_step(y, x, post, comb)
        x[0] += 1
        return pre_step(x, *weights)

    y, _, post, comb = post_inputs(3)
    assert_fuses(
        step,
        y,
        post,
        comb,
        *mhc_inputs(3, dtype=torch.float32),
        patterns=["mhc_post", "mhc_pre"],
        **TOLERANCE,
    )


def test_identical_layers_share_their_kernels(calls):
    inputs = mhc_inputs(3, dtype=torch.float32)
    few, many = (
        assert_fuses(
            lambda *a, count=count: layers(*a, count),
            *inputs,
            patterns=CHAIN + CHAIN[1:2] * (count - 2),
            **TOLERANCE,
        )
        for count in (2, 4)
    )
    assert few.kernels == many.kernels


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.quick(1)
def test_the_residuals_two_gradients_are_added_in_the_kernel(checkpointed):
    def layer(*inputs):
        return layers(*inputs, count=1, sublayer=lambda y: y)

    function = (lambda *a: checkpoint(layer, *a, use_reentrant=False)) if checkpointed else layer
    x, *weights = mhc_inputs(2, 3, dtype=torch.float32)
    with through_inductor() as modules:
        assert_gradients(
            function, x.requires_grad_(), *weights, plain=layer, patterns=["mhc_pre", "mhc_post"]
        )
    assert "carried" in modules[-1]
    assert "cpp_fused" not in modules[-1]


def test_the_ops_fuse_with_each_other_under_compile():
    def step(y, post, comb, x, *weights):
        return ops.mhc_pre_big_fuse(ops.mhc_post(y, x, post, comb), *weights)

    y, _, post, comb = post_inputs(2, 3)
    inputs = (y, post, comb, *mhc_inputs(2, 3, dtype=torch.float32))
    with interpret():
        report = explain(step, options=INTERPRET, fullgraph=True)(*inputs)
    assert [match.pattern for match in report.matches] == ["mhc_post_pre"]
    torch.testing.assert_close(report.output, step(*inputs), **TOLERANCE)
