"""Whether tensors share memory, for ops that write into an argument."""

from __future__ import annotations

import contextlib
import types

import numpy as np
import torch

from fusion_backend._torch import eager

_MOST_WORK = 100_000  # steps of NumPy's exact search


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is expanded along some dimension."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """`meet`, for any tensors. A traced one has no address, and is only known to overlap itself."""
    # `torch.export` would record an empty `no_grad` block, and then refuse to load the program.
    with contextlib.nullcontext() if torch.compiler.is_compiling() else torch.no_grad():
        return meet(a, b) if eager.is_plain_call([a, b]) else a is b and a.numel() != 0


def meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether some byte belongs to both. Interleaved views, such as two halves of each row, share none.

    It compares addresses, because DLPack and NumPy put several storages over one piece of memory.
    """
    low, high = a.untyped_storage(), b.untyped_storage()
    gap = high.data_ptr() - low.data_ptr()
    if not -high.nbytes() < gap < low.nbytes() or a.numel() == 0 or b.numel() == 0:
        return False
    try:
        return np.shares_memory(_addresses(a), _addresses(b), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses. It must never be read: they may be a GPU's."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
