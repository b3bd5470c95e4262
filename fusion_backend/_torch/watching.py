"""Shows the calls of an object's methods while Dynamo traces them, to code that may then change the object."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch._dynamo import exc, variables

from fusion_backend._torch import fx_nodes, patching
from fusion_backend.scoped import setting


@dataclass(frozen=True)
class _Watch:
    objects: Sequence[object]
    methods: Sequence[str]
    changes: Callable[[int, str, tuple[Any, ...], dict[str, Any]], bool]


_watch = contextvars.ContextVar[_Watch | None]("watch", default=None)


def watching(
    objects: Sequence[object],
    methods: Sequence[str],
    changes: Callable[[int, str, tuple[Any, ...], dict[str, Any]], bool],
) -> contextlib.AbstractContextManager[None]:
    """Inside, `changes(place among objects, method, args, kwargs)` says whether it has changed any object.

    Dynamo then traces its frame again, so that no graph mixes the two states. An argument is a fake tensor, a constant,
    or else None.
    """
    return setting(_watch, _Watch(objects, methods, changes))


def _value(variable: Any) -> Any:
    if isinstance(variable, variables.TensorVariable):
        return fx_nodes.example(variable.as_proxy().node)
    return variable.value if isinstance(variable, variables.ConstantVariable) else None


def _on_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if (watch := _watch.get()) and self.fn.__name__ in watch.methods:
        owner = getattr(self.obj, "value", None)
        if (at := next((at for at, own in enumerate(watch.objects) if own is owner), None)) is not None:
            named = {name: _value(value) for name, value in kwargs.items()}
            if watch.changes(at, self.fn.__name__, tuple(map(_value, args)), named):
                tx.speculation_log.clear()
                raise exc.RestartAnalysis(restart_reason="a watched object has changed")
    return _call(self, tx, args, kwargs)


_call = variables.UserMethodVariable.call_function
patching.replace(variables.UserMethodVariable, "call_function", _on_call)
