"""The kernels as plain functions. They work eagerly, under `torch.compile` and in CUDA graphs.

On CPU tensors they run their PyTorch reference, or the kernels inside `testing.interpret()`.
"""

from fusion_backend.lowerings.attention.functions import attention
from fusion_backend.lowerings.einsum.functions import einsum, matmul_persistent
from fusion_backend.lowerings.invariant.functions import log_softmax, mean_dim
from fusion_backend.lowerings.mhc.functions import mhc_post, mhc_pre_big_fuse

__all__ = [
    "attention",
    "einsum",
    "log_softmax",
    "matmul_persistent",
    "mean_dim",
    "mhc_post",
    "mhc_pre_big_fuse",
]
