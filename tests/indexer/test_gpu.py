"""What only a GPU shows: races, large offsets and the order of the tensor cores' sums."""

import pytest
import torch

from fusion_backend.testing import assert_accurate, assert_batch_invariant, in_float64
from tests.support.indexers import by_matmul, causal, inputs
from tests.support.running import compiled

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("heads", "width", "dtype", "dynamic"),
    [
        (64, 128, torch.bfloat16, False),
        (32, 128, torch.bfloat16, True),
        (4, 64, torch.float16, False),
        (48, 200, torch.bfloat16, False),
        (16, 32, torch.float32, False),
    ],
)
def test_a_full_gpu_is_right_and_repeats_its_bits(heads, width, dtype, dynamic):
    given = inputs(2, 701, 903, heads, width, dtype, "cuda")
    fast = compiled(causal, dynamic=dynamic)
    first, *others = (fast(*given) for _ in range(20))
    assert_accurate(first, causal(*given), in_float64(causal, *given))
    assert all(torch.equal(first, other) for other in others)


def test_offsets_past_two_to_the_31_and_many_programs():
    q, k, w = inputs(1, 2**17 + 3, 2**14, 64, 16, device="cuda")
    result = torch.compile(by_matmul, backend="fusion")(q, k, w)
    torch.testing.assert_close(result[:, -8:], by_matmul(q[:, -8:], k, w[:, -8:]), atol=1e-4, rtol=1e-4)


def test_decoding_has_the_bits_of_prefill():
    fast = torch.compile(by_matmul, backend="fusion", options={"fusion.batch_invariant": True})
    q, k, w = inputs(2, 300, 1000, 64, 128, device="cuda")
    assert_batch_invariant(fast, q, k, w, sizes=(3,))
    assert torch.equal(fast(q[:1, 7:8], k[:1, :77], w[:1, 7:8]), fast(q, k, w)[:1, 7:8, :77])
