"""Runs the functions of `fusion_backend.ops` on DTensors, each rank on its own shard.

A function's rule gives a label to each dimension that may be split, as an einsum does. All of it traces
under `torch.compile`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

# One per dimension, from the front. A dimension with None, or past the end, is never split.
Labels: TypeAlias = Sequence[Hashable]


def is_sharded(*tensors: Any) -> bool:
    """Whether one is a DTensor. Importing that class would take a second."""
    for tensor in tensors:  # noqa: SIM110  (a generator would cost each eager call a microsecond)
        if type(tensor).__name__ == "DTensor":
            return True
    return False


def on_shards(
    function: Callable[..., Any],
    operands: Mapping[str, tuple[Any, Labels]],
    results: Sequence[Labels],
    evenly: Collection[Hashable] = (),
) -> tuple[Any, ...]:
    """Calls `function` on the local part of each operand, and returns its results as DTensors.

    Each dimension of the mesh splits one label: that of the first operand that is sharded along a
    labelled dimension. Other operands are redistributed to agree. A result without the label is a partial
    sum. The labels in `evenly` are split only into equal parts.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = _common_mesh({name: tensor for name, (tensor, _) in operands.items()})
    sizes: dict[Hashable, list[Any]] = {}
    for tensor, labels in operands.values():
        for label, size in zip(labels, tensor.shape, strict=False):
            sizes.setdefault(label, []).append(size)

    def shards(label: Hashable, splits: Sequence[Hashable]) -> int:
        return math.prod([mesh.size(at) for at, own in enumerate(splits) if own == label])

    def divides(label: Hashable, splits: Sequence[Hashable]) -> bool:
        return all(size % shards(label, splits) == 0 for size in sizes[label])

    splits: list[Hashable] = []
    for at in range(mesh.ndim):
        offers = [
            labels[tensor.placements[at].dim]
            for tensor, labels in operands.values()
            if type(tensor.placements[at]) is Shard and tensor.placements[at].dim < len(labels)
        ]
        usable = [o for o in offers if o is not None and (o not in evenly or divides(o, [*splits, o]))]
        splits.append(usable[0] if usable else None)

    def placements(labels: Labels, lacking: Any) -> tuple[Any, ...]:
        return tuple(
            Replicate() if label is None else Shard(list(labels).index(label)) if label in labels else lacking
            for label in splits
        )

    def local(tensor: Any, labels: Labels) -> torch.Tensor:
        if tuple(tensor.placements) != placements(labels, Replicate()):
            tensor = tensor.redistribute(mesh, placements(labels, Replicate()))
        return tensor.to_local(grad_placements=placements(labels, Partial()))

    def whole(part: torch.Tensor, labels: Labels) -> Any:
        if all(label is None or divides(label, splits) for label in splits):
            return DTensor.from_local(part, mesh, placements(labels, Partial()))
        shape = list(part.shape)
        for dim, label in enumerate(labels):
            if label is not None:
                shape[dim] = shape[dim] * shards(label, splits) if label in evenly else sizes[label][0]
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(
            part.contiguous(), mesh, placements(labels, Partial()), shape=torch.Size(shape), stride=stride
        )

    found = function(*[local(tensor, labels) for tensor, labels in operands.values()])
    parts = found if isinstance(found, tuple) else (found,)
    return tuple(whole(part, labels) for part, labels in zip(parts, results, strict=True))


def _common_mesh(tensors: Mapping[str, Any]) -> Any:
    first = next(name for name, tensor in tensors.items() if is_sharded(tensor))
    for name, tensor in tensors.items():
        if not is_sharded(tensor):
            raise TypeError(f"{first} is a DTensor, so {name} must be one too")
        if tensor.device_mesh != tensors[first].device_mesh:
            raise ValueError(f"{name} and {first} are on different device meshes")
    return tensors[first].device_mesh
