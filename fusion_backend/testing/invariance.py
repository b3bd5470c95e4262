"""Asserts that a sample has the same bits alone and in a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fusion_backend._torch.pytree import keystr, tree_flatten_with_path, tree_map_only


def assert_batch_invariant(
    function: Callable[..., Any],
    *args: Any,
    sizes: Sequence[int] = (2, 3, 8, 33),
    batched: Collection[int] | None = None,
) -> None:
    """Runs the first sample of `args` alone, then first, in the middle and last in batches of `sizes`.

    `function` is called as it is, so compile it first. Samples lie along dimension 0 of its results and
    of the arguments at the positions in `batched`; by default, of every tensor argument that is as
    long as the first and is not a parameter. The neighbours are the given samples with
    their elements rotated, so that they stay valid inputs.
    """
    if batched is None:
        batched = _batched(args)
    if not batched or any(not 0 <= at < len(args) for at in batched):
        raise ValueError(f"batched must hold positions among the {len(args)} arguments, not {list(batched)}")
    if not sizes or min(sizes) < 1 or max(sizes) < 2:
        raise ValueError(f"sizes must be positive, and one must be above 1, not {list(sizes)}")

    def run(size: int, position: int) -> dict[str, torch.Tensor]:
        def batch(tensor: torch.Tensor) -> torch.Tensor:
            return _batch(tensor, size, position)

        given = [tree_map_only(torch.Tensor, batch, a) if at in batched else a for at, a in enumerate(args)]
        leaves = tree_flatten_with_path(function(*given))[0]
        results = {f"result{keystr(path)}": t for path, t in leaves if isinstance(t, torch.Tensor)}
        if not results:
            raise ValueError("the function returns no tensor")
        for name, tensor in results.items():
            if tensor.shape[:1] != (size,):
                raise ValueError(
                    f"{name} has the shape {list(tensor.shape)} for a batch of {size}: its samples are not "
                    "along dimension 0. Return only per-sample results, or name the arguments in `batched`"
                )
        return {name: tensor[position].detach().clone() for name, tensor in results.items()}

    alone = run(1, 0)
    for size in sizes:
        for position in sorted({0, size // 2, size - 1}):
            for name, found in run(size, position).items():
                if difference := _difference(alone[name], found):
                    raise AssertionError(f"at position {position} of a batch of {size}, {name} {difference}")


def _batched(args: Sequence[Any]) -> list[int]:
    tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.dim()}
    if not tensors or not len(first := next(iter(tensors.values()))):
        raise ValueError("no argument is a tensor with a sample along dimension 0")
    return [at for at, t in tensors.items() if len(t) == len(first) and not isinstance(t, torch.nn.Parameter)]


def _batch(tensor: torch.Tensor, size: int, position: int) -> torch.Tensor:
    given = tensor.detach()
    samples = [given[at % len(given)].roll(at + 1) for at in range(size)]
    samples[position] = given[0]
    return torch.stack(samples).requires_grad_(tensor.requires_grad)


def _difference(alone: torch.Tensor, found: torch.Tensor) -> str | None:
    if (alone.shape, alone.dtype) != (found.shape, found.dtype):
        return f"is {found.dtype} {list(found.shape)}; alone it is {alone.dtype} {list(alone.shape)}"
    a, b = (t.flatten().contiguous().view(torch.uint8).view(-1, t.element_size()) for t in (alone, found))
    differs = (a != b).any(1).view(alone.shape) & ~(alone.isnan() & found.isnan())
    if not differs.any():
        return None
    first = tuple(differs.nonzero()[0].tolist())
    return (
        f"differs in {int(differs.sum())} of {differs.numel()} elements, first at {list(first)}: "
        f"{found[first].item()!r}, but {alone[first].item()!r} alone"
    )
