"""Marks that tell Dynamo what changes and what does not. Dynamo is slow to import, so eager calls do without it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from fusion_backend._torch.patching import configured


def mark_constant(function: Callable[..., Any]) -> None:
    """Dynamo calls it while tracing, and keeps the result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def mark_static_address(tensor: torch.Tensor) -> None:
    """CUDA graphs may then update it in place."""
    torch._dynamo.mark_static_address(tensor)


def has_static_address(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_dynamo_static_input_type")


def mark_varying(tensor: torch.Tensor, dim: int) -> bool:
    """The first graph that takes `tensor` then serves any size of `dim`. Says whether the mark is new."""
    is_new = dim not in getattr(tensor, "_dynamo_weak_dynamic_indices", ())
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return is_new


def varying_numbers(pattern: str) -> contextlib.AbstractContextManager[None]:
    """A graph that is compiled inside serves any value of the integers whose paths match `pattern`."""
    config = torch.compiler.config
    return configured(config, {"dynamic_sources": f"{config.dynamic_sources},{pattern}"})
