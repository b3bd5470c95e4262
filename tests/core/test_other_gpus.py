"""A GPU that the kernels cannot run on gets Inductor. A mock stands for it."""

import types
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fusion_backend import RetreatWarning, explain, ops
from fusion_backend._torch import inductor
from fusion_backend.codegen import device
from fusion_backend.testing import interpret
from tests.support.contractions import long_sum
from tests.support.ops import OPS

GPUS = {"Tesla T4": (7, 5, None, "sm_75"), "AMD Instinct MI300X": (9, 4, "7.0", "ROCm")}


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    """The words that name it."""
    major, minor, hip, kind = GPUS[request.param]
    properties = types.SimpleNamespace(name=request.param, major=major, minor=minor)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(device, "_real", device._real.__wrapped__)
    return f"{request.param} ({kind})"


@pytest.mark.parametrize("invariant", [False, True])
def test_every_graph_goes_to_inductor_with_one_warning(gpu, invariant, monkeypatch):
    def function(a, b):
        first = long_sum(a, b)
        torch._dynamo.graph_break()
        return first + long_sum(a, b)

    graphs = []
    monkeypatch.setattr(inductor, "compile_graph", lambda gm, *_: graphs.append(gm.code) or gm.forward)
    with FakeTensorMode():
        a = torch.empty(64, 128, 128, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = explain(function, options={"fusion.batch_invariant": invariant})(a, a)
    [warning] = [str(warning.message) for warning in caught if warning.category is RetreatWarning]
    assert gpu in warning
    assert ("without batch invariance" in warning) == invariant
    assert [code.count("torch.functional.einsum(") for code in graphs] == [1, 1]
    assert [miss.reason for miss in report.misses] == [warning] * 2


def test_each_op_raises_an_error_that_names_it(gpu, monkeypatch):
    assert {name.split()[0] for name in OPS} == set(ops.__all__)
    monkeypatch.setattr(device, "_absent_gpu", types.SimpleNamespace(get=lambda: device._real("cuda")))
    for op, make in OPS.values():
        with interpret(), pytest.raises(RuntimeError, match="sm_80") as caught:
            op(*make())
        assert gpu in str(caught.value)
