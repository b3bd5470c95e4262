"""Overhears Dynamo when it breaks a graph, or gives up on a function."""

from __future__ import annotations

import contextvars
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, symbolic_convert

from fusion_backend._torch import patching
from fusion_backend.scoped import setting

Stack = Sequence[tuple[str, int]]  # the user's files and lines, outermost first
Listener = Callable[[Stack, str], None]  # also takes the reason

# The breaks in the frame that is being compiled, if it is for this backend.
_heard = contextvars.ContextVar[list[tuple[Stack, str]] | None]("heard", default=None)
_WRAPPERS = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "__self__")


def overhear(listener_for: Callable[[Mapping[str, Any]], Listener]) -> None:
    """From now on, each `torch.compile` for this backend has a listener, made from its options. No compile is changed.

    A backend alone cannot learn of breaks: Dynamo does not call it for a function that it gives up on.
    """
    tracer, frames = symbolic_convert.InstructionTranslatorBase, convert_frame.ConvertFrame
    create, convert = frames.__init__, frames.__call__
    log_break, describe_skip = tracer.log_graph_break, convert_frame.format_error_msg

    def on_compile(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if (options := our_options(self)) is not None:
            self.fusion_listener = listener_for(options)

    def on_frame(self: Any, *args: Any, **kwargs: Any) -> Any:
        heard: list[tuple[Stack, str]] = []
        with setting(_heard, heard if hasattr(self, "fusion_listener") else None):
            result = convert(self, *args, **kwargs)
        for stack, reason in heard:  # Any earlier, Dynamo would take the listener's error for its own.
            self.fusion_listener(stack, reason)
        return result

    def on_break(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if (heard := _heard.get()) is not None:
            skips = " The rest of the function ran uncompiled." * ("skipping the rest" in reason)
            heard.append((_stack(exc, self.f_code), _summary(exc) + skips))
        log_break(self, code_options, reason, exc)

    def on_skip(error: Exception, code: types.CodeType, *args: Any) -> Any:
        if (heard := _heard.get()) is not None:
            name = re.sub(r"torch_dynamo_resume_in_(\w+?)_at_\d+", r"the rest of \1", code.co_name)
            heard.append((_stack(error, code), f"{_summary(error)} So {name} ran uncompiled."))
        return describe_skip(error, code, *args)

    patching.replace(frames, "__init__", on_compile)
    patching.replace(frames, "__call__", on_frame)
    patching.replace(tracer, "log_graph_break", on_break)
    patching.replace(convert_frame, "format_error_msg", on_skip)


def forget_skips() -> None:
    """Dynamo does not look again at a function that it once gave up on, and so would not say why."""
    if convert_frame.compile_lock._is_owned():  # type: ignore[attr-defined]
        return  # This thread is compiling a frame, whose state must stay.
    with convert_frame.compile_lock:
        for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
            if not (eval_frame._debug_get_cache_entry_list(code) or torch._dynamo.trace_rules.check(code)):
                eval_frame.reset_code(code)


def described(error: Exception, code: types.CodeType) -> tuple[list[tuple[str, int]], str]:
    """The user's stack and the reason, of a break in `code` that `fullgraph=True` made an error."""
    return _stack(error, code), _summary(error)


def our_options(compiler: Any) -> Mapping[str, Any] | None:
    """The options of the `torch.compile` inside Dynamo's wrappers. None if it is for another backend."""
    options: Mapping[str, Any] = {}
    while name := next((name for name in _WRAPPERS if hasattr(compiler, name)), None):
        if isinstance(compiler, torch._TorchCompileWrapper):
            options = compiler.kwargs.get("options", {})
        compiler = getattr(compiler, name)
    return options if getattr(compiler, "__module__", None) == "fusion_backend.compiler" else None


def _stack(error: Exception, code: types.CodeType) -> list[tuple[str, int]]:
    frames = getattr(error, "real_stack", None) or []
    return [(frame.filename, frame.lineno) for frame in frames] or [(code.co_filename, code.co_firstlineno)]


def _summary(error: BaseException) -> str:
    """The headline and the explanation, without the hints and links. A break in a loop has another as its cause."""
    cause = error.__cause__ if isinstance(error.__cause__, torch._dynamo.exc.Unsupported) else None
    text = str(error).strip() or type(error).__name__
    parts = [text.splitlines()[0], *re.findall(r"Explanation: (.*)", text)[: cause is None]]
    own = " ".join(f"{part.strip().rstrip('.:')}." for part in parts)
    return f"{_summary(cause)} {own}" if cause else own
