"""Numbers of other types: NumPy's, tensors of no dimensions, and those outside float32's normal range."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from fusion_backend import explain
from fusion_backend._torch import inductor
from fusion_backend.codegen import device
from fusion_backend.testing import assert_fuses, compile_kernels, record_launches
from tests.support.attention.caches import TOLERANCE
from tests.support.attention.scalars import SCALES, TEMPERATURE, attend, cache_inputs
from tests.support.contractions import long_sum, long_sum_inputs
from tests.support.mhc.spellings import block, mhc_inputs, product_then_norm
from tests.support.patterns import registered, two
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("calls")


@pytest.mark.parametrize("name", SCALES)
def test_attention_takes_a_scale_of_any_type(name):
    assert_fuses(
        lambda *a: attend(SCALES[name], *a), *cache_inputs(), patterns=["quantized_attention"], **TOLERANCE
    )


def test_a_numpy_constant_gives_the_kernels_of_a_python_one():
    def kernels(root):
        report = explain(lambda a, b: long_sum(a, b) / root(7), options=INTERPRET)(*long_sum_inputs())
        return report.kernels

    assert kernels(np.sqrt) == kernels(lambda n: n**0.5) != []


def test_a_scalar_that_changes_is_read_at_each_call():
    def function(a, b, scale):
        return long_sum(a, b) * scale

    fast, inputs = compiled(function), long_sum_inputs(dtype=torch.float32)
    for scale in (np.float64(2), np.float64(3)):
        with record_launches() as launched:
            torch.testing.assert_close(fast(*inputs, scale), function(*inputs, scale))
        assert scale in [argument.item() for argument in launched[0].arguments if argument.dim() == 0]


def test_a_constant_that_is_written_to_is_not_folded():
    def function(a, b):
        scale = torch.tensor(2.0, dtype=torch.float64)
        first = long_sum(a, b) * scale
        return first, long_sum(b, a) * scale.add_(1)

    assert_fuses(
        function, *long_sum_inputs(dtype=torch.float32), patterns=["einsum"] * 2, rtol=1e-5, atol=1e-5
    )


def test_a_float64_scalar_gets_its_gradient():
    def function(temperature, *inputs):
        return block(lambda x, w: product_then_norm(x, w) / temperature)(*inputs)

    inputs = TEMPERATURE.clone().requires_grad_(), *mhc_inputs(3, n=2, hidden=8, dtype=torch.float32)
    assert_gradients(function, *inputs, patterns=["mhc_pre"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_scalar_is_rounded_before_it_is_compared(dtype):
    def function(a, b, gate, limit):
        return torch.where(long_sum(a, b) * 0 + gate >= limit, 1.0, 2.0)

    gate, limit = torch.ones(5, 7, dtype=torch.bfloat16), torch.tensor(1.001, dtype=dtype)
    inputs = *long_sum_inputs(), gate, limit
    report = explain(function, options=INTERPRET)(*inputs)
    assert " >= " in report.kernels[0].source
    assert torch.equal(report.output, function(*inputs))


def test_a_users_pattern_captures_a_numpy_constant():
    def pattern(x, root):
        return torch.tanh(x / root)

    with registered(pattern, lambda: (two()[0], 3.0)) as seen:
        assert_fuses(lambda x: torch.tanh(x / np.sqrt(16)), two()[0], patterns=["mine"])
    assert seen[-1][1] == 4.0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_scalar_on_the_cpu_is_brought_to_the_gpu(dtype, monkeypatch):
    graphs = []
    monkeypatch.setattr(device, "_real", lambda gpu: device.GPUS[90])
    monkeypatch.setattr(
        inductor, "compile_graph", lambda gm, *_: graphs.append(gm.graph) or (lambda *_: [None])
    )
    tensors, root = cache_inputs(), torch.tensor(4.0, dtype=dtype)
    with FakeTensorMode():
        inputs = [torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in tensors]
    report = explain(lambda *a: attend(lambda scores: scores / root, *a))(*inputs)
    assert [match.pattern for match in report.matches] == ["quantized_attention"], report
    [call] = [node for node in graphs[0].nodes if getattr(node.target, "namespace", "") == "fusion"]
    assert all(tensor.meta["example_value"].is_cuda for tensor in call.args[0])


def test_a_constant_outside_the_normal_range_stays_float32():
    def function(a, b):
        return long_sum(a, b).clamp(min=1e-40).log2()

    inputs = long_sum_inputs(dtype=torch.float32)
    assert_fuses(function, *inputs, patterns=["einsum"], rtol=1e-4, atol=1e-4)
    assert ".f64" not in compile_kernels(compiled(function), *inputs)[0].ptx
