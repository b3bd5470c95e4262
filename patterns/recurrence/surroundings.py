"""What a function can read besides its arguments: globals, closures, defaults and attributes.

Dynamo does not trace a function that is taken whole, so it guards none of these.
"""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_ABSENT = object()
_LIBRARIES = {*sys.stdlib_module_names, "torch", "einops", "opt_einsum", "numpy", "sympy", "fusion_backend"}
_BY_NAME: tuple[Any, ...] = (dict, type(os.environ))  # globals, and the environment
_MAPPINGS = (dict, collections.UserDict)
_CONTAINERS = (*_MAPPINGS, list, set, collections.deque, collections.UserList)


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


@dataclass(frozen=True, eq=False)
class _Entry:
    """An attribute of `holder`, or an item if that is a dict of globals, with the value that it had."""

    holder: Any
    name: str
    value: Any

    def is_unchanged(self) -> bool:
        now = _read(self.holder, self.name)
        return now is self.value or (type(now) is type(self.value) in (int, float, str) and now == self.value)

    def restore(self) -> None:
        if isinstance(self.holder, _BY_NAME):
            self.holder[self.name] = self.value
            if self.value is _ABSENT:
                del self.holder[self.name]
        elif self.value is _ABSENT:
            delattr(self.holder, self.name)
        else:
            setattr(self.holder, self.name, self.value)


@dataclass(frozen=True, eq=False)
class _Contents:
    """A container or a NumPy array, with a copy of it."""

    holder: Any
    value: Any
    name: str

    def is_unchanged(self) -> bool:
        if isinstance(self.holder, np.ndarray):
            return self.holder.tobytes() == self.value.tobytes()
        now, then = _members(self.holder), _members(self.value)
        return len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))

    def restore(self) -> None:
        if isinstance(self.holder, np.ndarray):
            self.holder[...] = self.value
        else:
            self.holder.clear()
            (getattr(self.holder, "extend", None) or self.holder.update)(self.value)


class Surroundings:
    """A snapshot of all that can be reached from `roots` by the names in the user's code.

    With `ran`, only the functions whose code is in it are looked into.
    """

    def __init__(self, roots: Collection[Any], ran: Collection[types.CodeType] | None = None) -> None:
        self.integers: set[int] = set()
        self.memoised: set[types.CodeType] = set()  # the functions behind a `functools.cache`
        self.has_tensors = False
        self._ran, self._names = ran, {"__call__", "forward"}
        self._entries: dict[tuple[int, str], _Entry | _Contents] = {}
        known = -1
        while known < len(self._names):  # A function met late may name an attribute of an object met early.
            known, self._seen = len(self._names), set[int]()
            for root in roots:
                self._visit(root, "an argument")
        for name in self._names if self._names & {"environ", "getenv"} else ():
            self._entries[id(os.environ), name] = _Entry(os.environ, name, _read(os.environ, name))

    @property
    def places(self) -> list[tuple[Any, str]]:
        """Each object, dict of globals or container, with the name that is read of it."""
        return [(entry.holder, entry.name) for entry in self._entries.values()]

    def is_unchanged(self) -> bool:
        return all(entry.is_unchanged() for entry in self._entries.values())

    def undo_changes(self) -> list[str]:
        """Puts back whatever has changed, and returns its names."""
        changed = [entry for entry in self._entries.values() if not entry.is_unchanged()]
        for entry in changed:
            entry.restore()
        return [entry.name for entry in changed]

    def _watch(self, holder: Any, name: str) -> None:
        value = _read(holder, name)
        # Before the function runs, an absent name is watched too, because the function may assign to it.
        if value is not _ABSENT or self._ran is None:
            self._entries.setdefault((id(holder), name), _Entry(holder, name, value))
            self._visit(value, name)

    def _visit(self, value: Any, name: str) -> None:
        if type(value) is int:
            self.integers.add(value)
        if value is _ABSENT or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, (*_CONTAINERS, np.ndarray)):
            self._entries.setdefault((id(value), ""), _Contents(value, value.copy(), name))
        if isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            for member in _members(value):
                self._visit(member, name)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | functools.partial | property | staticmethod | classmethod):
            for part in ("__func__", "__self__", "func", "args", "keywords", "fget"):
                self._visit(getattr(value, part, _ABSENT), name)
        elif hasattr(type(value), "cache_info"):
            self.memoised.add(getattr(value.__wrapped__, "__code__", None))  # type: ignore[arg-type]
            self._visit(value.__wrapped__, name)
        elif isinstance(value, torch.Tensor):
            self.has_tensors = True
        elif _has_attributes_of_its_own(value):
            self.has_tensors |= isinstance(value, torch.nn.Module)
            for attribute in sorted(self._names | _settings_of(value)):
                self._watch(value, attribute)

    def _visit_function(self, function: types.FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")):
            self._visit(getattr(function, "__wrapped__", _ABSENT), function.__name__)
            return
        if self._ran is not None and function.__code__ not in self._ran:
            return
        for code in codes_in(function.__code__):
            self._names.update(
                code.co_names, (c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
            )
            for name in code.co_names:
                self._watch(function.__globals__, name)
            for module in _imported_by(code, function.__globals__.get("__package__")):
                self._visit(module, module.__name__)
        for name in ("__code__", "__defaults__", "__kwdefaults__", *vars(function).keys() & self._names):
            self._watch(function, name)
        for cell in function.__closure__ or ():
            self._watch(cell, "cell_contents")


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the functions and comprehensions that are defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def _has_attributes_of_its_own(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return not is_library(value.__name__)
    if isinstance(value, type):
        return not is_library(value.__module__)
    return hasattr(value, "__dict__") or not is_library(type(value).__module__)


def _settings_of(value: Any) -> set[str]:
    """What a module of PyTorch's own may read, such as a `Dropout`'s `training`. The user's code does not name it."""
    if not isinstance(value, torch.nn.Module) or not is_library(type(value).forward.__module__):
        return set()
    return {"_modules", *(name for name in vars(value) if not name.startswith("_"))}


def _imported_by(code: types.CodeType, package: str | None) -> list[types.ModuleType]:
    """The modules that import statements inside `code` may mean."""
    names = [own.argval for own in dis.get_instructions(code) if own.opname == "IMPORT_NAME"]
    meant = (full for name in names for full in (name, f"{package}.{name}".rstrip(".")))
    return [sys.modules[name] for name in meant if name in sys.modules]


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, _MAPPINGS) else [*container]


def _read(holder: Any, name: str) -> Any:
    """Runs no code of the user's, such as a property's."""
    if isinstance(holder, _BY_NAME):
        return holder.get(name, _ABSENT)
    if isinstance(holder, types.FunctionType | types.CellType):
        return _or_absent(getattr, holder, name)
    value = vars(holder).get(name, _ABSENT) if hasattr(holder, "__dict__") else _ABSENT
    if value is _ABSENT:
        value = inspect.getattr_static(holder, name, _ABSENT)
    if isinstance(value, types.MemberDescriptorType):
        return _or_absent(getattr, holder, name)
    if value is _ABSENT and isinstance(holder, torch.nn.Module):
        return _or_absent(torch.nn.Module.__getattr__, holder, name)
    return value


def _or_absent(read: Callable[[Any, str], Any], holder: Any, name: str) -> Any:
    try:
        return read(holder, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return _ABSENT
