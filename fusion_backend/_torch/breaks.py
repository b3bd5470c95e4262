"""Overhears Dynamo when it breaks a graph, or gives up on a function."""

from __future__ import annotations

import contextlib
import contextvars
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo import convert_frame, eval_frame, symbolic_convert

Listener = Callable[
    [Sequence[tuple[str, int]], str], None
]  # takes the user's stack, outermost first, and the reason

_is_ours = contextvars.ContextVar("is_ours", default=False)  # of the frame that is being compiled
_WRAPPERS = ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn", "__self__")


@contextlib.contextmanager
def overhearing(listener: Listener) -> Iterator[None]:
    """Only the frames that are compiled for this backend reach `listener`. No compile is changed."""
    tracer, frames = symbolic_convert.InstructionTranslatorBase, convert_frame.ConvertFrame
    convert, log_break, describe_skip = (
        frames.__call__,
        tracer.log_graph_break,
        convert_frame.format_error_msg,
    )

    def on_frame(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _is_ours.set(_is_our_backend(self))
        try:
            return convert(self, *args, **kwargs)
        finally:
            _is_ours.reset(token)

    def on_break(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if _is_ours.get():
            skips = " The rest of the function ran uncompiled." * ("skipping the rest" in reason)
            listener(_stack(exc, self.f_code), _summary(exc) + skips)
        log_break(self, code_options, reason, exc)

    def on_skip(error: Exception, code: types.CodeType, *args: Any) -> Any:
        if _is_ours.get():
            name = re.sub(r"torch_dynamo_resume_in_(\w+?)_at_\d+", r"the rest of \1", code.co_name)
            listener(_stack(error, code), f"{_summary(error)} So {name} ran uncompiled.")
        return describe_skip(error, code, *args)

    with (
        mock.patch.object(frames, "__call__", on_frame),
        mock.patch.object(tracer, "log_graph_break", on_break),
        mock.patch.object(convert_frame, "format_error_msg", on_skip),
    ):
        yield


def forget_skips() -> None:
    """Dynamo does not look again at a function that it once gave up on, and so would not say why."""
    with convert_frame.compile_lock:
        for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
            if not (eval_frame._debug_get_cache_entry_list(code) or torch._dynamo.trace_rules.check(code)):
                eval_frame.reset_code(code)


def described(error: Exception, code: types.CodeType) -> tuple[list[tuple[str, int]], str]:
    """The user's stack and the reason, of a break in `code` that `fullgraph=True` made an error."""
    return _stack(error, code), _summary(error)


def _is_our_backend(compiler: Any) -> bool:
    while name := next((name for name in _WRAPPERS if hasattr(compiler, name)), None):
        compiler = getattr(compiler, name)
    return getattr(compiler, "__module__", None) == "fusion_backend.compiler"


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
