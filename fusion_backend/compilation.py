"""One Dynamo graph's way through the patterns and Inductor, and the retreat when that fails."""

from __future__ import annotations

import dataclasses
import functools
import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion_backend import listening, progress, registry
from fusion_backend._torch import assembler, backward, ddp, dynamo, fx_nodes, hooks, inductor, pytree
from fusion_backend._torch.modes import Modes
from fusion_backend.codegen.device import UnsupportedGpuError, describe, is_previewing
from fusion_backend.matching import driver
from fusion_backend.matching.trace import source_of
from fusion_backend.options import Options
from fusion_backend.report import (
    Findings,
    ReportedMatch,
    ReportedMiss,
    Retreat,
    retreat,
    warn_of_retreats,
    warn_once,
)
from fusion_backend.verify import Verifier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Attempt:
    """A graph as the patterns and the graph passes left it."""

    gm: fx.GraphModule
    findings: Findings
    verifier: Verifier | None

    @property
    def retreats(self) -> int:
        return sum(isinstance(miss, Retreat) for miss in self.findings.misses)


class Compilation:
    def __init__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], options: Options, settings: dict[str, Any]
    ) -> None:
        self._gm, self._inputs, self._options, self._settings = gm, inputs, options, settings
        self._modes = Modes.current()
        self._graph_passes = registry.graph_passes(options)
        self._built_in = frozenset(pattern.name for pattern in registry.patterns() if pattern.is_built_in)
        self._buckets = ddp.Buckets.cutting(gm)
        self._is_watched = bool(listening.open_reports())
        self._untouched = functools.cache(lambda: fx_nodes.copied(gm))  # made before the first change
        self._record = listening.Record()
        self._size = sum(node.op.startswith("call") for node in gm.graph.nodes)
        self._searched: Findings | None = None

    def run(self) -> Callable[..., Any]:
        if is_previewing():
            return self._previewed()
        try:
            for gpu in _gpus(self._gm):
                describe(gpu)
        except UnsupportedGpuError as error:
            return inductor.savable(self._left_to_inductor(error))
        with progress.telling(self._progress):
            return inductor.savable(self._fused())

    def _progress(self) -> str:
        if self._searched is None:
            doing = f"It is searching a graph of {self._size} operations for blocks to fuse"
        else:
            count = len(self._searched.matches)
            fused = "1 block" if count == 1 else f"{count} blocks"
            doing = f"It has fused {fused} in a graph of {self._size} operations, and is building the kernels"
        return f"{doing}. Later calls reuse the result, and later runs find the kernels in Inductor's cache."

    def _previewed(self) -> Callable[..., Any]:
        """Reports on a fused copy, and runs the graph itself uncompiled."""
        self._record.findings = self._rewritten(fx_nodes.copied(self._gm), self._options).findings
        return self._record.reported_by(self._gm.forward)

    def _left_to_inductor(self, error: UnsupportedGpuError) -> Callable[..., Any]:
        lost = ", without batch invariance" if self._options.batch_invariant else ""
        reason = f"{error}. Inductor compiles the model{lost}."
        warn_once(reason)
        first = next((node for node in self._gm.graph.nodes if node.op.startswith("call")), None)
        self._record.findings = Findings(
            misses=[ReportedMiss("all", source_of(first), reason)] if first else []
        )
        return self._record.reported_by(inductor.compile_graph(self._gm, self._inputs, self._settings))

    def _fused(self) -> Callable[..., Any]:
        attempt = self._rewritten(self._gm, self._options)
        self._searched = attempt.findings
        try:
            compiled = self._compiled(attempt)
        except Exception as error:
            if not self._regions(attempt.findings) or not dynamo.is_failure(error):
                raise
            traceback.clear_frames(error.__traceback__)  # Some of them undo compiler state as they are freed.
            attempt, compiled = self._retreat(attempt, error)
        self._record.findings = attempt.findings
        self._announce(attempt.findings)
        return self._record.reported_by(attempt.verifier.before(compiled) if attempt.verifier else compiled)

    def _retreat(self, failed: _Attempt, error: Exception) -> tuple[_Attempt, Callable[..., Any]]:
        """Gives up the regions whose own kernels fail or, if that does not help, all the built-in ones."""
        log.debug("compiling the fused graph failed", exc_info=error)
        options = dataclasses.replace(self._options, try_kernels=True)
        attempt = self._rewritten(fx_nodes.copied(self._untouched()), options)
        if attempt.retreats > failed.retreats:
            try:
                return attempt, self._compiled(attempt)
            except Exception as again:
                if not dynamo.is_failure(again):
                    raise
        options = dataclasses.replace(self._options, disable=self._options.disable | self._built_in)
        attempt = self._rewritten(self._untouched(), options)
        attempt.findings.misses += [miss for miss in failed.findings.misses if miss.pattern in self._built_in]
        attempt.findings.misses += retreat(self._regions(failed.findings), error)
        return attempt, self._compiled(attempt)

    @hooks.suspended()
    def _rewritten(self, gm: fx.GraphModule, options: Options) -> _Attempt:
        findings, verifier = Findings(), None
        if self._buckets and not self._buckets.is_postponed:
            findings = self._search_past_the_cuts(self._buckets)
        elif self._is_searched(gm):
            verifier = Verifier(gm, self._modes) if options.verify else None
            findings = driver.fuse(gm, options, self._modes, verifier, self._untouched)
        else:
            log.info("a graph with no CUDA tensor is not searched")
        lists_kernels = self._is_watched or log.isEnabledFor(logging.DEBUG)
        for graph_pass in self._graph_passes:
            findings.add(graph_pass.rewrite(gm, options, self._modes, lists_kernels))
        return _Attempt(gm, findings, verifier)

    def _search_past_the_cuts(self, buckets: ddp.Buckets) -> Findings:
        """For a piece of a graph. If the whole has anything to fuse, Dynamo starts again and hands that over."""
        is_first, buckets.is_searched = not buckets.is_searched, True
        if not (is_first and self._is_searched(buckets.whole)):
            return Findings()
        findings = driver.fuse(fx_nodes.copied(buckets.whole), self._options, self._modes)
        if findings.matches:
            buckets.postpone()
        return findings

    def _is_searched(self, gm: fx.GraphModule) -> bool:
        """Nothing fuses in a graph on the CPU, but a report says what would."""
        return self._options.interpret or self._is_watched or bool(_gpus(gm))

    def _compiled(self, attempt: _Attempt) -> Callable[..., Any]:
        def compile_piece(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return inductor.compile_graph(gm, inputs, self._settings)

        if (attempt.findings.kernels or self._graph_passes) and torch.cuda.is_initialized():
            assembler.settle()
        # PyTorch code in place of a kernel would lose what a graph pass guarantees.
        regions = [] if self._graph_passes else self._regions(attempt.findings)
        with backward.retreating(
            functools.partial(_retreat_later, self._record, regions) if regions else None
        ):
            if self._buckets and self._buckets.is_postponed:
                return self._buckets.compile(attempt.gm, self._inputs, compile_piece)
            return compile_piece(attempt.gm, self._inputs)

    def _regions(self, findings: Findings) -> list[ReportedMatch]:
        return [match for match in findings.matches if match.pattern in self._built_in]

    def _announce(self, findings: Findings) -> None:
        for match in findings.matches:
            log.info("%s  %s fused", match.source, match.pattern)
        for miss in findings.misses:
            log.info("%s", miss)
        for kernel in findings.kernels:
            log.debug("generated %s:\n%s", kernel.name, kernel.source)
        warn_of_retreats(findings.misses)
        for graph_pass in self._graph_passes:
            graph_pass.warn(findings)


def _gpus(gm: fx.GraphModule) -> set[torch.device]:
    values = (value for node in gm.graph.nodes for value in pytree.tree_leaves(fx_nodes.example(node)))
    return {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}


def _retreat_later(record: listening.Record, regions: Sequence[ReportedMatch], error: Exception) -> None:
    misses = retreat(regions, error, "its backward pass")
    record.amend(misses)
    for miss in misses:
        log.info("%s", miss)
    warn_of_retreats(misses)
