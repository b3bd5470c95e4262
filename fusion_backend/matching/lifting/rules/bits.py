"""The bits of integers: masks, shifts, and views as another dtype."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term, apply, where
from fusion_backend.matching.lifting.array import RULES, Call, Element, Indices, NoRule, Rule

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_OF_BYTES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _binary(function: Callable[[Term, Term], Term], of_booleans: str | None = None) -> Rule:
    def lift(call: Call) -> Element:
        def element(at: Indices) -> Term:
            a, b = call.operand(call.x, at), call.operand(call.other, at)
            return apply(of_booleans, a, b) if of_booleans and a.dtype == torch.bool else function(a, b)

        if call.result_dtype not in (*_INTEGERS, *[torch.bool] * bool(of_booleans)):
            raise NoRule
        return element

    return lift


def _commuting(op: str) -> Callable[[Term, Term], Term]:
    return lambda a, b: apply(op, b, a) if a.op == "const" else apply(op, a, b)


def _shift(op: str) -> Callable[[Term, Term], Term]:
    """PyTorch shifts every bit out for an amount that is negative or too large. In Triton that is undefined."""

    def shifted(x: Term, amount: Term) -> Term:
        size = 8 * x.dtype.itemsize
        emptied = (
            apply(op, x, size - 1) if op == "shift_right" and x.dtype.is_signed else tm.const(0, x.dtype)
        )
        if amount.op == "const":
            return apply(op, x, amount) if 0 <= amount.detail < size else emptied
        return where(apply("eq", apply("bitwise_and", amount, -size), 0), apply(op, x, amount), emptied)

    return shifted


def _not(call: Call) -> Element:
    if call.result_dtype == torch.bool:
        return lambda at: apply("logical_not", call.x(at))
    return lambda at: apply("bitwise_xor", call.x(at), -1)


RULES.update(
    bitwise_and=_binary(_commuting("bitwise_and"), "logical_and"),
    bitwise_or=_binary(_commuting("bitwise_or"), "logical_or"),
    bitwise_xor=_binary(_commuting("bitwise_xor"), "ne"),
    bitwise_not=_not,
)
for _side in ("left", "right"):
    # `lift` drops one `_` from a name, as the mark of an op that works in place.
    _names = f"bitwise_{_side}_shift", f"__{_side[0]}shift_", f"__i{_side[0]}shift_"
    RULES.update(dict.fromkeys(_names, _binary(_shift(f"shift_{_side}"))))


def reinterpreted(call: Call) -> Element:
    """`x.view(dtype)`. Only of integers: the bits of a float depend on roundings that a kernel may skip."""
    source, target = call.x.dtype, call.result_dtype
    if source not in _INTEGERS or target == torch.bool or target.itemsize > 4:
        raise NoRule

    def element(at: Indices) -> Term:
        if (count := target.itemsize // source.itemsize) > 1:
            parts = [call.x([*at[:-1], ix.simplify(count * at[-1] + part)]) for part in range(count)]
        elif (count := source.itemsize // target.itemsize) > 1:
            amount = tm.cast(tm.index(8 * target.itemsize * ix.mod(at[-1], count)), source)
            word = call.x([*at[:-1], ix.floordiv(at[-1], count)])
            parts = [tm.cast(apply("shift_right", word, amount), _OF_BYTES[target.itemsize])]
        else:
            parts = [call.x(at)]
        is_cast = len(parts) == 1 and target in _INTEGERS
        return tm.cast(parts[0], target) if is_cast else apply("bitcast", *parts, dtype=target)

    return element
