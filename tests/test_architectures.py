"""Each family's kernels, forward and backward, compile for the GPUs that are not here and fit their shared memory.

`-m slow` runs every case on every GPU. The families' own tests cover more of their forward kernels.
"""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import compile_kernels
from tests.support.attention.caches import decode_inputs
from tests.support.attention.spellings import SPELLINGS
from tests.support.mhc.post import layers
from tests.support.mhc.spellings import block
from tests.support.mhc.unfilled import unfilled
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("calls")
INVARIANT = {"fusion.batch_invariant": True}
GPUS = (80, 89, 100)


def empty(*shape, dtype=torch.bfloat16, trains=True):
    return torch.empty(shape, dtype=dtype, requires_grad=trains)


def normed_mix(*inputs):
    post, comb, mixed = block()(*inputs)
    return post, comb, F.rms_norm(mixed, mixed.shape[-1:])


def attention(name, **sizes):
    function, prepare = SPELLINGS[name]
    return function, prepare(*decode_inputs(capacity=1024, **sizes)), {}


def per_head(dtype):
    inputs = empty(512, 16, 256, dtype=dtype), empty(16, 128, 256, dtype=dtype)
    return lambda x, w: torch.einsum("bhr,hdr->bhd", x, w).flatten(1), inputs, {}


def sdpa(queries, depth, dtype=torch.bfloat16, trains=False):
    inputs = [
        empty(1, heads, n, depth, dtype=dtype, trains=trains)
        for heads, n in [(8, queries), (2, 1024), (2, 1024)]
    ]
    mask = torch.ones(queries, 1024, dtype=torch.bool)
    return lambda *a: F.scaled_dot_product_attention(*a, enable_gqa=True), [*inputs, mask], INVARIANT


def linear(rows, dtype=torch.bfloat16):
    return F.linear, [empty(rows, 1024, dtype=dtype), empty(2048, 1024, dtype=dtype)], INVARIANT


# Each gives a function, its inputs and options. Beside it are the GPUs of the quick run.
CASES = {
    "mhc decode": (lambda: (layers, unfilled(1), {}), []),
    "mhc with a norm": (lambda: (normed_mix, unfilled(128, hidden=7168), {}), [89]),
    "mhc prefill": (lambda: (layers, unfilled(8192), {}), []),
    "mhc training": (lambda: (layers, unfilled(4096, trains=True), {}), []),
    "mhc training, 8 streams": (lambda: (layers, unfilled(600, 8, 512, torch.float32, trains=True), {}), []),
    "attention": (lambda: attention("with_sdpa", heads=(32, 4), size=128), []),
    "attention, several queries": (lambda: attention("causal_queries", heads=(16, 2), size=256), []),
    "einsum training": (lambda: per_head(torch.bfloat16), [89]),
    "einsum training, float32": (lambda: per_head(torch.float32), []),
    "einsum long sum": (
        lambda: (lambda a, b: torch.einsum("bmk,bnk->mn", a, b), [empty(129, 256, 256) for _ in "ab"], {}),
        [],
    ),
    "invariant linear": (lambda: linear(2048), []),
    "invariant linear, one row": (lambda: linear(1), []),
    "invariant linear, float32": (lambda: linear(512, torch.float32), []),
    "invariant rows": (
        lambda: (lambda x: F.rms_norm(x, x.shape[-1:]).log_softmax(-1), [empty(64, 32000)], INVARIANT),
        GPUS,
    ),
    "invariant prefill": (lambda: sdpa(1024, 128), GPUS),
    "invariant decode": (lambda: sdpa(1, 128), []),
    "invariant attention, wide": (lambda: sdpa(301, 256), []),
    "invariant attention, float32": (lambda: sdpa(301, 128, torch.float32), []),
    "invariant attention training": (lambda: sdpa(1024, 64, trains=True), []),
}


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        pytest.param(name, gpu, marks=[] if gpu in quick else pytest.mark.slow)
        for name, (_, quick) in CASES.items()
        for gpu in GPUS
    ],
)
@pytest.mark.quick(2)
def test_the_kernels_compile_and_fit(name, capability):
    function, inputs, options = CASES[name][0]()
    compiled = torch.compile(function, backend="fusion", options=INTERPRET | options)

    def step():
        result = compiled(*inputs)
        if leaves := [tensor for tensor in inputs if tensor.requires_grad]:
            torch.autograd.grad(result, leaves, torch.empty_like(result))

    for binary in compile_kernels(step, capability=capability):
        assert f".target sm_{capability}" in binary.ptx
