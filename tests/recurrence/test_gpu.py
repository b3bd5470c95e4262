"""What only a GPU shows: races, long sequences and large offsets."""

import pytest
import torch

from tests.support.recurrence.layers import assert_accurate_layer, layer, results, with_kernels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["gated_delta", "kda", "mamba", "gla"])
def test_the_bits_repeat_on_a_full_gpu(kind):
    inputs = layer(kind, length=1000, heads=(32, 16), sizes=(128, 128), batch=4, device="cuda")
    first = results(with_kernels, *inputs)
    for _ in range(20):
        torch.testing.assert_close(results(with_kernels, *inputs), first, rtol=0, atol=0)


def test_errors_do_not_build_up_over_a_long_sequence():
    tensors, options = layer("gated_delta", length=4096, heads=(1, 1), sizes=(128, 128), device="cuda")
    assert_accurate_layer(tensors | {"decay": tensors["decay"] / 1000}, options, trains=False)


def test_offsets_past_32_bits():
    tensors, options = layer(
        "gated_delta", length=200, heads=(32, 16), sizes=(128, 128), batch=3, device="cuda"
    )
    memory = torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device="cuda")
    spread = {
        name: memory[at * 2**20 :].as_strided(tensors[name].shape, (2**30, *tensors[name].stride()[1:]))
        for at, name in enumerate("kv")
    }
    for name, view in spread.items():
        view.copy_(tensors[name])
    expected = results(with_kernels, tensors, options)
    torch.testing.assert_close(results(with_kernels, tensors | spread, options), expected)
