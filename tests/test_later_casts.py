"""A cast after a block lowers the precision of nothing before it. Attention's cases are in `attention/`."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.mhc.post import post_inputs, post_step, pre_step
from tests.support.mhc.spellings import mhc_inputs
from tests.support.running import assert_gradients


def head(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight), labels, reduction="none")


def per_head(x, weight):
    return torch.tanh(torch.einsum("thd,hde->the", x, weight))


BLOCKS = {
    "mhc_pre": (pre_step, lambda: mhc_inputs(5, dtype=torch.float32)),
    "mhc_post": (post_step, lambda: post_inputs(5, dtype=torch.float32)),
    "einsum": (per_head, lambda: (torch.randn(20, 3, 32), torch.randn(3, 32, 16) / 6)),
    "linear_log_softmax": (
        head,
        lambda: (torch.randn(9, 32), torch.randn(300, 32), torch.randint(300, (9,))),
    ),
}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("pattern", BLOCKS)
@pytest.mark.quick(1)
def test_float32_gradients_stay_as_accurate(pattern):
    block, inputs = BLOCKS[pattern]

    def rounded(*args):
        results = block(*args)
        return [result.bfloat16() for result in (results if isinstance(results, tuple) else [results])]

    leaves = (t.requires_grad_(t.is_floating_point()) for t in inputs())
    assert_gradients(rounded, *leaves, patterns=[pattern], rtol=1e-5, atol=1e-5)
