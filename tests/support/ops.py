"""A small call of each function in `fusion_backend.ops`."""

import torch

from fusion_backend import ops
from tests.support.attention.caches import decode_inputs
from tests.support.contractions import long_sum_inputs
from tests.support.mhc.post import post_inputs
from tests.support.mhc.spellings import mhc_inputs

F32 = torch.float32
OPS = {
    "attention": (ops.attention, lambda: decode_inputs((5,), 8, size=16, dtype=F32)),
    "einsum": (lambda a, b: ops.einsum("bmk,bnk->mn", a, b), lambda: long_sum_inputs(dtype=F32)),
    "einsum into d": (
        lambda a, b: ops.einsum("bmk,bnk->mn", a, b, a.new_zeros(5, 7)),
        lambda: long_sum_inputs(dtype=F32),
    ),
    "matmul_persistent": (ops.matmul_persistent, lambda: (torch.randn(3, 8), torch.randn(8, 5))),
    "log_softmax": (ops.log_softmax, lambda: (torch.randn(3, 8),)),
    "mean_dim": (lambda x: ops.mean_dim(x, 1), lambda: (torch.randn(3, 8),)),
    "mhc_post": (ops.mhc_post, lambda: post_inputs(2, n=2, hidden=8, dtype=F32)),
    "mhc_pre_big_fuse": (
        lambda *inputs: ops.mhc_pre_big_fuse(*inputs, sinkhorn_repeat=2)[2],
        lambda: mhc_inputs(2, n=2, hidden=8, dtype=F32),
    ),
}
