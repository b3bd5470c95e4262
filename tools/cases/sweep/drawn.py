"""A block that the sweep has drawn, and its benchmark case."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusion_backend.testing import in_float64
from tools.cases import Case

# Weighted as people use them.
FLOATS = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Drawn:
    choices: Sequence[object]  # what was drawn, for the case's name
    function: Callable[..., Any]
    inputs: Callable[[], Sequence[Tensor]]  # on the default device
    trains: bool = False

    @property
    def name(self) -> str:
        words = [str(choice).removeprefix("torch.") for choice in self.choices]
        return "-".join(words + ["training"] * self.trains)

    def as_case(self, prefix: str) -> Case:
        runs = with_gradients if self.trains else lambda function: function
        return Case(
            f"{prefix}/{self.name}",
            self.function,
            functools.partial(self.inputs_on, "cuda"),
            functools.partial(_check, runs(self.function)),
            moved_bytes=0,
            runs=runs,
            repeats=not self.trains,  # A backward pass that is left to PyTorch may add with atomics.
        )

    def inputs_on(self, device: str) -> Sequence[Tensor]:
        with torch.device(device):
            return self.inputs()


def with_gradients(function: Callable[..., Any]) -> Callable[..., Sequence[Tensor]]:
    """Gives the gradients of half the results' sum of squares."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        given = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        results = tree_leaves(function(*given))
        leaves = [tensor for tensor in given if tensor.requires_grad]
        return torch.autograd.grad(results, leaves, [result.detach() for result in results])

    return run


def _check(function: Callable[..., Any], result: Any, inputs: Sequence[Tensor]) -> None:
    found = (tree_leaves(own) for own in (result, function(*inputs), in_float64(function, *inputs)))
    for ours, eager, exact in zip(*found, strict=True):
        error, allowed = (ours - exact).norm(), 2 * (eager - exact).norm()
        allowed += torch.finfo(ours.dtype).eps * exact.norm()
        assert error <= allowed, f"the error is {error / allowed:.2f} times what is allowed"
