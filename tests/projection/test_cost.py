"""What a GPU fuses, and what stays with cuBLAS. The tensors are on the meta device."""

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from tests.support import formats
from tests.support.projections import gated, rms


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def patterns(function, *inputs):
    report = fusion_backend.explain(function, gpu="H100")(*inputs)
    assert not report.misses, report
    return [match.pattern for match in report.matches]


def head(x, gain, first, second):
    return F.linear(rms(x, gain), first)


@pytest.mark.parametrize(
    ("block", "tokens", "weight", "is_fused"),
    [
        (gated, 64, empty(8192, 2048), True),
        (gated, 1, empty(2048, 8192).T, False),
        (gated, 1, empty(8192, 2050), False),
        (gated, 8, empty(8192, 2048, dtype=torch.float32), False),
        (head, 1, empty(128256, 2048), True),
        (head, 32, empty(128256, 2048), False),
        (head, 32, empty(256, 65536), False),
    ],
    ids=["an MLP", "transposed", "unaligned", "float32", "a head", "a head of 32 rows", "too few programs"],
)
def test_only_what_gains_fuses(block, tokens, weight, is_fused):
    x = empty(tokens, weight.shape[1], dtype=weight.dtype)
    assert patterns(block, x, x[0].clone(), weight, weight.clone()) == ["projection"] * is_fused


@pytest.mark.parametrize(("tokens", "pattern"), [(1, "projection"), (8, "einsum")])
def test_a_quantised_weight_goes_to_the_faster_kernel(tokens, pattern):
    linear, *given = formats.linear_over("two_in_a_byte", tokens, 4096, 4096, device="meta")
    assert patterns(lambda x, weight: linear(rms(x, 2), weight), *given) == [pattern]
