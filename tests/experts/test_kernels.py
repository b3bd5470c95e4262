"""The generated kernels, at the sizes of Qwen3-MoE and gpt-oss."""

import re

import pytest
import torch

from fusion_backend.testing import assert_snapshot, compile_kernels, record_launches
from tests.support.expert_layers import ExpertBlock

QWEN = ExpertBlock(128, 8, 2048, 768)
GPT_OSS = ExpertBlock(32, 4, 2880, 2880, "gpt_oss", "transposed")
MXFP4 = ExpertBlock(32, 4, 2880, 2880, "gpt_oss", "mxfp4")


def launch(block, tokens, trains=False, **options):
    """On tensors that are never filled."""
    inputs = block.inputs(tokens, "meta", trains)
    op, needed = block.op(inputs, **options), [tensor.requires_grad for tensor in inputs.values()]
    tensors = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in inputs.values()]
    out, *saved = op.run(tensors)
    if trains:
        op.backward(tensors, saved, [out], needed)


@pytest.mark.parametrize(
    ("name", "block", "tokens", "trains"),
    [
        ("one_token", QWEN, 1, False),
        ("training", QWEN, 8192, True),
        ("mxfp4", MXFP4, 32, False),
        ("mxfp4_one_token", MXFP4, 1, False),
    ],
)
def test_snapshots(name, block, tokens, trains):
    with record_launches(run=False) as launched:
        launch(block, tokens, trains)
    assert_snapshot(dict.fromkeys(own.kernel for own in launched), name)


@pytest.mark.quick(1)
@pytest.mark.parametrize("tokens", [1, 8, 32, 256, 8192])
@pytest.mark.parametrize("block", [QWEN, GPT_OSS, MXFP4], ids=["qwen", "gpt_oss", "mxfp4"])
def test_nothing_spills(block, tokens):
    assert not any(binary.spilled_bytes for binary in compile_kernels(lambda: launch(block, tokens)))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_training_fits_each_gpu_and_has_no_atomics_in_global_memory(dtype, capability):
    block = ExpertBlock(8, 2, 512, 512, "gpt_oss", dtype=dtype)
    for binary in compile_kernels(lambda: launch(block, 1024, True), capability=capability):
        assert not re.search(r"\b(atom|red)\.global", binary.ptx)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 100])
@pytest.mark.parametrize("block", [QWEN, MXFP4], ids=["qwen", "mxfp4"])
def test_every_regime_fits_other_gpus(block, capability):
    counts = 1, 8, 32, 256, 8192
    assert compile_kernels(lambda: [launch(block, n, symbolic=True) for n in counts], capability=capability)


def test_interleaved_biases_are_summed_in_one_pass_over_whole_rows():
    block = ExpertBlock(4, 2, 128, 64, "gpt_oss", "transposed")
    with record_launches(run=False) as launched:
        launch(block, 256, True)
    sources = [own.kernel.source for own in launched if own.kernel.name == "experts_bias_grad"]
    [of_first_product] = [source for source in sources if "total_grad" in source]
    assert "tl.load(total_grad + place * 128 + column)" in of_first_product


@pytest.mark.quick(1)
@pytest.mark.parametrize("width", [64, 256])
def test_a_table_compiles_in_both_passes_of_a_float32_product(width):
    block = ExpertBlock(3, 2, width, 32, "gpt_oss", "mxfp4", torch.float32)
    binaries = compile_kernels(lambda: launch(block, 9))
    assert any(binary.kernel.source.count("shfl.sync.idx") > 1 for binary in binaries)
