"""Runs every registered search over a graph and its subgraphs."""

from __future__ import annotations

import logging

from torch import fx

from fusion_backend import registry, report
from fusion_backend._torch import dynamo
from fusion_backend.codegen.op import CUSTOM_OPS, plan_observer
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.surgery import Surgery
from fusion_backend.matching.trace import Trace
from fusion_backend.options import Options

log = logging.getLogger(__name__)


def fuse(
    module: fx.GraphModule, options: Options, modes: dynamo.Modes, list_kernels: bool
) -> report.Findings:
    """Rewrites `module` in place, and says what was and was not fused."""
    findings = report.Findings()
    trace = Trace(module.graph, modes)
    bodies = {body: (trace.modes[node], flows) for node in trace.nodes for body, flows in dynamo.bodies(node)}
    for body, (outer, flows) in bodies.items():
        findings.add(fuse(body, options, dynamo.Modes(outer.grad and flows, outer.autocast), list_kernels))
    graph = Graph(trace, options)
    made_by: dict[fx.Node, report.Match] = {}
    for pattern in registry.patterns():
        surgery = Surgery(trace)
        for found in [] if pattern.name in options.disable else list(pattern.search(graph)):
            try:
                replaced, created = surgery.add(_admitted(found, options))
            except Unfusable as reason:
                findings.misses.append(report.Miss(pattern.name, found.at.source, str(reason)))
                log.info("%s", findings.misses[-1])
                continue
            # A region that takes in earlier ones stands for them in the report.
            absorbed = {id(made_by[node]) for node in replaced if node in made_by}
            entry = report.Match(pattern.name, found.at.source)
            findings.matches = [*(match for match in findings.matches if id(match) not in absorbed), entry]
            made_by |= dict.fromkeys(created, entry)
            log.info("%s  %s fused", entry.source, entry.pattern)
        if surgery.finish():
            trace = Trace(module.graph, modes, trace)
            graph = Graph(trace, options)
    module.recompile()
    if list_kernels:
        calls = [
            n
            for n in trace.nodes
            if n.target in CUSTOM_OPS.values() or (n in made_by and n not in trace.recordings)
        ]
        findings.add(report.Findings(kernels=_kernels(calls, trace)))
    return findings


def _admitted(found: Match | Miss, options: Options) -> Match:
    if isinstance(found, Miss):
        raise Unfusable(found.reason)
    device = found.at.fake.device.type
    if device != "cuda" and not (device == "cpu" and options.interpret):
        raise Unfusable(
            f"its tensors are on the {device} device. Move them to a CUDA GPU, "
            'or pass options={"fusion.interpret": True} to run the kernels slowly on the CPU.'
        )
    return found


def _kernels(calls: list[fx.Node], trace: Trace) -> list[report.Kernel]:
    """Runs the calls on fake tensors and collects their plans, so the list is whole whatever is cached."""
    kernels: list[report.Kernel] = []
    token = plan_observer.set(lambda op, launches: kernels.extend(launch.kernel for launch in launches))
    try:
        for node in calls:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), dynamo.example)
            if fakes := [leaf for leaf in dynamo.leaves(args) if dynamo.is_fake(leaf)]:
                with dynamo.faking(fakes, trace.modes[node]):
                    dynamo.call_node(node, args, kwargs)
    finally:
        plan_observer.reset(token)
    return kernels
