"""Whether a launch may load its weights while the kernels before it still run."""

from __future__ import annotations

from collections.abc import Iterable

from fusion_backend._torch import fx_nodes
from fusion_backend.codegen.op import CUSTOM_OPS
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value

# Inductor cannot leave these out, as it does a `clone`, `x * 1` or a padding of nothing.
_CERTAIN = (
    prefilter.SUMS | prefilter.EXPONENTIALS | {"embedding", "sin", "cos", "tanh", "sigmoid", "silu", "gelu"}
)
_FARTHEST = 32  # values between an input and the kernel that it comes from


def may_start_early(inputs: Iterable[Value], weights: Iterable[Value]) -> bool:
    """Whether the graph never writes the `weights`, and one of its kernels comes before the `inputs`.

    An earlier graph may have written the weights. But a kernel that reads only the graph's inputs waits for all the
    kernels before it, and only then lets the next one start.
    """
    before = prefilter.nearby(
        inputs, lambda value: () if _takes_a_kernel(value) else value.sources, _FARTHEST
    )
    return all(map(is_settled, weights)) and any(map(_takes_a_kernel, before))


def is_settled(value: Value) -> bool:
    """Whether `value` is an input that the graph never writes. A subgraph's input may be computed at any time."""
    trace = value.graph.trace
    return trace.is_input(value.node) and not (
        trace.is_written(value.node) or fx_nodes.is_in_a_body(value.node)
    )


def _takes_a_kernel(value: Value) -> bool:
    is_launched = value.operations & _CERTAIN or value.maker.target in CUSTOM_OPS.values()
    return bool(is_launched and value.count) and not value.is_constant
