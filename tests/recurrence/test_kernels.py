"""The generated kernels at real sizes: their text, and that they compile without atomics and fit each GPU."""

import re

import pytest
import torch

from fusion_backend.lowerings.recurrence.layer import Layer
from fusion_backend.lowerings.recurrence.op import Recurrence
from fusion_backend.testing import assert_snapshot, compile_kernels, interpret, record_launches
from tests.support.recurrence.layers import layer, results, with_kernels

MODELS = {
    "gated_delta": {"heads": (32, 16), "sizes": (128, 128), "state": False},
    "kda": {"heads": (32, 32), "sizes": (128, 128), "state": False},
    "mamba": {"heads": (128, 8), "sizes": (128, 64), "state": False},
}


@pytest.mark.parametrize("kind", MODELS)
def test_snapshots(kind):
    with record_launches(run=False) as launched:
        results(with_kernels, *layer(kind, length=64, **MODELS[kind]))
    assert_snapshot(dict.fromkeys(launch.kernel for launch in launched), kind)


def test_the_forward_kernels_keep_to_hoppers_registers():
    for binary in compile_kernels(with_kernels, *layer("gated_delta", length=64, **MODELS["gated_delta"])):
        assert binary.spilled_bytes == 0, binary.kernel.name


def invariant(kind, size=128):
    """The op, and its arguments."""
    tensors, options = layer(kind, length=64, sizes=(size, size))
    dtypes = tuple((name, tensor.dtype) for name, tensor in tensors.items())
    own = Layer(2, 1, size, size, dtypes, **options, channel_decay=kind == "kda")
    return Recurrence(own).as_batch_invariant(), *tensors.values()


def test_the_invariant_snapshot():
    op, *tensors = invariant("gated_delta")
    with interpret(), record_launches(run=False) as launched:
        op(*tensors)
    assert_snapshot([launch.kernel for launch in launched], "invariant")


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("size", [128, 256])
def test_the_invariant_kernels_keep_to_hoppers_registers(kind, size):
    spills = {binary.kernel.name: binary.spilled_bytes for binary in compile_kernels(*invariant(kind, size))}
    assert spills == {"recurrence_factors": 0, "recurrence_steps": 0}


@pytest.mark.slow
@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("kind", ["gated_delta", "kda", "mamba"])
@pytest.mark.parametrize("sizes", [(16, 16), (128, 128), (256, 256)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_the_kernels_compile_and_fit(kind, sizes, dtype, capability):
    inputs = layer(kind, length=64, sizes=sizes, dtype=dtype)
    for binary in compile_kernels(results, with_kernels, *inputs, capability=capability):
        assert "atom." not in binary.ptx
        if binary.kernel.name.endswith("gradients"):
            assert not re.search(r"wgmma\S*\.m64n(8|16|32)k", binary.ptx), "narrow products are miscompiled"
