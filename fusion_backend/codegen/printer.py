"""Index expressions, numbers, dtypes and prefetches as source text."""

from __future__ import annotations

import math
from collections.abc import Callable

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr

TRITON_TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float8_e4m3fn: "tl.float8e4nv",
    torch.float8_e5m2: "tl.float8e5",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
}


def number(value: float) -> str:
    if not math.isfinite(value):
        return f'float("{value}")'
    limits = torch.finfo(torch.float32)
    # Triton takes a literal outside float32's normal range for a float64.
    is_normal = value == 0 or limits.smallest_normal <= abs(value) <= limits.max
    mantissa, exponent = math.frexp(value)
    if is_normal and mantissa == 0.5 and exponent > 64:  # Its decimal digits would hide what it is.
        return f"(2.0**{exponent - 1})"
    return repr(value) if is_normal else f"tl.full([], {value!r}, tl.float32)"


def prefetch(pointers: str) -> str:
    """A statement that asks L2 for the lines at `pointers`, and does not wait for them."""
    instruction = '"prefetch.global.L2 [$1];", "=r,l"'
    return f"tl.inline_asm_elementwise({instruction}, [{pointers}], tl.int32, is_pure=False, pack=1)"


def expression(expr: Expr, name: Callable[[Expr], str] = str) -> str:
    """An integer expression in the syntax that Python and Triton share."""
    expr = sympy.sympify(expr)

    def operand(part: Expr) -> str:
        text = expression(part, name)
        return text if part.is_Atom or isinstance(part, ix.Least | ix.Greatest) else f"({text})"

    if expr.is_Atom:
        return str(expr) if expr.is_Integer else name(expr)
    if expr.is_Add:
        first, *others = sorted(ordered(expr), key=_is_negative)
        signed = (
            f"- {expression(-part, name)}" if _is_negative(part) else f"+ {expression(part, name)}"
            for part in others
        )
        return " ".join([expression(first, name), *signed])
    if expr.is_Mul:
        return " * ".join(
            map(operand, sorted(expr.args, key=lambda f: (not ix.axes_of(f), f.is_Number, str(f))))
        )
    if expr.is_Pow:
        return " * ".join([operand(expr.base)] * int(expr.exp))
    if isinstance(expr, ix.Least | ix.Greatest):
        arguments = ", ".join(expression(part, name) for part in expr.args)
        return f"{'min' if isinstance(expr, ix.Least) else 'max'}({arguments})"
    if isinstance(expr, ix.Quotient | ix.Remainder):
        return (" // " if isinstance(expr, ix.Quotient) else " % ").join(map(operand, expr.args))
    raise NotImplementedError(f"the size {expr} is not integer arithmetic")


def _is_negative(addend: Expr) -> bool:
    """Whether it reads better subtracted. Negating `-(a + b)` would lose its brackets."""
    return addend.as_coeff_Mul()[0].is_negative and not (-addend).is_Add


def ordered(total: Expr) -> list[Expr]:
    """The addends of a sum as a person writes them: run-time strides, large steps, small steps, constant."""

    def rank(addend: Expr) -> tuple[bool, bool, int, str]:
        step, rest = addend.as_coeff_Mul()
        return addend.is_Number, not rest.is_Mul, -abs(int(step)), str(rest)

    return sorted(sympy.Add.make_args(total), key=rank)
