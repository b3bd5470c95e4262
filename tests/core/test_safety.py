"""Verification, and retreat when something inside the backend fails."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusion_backend import RetreatWarning, VerificationError, explain
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.lowerings.mhc import post
from fusion_backend.testing import assert_fuses, record_launches, through_inductor
from tests.support.contractions import long_sum, long_sum_inputs
from tests.support.mhc.post import CHAIN, SPELLINGS, layers, post_inputs, post_step
from tests.support.mhc.spellings import TOLERANCE, mhc_inputs
from tests.support.patterns import registered, swiglu, two
from tests.support.running import INTERPRET

VERIFY = INTERPRET | {"fusion.verify": True}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.quick(1)
def test_right_kernels_pass_and_are_checked_once(dtype, calls):
    function, inputs = torch.compile(layers, backend="fusion", options=VERIFY), mhc_inputs(3, dtype=dtype)
    counts, results = [], []
    for _ in range(2):
        with record_launches() as launched:
            results.append(function(*inputs))
        counts.append(len(launched))
    assert counts[0] > counts[1] == 5
    assert torch.equal(*results)


def test_a_wrong_replacement_raises_on_every_call(calls):
    with registered(swiglu, replacement=lambda gate, up: swiglu(gate, up) * 1.001):
        function = torch.compile(swiglu, backend="fusion", options=VERIFY)
        for _ in range(2):
            with pytest.raises(VerificationError, match=r"patterns.py:\d+: mine differs") as caught:
                function(*two())
    assert caught.value.error > caught.value.allowed > 0


def test_a_wrong_kernel_inside_a_checkpoint_is_found(calls, monkeypatch):
    call = post.MhcPost.run
    monkeypatch.setattr(post.MhcPost, "run", lambda self, tensors, sizes: [call(self, tensors)[0].flip(1)])

    def function(*inputs):
        return checkpoint(SPELLINGS["matmul"], *inputs, use_reentrant=False)

    with pytest.raises(VerificationError, match="mhc_post"):
        explain(function, options=VERIFY)(*(t.requires_grad_() for t in post_inputs(3)))


def in_a_branch(y, x, post, comb):
    return torch.cond(post.sum() > 0, post_step, lambda y, x, post, comb: x * 2, (y, x, post, comb))


def in_a_region(*inputs):
    return nested_post_step(*inputs)


nested_post_step = torch.compiler.nested_compile_region(post_step)


@pytest.mark.parametrize(
    ("function", "dynamic"), [(in_a_branch, False), (in_a_region, False), (post_step, True)]
)
def test_verification_reaches_subgraphs_and_dynamic_shapes(function, dynamic, calls, monkeypatch):
    inputs = [t.requires_grad_() for t in post_inputs(3, dtype=torch.float32)]
    assert explain(function, options=VERIFY, dynamic=dynamic)(*inputs).matches
    call = post.MhcPost.run
    monkeypatch.setattr(post.MhcPost, "run", lambda self, tensors, sizes: [call(self, tensors)[0].flip(1)])
    with pytest.raises(VerificationError, match="mhc_post"):
        explain(function, options=VERIFY, dynamic=dynamic)(*inputs)


def test_verifying_repeats_no_write_and_draws_no_random_number(calls):
    def function(x, *weights):
        x.mul_(2)
        return layers(x, *weights) + torch.rand(1)

    results = []
    for options in (INTERPRET, VERIFY):
        torch.manual_seed(0)
        inputs = mhc_inputs(3)
        results.append([explain(function, options=options)(*inputs).output, inputs[0]])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("subtract", "dtype"),
    [
        (torch.sub, torch.bfloat16),
        (torch.sub, torch.float32),
        (lambda total, c: total.sub_(c).tanh() * 1000, torch.float32),
    ],
)
def test_terms_that_cancel_pass_and_hide_no_wrong_kernel(subtract, dtype, calls, monkeypatch):
    def function(a, b, c):
        return subtract(long_sum(a, b), c)

    a, b = long_sum_inputs(40, dtype)
    inputs = a, b, long_sum(a, b)
    assert explain(function, options=VERIFY)(*inputs).matches
    run = ContractionOp.run
    monkeypatch.setattr(
        ContractionOp, "run", lambda op, tensors, sizes: run(op, [tensors[0] * -1, *tensors[1:]])
    )
    with pytest.raises(VerificationError, match="einsum"):
        explain(function, options=VERIFY)(*inputs)


def test_verification_under_the_newer_setting_for_tf32(calls):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert explain(long_sum, options=VERIFY)(*long_sum_inputs(dtype=torch.float32)).matches
    finally:
        matmul.fp32_precision = before


def fail(*args, **kwargs):
    raise RuntimeError("planted")


@pytest.mark.parametrize("where", ["patterns.mhc.post.MhcPost", "lowerings.mhc.post.MhcPost.plan"])
def test_a_failure_in_matching_or_planning_costs_only_that_region(where, calls, monkeypatch):
    monkeypatch.setattr(f"fusion_backend.{where}", fail)
    inputs = mhc_inputs(3, hidden=11, dtype=torch.float32)  # No other test has cached this plan.
    with pytest.warns(RetreatWarning, match="planted") as caught:
        report = assert_fuses(layers, *inputs, 1, patterns=CHAIN[:1], **TOLERANCE)
    assert len([warning for warning in caught if warning.category is RetreatWarning]) == 1
    assert [miss.pattern for miss in report.misses] == ["mhc_post"]


def test_a_failure_in_inductor_compiles_the_graph_without_our_kernels(monkeypatch):
    monkeypatch.setattr("fusion_backend._torch.inductor._inline", fail)
    with through_inductor(), pytest.warns(RetreatWarning, match="planted"):
        report = assert_fuses(SPELLINGS["without comb"], *post_inputs(3), patterns=[], **TOLERANCE)
    assert [miss.pattern for miss in report.misses] == ["mhc_post"]
    assert not report.kernels


def test_an_error_in_a_users_condition_is_raised(calls):
    with registered(swiglu, when=fail), pytest.raises(Exception, match="planted"):
        explain(swiglu, options=INTERPRET)(*two())
