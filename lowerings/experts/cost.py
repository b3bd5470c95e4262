"""Where sorted experts are left to PyTorch's grouped products, because those are faster. Measured on an H200.

Our products are a little slower than PyTorch's. We save its passes over memory, and its launches.
"""

from __future__ import annotations

from collections.abc import Callable

from fusion_backend.codegen.device import Device
from fusion_backend.lowerings.experts.layer import ExpertLayer

_OPERATIONS_PER_BYTE = 150  # that the tensor cores do while memory moves it
_MOST_DECODED = 512  # pairs for each expert. Every tile of them decodes the weights again.
_MEMORY_BOUND = 128  # pairs for each expert
# For inference and for training: how much slower our products may be, above how many pairs for each expert.
_SLOWER = {False: [(0.08, 1024)], True: [(0.08, _MEMORY_BOUND), (0.16, 512)]}


def objection(
    layer: ExpertLayer, has_at_most: Callable[[int], bool], device: Device, trains: bool
) -> str | None:
    """`has_at_most` compares the number of tokens with a limit."""

    def exceeds(per_expert: int) -> bool:
        return not has_at_most(per_expert * int(layer.expert.size) // int(layer.choice.size))

    if layer.decodes and (trains or exceeds(_MOST_DECODED)):
        return "it is faster to decode the quantised weights once. Nothing needs to change."
    if device.capability == 90:
        loses = any(_saved_share(layer) < slower and exceeds(least) for slower, least in _SLOWER[trains])
    else:  # Before Hopper PyTorch loops over the experts. After it, it has instructions that our tiles lack.
        loses = device.capability > 90 and exceeds(_MEMORY_BOUND)
    if loses:
        return "with so many tokens for each expert, PyTorch's grouped products are as fast. Nothing needs to change."
    return None


def _saved_share(layer: ExpertLayer) -> float:
    """The time to copy a pair's token, and to write and read its sums once more, as a share of its products'."""
    columns = sum(matmul.column.size for matmul in layer.matmuls)
    moved = (layer.ups[0].summed.size + 2 * columns) * layer.dtype.itemsize
    operations = sum(2 * matmul.column.size * matmul.summed.size for matmul in layer.matmuls)
    return float(moved * _OPERATIONS_PER_BYTE / operations)
