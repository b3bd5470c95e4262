"""Marks that tell Dynamo what does not change. Dynamo is slow to import, so eager calls do without it."""

from collections.abc import Callable
from typing import Any

import torch


def mark_constant(function: Callable[..., Any]) -> None:
    """Dynamo calls it while tracing, and keeps the result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def mark_static_address(tensor: torch.Tensor) -> None:
    """CUDA graphs may then update it in place."""
    torch._dynamo.mark_static_address(tensor)
