"""The kernel at its real size, compiled for GPUs that are not there."""

import pytest
import torch

from fusion_backend.testing import assert_snapshot, compile_kernels
from tests.support.running import compiled
from tools.cases.indexer import causal

pytestmark = pytest.mark.usefixtures("calls")


def binary(capability, heads=64, dtype=torch.bfloat16):
    shapes = (4096, heads, 128), (4096, 128), (4096, heads)
    inputs = [torch.empty(shape, dtype=dtype) for shape in shapes]
    [found] = compile_kernels(compiled(causal), *inputs, capability=capability)
    return found


def test_upcast_operands_go_to_the_tensor_cores_as_they_are():
    found = binary(90)
    assert_snapshot([found.kernel], "indexer")
    assert "wgmma" in found.ptx
    assert "fast_dot" not in found.kernel.source
    assert not found.spilled_bytes


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.parametrize(
    ("heads", "dtype"), [(64, torch.float16), (256, torch.bfloat16), (48, torch.float32)]
)
def test_it_fits_each_gpu(capability, heads, dtype):
    assert "atom." not in binary(capability, heads, dtype).ptx
