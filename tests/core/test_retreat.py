"""Retreat from a kernel that the device cannot run, in the forward pass or the backward."""

import concurrent.futures
import contextlib
import dataclasses
import warnings

import pytest
import torch

from fusion_backend import RetreatWarning, explain
from fusion_backend._torch import inductor
from fusion_backend.codegen import op as template_op
from fusion_backend.codegen.device import GPUS, planning_for
from fusion_backend.codegen.plan import Launch
from fusion_backend.lowerings.mhc.post import MhcPost, MhcPostBackward
from fusion_backend.lowerings.mhc.pre_backward import MhcPreBackward
from fusion_backend.testing import (
    assert_accurate,
    assert_fuses,
    in_float64,
    record_launches,
    through_inductor,
)
from tests.support.attention.caches import TOLERANCE as ATTENTION_TOLERANCE
from tests.support.attention.caches import decode_inputs
from tests.support.attention.spellings import plain as decode
from tests.support.mhc.post import CHAIN, layers, post_inputs, post_step
from tests.support.mhc.spellings import block, mhc_inputs, product_then_norm, sinkhorn
from tests.support.running import INTERPRET, assert_gradients, gradients

pre_step = block(normalise=lambda logits: sinkhorn(logits, 1))

# Half a megabyte of operands in flight, which no GPU has the shared memory for.
GREEDY = """
    wide, deep = tl.arange(0, 64), tl.arange(0, 128)
    hoard = tl.zeros([64, 64], tl.float32)
    for step in range(tl.num_programs(1) * 99):
        left = tl.load({0} + step * 16 + wide[:, None] * 128 + deep[None, :])
        right = tl.load({0} + step * 32 + deep[:, None] * 64 + wide[None, :])
        hoard = tl.dot(left, right, hoard)
    tl.store({0} + wide[:, None] * 64 + wide[None, :], hoard)
"""


@contextlib.contextmanager
def one_retreat(words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    [warning] = [warning for warning in caught if warning.category is RetreatWarning]
    assert words in str(warning.message)


@contextlib.contextmanager
def too_greedy(kind, device, monkeypatch):
    """The kernel of the op `kind` needs more shared memory than there is."""
    plan, inline = kind.plan, inductor._inline

    def greedy(self, planner):
        plan(self, planner)
        launch = planner.launches.pop()
        source = launch.kernel.source + GREEDY.format(self.outputs[0].name)
        kernel = dataclasses.replace(launch.kernel, source=source, num_stages=9)
        planner.launches.append(Launch(kernel, launch.grid, launch.arguments))

    def load(op, *args):  # What a GPU's driver does.
        if isinstance(op, kind):
            raise RuntimeError("out of resource: shared memory")
        return inline(op, *args)

    monkeypatch.setattr(kind, "plan", greedy)
    monkeypatch.setattr(template_op, "_launches", template_op._launches.__wrapped__)
    if device == "cpu":
        monkeypatch.setattr(inductor, "_inline", load)
    with through_inductor() if device == "cpu" else torch._inductor.config.patch(force_disable_caches=True):
        yield


def one_layer(*inputs):
    return layers(*inputs, 1, pre_step)


def test_the_region_whose_kernel_does_not_compile_is_singled_out(calls, monkeypatch):
    plan, compile_graph = MhcPost.plan, inductor.compile_graph

    def broken(self, planner):
        plan(self, planner)
        if self.shape[2] == 19:  # No other test has cached this plan.
            kernel = (launch := planner.launches.pop()).kernel
            kernel = dataclasses.replace(kernel, source=kernel.source + "    tl.static_assert(False)\n")
            planner.launches.append(dataclasses.replace(launch, kernel=kernel))

    def compile_unless_both(gm, *args):
        assert gm.code.count("fusion.mhc_post") < 2
        return compile_graph(gm, *args)

    def two_steps(*inputs):
        return post_step(*inputs[:4]), post_step(*inputs[4:])

    monkeypatch.setattr(MhcPost, "plan", broken)
    monkeypatch.setattr(inductor, "compile_graph", compile_unless_both)
    with one_retreat("CompileTimeAssertionFailure"):
        report = assert_fuses(two_steps, *post_inputs(3, hidden=19), *post_inputs(3), patterns=["mhc_post"])
    assert [miss.pattern for miss in report.misses] == ["mhc_post"]


@(pytest.mark.gpu if torch.cuda.is_available() else pytest.mark.slow)
def test_too_little_shared_memory_costs_only_that_region(device, monkeypatch):
    inputs = mhc_inputs(3, n=2, hidden=16, dtype=torch.float32, device=device)
    with too_greedy(MhcPost, device, monkeypatch), one_retreat("bytes of shared memory"):
        report = assert_fuses(one_layer, *inputs, patterns=["mhc_pre"], rtol=1e-4, atol=1e-5)
    assert [miss.pattern for miss in report.misses] == ["mhc_post"]


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        (post_step, False),
        *(pytest.param(one_layer, dynamic, marks=pytest.mark.slow) for dynamic in (False, True)),
    ],
)
def test_a_backward_pass_that_fails_to_compile_is_left_to_inductor(function, dynamic, device, monkeypatch):
    make = post_inputs if function is post_step else mhc_inputs
    inputs = [t.to(device).requires_grad_() for t in make(3, n=2, hidden=16, dtype=torch.float32)]
    reports = []

    def fused(*inputs):
        reports.append(explain(function, options=INTERPRET, dynamic=dynamic)(*inputs))
        return reports[0].output

    with too_greedy(MhcPostBackward, device, monkeypatch), one_retreat("its backward pass failed"):
        actual = gradients(fused, *inputs)
    oracle = in_float64(lambda *args: gradients(function, *args), *inputs)
    assert_accurate(actual, gradients(function, *inputs), oracle, rtol=1e-4, atol=1e-5)
    assert len(reports[0].matches) == len(reports[0].misses) > 0


@pytest.mark.slow
def test_a_contractions_backward_pass_retreats_too(monkeypatch):
    inline, lowered = inductor._inline, []

    def only_the_first(op, *args):
        lowered.append(op)
        assert op == lowered[0], "planted"
        return inline(op, *args)

    monkeypatch.setattr(inductor, "_inline", only_the_first)
    a, b = (torch.randn(3, rows, 16, requires_grad=True) for rows in (4, 5))
    with through_inductor(), one_retreat("its backward pass failed"):
        assert_gradients(lambda a, b: (a @ b.mT).sum(0), a, b, patterns=["einsum"])


def codes(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


FLOAT8 = {
    "quantized_attention": (decode, lambda: decode_inputs((9, 3), 16, codes=torch.float8_e4m3fn)),
    "einsum": (lambda a, b: (a.float() @ b.float().mT).sum(0), lambda: (codes(3, 4, 16), codes(3, 5, 16))),
}


@pytest.mark.parametrize("pattern", FLOAT8)
def test_a_gpu_without_float8(pattern, calls):
    function, make = FLOAT8[pattern]
    inputs, options = (
        make(),
        INTERPRET | {"fusion.disable": [name for name in (*FLOAT8, "attention") if name != pattern]},
    )
    with (
        planning_for(GPUS[80]),
        record_launches() as launched,
        one_retreat("sm_80 cannot read float8_e4m3fn"),
    ):
        report = explain(function, options=options)(*inputs)
    assert not launched
    assert [miss.pattern for miss in report.misses] == [pattern]
    torch.testing.assert_close(report.output, function(*inputs), **ATTENTION_TOLERANCE)


def biased_per_token(x, w, scale, base, bias):
    def pre(x, w, scale, base):
        logits = lambda x, w: product_then_norm(x, w) + bias  # noqa: E731
        return block(logits, lambda logits: sinkhorn(logits, 1))(x, w, scale, base)

    return layers(x, w, scale, base, pre=pre)


def test_the_references_that_replace_backward_kernels_are_right(calls, monkeypatch):
    def run(self, tensors, sizes=()):  # In a thread, because autograd is off inside an op.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            results = pool.submit(self.reference, *(t.detach() for t in tensors)).result()
        return [result.detach().contiguous() for result in results]

    for kind in (MhcPostBackward, MhcPreBackward):
        monkeypatch.setattr(kind, "run", run)
    inputs = [*mhc_inputs(3, n=2, hidden=8, dtype=torch.float32), torch.randn(3, 8)]
    with record_launches() as launched:
        assert_gradients(biased_per_token, *(t.requires_grad_() for t in inputs), patterns=CHAIN)
    assert not [launch for launch in launched if "backward" in launch.kernel.name]
