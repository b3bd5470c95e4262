"""Runs every registered search over a graph and its subgraphs."""

from __future__ import annotations

import logging

from torch import fx

from fusion_backend import registry, report
from fusion_backend._torch import dynamo
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.surgery import Surgery
from fusion_backend.matching.trace import Trace
from fusion_backend.options import Options

log = logging.getLogger(__name__)


def fuse(module: fx.GraphModule, options: Options, findings: report.Findings, modes: dynamo.Modes) -> None:
    """Rewrites `module` in place, and adds what was and was not fused to `findings`."""
    trace = Trace(module.graph, modes)
    seen = set()
    for node in trace.nodes:
        for body, differentiable in dynamo.bodies(node):
            if body not in seen:
                seen.add(body)
                outer = trace.modes[node]
                fuse(body, options, findings, dynamo.Modes(outer.grad and differentiable, outer.autocast))
    graph = Graph(trace, options)
    for pattern in registry.patterns():
        if pattern.name in options.disable:
            continue
        surgery = Surgery(trace)
        for found in list(pattern.search(graph)):
            reason = found.reason if isinstance(found, Miss) else _take(found, surgery, options)
            if reason is None:
                findings.matches.append(report.Match(pattern.name, found.at.source))
                log.info("%s  %s fused", found.at.source, pattern.name)
            else:
                findings.misses.append(report.Miss(pattern.name, found.at.source, reason))
                log.info("%s", findings.misses[-1])
        if surgery.finish():
            trace = Trace(module.graph, modes, trace)
            graph = Graph(trace, options)
    module.recompile()


def _take(match: Match, surgery: Surgery, options: Options) -> str | None:
    """Why the match is not taken; None if it is."""
    device = match.at.fake.device.type
    if device != "cuda" and not (device == "cpu" and options.interpret):
        return (
            f"its tensors are on the {device} device. Move them to a CUDA GPU, "
            'or pass options={"fusion.interpret": True} to run the kernels slowly on the CPU.'
        )
    try:
        surgery.add(match)
    except Unfusable as reason:
        return str(reason)
    return None
