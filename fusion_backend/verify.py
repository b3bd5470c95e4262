"""`fusion.verify`: compares each fused region with the code that it replaced, on the first real inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import dynamo
from fusion_backend.matching.trace import Trace, tensors_of
from fusion_backend.report import Match

# The largest difference allowed, as a share of the largest value, by the coarsest dtype in the region.
_TOLERANCE = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-13, torch.float64: 2**-30}
_NEED_AUTOGRAD = frozenset({"grad", "backward", "register_hook", "retain_grad"})


class VerificationError(RuntimeError):
    """A fused region's result differs from that of the code it replaced."""

    def __init__(self, pattern: str, source: str, error: float, allowed: float) -> None:
        super().__init__(pattern, source, error, allowed)
        self.pattern, self.source, self.error, self.allowed = pattern, source, error, allowed

    def __str__(self) -> str:
        return (
            f"{self.source}: {self.pattern} differs from the code it replaced by {self.error:.3g}, "
            f"where rounding explains {self.allowed:.3g}. Add it to fusion.disable to go on without it."
        )


class Verifier:
    """Keeps copies of the graph in which old and new code stand side by side, and runs them once."""

    def __init__(self, root: fx.GraphModule, modes: dynamo.Modes) -> None:
        trace = Trace(root.graph, modes)
        self._root = root
        # Writes to a tensor subclass are not tracked.
        self._written = [
            trace.is_written(node)
            or (isinstance(dynamo.example(node), torch.Tensor) and not tensors_of(node))
            for node in trace.nodes
            if node.op == "placeholder"
        ]
        self._graphs: list[fx.GraphModule] = []
        # Under autograd, `torch.cond` and its kin trace their bodies, where no values can be compared.
        self._detaches = _NEED_AUTOGRAD.isdisjoint(map(dynamo.target_name, trace.nodes))

    def compare(self, pairs: Mapping[fx.Node, tuple[fx.Node, Match, Sequence[torch.dtype]]]) -> None:
        """Takes each old node with its replacement and the dtypes that its region computes in."""
        checks = []
        for old, (new, match, dtypes) in pairs.items():
            if torch.float32 in dtypes and torch.get_float32_matmul_precision() != "highest":
                dtypes = [*dtypes, torch.float16]  # TF32 has its precision.
            tolerance = max((_TOLERANCE.get(dtype, 0.0) for dtype in dtypes), default=0.0)
            with old.graph.inserting_after(old):
                checks.append(
                    old.graph.call_function(_check, (old, new, match.pattern, match.source, tolerance))
                )
        if checks:
            self._graphs.append(dynamo.copied(self._root))
        for check in checks:
            check.graph.erase_node(check)

    def before(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled`, verified first until a call passes."""

        def call(*inputs: Any) -> Any:
            for graph in self._graphs:
                own = [x.clone() if written else x for x, written in zip(inputs, self._written, strict=True)]
                own = [x.detach() if self._detaches and isinstance(x, torch.Tensor) else x for x in own]
                devices = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}
                with torch.random.fork_rng(devices), dynamo.Modes.current().entered():
                    graph.forward(*own)
            self._graphs = []
            return compiled(*inputs)

        return call if self._graphs else compiled


def _check(old: torch.Tensor, new: torch.Tensor, pattern: str, source: str, tolerance: float) -> None:
    """Only where the old result is finite: masked data need not reach a fused one."""
    finite = old.detach().double().isfinite()
    old, new = old.detach().double()[finite], new.detach().double()[finite]
    if old.numel():
        error, allowed = (new - old).abs().max().item(), tolerance * old.abs().max().item()
        if not error <= allowed:
            raise VerificationError(pattern, source, error, allowed)
