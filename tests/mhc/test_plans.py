"""Each row of the tile table, at sizes that the interpreter can afford."""

import contextlib
import dataclasses
import unittest

import pytest
import torch

from fusion_backend.codegen.device import trying
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.testing import (
    assert_accurate,
    assert_snapshot,
    in_float64,
    record_launches,
    through_inductor,
)
from tests.support.mhc.layouts import LAYOUTS, assert_equals_eager
from tests.support.mhc.post import CHAIN, layers, post_inputs, post_step
from tests.support.mhc.spellings import (
    COLLAPSES,
    block,
    gates,
    mhc_inputs,
    multiply_and_sum,
    product_then_norm,
    sinkhorn,
)
from tests.support.running import assert_gradients, compiled

pre_step = block()
ROWS = [*tiles.POST_PRODUCT, *tiles.PRODUCT[:-1], tiles.LONG_POST_PRODUCT[0]]
LONG = ["mhc_cut_weight", "mhc_post_product", "mhc_pre_finish"]


@contextlib.contextmanager
def limits(*most_tokens):
    """Moves the token counts at which the plan passes from one row to the next."""
    with contextlib.ExitStack() as stack:
        for row, most in zip(ROWS, most_tokens, strict=True):
            stack.enter_context(trying(row, dataclasses.replace(row.stored, most_tokens=most)))
        yield


def as_if_long():
    return limits(*[1] * len(ROWS))


def both_steps(pre=pre_step):
    def step(y, post, comb, x, *weights):
        x = post_step(y, x, post, comb)
        return x, *pre(x, *weights)

    return step


def check(function, tokens, pre=pre_step, layout=lambda t: t, **sizes):
    """Returns the names of the kernels that ran."""
    y, _, post, comb = post_inputs(tokens, **sizes)
    y, post, comb, *inputs = map(layout, (y, post, comb, *mhc_inputs(tokens, sigma=0.03, **sizes)))
    with record_launches() as launched:
        x, *results = function(y, post, comb, *inputs)
    assert_equals_eager(x, post_step, y, inputs[0], post, comb)
    assert_equals_eager(results, pre, x, *inputs[1:])
    return [launch.kernel.name for launch in launched]


APART = ["mhc_post", "mhc_pre_product", "mhc_pre_finish"]
PRESPLIT = [APART[0], "mhc_cut_weight", *APART[1:]]


@pytest.mark.parametrize(("hidden", "many"), [(96, [LONG] * 4), (72, [APART, APART, PRESPLIT, PRESPLIT])])
def test_one_graph_passes_through_every_plan(hidden, many, calls):
    function = compiled(both_steps(), dynamic=True)
    with limits(5, 6, 1, 7, 9, 10, 9):
        found = [check(function, 5, hidden=hidden)]
        calls.clear()
        found += [check(function, tokens, hidden=hidden) for tokens in (6, 7, 9, 10, 11)]
    assert found == [["mhc_post_pre_product", "mhc_pre_finish"]] * 2 + many
    assert not calls  # Nothing was compiled again.


@pytest.mark.parametrize(("tokens", "n", "hidden"), [(2, 4, 1100), (1, 3, 7), (5, 8, 24)])
@pytest.mark.slow
def test_rows_and_columns_that_do_not_fill_their_tiles(tokens, n, hidden, calls):
    assert check(compiled(both_steps()), tokens, n=n, hidden=hidden)[0] == "mhc_post_pre_product"


@pytest.mark.parametrize(("tokens", "n", "hidden"), [(35, 4, 352), (130, 2, 32), (5, 3, 512)])
@pytest.mark.quick(1)
def test_the_post_step_takes_the_product_for_many_tokens(tokens, n, hidden, calls):
    with as_if_long():
        assert check(compiled(both_steps()), tokens, n=n, hidden=hidden) == LONG


def test_the_post_step_takes_the_product_through_strides_and_inductor():
    with (
        as_if_long(),
        through_inductor() as modules,
        unittest.TestCase().assertNoLogs("torch._dynamo", "WARNING"),
    ):
        check(compiled(both_steps()), 5, layout=LAYOUTS["sliced"])
    assert all(name in modules[0] for name in LONG)


@pytest.mark.slow
def test_the_post_step_takes_the_product_in_training(calls):
    inputs = [t.requires_grad_() for t in mhc_inputs(21)]
    with as_if_long(), record_launches() as launched:
        assert_gradients(layers, *inputs, patterns=CHAIN)
    assert "mhc_post_product" in {launch.kernel.name for launch in launched}


@pytest.mark.parametrize("sizes", [{"hidden": 40}, {"n": 5}, {"dtype": torch.float32}])
@pytest.mark.quick(1)
def test_what_the_long_kernel_does_not_suit_runs_apart(sizes, calls):
    with as_if_long():
        assert check(compiled(both_steps()), 6, **sizes)[0] == "mhc_post"


def shifted(collapse=multiply_and_sum, weigh=lambda earlier, x, own: earlier):
    def step(y, x, post, comb, w, scale, base, earlier):
        x = post_step(y, x, post, comb)
        own, post, logits = gates(product_then_norm(x, w), scale, base, 4)
        return x, own, post, sinkhorn(logits), collapse(weigh(earlier, x, own), x)

    return step


def check_shifted(step, *tokens, function=None):
    """Returns the kernel that writes the mix, if one of ours does."""
    inputs = (*post_inputs(*tokens), *mhc_inputs(*tokens)[1:], torch.rand(*tokens, 4))
    with record_launches() as launched:
        results = (function or compiled(step))(*inputs)
    assert_accurate(results, step(*inputs), in_float64(step, *inputs))
    return [launch.kernel.name for launch in launched if "mixed +" in launch.kernel.source]


@pytest.mark.parametrize("name", ["einsum", "python_loop", "bmm", "transposed_matmul", "mean", "accumulated"])
@pytest.mark.quick(2)
def test_a_mix_with_earlier_gates_is_written_with_the_residual(name, calls):
    with as_if_long():
        assert check_shifted(shifted(COLLAPSES[name]), 2, 3) == ["mhc_post_product"]


def test_snapshot_of_the_long_kernel(calls):
    inputs = (*post_inputs(1024, hidden=256), *mhc_inputs(1, hidden=256)[1:], torch.rand(1024, 4))
    with record_launches(run=False) as launched:
        compiled(shifted())(*inputs)
    assert_snapshot([launched[1].kernel], "mhc_post_product")


def test_a_mix_with_earlier_gates_in_one_graph_for_all_token_counts(calls):
    function = compiled(shifted(), dynamic=True)
    with limits(5, 6, 1, 7, 9, 10, 9):
        assert check_shifted(shifted(), 5, function=function) == ["mhc_pre_finish"]
        with torch.compiler.set_stance("fail_on_recompile"):
            for tokens in (8, 11):  # The first shares its last kernel with the counts whose mix that writes.
                assert check_shifted(shifted(), tokens, function=function)[0] == "mhc_post_product"


@pytest.mark.parametrize(
    ("weigh", "writer"),
    [
        (lambda earlier, x, own: earlier * x[..., 0], []),
        (lambda earlier, x, own: earlier * own, ["mhc_pre_finish"]),
    ],
)
def test_a_mix_whose_weights_need_the_new_residual_waits_for_it(weigh, writer, calls):
    with as_if_long():
        assert check_shifted(shifted(weigh=weigh), 5) == writer


def _zeroes_a_stream(y, x, post, comb, w, scale, base, earlier):
    x = post_step(y, x, post, comb)
    comb = sinkhorn(gates(product_then_norm(x, w), scale, base, 4)[2])
    x[:, 1].zero_()
    return x, comb, multiply_and_sum(earlier, x)


def _zeroes_a_gate(y, x, post, comb, w, scale, base, _):
    earlier, post, logits = gates(product_then_norm(x, w), scale, base, 4)
    x = post_step(y, x, post, sinkhorn(logits))
    comb = sinkhorn(gates(product_then_norm(x, w * 2), scale, base, 4)[2])
    earlier[:, 0].zero_()
    return x, comb, multiply_and_sum(earlier, x)


def _clamps_between_the_steps(y, x, post, comb, w, scale, base, _):
    x = post_step(y, x, post, comb)
    x.flatten(1).clamp_(-1, 1)
    return x, *pre_step(x, w, scale, base)


def _doubles_an_unbound_stream(y, x, post, comb, w, scale, base, _):
    x = post_step(y, x, post, comb)
    x.unbind(1)[2].view(-1, 2, 16).mul_(2)
    return x, *pre_step(x, w, scale, base)


@pytest.mark.parametrize(
    "step", [_zeroes_a_stream, _zeroes_a_gate, _clamps_between_the_steps, _doubles_an_unbound_stream]
)
def test_a_write_through_a_view_of_a_fused_result_is_seen(step, calls):
    check_shifted(step, 5)


@pytest.mark.parametrize("long", [False, True])
def test_an_infinite_gate_stays_in_its_token(long, calls):
    y, _, post, comb = post_inputs(3, hidden=32 if long else 24)
    post[1, 2] = torch.inf
    inputs = mhc_inputs(3, hidden=32 if long else 24)
    with as_if_long() if long else contextlib.nullcontext():
        x, *results = compiled(both_steps())(y, post, comb, *inputs)
    assert_equals_eager(x, post_step, y, inputs[0], post, comb)
    assert_equals_eager(results, pre_step, x, *inputs[1:])


def test_one_token_trains(calls):
    assert_gradients(pre_step, *(t.requires_grad_() for t in mhc_inputs(1)), patterns=["mhc_pre"])
