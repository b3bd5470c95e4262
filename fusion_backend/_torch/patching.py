"""Changes to PyTorch's objects that raise where they would otherwise do nothing."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any


def replace(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute that PyTorch reads. If a version has renamed it, plain assignment would go unnoticed."""
    if not hasattr(owner, name):
        raise AttributeError(
            f"this version of PyTorch has no {type(owner).__name__}.{name} for fusion-backend to patch"
        )
    setattr(owner, name, value)


def replace_text(text: str, old: str, new: str) -> str:
    """Edits the first `old` in code that Inductor has generated."""
    if old not in text:
        raise ValueError(f"this version of Inductor generates no {old!r} for fusion-backend to patch")
    return text.replace(old, new, 1)


@contextlib.contextmanager
def configured(config: Any, changes: Mapping[str, Any]) -> Iterator[None]:
    """`config.patch(changes)` for a hot path: each `patch` defines a class for the collector to free."""
    before = {name: getattr(config, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(config, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(config, name, value)
