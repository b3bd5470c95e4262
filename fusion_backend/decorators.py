"""Marks a function that the backend takes whole, so that Dynamo does not unroll its loops."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def recurrence(function: Function) -> Function:
    """For a function that computes linear attention or a state-space layer, in any spelling.

    Under this backend it becomes one op for all lengths. If it computes something else, it runs as written, and
    `explain` says where it differs. Anywhere else it is just `function`.
    """
    if not callable(function):
        raise TypeError(f"recurrence takes a function, not a {type(function).__name__}")

    def offered(*args: Any, **kwargs: Any) -> Any:
        taken = offer("recurrence", function, *args, **kwargs)
        return taken[0] if taken else function(*args, **kwargs)

    if torch.compiler.is_dynamo_compiling():
        return cast(Function, offered)
    # Dynamo keeps its graphs, and counts them, by code object.
    own = types.FunctionType(offered.__code__.replace(), globals(), closure=offered.__closure__)
    return cast(Function, functools.update_wrapper(own, function, updated=()))


def offer(pattern: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Empty, unless this backend traces the call and `pattern` takes the function. Then it holds the result."""
    return ()
