"""The `torch.compile` backend, and `explain`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusion_backend import listening, offers, progress, registry, versions
from fusion_backend import options as fusion_options
from fusion_backend._torch import breaks, dynamo, taking, whole
from fusion_backend.codegen import device
from fusion_backend.options import CUDA_GRAPHS, Options
from fusion_backend.report import COMPILED_APART, Break, Report, definition_of, warn_once

_NO_GRAPH = (
    "Dynamo made no graph of it, so it ran uncompiled. It is disabled or skipped, or has no tensor operation."
)


def backend(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Fuses the registered patterns and gives the rest to Inductor. `backend="fusion"` names this."""
    ours, settings = configure(mode, options)

    from fusion_backend.compilation import Compilation

    return Compilation(gm, inputs, ours, settings).run()


def replaying_backend(
    gm: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any]
) -> Callable[..., Any]:
    """`backend` with CUDA graphs that the caller need not know of. A graph with a backward pass gets none."""
    from fusion_backend._torch import cuda_graphs

    if cuda_graphs.has_gradients(gm):
        return backend(gm, inputs, options={**options, CUDA_GRAPHS: False})
    return cuda_graphs.shielded(gm, lambda: backend(gm, inputs, options=options))


def explain(
    model: Callable[..., Any], *, gpu: str | None = None, **compile_kwargs: Any
) -> Callable[..., Report]:
    """`explain(model, **compile_kwargs)(*args)` compiles and runs `model` once and reports on it.

    With `gpu`, such as "H100", it reports what that GPU would fuse and leave, and runs the model uncompiled.
    """
    if gpu is not None and gpu not in device.NAMED:
        raise ValueError(f"unknown gpu {gpu!r}; the valid ones are {', '.join(device.NAMED)}")
    if (named := compile_kwargs.pop("backend", "fusion")) not in ("fusion", backend):
        raise ValueError(f"explain reports on the fusion backend, not on backend={named!r}")
    ours, _ = configure(compile_kwargs.get("mode"), compile_kwargs.get("options"))
    if gpu and (ours.interpret or ours.verify):
        raise ValueError(
            "explain runs no kernel for a `gpu`, so leave out fusion.interpret and fusion.verify"
        )
    previewed = device.NAMED[gpu] if gpu else None

    def run(*args: Any, **kwargs: Any) -> Report:
        graphs: list[fx.GraphModule] = []

        def fusion(gm: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
            graphs.append(gm)
            return backend(gm, inputs, **settings)  # To Dynamo it is a new backend, with nothing cached.

        fusion.reset = _reset  # type: ignore[attr-defined]
        if previewed:
            # Parts with a compiler of their own, as after `hf.compile`, would run their old graphs.
            dynamo.forget_compiled_code()
        with device.previewing(previewed), dynamo.scratch_compiles(), listening.collecting() as report:
            compiled = whole.compiled(dynamo.uncompiled(model), backend=fusion, **compile_kwargs)
            report.output = compiled(*args, **kwargs)
        if not (graphs or report.breaks):
            report.breaks.append(Break(definition_of(model), _NO_GRAPH))
        report.breaks = [found for found in report.breaks if COMPILED_APART not in found.reason]
        return report

    return run


def configure(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Our options and Inductor's configuration, both checked."""
    versions.check()  # before the imports that an untested version may break

    from fusion_backend._torch import inductor

    ours, theirs = fusion_options.split(options or {}, [pattern.name for pattern in registry.patterns()])
    settings = inductor.settings(mode, theirs)
    for graph_pass in registry.graph_passes(ours):
        settings = graph_pass.settings(settings, ours)
    return dataclasses.replace(ours, max_autotune=bool(settings.get("max_autotune"))), settings


def _reset() -> None:
    from fusion_backend._torch import cuda_graphs

    cuda_graphs.reset()
    progress.forget()
    warn_once.cache_clear()


# `torch.compiler.reset` calls this.
backend.reset = replaying_backend.reset = _reset  # type: ignore[attr-defined]
breaks.overhear(listening.break_listener)
taking.intercept(offers.hook_for)
