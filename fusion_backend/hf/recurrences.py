"""Picks the functions of a `transformers` model that are offered whole to the pattern `recurrence`."""

from __future__ import annotations

import dis
import functools
import types

_MODELS = ("transformers.models.", "transformers_modules.")  # The second holds code from the Hub.
_PRODUCTS = {"sum", "matmul", "bmm", "einsum", "@"}


def pattern_for(function: types.FunctionType) -> str | None:
    """This only spares the other functions a trial. What a function computes decides whether it fuses."""
    is_the_models = function.__globals__.get("__name__", "").startswith(_MODELS)
    return "recurrence" if is_the_models and _may_scan(function.__code__) else None


@functools.cache
def _may_scan(code: types.CodeType) -> bool:
    """Whether it is no method, and has an exponential beside a cumulative sum, or beside a loop and a product."""
    words = {word for step in dis.get_instructions(code) for word in (step.opname, step.argrepr)} | set(
        code.co_names
    )
    scans = "cumsum" in words or ("FOR_ITER" in words and bool(words & _PRODUCTS))
    return "." not in code.co_qualname and "exp" in words and scans
