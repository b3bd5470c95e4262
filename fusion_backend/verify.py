"""`fusion.verify`: compares each fused region with the code that it replaced, on the first real inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import fx_nodes, hooks
from fusion_backend._torch.modes import Modes
from fusion_backend.codegen.op import CUSTOM_OPS
from fusion_backend.matching.surgery import Patch
from fusion_backend.matching.trace import Trace, tensors_of
from fusion_backend.oracle import Float64
from fusion_backend.report import ReportedMatch

# The largest difference allowed, as a share of the largest value, by the coarsest dtype in the region.
_TOLERANCE = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-13, torch.float64: 2**-30}
_OWN_ERRORS = 8  # The difference may also be this many times the old code's own error.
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

    def __init__(self, root: fx.GraphModule, modes: Modes) -> None:
        trace = Trace(root.graph, modes)
        self._root = root
        # Writes to a tensor subclass are not tracked.
        self._written = [
            trace.is_written(node)
            or (isinstance(fx_nodes.example(node), torch.Tensor) and not tensors_of(node))
            for node in trace.nodes
            if node.op == "placeholder"
        ]
        self._graphs: list[fx.GraphModule] = []
        # Under autograd, `torch.cond` and its kin trace their bodies, where no values can be compared.
        self._detaches = _NEED_AUTOGRAD.isdisjoint(map(fx_nodes.target_name, trace.nodes))

    def compare(self, regions: Sequence[tuple[ReportedMatch, Patch]], trace: Trace) -> None:
        """Takes the regions of one search, while the graph has both their old code and the new."""
        checks = []
        for match, patch in regions:
            dtypes = patch.dtypes
            if torch.float32 in dtypes and _rounds_products():
                dtypes = [*dtypes, torch.float16]  # TF32 has its precision.
            tolerance = max((_TOLERANCE.get(dtype, 0.0) for dtype in dtypes), default=0.0)
            for old, new in patch.replaced.items():
                code, inputs = _old_code(old, patch, trace)
                with old.graph.inserting_after(old):
                    check = _checker(match, tolerance, code)
                    checks.append(old.graph.call_function(check, (old, new, *inputs)))
        if checks:
            self._graphs.append(fx_nodes.copied(self._root))
        for check_node in checks:
            check_node.graph.erase_node(check_node)

    def before(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled`, verified first until a call passes."""

        @functools.wraps(compiled, assigned=())
        def call(*inputs: Any) -> Any:
            for graph in self._graphs:
                self._run(graph, inputs)
            self._graphs = []
            return compiled(*inputs)

        return call if self._graphs else compiled

    def _run(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        with hooks.suspended():
            own = [x.clone() if written else x for x, written in zip(inputs, self._written, strict=True)]
            own = [x.detach() if self._detaches and isinstance(x, torch.Tensor) else x for x in own]
            devices = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}
            with torch.random.fork_rng(devices), Modes.current().entered():
                graph.forward(*own)


def _rounds_products() -> bool:
    """Whether a float32 product may be computed in less precision, on the GPU or the CPU."""
    backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    return any(backend.matmul.fp32_precision not in ("ieee", "none") for backend in backends)


def _old_code(result: fx.Node, patch: Patch, trace: Trace) -> tuple[Callable[..., Any], list[fx.Node]]:
    """The PyTorch calls that compute `result`, as a function, and the nodes that it takes.

    It begins after any call that cannot be made again: a template op, or one whose operands have since changed.
    """
    after = trace.nodes[trace.position[result] + 1]
    repeatable: set[fx.Node] = set()
    for node in sorted(patch.inside):
        given = [arg for arg in node.all_input_nodes if arg not in repeatable]
        unchanged = all(trace.version(arg, node) == trace.version(arg, after) for arg in given)
        if unchanged and node.target not in CUSTOM_OPS.values():
            repeatable.add(node)
    needed, steps, inputs = {result}, [], []
    for node in reversed(trace.nodes[: trace.position[after]]):
        if node in needed and node in repeatable:
            needed.update(node.all_input_nodes)
            steps.append(node)
        elif node in needed:
            inputs.append(node)
    graph = fx.Graph()
    twins = {node: graph.placeholder(f"input{at}") for at, node in enumerate(inputs)}
    for node in reversed(steps):
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.output(twins[result])
    return fx.GraphModule({}, graph).forward, inputs


def _checker(match: ReportedMatch, tolerance: float, old_code: Callable[..., Any]) -> Callable[..., None]:
    @torch.no_grad()
    def check(old: torch.Tensor, new: torch.Tensor, *inputs: Any) -> None:
        finite = old.double().isfinite()  # Masked data need not reach a fused result.
        old, new = old.double()[finite], new.double()[finite]
        if not old.numel():
            return
        error, allowed = (new - old).abs().max().item(), tolerance * old.abs().max().item()
        if error > allowed:  # Large terms may have cancelled, and left their rounding behind.
            with Float64():
                exact = old_code(*inputs)[finite]
            own_error = (old - exact).abs().nan_to_num(0.0, 0.0).max().item()
            allowed = max(allowed, _OWN_ERRORS * own_error)
        if not error <= allowed:
            raise VerificationError(match.pattern, match.source, error, allowed)

    return check
