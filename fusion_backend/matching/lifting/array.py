"""Arrays: tensors given as a function from indices to a term, and the rules that make them."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term

Indices: TypeAlias = Sequence[Expr]
Element: TypeAlias = Callable[[Indices], Term]


class NoRule(Exception):
    """This ATen call has no form in index notation."""


@dataclass(frozen=True)
class Array:
    shape: tuple[Expr, ...]
    dtype: torch.dtype
    element: Element

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __call__(self, indices: Indices) -> Term:
        """The element at `indices`, which broadcast from the right."""
        own = indices[len(indices) - self.rank :]
        pairs = zip(own, self.shape, strict=True)
        # A lookup into a dimension of size 1 stays, to be checked.
        return self.element(
            [i if n != 1 or (type(i) is tm.Lookup and i.size == 1) else ix.ZERO for i, n in pairs]
        )

    def dim(self, dim: int) -> int:
        return int(dim) % max(self.rank, 1)


class Call(types.SimpleNamespace):
    """An ATen call's arguments by name, with `Array`s for tensors.

    `x` is the first argument and `arrays` the tensor arguments. `shape` and `result_dtype` describe the
    first result, `shapes` all.
    """

    def get(self, name: str, default: Any = None) -> Any:
        value = getattr(self, name, None)
        return default if value is None else value

    def operand(self, value: Any, indices: Indices, dtype: torch.dtype | None = None) -> Term:
        """A tensor's element or a number, ready for arithmetic in `dtype`. Floats are not rounded to it."""
        dtype = dtype or self.result_dtype
        if isinstance(value, bool | int | float):
            return tm.const(value, dtype)
        term = value(indices) if isinstance(value, Array) else tm.as_number(value, dtype)
        return term if term.dtype.is_floating_point and dtype.is_floating_point else tm.cast(term, dtype)


# A rule gives the element function of each result; None for one that it cannot express.
Rule: TypeAlias = Callable[[Call], "Element | Sequence[Element | None]"]
RULES: dict[str, Rule] = {}
MOVES: set[str] = set()  # the ops that compute nothing: views, copies, gathers and casts


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def move(*names: str) -> Callable[[Rule], Rule]:
    """As `rule`, for ops that only choose which element to read."""
    MOVES.update(names)
    return rule(*names)


def replaced(indices: Indices, dim: int, *new: Expr) -> list[Expr]:
    return [*indices[:dim], *new, *indices[dim + 1 :]]


def fresh(sizes: Sequence[Expr], indices: Indices) -> tuple[Expr, ...]:
    """Axes for a reduction, distinct from those that `indices` depend on."""
    return ix.fresh_axes(sizes, frozenset().union(*(tm.index(i).free for i in indices)))
