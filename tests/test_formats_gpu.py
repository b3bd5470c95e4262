"""Each packed format on a GPU, and the benchmark's cases at their real sizes."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fusion_backend.testing import assert_batch_invariant, assert_fuses
from tests.support.attention.caches import TOLERANCE
from tests.support.formats import FORMATS, attention_over, linear_over
from tools.cases import formats

pytestmark = pytest.mark.gpu
CASES = {case.name: case for case in formats.cases()}


def on_the_gpu(inputs):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs)


@pytest.mark.parametrize("name", FORMATS)
def test_a_cache(name):
    case = attention_over(name, heads=(8, 2), tokens=1000, size=128)
    assert_fuses(*on_the_gpu(case), patterns=["quantized_attention"], **TOLERANCE)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", FORMATS)
def test_a_weight(name, rows):
    assert_fuses(*on_the_gpu(linear_over(name, rows, outputs=1024, width=4096)), patterns=["einsum"])


@pytest.mark.parametrize("name", ["int8", "in_groups_with_offsets", "nvfp4"])
def test_a_row_has_the_same_bits_in_every_tile(name):
    function, x, weight = on_the_gpu(linear_over(name, rows=200, outputs=1024, width=4096))
    fast = torch.compile(
        lambda x: function(x, weight), backend="fusion", options={"fusion.batch_invariant": True}
    )
    assert_batch_invariant(fast, x, sizes=(2, 16, 40, 200))


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("256")])
def test_no_decoded_copy_is_allocated(name):
    case = CASES[name]
    fast, inputs = torch.compile(case.function, backend="fusion", dynamic=False), case.inputs()
    case.check(fast(*inputs), inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fast(*inputs)
    assert torch.cuda.max_memory_allocated() - before < case.moved_bytes / 2
