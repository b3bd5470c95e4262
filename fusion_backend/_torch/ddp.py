"""Moves the cuts that Dynamo makes under `DistributedDataParallel` to after fusion.

Dynamo's `DDPOptimizer` cuts a graph wherever a bucket of parameters is full, and shows the backend only
the pieces. A cut inside a block would lose its kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch._dynamo import symbolic_convert
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

_NOTE = "fusion_buckets"  # on the optimizer, which Dynamo makes anew for each frame


@dataclass
class Buckets:
    """The optimizer of the frame that is being compiled."""

    _optimizer: DDPOptimizer
    _caps: tuple[int, int]
    is_postponed: bool = False
    is_searched: bool = False

    @staticmethod
    def cutting(gm: fx.GraphModule) -> Buckets | None:
        """None unless `gm` is one of several pieces, or the whole of a graph whose cuts were postponed."""
        tracer = getattr(symbolic_convert.tls, "current_tx", None)
        compiler: Any = tracer and tracer.output.compiler_fn
        while hasattr(compiler, "_torchdynamo_orig_backend"):
            compiler = compiler._torchdynamo_orig_backend
        if not isinstance(optimizer := getattr(compiler, "__self__", None), DDPOptimizer):
            return None
        caps = optimizer.first_bucket_cap, optimizer.bucket_bytes_cap
        buckets = vars(optimizer).setdefault(_NOTE, Buckets(optimizer, caps))
        return buckets if buckets.is_postponed or len(optimizer.buckets) > 1 else None

    @property
    def whole(self) -> fx.GraphModule:
        return symbolic_convert.tls.current_tx.output.graph.owning_module

    def postpone(self) -> None:
        """Has Dynamo trace the frame again, and hand it over in one piece."""
        self.is_postponed = True
        self._optimizer.first_bucket_cap = self._optimizer.bucket_bytes_cap = sys.maxsize
        # No other kind of restart gets past Dynamo's handler around a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="fusion comes before DDP's buckets")

    def compile(self, gm: fx.GraphModule, inputs: Sequence[Any], compile_piece: Callable[..., Any]) -> Any:
        """Makes the cuts that were postponed."""
        first, later = self._caps
        return DDPOptimizer(later, compile_piece, first).compile_fn(gm, list(inputs))
