"""The `torch.compile` backend, and `explain`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend import options as fusion_options
from fusion_backend import registry
from fusion_backend._torch import dynamo
from fusion_backend.matching import driver
from fusion_backend.matching.trace import tensors_of
from fusion_backend.options import Options
from fusion_backend.report import Findings, Report, retreat
from fusion_backend.verify import Verifier


def backend(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Fuses the registered patterns and gives the rest to Inductor. `backend="fusion"` names this."""
    return _compile(gm, inputs, mode, options, None)


def explain(model: Callable[..., Any], **compile_kwargs: Any) -> Callable[..., Report]:
    """`explain(model, **compile_kwargs)(*args)` compiles and runs `model` once and reports on it."""
    if (named := compile_kwargs.pop("backend", "fusion")) not in ("fusion", backend):
        raise ValueError(f"explain reports on the fusion backend, not on backend={named!r}")
    _configure(compile_kwargs.get("mode"), compile_kwargs.get("options"))

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()

        def fusion(
            gm: fx.GraphModule, inputs: Sequence[Any], *, mode: Any = None, options: Any = None
        ) -> Any:
            return _compile(gm, inputs, mode, options, report)

        with dynamo.scratch_compiles():
            report.output = torch.compile(model, backend=fusion, **compile_kwargs)(*args, **kwargs)
        return report

    return run


def _configure(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    from fusion_backend._torch import inductor
    from fusion_backend.patterns import invariant

    ours, theirs = fusion_options.split(options or {}, [pattern.name for pattern in registry.patterns()])
    settings = inductor.settings(mode, theirs)
    if ours.batch_invariant:
        settings = invariant.settings(settings, ours)
    return dataclasses.replace(ours, max_autotune=bool(settings.get("max_autotune"))), settings


def _compile(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    report: Report | None,
) -> Callable[..., Any]:
    ours, settings = _configure(mode, options)
    findings = Findings()
    on_gpu = any(tensor.is_cuda for node in gm.graph.nodes for tensor in tensors_of(node))
    searched = on_gpu or ours.interpret or report is not None
    untouched = functools.cache(lambda: dynamo.copied(gm))  # Made before the first match, if there is one.
    try:
        compiled = _fuse_and_compile(
            gm, inputs, ours, settings, findings, searched, report is not None, untouched
        )
    except Exception as error:
        built_in = frozenset(pattern.name for pattern in registry.patterns() if pattern.is_built_in)
        regions = [match for match in findings.matches if match.pattern in built_in]
        if not regions or not dynamo.is_inductor_failure(error):
            raise
        findings = Findings(misses=retreat(regions, error))
        ours = dataclasses.replace(ours, disable=ours.disable | built_in)
        compiled = _fuse_and_compile(
            untouched(), inputs, ours, settings, findings, searched, report is not None
        )
    if report is not None:  # Only now: Inductor may have made Dynamo start this graph again.
        report.add(findings)
    return compiled


def _fuse_and_compile(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: dict[str, Any],
    findings: Findings,
    searched: bool,
    list_kernels: bool,
    before_change: Callable[[], object] = lambda: None,
) -> Callable[..., Any]:
    from fusion_backend._torch import inductor
    from fusion_backend.patterns import invariant

    modes = dynamo.Modes.current()
    verifier = Verifier(gm, modes) if searched and options.verify else None
    if searched:
        findings.add(driver.fuse(gm, options, modes, list_kernels, verifier, before_change))
    if options.batch_invariant:
        findings.add(invariant.make_invariant(gm, options, modes, list_kernels))
    compiled = inductor.compile_graph(gm, inputs, settings)
    invariant.warn(findings)
    return verifier.before(compiled) if verifier else compiled


def _reset() -> None:
    from fusion_backend._torch import inductor

    inductor.reset()


backend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls this.
