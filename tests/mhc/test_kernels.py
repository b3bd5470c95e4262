"""The generated code: how it reads, and that it compiles for GPUs that are not here."""

import pytest
import torch

from fusion_backend import explain, ops
from fusion_backend.testing import assert_snapshot, compile_kernels, record_launches
from tests.support.mhc.post import layers
from tests.support.mhc.spellings import SPELLINGS, block, sinkhorn
from tests.support.mhc.unfilled import unfilled
from tests.support.running import INTERPRET, compiled

pytestmark = pytest.mark.usefixtures("calls")
pre_step = block(normalise=lambda logits: sinkhorn(logits, 20))


@pytest.mark.parametrize(
    ("name", "function", "inputs", "dynamic"),
    [
        ("mhc_pre_static", pre_step, {"tokens": 128}, False),
        ("mhc_pre_dynamic", pre_step, {"tokens": 128}, True),
        (
            "mhc_pre_log_space",
            SPELLINGS["log_space"],
            {"tokens": 7, "n": 3, "hidden": 100, "dtype": torch.float32},
            False,
        ),
        ("mhc_layers", layers, {"tokens": 512}, False),
        (
            "mhc_training",
            lambda *a: layers(*a, 1, block(normalise=lambda c: sinkhorn(c, 2))),
            {"tokens": 512, "trains": True},
            False,
        ),
    ],
)
def test_snapshots(name, function, inputs, dynamic):
    with record_launches(run=False):
        report = explain(function, options=INTERPRET, dynamic=dynamic)(*unfilled(**inputs))
    assert_snapshot(report.kernels, name)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("tokens", [5, 128, 1010])
@pytest.mark.quick(3)
def test_the_product_uses_tensor_cores_and_no_tf32(tokens, capability):
    [product] = [
        b
        for b in compile_kernels(ops.mhc_pre_big_fuse, *unfilled(tokens), capability=capability)
        if "product" in b.kernel.name
    ]
    assert ("wgmma" if capability == 90 and tokens > 16 else "mma.sync") in product.ptx
    assert ".tf32" not in product.ptx
    assert not product.spilled_bytes


@pytest.mark.parametrize(
    ("capability", "n", "dtype"),
    [
        (80, 4, torch.bfloat16),
        (89, 4, torch.bfloat16),
        pytest.param(89, 8, torch.float32, marks=pytest.mark.slow),
        (90, 4, torch.bfloat16),
        pytest.param(100, 4, torch.bfloat16, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_training_compiles_and_fits(capability, n, dtype):
    function = compiled(layers)

    def step(*inputs):
        out = function(*inputs)
        torch.autograd.grad(out, inputs, torch.empty_like(out))

    binaries = compile_kernels(step, *unfilled(2100, n, 512, dtype, trains=True), capability=capability)
    assert {"mhc_post_product" if n == 4 else "mhc_post", "mhc_pre_backward", "mhc_post_backward"} <= {
        b.kernel.name for b in binaries
    }
    assert not any("atom." in binary.ptx or ".tf32" in binary.ptx for binary in binaries)


@pytest.mark.parametrize(("capability", "tokens"), [(89, 1), (89, 64), (90, 1), (90, 64)])
@pytest.mark.slow
def test_post_then_pre_for_a_few_tokens_compiles_and_fits(capability, tokens):
    binaries = compile_kernels(compiled(layers), *unfilled(tokens), capability=capability)
    assert "mhc_post_pre_product" in {binary.kernel.name for binary in binaries}
    assert max(binary.spilled_bytes for binary in binaries) <= 16


@pytest.mark.parametrize("capability", [90, 80, 89, 100])
@pytest.mark.quick(1)
def test_post_then_pre_for_many_tokens_compiles_and_fits(capability):
    binaries = compile_kernels(compiled(layers), *unfilled(8192), capability=capability)
    [binary] = [binary for binary in binaries if binary.kernel.name == "mhc_post_product"]
    assert not binary.spilled_bytes
    assert ("cp.async.bulk.tensor" in binary.ptx) == (capability >= 90)


@pytest.mark.parametrize("tokens", [1, 128, 513, 2049, 8192])
@pytest.mark.quick(2)
def test_the_workspace_is_small(tokens):
    inputs = unfilled(tokens, hidden=1280)
    with record_launches(run=False) as launched:
        results = compiled(pre_step)(*inputs)
    given = {tensor.data_ptr() for tensor in (*inputs, *results)}
    tensors = {
        a.data_ptr(): a.nbytes for launch in launched for a in launch.arguments if isinstance(a, torch.Tensor)
    }
    assert (
        0
        < sum(size for address, size in tensors.items() if address not in given)
        < inputs[0].nbytes / 10 + 16e6
    )
