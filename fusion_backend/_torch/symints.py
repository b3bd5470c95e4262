"""What Dynamo knows and guards about symbolic sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv

from fusion_backend._torch import eager


def guard_value(number: Any) -> None:
    """Makes Dynamo recompile when a symbolic number takes another value."""
    torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def is_declared(size: Any, ranged: bool = False) -> bool:
    """Whether the user marked a symbol of `size` as dynamic, so that fixing it is an error.

    If `ranged`, whether they gave it a range. Any guard on it is then an error.
    """
    if not isinstance(size, torch.SymInt):
        return False
    kinds = torch.fx.experimental.symbolic_shapes
    return any(
        kinds.free_symbols(tracked.fake.shape[dim]) & kinds.free_symbols(size)
        for tracked in size.node.shape_env.tracked_fakes or ()
        for dim, mark in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", None) or ())
        if mark and not mark.warn_only and (not ranged or isinstance(mark, kinds.StrictMinMaxConstraint))
    )


def is_at_most(size: Any, limit: int) -> bool:
    """Guards the answer. For a size with a declared range, it is whether all of that range is."""
    if is_declared(size, ranged=True):
        return torch.fx.experimental.symbolic_shapes.statically_known_true(size <= limit)
    return bool(size <= limit)


def symbol_as_size(symbol: Any, beside: torch.SymInt) -> tuple[Any, int | None]:
    """A symbol of the same graph as `beside`, as a SymInt, and its value when traced."""
    shapes = beside.node.shape_env
    value = shapes.backed_var_to_val.get(symbol)
    value = None if value is None else int(value)
    return shapes.create_symintnode(symbol, hint=value), value


def unfolded(size: Any) -> tuple[Any, int] | None:
    """For a size `s // n` that a reshape has split off `s`: `s` as a SymInt, and `n`."""
    expr = eager.as_expr(size)
    if not (isinstance(expr, FloorDiv) and expr.args[0].is_Symbol and expr.args[1].is_Integer):
        return None
    (symbol, n), exact = expr.args, {remainder.args for remainder in size.node.shape_env.divisible}
    whole, value = symbol_as_size(symbol, size)
    return (whole, int(n)) if exact & {(symbol, n), (symbol, expr)} and value and value % n == 0 else None
