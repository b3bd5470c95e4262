"""`register_pattern`: a pattern written as plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fusion_backend import registry

Function = TypeVar("Function", bound=Callable[..., Any])

PRIORITY = 10  # After the large built-in patterns, and before a bare contraction.


def register_pattern(
    *,
    name: str | None = None,
    example_inputs: Callable[[], Sequence[Any]],
    replacement: Callable[..., Any],
    when: Callable[..., bool | str] | None = None,
) -> Callable[[Function], Function]:
    """Replaces the decorated function's computation, however it is spelt, with a call of `replacement`.

    `example_inputs()` returns arguments to trace the pattern with. Python numbers among them are
    captured from the user's graph. `when` gets the arguments, as fake tensors, and returns True to
    replace, or else False or the reason to report. `name` defaults to the function's.
    """
    functions = {"example_inputs": example_inputs, "replacement": replacement, "when": when or bool}
    for label, value in functions.items():
        if not callable(value):
            raise TypeError(f"{label} must be callable, not {type(value).__name__}")

    def register(function: Function) -> Function:
        from fusion_backend.matching.by_example.formula import Formula
        from fusion_backend.matching.by_example.search import FormulaSearch
        from fusion_backend.matching.by_example.signature import Signature

        own_name = function.__name__ if name is None else name
        signature = Signature(own_name, example_inputs)
        formula = Formula(own_name, signature.flat(function), signature.examples, signature.labels)
        search = FormulaSearch(formula.variants(), signature.flat(replacement), when and signature.flat(when))
        registry.register_search(own_name, priority=PRIORITY)(search)
        return function

    return register
