"""Whether this thread's code is being traced, and by what.

`torch.compiler.is_compiling` cannot tell: it is also true while another thread compiles.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import symbolic_convert
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fusion_backend._torch import breaks


def is_tracing() -> bool:
    """Under Dynamo, `torch.export`, `make_fx` or `torch.jit.trace`."""
    return torch.compiler.is_dynamo_compiling() or get_proxy_mode() is not None or torch.jit.is_tracing()


@torch.compiler.disable  # It reads the tracer, and so must never be traced.
def whole_graph_options() -> Mapping[str, Any] | None:
    """None unless the trace allows no graph break. Then its options, which are empty if it is not for this backend.

    Under Dynamo, call it from a function that is marked as constant.
    """
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if tracer is None:
        return {} if is_tracing() else None
    if not (tracer.one_graph or torch._dynamo.utils._get_error_on_graph_break()):
        return None
    return breaks.our_options(tracer.output.compiler_fn) or {}


def assert_on_device(condition: Tensor, message: str) -> None:
    """For a graph, which cannot read `condition` on the host. On a GPU, a failure is a device-side assert."""
    torch._assert_async(condition, message)
