"""Runs every registered search over a graph and its subgraphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import fx

from fusion_backend import registry, report
from fusion_backend._torch import dtensor, fake_tensors, fx_nodes
from fusion_backend._torch.modes import Modes, modes_by_node
from fusion_backend.codegen import binary
from fusion_backend.codegen.device import describe, why_no_kernels
from fusion_backend.codegen.op import CUSTOM_OPS, UPDATING, PlanObserver, observing_plans
from fusion_backend.matching import assignments
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, Nearest
from fusion_backend.matching.opening import open_calls
from fusion_backend.matching.shards import Shards
from fusion_backend.matching.surgery import Patch, Surgery
from fusion_backend.matching.trace import Trace, run, source_of, tensors_of
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.options import Options
from fusion_backend.verify import Verifier

_LOST = "this rank's shard of it is too small, or no longer has its form. Give each rank more of it to fuse."


def fuse(
    module: fx.GraphModule,
    options: Options,
    modes: Modes,
    verifier: Verifier | None = None,
    before_change: Callable[[], object] = lambda: None,
) -> report.Findings:
    """Rewrites `module` in place, and says what was and was not fused. It calls `before_change` before each edit."""
    findings = report.Findings()
    at = modes_by_node(module.graph, modes)
    bodies = {body: (outer, flows) for node, outer in at.items() for body, flows in fx_nodes.bodies(node)}
    readers: set[fx.GraphModule] = set()
    for body, (outer, flows) in bodies.items():
        inner = dataclasses.replace(outer, grad=outer.grad and flows)
        fx_nodes.mark_as_body(body)
        findings.add(fuse(body, options, inner, verifier, before_change))
        if Trace(body.graph, inner).only_reads_inputs():
            readers.add(body)
    for node in at:
        if (own := fx_nodes.bodies(node)) and all(body in readers for body, _ in own):
            fx_nodes.mark_as_reader(node)
    is_opened, closed = open_calls(at)
    findings.breaks += closed
    sharded, refused = _onto_shards(module.graph, options, modes, before_change)
    with assignments.returning_their_targets(module.graph):
        searches = _Searches(module.graph, options, modes)
        searches.run(verifier, before_change)
        findings.add(searches.findings())
    if searches.patches or sharded or is_opened:
        module.recompile()
    seen = {line for match in findings.matches for line in match.lines} | {m.source for m in findings.misses}
    findings.misses += [miss for miss in refused if miss not in searches.misses]
    findings.misses += [
        report.ReportedMiss(m.pattern, m.source, _LOST) for m in sharded if m.source not in seen
    ]
    return findings


def planned_kernels(node: fx.Node, modes: Modes) -> list[report.Kernel]:
    """Runs the call on fake tensors and collects its plans, so the list is whole whatever is cached."""
    kernels: list[report.Kernel] = []
    if fakes := [tensor for arg in node.all_input_nodes for tensor in tensors_of(arg)]:
        with (
            observing_plans(lambda op, launches: kernels.extend(launch.kernel for launch in launches)),
            fake_tensors.faking(fakes, modes),
        ):
            run(node)
    return kernels


def _onto_shards(
    graph: fx.Graph, options: Options, modes: Modes, before_change: Callable[[], object]
) -> tuple[list[report.ReportedMatch], list[report.ReportedMiss]]:
    """Moves the regions that compute on DTensors to their local tensors. Returns those, and the misses."""
    if not (holders := [node for node in graph.nodes if node.op.startswith("call") and dtensor.within(node)]):
        return [], []
    try:
        shards = Shards(graph, modes)
    except Exception as error:
        return [], report.retreat([report.ReportedMatch("DTensor", source_of(holders[0]))], error)
    disable = options.disable | {
        pattern.name for pattern in registry.patterns() if not pattern.moves_to_shards
    }
    searches = _Searches(
        shards.whole, dataclasses.replace(options, try_kernels=False, disable=disable), modes
    )
    searches.run(None, lambda: None)
    moved, misses = [], searches.misses
    for match, patch in searches.patches:
        try:
            moved += [match] * shards.take(patch.inside, patch.replaced)
        except Unfusable as error:
            misses.append(report.ReportedMiss(match.pattern, match.source, str(error)))
        except Exception as error:
            misses += report.retreat([match], error)
    if moved:
        before_change()
        try:
            shards.rewrite()
        except Exception as error:
            return [], misses + report.retreat(moved, error)
    return moved, misses


@dataclass(eq=False)
class _Reported:
    match: report.ReportedMatch
    # Whether a later match replaced its results. The report then shows that match, unless this one still has kernels.
    is_absorbed: bool = False


class _Searches:
    """Each pattern's turn on one graph."""

    def __init__(self, graph: fx.Graph, options: Options, modes: Modes) -> None:
        self.patches: list[tuple[report.ReportedMatch, Patch]] = []
        self.misses: list[report.ReportedMiss] = []
        self._fx, self._modes = graph, modes
        self._graph = Graph(Trace(graph, modes), options)
        self._made_by: dict[fx.Node, _Reported] = {}

    def run(self, verifier: Verifier | None, before_change: Callable[[], object]) -> None:
        options = self._graph.options
        for pattern in registry.patterns():
            if pattern.name not in options.disable and self._apply(pattern, verifier, before_change):
                self._graph = Graph(Trace(self._fx, self._modes, self._graph.trace), options)

    def findings(self) -> report.Findings:
        trace = self._graph.trace
        kernels: dict[_Reported | None, list[report.Kernel]] = {r: [] for r in self._made_by.values()}
        for node in trace.nodes:
            # A user's replacement may call template ops.
            is_opaque = node in self._made_by and node.op != "get_attr" and trace.recording(node) is None
            if is_opaque or node.target in (*CUSTOM_OPS.values(), UPDATING):
                own = kernels.setdefault(self._made_by.get(node), [])
                own += planned_kernels(node, trace.modes[node])
        matches = [
            dataclasses.replace(region.match, kernels=tuple(dict.fromkeys(own)))
            for region, own in kernels.items()
            if region and (own or not region.is_absorbed)
        ]
        return report.Findings(matches, self.misses, [kernel for own in kernels.values() for kernel in own])

    def _apply(
        self, pattern: registry.Pattern, verifier: Verifier | None, before_change: Callable[[], object]
    ) -> bool:
        """Says whether the graph changed."""
        surgery = Surgery(self._graph.trace)
        earlier = len(self.patches)
        for found in list(self._search(pattern)):
            if isinstance(found, Nearest):
                self.misses.append(report.ReportedNearest(pattern.name, found.at.source, found.reason))
                continue
            try:
                match = self._admitted(found)
                before_change()
                with observing_plans(self._checker(pattern, match)):  # A plan that fails does so here.
                    patch = surgery.add(match)
            except Exception as error:
                self._miss(pattern, found.at.source, error)
                continue
            self._enter(pattern.name, found.at.source, patch)
        if verifier is not None:
            verifier.compare(self.patches[earlier:], self._graph.trace)
        return surgery.finish()

    def _enter(self, name: str, source: str, patch: Patch) -> None:
        lines = {source, *map(source_of, patch.inside)}
        for earlier in {self._made_by[node] for node in patch.replaced if node in self._made_by}:
            earlier.is_absorbed = True
            lines.update(earlier.match.lines)
        entry = report.ReportedMatch(name, source, tuple(sorted(lines)))
        self._made_by.update(dict.fromkeys(patch.created, _Reported(entry)))
        self.patches.append((entry, patch))

    def _search(self, pattern: registry.Pattern) -> Iterator[Match | Miss]:
        try:
            yield from pattern.search(self._graph)
        except Exception as error:
            calls = (node for node in self._graph.trace.nodes if node.op.startswith("call"))
            self._miss(pattern, source_of(next(calls)), error)

    def _admitted(self, found: Match | Miss) -> Match:
        if isinstance(found, Miss):
            raise Unfusable(found.reason)
        if reason := why_no_kernels(found.at.fake.device, self._graph.options.interpret):
            raise Unfusable(reason)
        if self._graph.trace.modes[found.at.node].tangents:
            raise Unfusable(
                "the kernels have no forward-mode gradient. Differentiate in reverse mode to fuse."
            )
        return found

    def _checker(self, pattern: registry.Pattern, match: Match) -> PlanObserver:
        if self._graph.options.try_kernels and pattern.is_built_in:
            return lambda op, launches: binary.check(launches, describe(match.at.fake.device))
        return lambda op, launches: None

    def _miss(self, pattern: registry.Pattern, source: str, error: Exception) -> None:
        """A fault in a built-in pattern costs the user only speed. One in their own is theirs to see."""
        if isinstance(error, Unfusable):
            self.misses.append(report.ReportedMiss(pattern.name, source, str(error)))
        elif pattern.is_built_in:
            self.misses += report.retreat([report.ReportedMatch(pattern.name, source)], error)
        else:
            raise error
