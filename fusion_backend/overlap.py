"""Whether tensors share memory, for ops that write into an argument."""

from __future__ import annotations

import types

import numpy as np
import torch

from fusion_backend._torch import eager

_MOST_WORK = 100_000  # steps of NumPy's exact search


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is expanded along some dimension."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether some byte belongs to both. Interleaved views, such as two halves of each row, share none.

    While a graph is traced there are no addresses, and only a tensor is known to overlap itself.
    """
    if a.numel() == 0 or b.numel() == 0:
        return False
    with torch.no_grad():
        if not eager.is_plain_call([a, b]):
            return a is b
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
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
