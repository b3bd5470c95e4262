"""Decoding over a short 16-bit cache, which has tiles of its own."""

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses, record_launches
from tests.support.running import compiled


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def inputs(batch, heads, tokens, size, device="cpu"):
    shapes = [(batch, 4 * heads, 1, size), *[(batch, heads, tokens, size)] * 2]
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    return [*tensors, torch.rand(batch, 1, 1, tokens, device=device) < 0.9]


@pytest.mark.parametrize(
    ("sizes", "warps", "step", "next_waits"),
    [
        ((1, 8, 576, 64), 4, 64, True),
        ((4, 8, 576, 64), 1, 32, False),
        ((33, 8, 576, 64), 1, 64, False),
        ((1, 1, 2049, 64), 1, 64, False),
    ],
)
def test_the_sizes_choose_the_tile(sizes, warps, step, next_waits, without_inductor):
    with record_launches(run=False) as launched:
        compiled(attend)(*inputs(*sizes))
    split, merge = (launch.kernel for launch in launched)
    assert split.num_warps == warps
    assert f"token = start + tl.arange(0, {step})" in split.source
    assert ("gdc_launch_dependents" in merge.source.partition("gdc_wait")[0]) == next_waits


def test_the_values(device):
    assert_fuses(attend, *inputs(1, 2, 100, 64, device), patterns=["attention"])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 8, 576, 64), (32, 8, 576, 64), (1, 8, 2048, 128), (2, 2, 333, 256)])
def test_overlapping_launches_do_not_race(sizes):
    def chain(q, k, v, mask):
        for _ in range(4):
            q = attend(q, k, v, mask)
        return q

    given = inputs(*sizes, "cuda")
    assert_fuses(attend, *given, patterns=["attention"])
    run = torch.compile(chain, backend="fusion", mode="reduce-overhead")
    first = run(*given).clone()
    assert all(torch.equal(first, run(*given)) for _ in range(20))
