"""Keys: an op written out in full, as a string that stands for it in a graph.

A key is `fusion2.<source>.<table>`. `source` is a hash of this package. `table` is JSON, compressed: one row for
each distinct value in the op, which names its parts by their row numbers. The last row is the op. So unequal ops
have unequal keys, and another process can make the op again from its key. So can another version of this package,
if the op holds none of its classes.

Keys are stored in caches and exported programs, so reading one must not run code that it chooses. It imports
nothing, makes only plain values, terms, index expressions, enums and frozen dataclasses, and holds no text but
single words. Any other value is written as a hash: that tells ops apart, but cannot be read back.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import enum
import functools
import hashlib
import json
import pickle
import re
import sys
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm

FORMAT = "fusion2"
_FORMATS = ("fusion1", FORMAT)  # They write the values of `_LASTING` alike.

_PACKAGE = Path(__file__).parent.parent
_WORD = re.compile(r"\w*", re.ASCII)
_ARITHMETIC = (sympy.Add, sympy.Mul, sympy.Pow, ix.Quotient, ix.Remainder, ix.Least, ix.Greatest)
_LARGEST_TABLE = 2**26  # bytes

# The kinds of row that users' exported ops may hold. No release may change how these are written, nor `_class_name`.
_LASTING = {
    "constant", "float", "word", "tuple", "list", "frozenset", "set", "dict", "dtype", "symbol", "number", "arithmetic",
    "enum", "dataclass", "namedtuple", "hashed",
}  # fmt: skip

Row = tuple[Any, ...]  # a kind, a number or text, and row numbers


def encode(op: object) -> str:
    table = _Table()
    table.add(op)
    return _packed([*table.rows])


def renewed(key: str) -> str:
    """The key that this version gives the same op. Raises a `ValueError` if it may mean something else here."""
    if key.startswith(f"{FORMAT}.{package_digest()}."):
        return key
    if (name := key.partition(".")[0]) not in _FORMATS:
        raise ValueError(
            f"this version of fusion-backend does not know its format, {name[:20]!r}. Upgrade it"
        )
    with reading():
        table = rows(key)
        ours = [*filter(None, (_our_class(kind, detail) for kind, detail, *_ in table))]
    if ours:
        raise ValueError(
            f"it was saved by another version of fusion-backend, and holds that version's {ours[-1]}. "
            "Export or compile it again"
        )
    return _packed(table)


def decode(key: str) -> object:
    """The op that has this key of this version. Raises a `ValueError` that says why, if this process cannot make it."""
    values: list[Any] = []
    with reading():
        for kind, detail, *parts in rows(key):
            values.append(_READERS[kind](detail, *(values[part] for part in parts)))
        return values[-1]


def rows(key: str) -> list[Row]:
    return json.loads(
        zlib.decompressobj().decompress(base64.urlsafe_b64decode(key.split(".")[2]), _LARGEST_TABLE)
    )


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Inside, an unforeseen error means that the key is damaged."""
    try:
        yield
    except _Unreadable:
        raise
    except Exception as error:
        raise ValueError(f"its key is damaged ({type(error).__name__}: {error})") from error


def _packed(table: list[Row]) -> str:
    packed = zlib.compress(json.dumps(table, separators=(",", ":")).encode())
    return f"{FORMAT}.{package_digest()}.{base64.urlsafe_b64encode(packed).decode()}"


def _our_class(kind: str, detail: Any) -> str | None:
    """The name of the class that a row stands for, if that is one of this package's."""
    if kind not in _LASTING:
        return kind.title().replace("_", "")
    if kind == "arithmetic" and detail not in ("Add", "Mul", "Pow"):
        return detail
    is_ours = kind in ("enum", "dataclass", "namedtuple") and detail.startswith("fusion_backend.")
    return detail.split(":")[1] if is_ours else None


@functools.cache
def package_digest() -> str:
    """A hash of all of this package's source, templates and tile tables."""
    folders = [
        _PACKAGE,
        _PACKAGE / "lowerings",
        _PACKAGE / "patterns",
    ]  # A search does not follow these links.
    files = {
        path for folder in folders for kind in ("py", "jinja", "json") for path in folder.rglob(f"*.{kind}")
    }
    return _digest(path.read_bytes() for path in sorted(files))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


class _Table:
    def __init__(self) -> None:
        self.rows: dict[Row, int] = {}
        self._seen: dict[int, tuple[object, int]] = {}  # by `id`, with the value so that it keeps its `id`

    def add(self, value: Any) -> int:
        """The number of `value`'s row, which comes after those of its parts."""
        if id(value) not in self._seen:
            is_term = isinstance(value, tm.Term)  # A term may be too deep to recurse on.
            for part in tm.walk([value], self._new_arguments) if is_term else [value]:
                kind, detail, *parts = _described(part)
                row = (kind, detail, *map(self.add, parts))
                self._seen[id(part)] = part, self.rows.setdefault(row, len(self.rows))
        return self._seen[id(value)][1]

    def _new_arguments(self, term: tm.Term) -> list[tm.Term]:
        return [arg for arg in term.args if id(arg) not in self._seen]


def _described(value: Any) -> Row:
    """The kind of `value`, a number or text, and its parts. `_READERS` undoes this."""
    kind: Any = type(value)
    if value is None or kind in (bool, int):
        return "constant", json.dumps(value)
    if kind is float:
        return "float", value.hex()
    if kind is str and _WORD.fullmatch(value):
        return "word", value
    if kind in (tuple, list):
        return kind.__name__, None, *value
    if kind in (frozenset, set):
        return kind.__name__, None, *sorted(value, key=encode)
    if kind is dict:
        return "dict", None, *value.items()
    if kind is torch.dtype:
        return "dtype", str(value).removeprefix("torch.")
    if kind is tm.Term:
        return "term", None, value.op, value.dtype, value.detail, *value.args
    if kind in (tm.Lookup, tm.SafeLookup):
        return "lookup" if kind is tm.Lookup else "safe_lookup", None, value.term, value.size
    if kind is ix.Axis:
        return "axis", None, value.name, value.size
    if kind is sympy.Symbol:
        return "symbol", None, value.name, _assumptions(value)
    if isinstance(value, sympy.Rational):
        return "number", None, int(value.p), int(value.q)
    if kind in _ARITHMETIC:
        return "arithmetic", kind.__name__, *value.args
    if isinstance(value, enum.Enum):
        return "enum", _class_name(kind), value.value
    if "__dataclass_fields__" in vars(kind):
        return "dataclass", _class_name(kind), *(getattr(value, f.name) for f in dataclasses.fields(value))
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", _class_name(kind), *value
    parts = value.args if isinstance(value, sympy.Basic) else ()
    return "hashed", f"{kind.__name__} {_state_digest(kind, value)}", *parts


def _assumptions(symbol: sympy.Symbol) -> dict[str, bool] | None:
    """None for those of a size."""
    return None if symbol == ix.size_symbol(symbol.name) else dict(sorted(symbol.assumptions0.items()))


def _state_digest(kind: Any, value: object) -> str:
    """Of its class, its `repr` and, since that may round or leave things out, its pickled state."""
    parts = [_class_name(kind).encode(), repr(value).encode()]
    with contextlib.suppress(Exception):  # A lambda has no such state, for one.
        parts.append(pickle.dumps(value))
    return _digest(parts)


_classes: dict[str, type] = {}


@functools.cache
def _class_name(kind: type) -> str:
    """`module:name:version`. The version of a user's class covers its source and the templates beside that."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _imported(name) is kind and _classes.setdefault(name, kind) is kind:
        with contextlib.suppress(OSError, AttributeError):
            bases = {base.__module__ for base in kind.__mro__}
            files = {Path(str(sys.modules[base].__file__)) for base in bases if not _is_library(base)}
            files |= {template for file in files for template in file.parent.glob("*.jinja")}
            return f"{name}:{_digest(file.read_bytes() for file in sorted(files)) if files else ''}"
    # Defined in a function, at a prompt or for a second time: its name and source do not tell what it does.
    return f"{name}:{uuid.uuid4().hex}"


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in {"fusion_backend", "torch", "sympy", "numpy", *sys.stdlib_module_names}


def _imported(name: str) -> Any:
    module, path, *_ = name.split(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)
    return found


class _Unreadable(ValueError):
    pass


def _class(name: str) -> Any:
    shown = ".".join(name.split(":")[:2])
    if not isinstance(kind := _imported(name), type):
        raise _Unreadable(
            f"it needs the class {shown}. Define that at the top of a module, and import it first"
        )
    if _class_name(kind) != name:
        raise _Unreadable(f"the source of {shown} has changed since it was saved. Export or compile it again")
    return kind


def _dataclass(name: str, *values: Any) -> Any:
    if not (kind := _class(name)).__dataclass_params__.frozen:
        raise _Unreadable(f"{kind.__name__} is not frozen. Make it a frozen dataclass")
    fields = zip(dataclasses.fields(kind), values, strict=True)
    return kind(**{field.name: value for field, value in fields if field.init})


def _hashed(description: str, *parts: Any) -> Any:
    raise _Unreadable(
        f"it holds a {description.split()[0]} that a key cannot store. Call an equal op in this process first"
    )


def _checked(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind) or (kind is str and not _WORD.fullmatch(value)):
        raise TypeError(f"{value!r} cannot stand here")
    return value


_READERS: dict[str, Callable[..., Any]] = {
    "constant": lambda text: (
        {"null": None, "true": True, "false": False}[text] if text.isalpha() else int(text)
    ),
    "float": float.fromhex,
    "word": lambda text: _checked(text, str),
    "tuple": lambda _, *items: items,
    "list": lambda _, *items: list(items),
    "frozenset": lambda _, *items: frozenset(items),
    "set": lambda _, *items: set(items),
    "dict": lambda _, *items: dict(items),
    "dtype": lambda name: _checked(vars(torch)[name], torch.dtype),
    "term": lambda _, op, dtype, detail, *args: tm.Term(op, args, dtype, detail),
    "lookup": lambda _, term, size: tm.Lookup(term, size),
    "safe_lookup": lambda _, term, size: tm.SafeLookup(term, size),
    "axis": lambda _, name, size: ix.Axis(name, size),
    "symbol": lambda _, name, facts: ix.size_symbol(name) if facts is None else sympy.Symbol(name, **facts),
    "number": lambda _, p, q: sympy.Rational(p, q),
    "arithmetic": lambda name, *args: {kind.__name__: kind for kind in _ARITHMETIC}[name](*args),
    "enum": lambda name, value: _checked(_class(name), enum.EnumType)(value),
    "dataclass": _dataclass,
    "namedtuple": lambda name, *items: tuple.__new__(_class(name), items),
    "hashed": _hashed,
}
