"""Brings a function that is offered whole to the pattern that may take it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fusion_backend import decorators, registry
from fusion_backend import options as fusion_options
from fusion_backend._torch import taking
from fusion_backend._torch.taking import Tracer, Variable
from fusion_backend.options import Options
from fusion_backend.report import definition_of
from fusion_backend.scoped import setting

Chooser = Callable[[types.FunctionType], str | None]  # names the pattern that a function is offered to

_chooser: contextvars.ContextVar[Chooser | None] = contextvars.ContextVar("chooser", default=None)


@dataclass(frozen=True)
class Offer:
    """One call that Dynamo is about to trace. Its tensors are fake."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: Options
    tracer: Tracer


@dataclass(frozen=True)
class Replacement:
    graph: fx.Graph
    tensors: Sequence[Any]  # those of the offer that the graph takes


@contextlib.contextmanager
def offering(chooser: Chooser) -> Iterator[None]:
    """What is compiled inside offers the functions that `chooser` picks, as if they had a decorator."""
    with setting(_chooser, chooser):
        yield


def hook_for(function: types.FunctionType) -> taking.Hook | None:
    if function is decorators.offer:
        return _on_decorated
    name = chooser(function) if (chooser := _chooser.get()) else None
    return functools.partial(_on_chosen, name) if name else None


def _on_decorated(
    tracer: Tracer, _: Variable, args: Sequence[Variable], kwargs: Mapping[str, Variable]
) -> Variable:
    result = _offered(tracer, tracer.value(args[0]), args[1], args[2:], kwargs)
    return tracer.listed() if result is None else tracer.listed(result)


def _on_chosen(
    name: str, tracer: Tracer, function: Variable, args: Sequence[Variable], kwargs: Mapping[str, Variable]
) -> Variable | None:
    # After a graph break, models of one class share their layers' graphs.
    tracer.guard(_is_offering, "the model is compiled by hf.compile")
    return _offered(tracer, name, function, args, kwargs)


def _is_offering() -> bool:
    return _chooser.get() is not None


def _offered(
    tracer: Tracer, name: str, variable: Variable, args: Sequence[Variable], kwargs: Mapping[str, Variable]
) -> Variable | None:
    patterns = {pattern.name: pattern for pattern in registry.patterns()}
    options = fusion_options.split(tracer.options, patterns)[0]
    if name in options.disable or name not in patterns or (take := patterns[name].take) is None:
        return None
    function: Any = decorators.offer
    try:
        function = tracer.value(variable)
        given = tuple(map(tracer.value, args)), {key: tracer.value(value) for key, value in kwargs.items()}
        found = take(Offer(function, *given, options, tracer))
    except taking.NotConstant as error:
        found = (
            f"it takes or is a {error} that is made in the compiled code. Pass tensors and constants to fuse."
        )
    if isinstance(found, Replacement):
        return tracer.inline(found.graph, found.tensors, definition_of(function))
    tracer.note(name, found, definition_of(function))
    return None
