"""Unusual memory layouts for mHC's inputs, and the comparison with eager."""

import torch

from fusion_backend.testing import (
    assert_accurate,
    in_float64,
)
from tests.support.mhc.spellings import (
    TOLERANCE,
)


def assert_equals_eager(result, function, *args):
    assert_accurate(result, function(*args), in_float64(function, *args), **TOLERANCE)


LAYOUTS = {
    "sliced": lambda t: torch.cat([t, t], -1)[..., 1 : 1 + t.shape[-1]],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "stride 0": lambda t: t.narrow(max(t.dim() - 2, 0), 0, 1).expand_as(t),
    "every other": lambda t: t.repeat_interleave(2, 0)[::2],
}
