"""Whether tensors share memory, for ops that write into an argument."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Sequence

import numpy as np
import torch

from fusion_backend._torch import eager

_MOST_WORK = 100_000  # steps of NumPy's exact search


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether two elements of `tensor` are at one address, as after `expand` or `unfold`."""
    dims = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    if tensor.is_contiguous() or _are_nested(dims):
        return False
    return _repeats([(operator.index(size), operator.index(stride)) for size, stride in dims])


def _are_nested(dims: Sequence[tuple[int, int]]) -> bool:
    """Whether each step is longer than all the shorter ones reach, as in any slice. Sizes may be symbols."""
    return all(
        stride > sum((n - 1) * step for other, (n, step) in enumerate(dims) if other != at and step <= stride)
        for at, (_, stride) in enumerate(dims)
    )


@torch.compiler.assume_constant_result
def _repeats(dims: Sequence[tuple[int, int]]) -> bool:
    # If two elements meet, so do two whose first index that differs is 0 for one of them.
    whole = _addresses(
        torch.empty_strided(*zip(*dims, strict=True), dtype=torch.uint8, device="meta"), start=1
    )
    corners = [whole[(0,) * dim] for dim in range(whole.ndim)]
    return any(_share_a_byte(corner[:1], corner[1:]) for corner in corners)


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
    return _share_a_byte(_addresses(a, a.data_ptr()), _addresses(b, b.data_ptr()))


def _share_a_byte(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: torch.Tensor, start: int) -> np.ndarray:
    """An array with the tensor's layout, at the address `start`. It must never be read: that may be a GPU's."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (start, True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
