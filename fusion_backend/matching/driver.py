"""Runs every registered search over a graph and its subgraphs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from fusion_backend import registry, report
from fusion_backend._torch import dynamo
from fusion_backend.codegen.op import CUSTOM_OPS, observing_plans
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.surgery import Surgery
from fusion_backend.matching.trace import Trace, source_of
from fusion_backend.options import Options
from fusion_backend.verify import Verifier

log = logging.getLogger(__name__)


def fuse(
    module: fx.GraphModule,
    options: Options,
    modes: dynamo.Modes,
    list_kernels: bool,
    verifier: Verifier | None = None,
    before_change: Callable[[], object] = lambda: None,
) -> report.Findings:
    """Rewrites `module` in place, and says what was and was not fused. It calls `before_change` before each match."""
    findings = report.Findings()
    trace = Trace(module.graph, modes)
    bodies = {body: (trace.modes[node], flows) for node in trace.nodes for body, flows in dynamo.bodies(node)}
    for body, (outer, flows) in bodies.items():
        inner = dynamo.Modes(outer.grad and flows, outer.autocast)
        findings.add(fuse(body, options, inner, list_kernels, verifier, before_change))
    graph = Graph(trace, options)
    made_by: dict[fx.Node, report.Match] = {}
    for pattern in registry.patterns():
        turn = _Pass(pattern, graph, findings, made_by)
        if pattern.name not in options.disable and turn.run(verifier, before_change):
            trace = Trace(module.graph, modes, trace)
            graph = Graph(trace, options)
    if made_by:
        module.recompile()
    if list_kernels:
        # A user's replacement may call template ops.
        opaque = {node for node in made_by if node in trace.position and trace.recording(node) is None}
        ours = [node for node in trace.nodes if node.target in CUSTOM_OPS.values() or node in opaque]
        findings.add(report.Findings(kernels=_kernels(ours, trace)))
    return findings


@dataclass(frozen=True)
class _Pass:
    """One pattern's turn on one graph."""

    pattern: registry.Pattern
    graph: Graph
    findings: report.Findings
    made_by: dict[fx.Node, report.Match]

    def run(self, verifier: Verifier | None, before_change: Callable[[], object]) -> bool:
        """Says whether the graph changed."""
        surgery = Surgery(self.graph.trace)
        pairs: dict[fx.Node, tuple[fx.Node, report.Match, list[torch.dtype]]] = {}
        for found in list(self._search()):
            entry = report.Match(self.pattern.name, found.at.source)
            try:
                match = self._admitted(found)
                before_change()
                with observing_plans(lambda op, launches: None):  # A plan that fails does so here.
                    patch = surgery.add(match)
            except Exception as error:
                self._miss(entry.source, error)
                continue
            # A region that takes in earlier ones stands for them in the report.
            absorbed = {id(self.made_by[node]) for node in patch.replaced if node in self.made_by}
            self.findings.matches = [*(m for m in self.findings.matches if id(m) not in absorbed), entry]
            self.made_by.update(dict.fromkeys(patch.created, entry))
            pairs |= {old: (new, entry, patch.dtypes) for old, new in patch.replaced.items()}
            log.info("%s  %s fused", entry.source, entry.pattern)
        if verifier is not None:
            verifier.compare(pairs)
        return surgery.finish()

    def _search(self) -> Iterator[Match | Miss]:
        try:
            yield from self.pattern.search(self.graph)
        except Exception as error:
            calls = (node for node in self.graph.trace.nodes if node.op.startswith("call"))
            self._miss(source_of(next(calls)), error)

    def _admitted(self, found: Match | Miss) -> Match:
        if isinstance(found, Miss):
            raise Unfusable(found.reason)
        device = found.at.fake.device.type
        if device != "cuda" and not (device == "cpu" and self.graph.options.interpret):
            raise Unfusable(
                f"its tensors are on the {device} device. Move them to a CUDA GPU, "
                'or pass options={"fusion.interpret": True} to run the kernels slowly on the CPU.'
            )
        return found

    def _miss(self, source: str, error: Exception) -> None:
        """A fault in a built-in pattern costs the user only speed. One in their own is theirs to see."""
        if isinstance(error, Unfusable):
            self.findings.misses.append(report.Miss(self.pattern.name, source, str(error)))
        elif self.pattern.is_built_in:
            self.findings.misses += report.retreat([report.Match(self.pattern.name, source)], error)
        else:
            raise error
        log.info("%s", self.findings.misses[-1])


def _kernels(calls: list[fx.Node], trace: Trace) -> list[report.Kernel]:
    """Runs the calls on fake tensors and collects their plans, so the list is whole whatever is cached."""
    kernels: list[report.Kernel] = []
    with observing_plans(lambda op, launches: kernels.extend(launch.kernel for launch in launches)):
        for node in calls:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), dynamo.example)
            if fakes := [leaf for leaf in dynamo.leaves(args) if dynamo.is_fake(leaf)]:
                with dynamo.faking(fakes, trace.modes[node]):
                    dynamo.call_node(node, args, kwargs)
    return kernels
