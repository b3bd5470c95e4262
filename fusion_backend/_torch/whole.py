"""Compiles calls as one Dynamo graph each, and says when that cannot be done."""

from __future__ import annotations

import copy
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config, exc

from fusion_backend import listening
from fusion_backend._torch import breaks, patching
from fusion_backend.report import Break, definition_of, users_line

# Training, prefill and decoding each take several graphs before all their sizes are symbolic.
_DEFAULT_LIMIT, _RAISED_LIMIT = 8, 64
_BREAKS = exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError
_copies = itertools.count()


class _NotTracedError(Exception):
    pass


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _call_if_traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise _NotTracedError
    return function(*args, **kwargs)


def compiled(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`torch.compile`, on a copy of the options: it removes some from the dictionary that it is given."""
    settings["options"] = copy.copy(settings.get("options"))
    return torch.compile(function, **settings)


class Compiler:
    """`compiler(function, *args, **kwargs)` calls `function` under `torch.compile(**settings)`.

    It has a recompile limit of its own, where all the functions behind one decorator would share theirs.
    `complain`, if given, hears of each call that is not compiled, and of the first graph break.
    """

    def __init__(self, complain: Callable[[Break], None] | None, **settings: Any) -> None:
        self._complain, self._may_break = complain, not settings.get("fullgraph")
        self._as_asked = compiled(_copy(_call), **settings)
        settings["fullgraph"] = True
        self._whole = compiled(_copy(_call_if_traced), **settings)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        changes = {"recompile_limit": _RAISED_LIMIT} if config.recompile_limit == _DEFAULT_LIMIT else {}
        if torch.is_grad_enabled():
            # The newest `transformers` sets a global in each layer, which would break the graph at a checkpoint.
            changes["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
        with patching.configured(config, changes):
            if self._complain is None:
                return self._as_asked(function, *args, **kwargs)
            try:  # Each of these errors comes before anything has run, so the call can be made again.
                return self._whole(function, *args, **kwargs)
            except _NotTracedError:
                cause = "Dynamo is disabled, or skipped the call"
            except exc.FailOnRecompileLimitHit:
                if not self._may_break:
                    raise
                cause = f"Dynamo's recompile_limit of {config.recompile_limit} is reached"
            except _BREAKS as error:
                if not self._may_break:
                    raise
                # What broke the graph may be the function's own exception, and then this raises it.
                with listening.without_break_warnings():
                    result = self._as_asked(function, *args, **kwargs)
                stack, reason = breaks.described(error, _call.__code__)
                self._complain(Break(users_line(stack), f"The graph breaks: {reason}"))
                self._complain = None
                return result
            self._complain(Break(definition_of(function), f"{cause}."))
            return function(*args, **kwargs)


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its graphs, and counts them, by code object. It remembers which sizes vary by the code's name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return types.FunctionType(code, function.__globals__)
