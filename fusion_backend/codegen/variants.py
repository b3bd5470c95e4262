"""Chooses among an op's kernel variants, such as the tiles of a table.

With symbolic sizes the choice is arithmetic that the host does at each call. Every variant that some size takes is in
the plan, with its grid multiplied by a number that is 1 for the chosen one and 0 for the others.

A condition is an integer that is positive where it holds, and `1 - condition` is its negation. Products of zeros and
ones would do too, but Inductor multiplies them out.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr

Variant = TypeVar("Variant")

ALWAYS, NEVER = 1, 0


def at_least(a: Expr, b: Expr) -> Expr:
    return ALWAYS if b == 0 else a - b + 1


def at_most(a: Expr, limit: Expr | None) -> Expr:
    return ALWAYS if limit is None else limit - a + 1


def all_of(*conditions: Expr) -> Expr:
    if any(ix.is_static(condition) and condition <= 0 for condition in conditions):
        return NEVER
    unknown = [condition for condition in conditions if not ix.is_static(condition)]
    return functools.reduce(ix.least, unknown) if unknown else ALWAYS


def first_fitting(
    candidates: Iterable[tuple[Variant, Expr]], when: Expr = ALWAYS
) -> Iterator[tuple[Variant, Expr]]:
    """Each variant that is, for some sizes, the first whose condition holds; with 1 for those sizes and else 0.

    None is chosen unless `when` holds. A generator of `candidates` is read no further than needed.
    """
    remaining, undecided = iter(candidates), all_of(when)
    while undecided != NEVER and (candidate := next(remaining, None)):
        variant, fits = candidate
        if (active := ix.greatest(0, ix.least(1, all_of(undecided, fits)))) != 0:
            yield variant, active
        undecided = all_of(undecided, 1 - fits)
