"""Lets a module adjust the replicas that `nn.DataParallel` makes of it, which copy its attributes as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from fusion_backend._torch import patching


def on_replica(module: nn.Module, adjust: Callable[[Any, Any], None]) -> None:
    """`adjust(module, replica)` is called for each replica."""
    patching.replace(module, "_replicate_for_data_parallel", functools.partial(_replicate, module, adjust))


def _replicate(module: nn.Module, adjust: Callable[[Any, Any], None]) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    adjust(module, replica)
    return replica
