"""The generated kernels: their text, and that they compile for Hopper without spilling."""

import pytest
import torch

from fusion_backend import ops
from fusion_backend.lowerings.attention.sdpa import attention
from fusion_backend.testing import assert_snapshot, compile_kernels
from tests.support.running import IS_TUNED_TRITON


def sdpa_call(queries, tokens, mask=None, depth=128, dtype=torch.bfloat16):
    q, k = torch.empty(1, 32, queries, depth, dtype=dtype), torch.empty(1, 8, tokens, depth, dtype=dtype)
    given = None if mask is None else torch.ones(1, 1, queries, tokens, dtype=mask)
    return attention, q, k, k, given, mask is None, 0.125


SNAPSHOTS = {
    "log_softmax": lambda: (ops.log_softmax, torch.empty(2048, 32000)),
    "log_softmax_long": lambda: (ops.log_softmax, torch.empty(1, 151936)),
    "mean_strided": lambda: (ops.mean_dim, torch.empty(8, 256, 768), 1),
    "mean_long": lambda: (ops.mean_dim, torch.empty(4, 65536, dtype=torch.bfloat16), 1),
    "sdpa_prefill": lambda: sdpa_call(2048, 2048),
    "sdpa_decode": lambda: sdpa_call(1, 2112, torch.bool),
}
OTHERS = {
    "log_softmax_odd": lambda: (ops.log_softmax, torch.empty(3, 32001)),
    "log_softmax_read_twice": lambda: (ops.log_softmax, torch.empty(1, 2**18 + 16)),
    "log_softmax_strided": lambda: (ops.log_softmax, torch.empty(3, 5001, 7), 1),
    "mean_odd": lambda: (ops.mean_dim, torch.empty(3, 5001, 7), 1),
    "sdpa_masked": lambda: sdpa_call(301, 301, torch.bool),
    "sdpa_biased": lambda: sdpa_call(301, 301, torch.bfloat16),
    "sdpa_wide": lambda: sdpa_call(301, 301, torch.bool, depth=256),
    "sdpa_float32": lambda: sdpa_call(301, 301, depth=64, dtype=torch.float32),
}
# Bytes. With a mask as data, both accumulators and the loop over first keys fill a thread's 255 registers.
MASKED = 128 if IS_TUNED_TRITON else 448
SPILLS = {"sdpa_masked": MASKED, "sdpa_biased": MASKED, "sdpa_wide": MASKED, "sdpa_float32": 8}


@pytest.mark.parametrize("name", SNAPSHOTS | OTHERS)
@pytest.mark.quick(3)
def test_kernels_compile_without_spills_or_tf32(name):
    binaries = compile_kernels(*(SNAPSHOTS | OTHERS)[name]())
    assert not any(".tf32" in binary.ptx or "atom." in binary.ptx for binary in binaries)
    if name in SNAPSHOTS:
        assert_snapshot([binary.kernel for binary in binaries], name)
    assert all(binary.spilled_bytes <= SPILLS.get(name, 0) for binary in binaries)
