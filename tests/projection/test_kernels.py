"""The kernels at the sizes of Llama 1B, and what they load before they wait."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusion_backend.testing import assert_fuses, assert_snapshot, compile_kernels
from tests.support.projections import ONE, attention_inputs, gated, mlp_inputs, queries_keys_values
from tests.support.running import compiled

pytestmark = pytest.mark.usefixtures("left")


def after_a_kernel(block):
    return lambda x, *others: block(x.sin(), *others)


def llama_attention(batch):
    weight = torch.empty(3072, 2048, dtype=torch.bfloat16)
    _, _, _, bias, *others = attention_inputs(batch, width=2, heads=(32, 8), size=64, dtype=weight.dtype)
    return [weight.new_empty(batch, 1, 2048), weight.new_empty(2048), weight, bias, *others]


def llama_mlp(batch):
    return [
        torch.empty(shape, dtype=torch.bfloat16)
        for shape in [(batch, 2048), (2048,), (8192, 2048), (8192, 2048)]
    ]


BLOCKS = {"attention": (queries_keys_values(), llama_attention), "mlp": (gated, llama_mlp)}


@pytest.mark.parametrize(("name", "batch"), [("attention", 1), ("mlp", 32)])
def test_the_snapshots(name, batch):
    block, inputs = BLOCKS[name]
    binaries = compile_kernels(compiled(after_a_kernel(block)), *inputs(batch))
    assert_snapshot([own.kernel for own in binaries], f"projection_{name}_{batch}")
    assert not any(own.spilled_bytes for own in binaries)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 100])
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("name", BLOCKS)
def test_kernels_fit_each_gpu(name, batch, capability):
    block, inputs = BLOCKS[name]
    assert compile_kernels(compiled(block), *inputs(batch), capability=capability)


def _written_first(x, gain, first, second):
    second.mul_(2)
    return gated(x.sin(), gain, first, second)


def _in_a_subgraph(x, gain, first, second):
    return checkpoint(after_a_kernel(gated), x, gain, first + second, second, use_reentrant=False)


def _only_passed_on(x, gain, first, second):
    return gated(F.pad(x.clone() * 1, (0, 0)).type_as(gain.sin()), gain, first, second)


@pytest.mark.parametrize(
    ("block", "is_early"),
    [
        (after_a_kernel(gated), True),
        (_written_first, False),
        (gated, False),
        (_in_a_subgraph, False),
        (_only_passed_on, False),
    ],
)
def test_only_weights_that_no_running_kernel_writes_are_loaded_before_the_wait(block, is_early):
    """The first kernel of a graph may follow one that writes its weights, or those of the next."""
    [kernel] = assert_fuses(block, *mlp_inputs(1), patterns=ONE, atol=1e-5).kernels
    before = kernel.source.partition("gdc_wait()")[0]
    loads = [line for line in before.splitlines() if "tl.load(" in line]
    assert len(loads) == 3 * is_early
    assert all("weight" in line or "gain" in line for line in loads)
    assert ("gdc_launch_dependents" in before) == is_early
    assert "tl.store" not in before
