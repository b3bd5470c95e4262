"""Follows the integers of a running function, to see which limits its lengths and counters meet.

Sizes of tensors, and any `int` that the user's code holds in a variable, become `Integer`s. They behave as
ints, and report each comparison and division. `len` and `math` would lose sight of them, so they get stand-ins.
"""

from __future__ import annotations

import contextlib
import contextvars
import dis
import functools
import math
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from fusion_backend._torch.pytree import tree_leaves
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence.limits import Kind, Meeting, Meetings
from fusion_backend.patterns.recurrence.surroundings import is_library

_follower: contextvars.ContextVar[Follower | None] = contextvars.ContextVar("follower", default=None)

_KINDS: dict[str, Kind | None] = {
    **dict.fromkeys(("add", "sub", "mul")),
    **dict.fromkeys(("lt", "le", "gt", "ge"), Kind.ORDER),
    **dict.fromkeys(("eq", "ne"), Kind.EQUALITY),
    **dict.fromkeys(("floordiv", "truediv", "mod", "divmod"), Kind.MODULUS),
    **dict.fromkeys(("pow", "lshift", "rshift", "and", "or", "xor"), Kind.NUMBER),
}


class _Followed:
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        _note(Kind.NUMBER, _plain(self), 0)
        return getattr(ufunc, method)(
            *(_plain(x) if isinstance(x, _Followed) else x for x in inputs), **kwargs
        )


class Integer(_Followed, int):
    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> int:
        return 0 - self

    def __abs__(self) -> int:
        return max(self, -self)

    def __float__(self) -> float:
        _note(Kind.NUMBER, _plain(self), 0)
        return float(_plain(self))


class Real(_Followed, float):
    """The quotient of an `Integer`."""

    __hash__ = float.__hash__


def _plain(number: Any) -> Any:
    return int.__int__(number) if isinstance(number, int) else float.__float__(number)


def _followed(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_followed, result))
    return {int: Integer, float: Real}.get(type(result), lambda same: same)(result)


def _operator(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = map(_plain, (other, self) if is_reflected else (self, other))
        has_float = isinstance(left + right, float)
        if kind := Kind.NUMBER if name == "mul" and has_float else _KINDS[name]:
            _note(kind, left, right)
        return _followed(getattr(float(left) if has_float else left, f"__{name}__")(right))

    return apply


for _number in (Integer, Real):
    for _name in _KINDS:
        for _method in filter(functools.partial(hasattr, _number), (f"__{_name}__", f"__r{_name}__")):
            setattr(_number, _method, _operator(_name, _method != f"__{_name}__"))


def _rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose result can be followed further."""
    return lambda *args, **kwargs: _followed(function(*args, **kwargs))


def _computing(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for number in args:
            if isinstance(number, _Followed):
                _note(Kind.NUMBER, _plain(number), 0)
        return function(*args, **kwargs)

    return call


_MATH = {
    name: (_rounding if name in ("ceil", "floor", "trunc", "prod") else _computing)(value)
    for name, value in vars(math).items()
    if isinstance(value, types.BuiltinFunctionType)
}
_STAND_INS = {  # by the `id` of what they stand for
    id(len): _rounding(len),
    id(math): types.SimpleNamespace(**vars(math) | _MATH),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}


def _note(kind: Kind, value: float, limit: float) -> None:
    if (follower := _follower.get()) and follower.is_on:
        caller = sys._getframe(2)  # It may be a library's.
        place, source = follower.place()
        follower.meetings.add((place, caller.f_code, caller.f_lasti), Meeting.of(kind, source, value, limit))


class Follower:
    """Traces the user's Python code, as a debugger does."""

    def __init__(self, memoised: Collection[types.CodeType]) -> None:
        self.meetings, self.is_on = Meetings(), False
        self.ran: set[types.CodeType] = set()
        self._memoised = memoised
        self._frames: list[types.FrameType] = []
        self._has_stored = False
        self._restoring = contextlib.ExitStack()

    def place(self) -> tuple[Hashable, str]:
        """Which instruction is running and through which calls, and its `file:line`."""
        if not self._frames:
            return (), "it"
        last = self._frames[-1]
        source = f"{Path(last.f_code.co_filename).name}:{last.f_lineno}"
        return tuple((frame.f_code, frame.f_lasti) for frame in self._frames), source

    @contextlib.contextmanager
    def following(self, is_on: bool = True) -> Iterator[None]:
        before, was_on, token = sys.gettrace(), self.is_on, _follower.set(self)
        self.is_on = is_on
        sys.settrace(self._on_call if is_on else None)
        try:
            yield
        finally:
            sys.settrace(before)
            if is_on:
                self._restoring.close()
            self.is_on = was_on
            _follower.reset(token)

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if is_library(frame.f_globals.get("__name__")):
            return None
        if frame.f_code not in self.ran:
            self._lend_stand_ins(frame)
        self.ran.add(frame.f_code)
        self._frames.append(frame)
        frame.f_trace_opcodes = True
        return self._on_step

    def _lend_stand_ins(self, frame: types.FrameType) -> None:
        """Puts them among the code's globals, until the run ends."""
        scope = frame.f_globals
        for name in frame.f_code.co_names:
            if stand_in := _STAND_INS.get(id(scope.get(name, frame.f_builtins.get(name)))):
                if name in scope:
                    self._restoring.callback(scope.__setitem__, name, scope[name])
                else:
                    self._restoring.callback(scope.pop, name)
                scope[name] = stand_in

    def _on_step(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._frames.pop()
            if frame.f_code in self._memoised and any(isinstance(x, torch.Tensor) for x in tree_leaves(arg)):
                raise Unfusable(
                    f"`{frame.f_code.co_name}` caches a tensor. Make it anew in each call to fuse."
                )
        elif event == "line" or self._has_stored:
            variables = frame.f_locals
            for name, value in list(variables.items()):
                stand_in = Integer(value) if type(value) is int else _STAND_INS.get(id(value))
                if stand_in is not None and name not in frame.f_code.co_freevars:
                    variables[name] = stand_in
        self._has_stored = frame.f_lasti in _stores(frame.f_code)
        return self._on_step


@functools.lru_cache(maxsize=256)
def _stores(code: types.CodeType) -> frozenset[int]:
    return frozenset(i.offset for i in dis.get_instructions(code) if i.opname.startswith("STORE_"))
