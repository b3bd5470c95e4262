"""Steers Dynamo's compiles: their failures, their caches and the recompile limit."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch


def is_failure(error: Exception) -> bool:
    """As against the exceptions by which Inductor tells Dynamo to trace again or to skip a frame."""
    return not isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """After `module.compile()`, calling the module goes round any other compiler."""
    is_compiled = isinstance(model, torch.nn.Module) and model._compiled_call_impl is not None
    return model._call_impl if is_compiled else model  # type: ignore[attr-defined]


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


_usual_limits: list[int] = []  # one for each `scratch_compiles` that is open


@contextlib.contextmanager
def scratch_compiles() -> Iterator[None]:
    """Compiles made inside neither hit the recompile limit nor count towards it afterwards."""
    compiled: list[types.CodeType] = []
    thread, frames = threading.get_ident(), torch._dynamo.convert_frame

    def note(code: types.CodeType, new_code: types.CodeType) -> None:
        if threading.get_ident() == thread:
            compiled.append(code)

    with frames.compile_lock:  # A compile in another thread walks the hooks.
        hook = frames.register_bytecode_hook(note)
        # In 2.11 the setting is the whole process's, so another thread may have raised it already.
        config = torch._dynamo.config
        is_raised = _usual_limits and config.recompile_limit == config.accumulated_recompile_limit
        _usual_limits.append(usual := _usual_limits[0] if is_raised else config.recompile_limit)
        config.recompile_limit = config.accumulated_recompile_limit
    try:
        yield
    finally:
        with frames.compile_lock:
            _usual_limits.remove(usual)
            config.recompile_limit = usual
            hook.remove()
            for code in compiled:
                torch._dynamo.eval_frame.reset_code(code)
