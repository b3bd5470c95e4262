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
from fusion_backend.codegen.device import CARDS, planning_for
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
from tests.attention.caches import TOLERANCE as ATTENTION_TOLERANCE
from tests.attention.caches import decode_inputs
from tests.attention.spellings import plain as decode
from tests.helpers import INTERPRET, assert_gradients, gradients
from tests.mhc.spellings import block, mhc_inputs, product_then_norm, sinkhorn
from tests.mhc.test_post import CHAIN, layers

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


def test_too_little_shared_memory_costs_only_that_region(device, monkeypatch):
    inputs = mhc_inputs(3, hidden=16, dtype=torch.float32, device=device)
    with too_greedy(MhcPost, device, monkeypatch), one_retreat("bytes of shared memory"):
        report = assert_fuses(one_layer, *inputs, patterns=["mhc_pre"], rtol=1e-4, atol=1e-5)
    assert [miss.pattern for miss in report.misses] == ["mhc_post"]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_backward_pass_that_fails_to_compile_is_left_to_inductor(dynamic, device, monkeypatch):
    inputs = [t.requires_grad_() for t in mhc_inputs(3, n=2, hidden=16, dtype=torch.float32, device=device)]
    reports = []

    def fused(*inputs):
        reports.append(explain(one_layer, options=INTERPRET, dynamic=dynamic)(*inputs))
        return reports[0].output

    with too_greedy(MhcPostBackward, device, monkeypatch), one_retreat("its backward pass failed"):
        actual = gradients(fused, *inputs)
    oracle = in_float64(lambda *args: gradients(one_layer, *args), *inputs)
    assert_accurate(actual, gradients(one_layer, *inputs), oracle, rtol=1e-4, atol=1e-5)
    assert len(reports[0].matches) == len(reports[0].misses) == 2


def codes(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


FLOAT8 = {
    "quantized_attention": (decode, lambda: decode_inputs((9, 3), 16, codes=torch.float8_e4m3fn)),
    "einsum": (lambda a, b: (a.float() @ b.float().mT).sum(0), lambda: (codes(3, 4, 16), codes(3, 5, 16))),
}


@pytest.mark.parametrize("pattern", FLOAT8)
def test_a_card_without_float8(pattern, calls):
    function, make = FLOAT8[pattern]
    inputs, options = make(), INTERPRET | {"fusion.disable": [name for name in FLOAT8 if name != pattern]}
    with (
        planning_for(CARDS[80]),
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


def test_the_references_that_stand_in_for_backward_kernels_are_right(calls, monkeypatch):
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
