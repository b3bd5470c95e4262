"""The generated kernels, at Qwen3.5's sizes."""

import copy

import pytest
import torch
from torch._inductor import config, scheduler, tiling_utils
from torch._inductor.utils import sympy_product

import fusion_backend
from fusion_backend.testing import assert_snapshot, compile_kernels, record_launches, through_inductor
from tests.support.convolutions import channels_last, inputs, prefill, step
from tests.support.running import INTERPRET, UNTUNED_SPILL, assert_gradients, compiled


def unfilled(batch, tokens, taps=4, trains=False):
    shapes = [(batch, tokens, 6144), (6144, 1, taps), (6144,)]
    return [torch.empty(shape, dtype=torch.bfloat16, requires_grad=trains) for shape in shapes]


def test_snapshots(calls):
    state = torch.empty(2, 6144, 4, dtype=torch.bfloat16)
    with record_launches(run=False):
        training = fusion_backend.explain(channels_last, options=INTERPRET)(*unfilled(2, 2048, trains=True))
        decoding = fusion_backend.explain(step, options=INTERPRET)(*unfilled(2, 1), state)
    assert_snapshot(training.kernels, "training")
    assert_snapshot(decoding.kernels, "decoding")


@pytest.mark.parametrize(
    ("taps", "capability"),
    [
        (4, 90),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(16, 90), (4, 80), (4, 89), (4, 100)]),
    ],
)
def test_the_loads_are_pipelined_and_nothing_spills(taps, capability, calls):
    x, w, b = unfilled(2, 2048, taps, trains=True)
    binaries = compile_kernels(
        lambda: compiled(channels_last)(x, w, b).backward(torch.empty_like(x)), capability=capability
    )
    assert len(binaries) == 2
    for binary in binaries:
        assert binary.spilled_bytes <= (UNTUNED_SPILL if capability == 80 else 0)
        assert ("cp.async" in binary.ptx, "atom." in binary.ptx) == (True, False)


@pytest.mark.slow
def test_one_sample_of_more_than_two_to_the_31_elements_compiles(calls):
    [binary] = compile_kernels(compiled(channels_last), *unfilled(1, 350000))
    assert binary.kernel.name == "short_convolution"


@pytest.mark.slow
def test_inductor_launches_the_kernel_and_copies_nothing():
    with through_inductor() as modules:
        assert_gradients(channels_last, *inputs(trains=True), patterns=["short_convolution"])
    assert "short_convolution" in modules[0]
    assert "cpp_fused" not in modules[0]


def test_inductor_sees_that_a_transposing_copy_reads_the_result():
    """It then tiles the copy on a GPU. A CPU's code generator does not ask, so the test does."""
    counts = []

    def analyse(nodes):
        for node in (copy.copy(node) for node in nodes if isinstance(node, scheduler.SchedulerNode)):
            node.group = node.group[0], tuple(map(sympy_product, node.group[1]))  # as on a GPU
            counts.append(len(tiling_utils.extract_normalized_read_writes(node).reads))
        return nodes

    with through_inductor(), config.patch(_post_fusion_custom_pass=analyse):
        compiled(prefill)(*inputs())
    assert counts == [1]


@pytest.mark.slow
def test_a_transposed_gradient_is_copied_for_the_backward_kernel():
    with through_inductor() as modules:
        assert_gradients(prefill, *inputs(trains=True), patterns=["short_convolution"])
    assert "y_grad + sample * 504 + token * 24 + channel," in modules[1]
