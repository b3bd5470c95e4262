"""Whether a launch may load its weights while the kernels before it still run."""

from __future__ import annotations

from collections.abc import Iterable

from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value

_MAY_VANISH = frozenset({"add", "sub", "mul", "div"})  # as `x * 1` does under Inductor


def may_start_early(inputs: Iterable[Value], weights: Iterable[Value]) -> bool:
    """That needs weights that the graph never writes, and a kernel of the graph that the `inputs` come from.

    An earlier graph may have written the weights. But a kernel that reads only the graph's inputs waits for all before
    it, and only then lets the next one start.
    """
    return all(map(is_settled, weights)) and any(
        map(_takes_a_kernel, prefilter.nearby(inputs, _only_passed_on))
    )


def is_settled(value: Value) -> bool:
    """Whether it is an input that the graph never writes."""
    return value.graph.trace.is_input(value.node) and not value.graph.trace.is_written(value.node)


def _only_passed_on(value: Value) -> list[Value]:
    return value.sources if prefilter.only(value, _MAY_VANISH) else []


def _takes_a_kernel(value: Value) -> bool:
    is_computed = not (value.graph.trace.is_input(value.node) or value.is_constant)
    return is_computed and not prefilter.only(value, _MAY_VANISH) and value.count > 0
