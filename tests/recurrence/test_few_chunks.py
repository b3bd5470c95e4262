"""The gradients of a few chunks in bfloat16, among which one sum that cancels could decide the error in norm."""

import pytest
import torch

from fusion_backend.lowerings.recurrence.functions import recurrence
from fusion_backend.lowerings.recurrence.layer import Layer
from fusion_backend.lowerings.recurrence.op import Recurrence
from fusion_backend.testing import compile_kernels, interpret
from tests.support.recurrence.layers import (
    assert_accurate_layer,
    by_definition,
    inductors_modules,
    layer,
    results,
    with_kernels,
)
from tests.support.running import compiled


def has_float32s_accuracy(function, tensors, options):
    found, expected = (results(own, tensors, options)["grad_state"] for own in (function, by_definition))
    return (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", ["gated_delta", "kda", "mamba", "gla"])
@pytest.mark.parametrize("length", [9, 17, 70])
@pytest.mark.quick(1)
def test_the_decays_gradient_has_float32s_accuracy(kind, length, device):
    inputs = layer(kind, length, heads=(1, 1), device=device)
    assert_accurate_layer(*inputs)
    found, expected = (results(own, *inputs)["grad_decay"] for own in (with_kernels, by_definition))
    assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.slow
def test_one_dynamic_graph_has_both_precisions(device):
    options = layer("gated_delta")[1]
    function = compiled(lambda tensors: recurrence(**tensors, **options), dynamic=True, fullgraph=True)
    with inductors_modules(device), torch.compiler.config.patch(recompile_limit=1):
        for batch, length, is_few in ((3, 9, True), (9, 11, False), (2, 260, False), (2, 37, True)):
            tensors, _ = layer("gated_delta", length, batch=batch, device=device)
            assert has_float32s_accuracy(lambda own, _: function(own), tensors, options) == is_few
            assert_accurate_layer(tensors, options, function=lambda own, _: function(own))


def test_under_batch_invariance_the_batch_does_not_choose_the_precision(device):
    tensors, options = layer("linear", 5, heads=(2, 1), batch=8, device=device)
    dtypes = tuple((name, tensor.dtype) for name, tensor in tensors.items())
    op = Recurrence(Layer(2, 1, 16, 16, dtypes, **options)).as_batch_invariant()
    with interpret():
        assert has_float32s_accuracy(lambda own, _: op(*own.values()), tensors, options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gated_delta", "kda"])
def test_the_float32_kernels_compile_and_fit(kind):
    binaries = compile_kernels(results, with_kernels, *layer(kind, length=64, sizes=(128, 128)))
    assert "wide_states" in binaries[-1].kernel.source
