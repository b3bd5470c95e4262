"""The kernels as plain functions. They work eagerly, under `torch.compile` and in CUDA graphs.

On CPU tensors they run their PyTorch reference, or the kernels inside `testing.interpret()`.
"""

from fusion_backend.lowerings.attention.functions import attention
from fusion_backend.lowerings.mhc.functions import mhc_post, mhc_pre_big_fuse

__all__ = ["attention", "mhc_post", "mhc_pre_big_fuse"]
