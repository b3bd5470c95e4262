"""The pointwise operations: how each runs in Triton and in PyTorch, and its derivative."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.ir.term import COMPARISONS, Operand, Term, apply, where, wrapped


@dataclass(frozen=True)
class Pointwise:
    """`triton` formats the arguments. `gradients(g, y, *args)` gives one per argument, or None."""

    triton: str
    torch: Callable[..., Any]
    gradients: Callable[..., Sequence[Operand | None]] | None = None


def _extreme(better: str) -> Callable[..., Sequence[Term]]:
    def gradients(g: Term, y: Term, a: Term, b: Term) -> Sequence[Term]:
        tie = apply("eq", a, b)
        return (
            where(tie, g * y.detail, where(apply(better, b, a), 0.0, g)),
            where(tie, g * (1 - y.detail), where(apply(better, a, b), 0.0, g)),
        )

    return gradients


def _pow_gradients(g: Term, y: Term, a: Term, b: Term) -> Sequence[Term]:
    at_zero = apply("logical_and", apply("eq", a, 0.0), apply("ge", b, 0.0))
    return (
        where(apply("eq", b, 0.0), 0.0, g * b * apply("pow", a, b - 1.0)),
        where(at_zero, 0.0, g * y * apply("log", a)),
    )


def _abs_gradients(g: Term, y: Term, a: Term) -> Sequence[Term]:
    return [where(apply("gt", a, 0.0), g, where(apply("lt", a, 0.0), -g, g * 0.0))]


POINTWISE: dict[str, Pointwise] = {
    "add": Pointwise("{0} + {1}", torch.add, lambda g, y, a, b: [g, g]),
    "sub": Pointwise("{0} - {1}", torch.sub, lambda g, y, a, b: [g, -g]),
    "mul": Pointwise("{0} * {1}", torch.mul, lambda g, y, a, b: [g * b, g * a]),
    "div": Pointwise("{0} / {1}", torch.div, lambda g, y, a, b: [g / b, -(g / b * y)]),
    "neg": Pointwise("-1 * {0}", torch.neg, lambda g, y, a: [-g]),  # Triton's -x is 0 - x, which loses -0.0
    "square": Pointwise("{0} * {0}", torch.square, lambda g, y, a: [g * (a * 2.0)]),
    "abs": Pointwise("tl.abs({0})", torch.abs, _abs_gradients),
    "sqrt": Pointwise("tl.sqrt_rn({0})", torch.sqrt, lambda g, y, a: [g / (y * 2.0)]),
    # The root in a vector norm, whose gradient PyTorch takes as 0 at 0.
    "norm_root": Pointwise(
        "tl.sqrt_rn({0})",
        lambda a: torch.where(a == 0, 0.0, torch.where(a == 0, 1.0, a).sqrt()),
        lambda g, y, a: [where(apply("eq", a, 0.0), 0.0, g / (y * 2.0))],
    ),
    "rsqrt": Pointwise("tl.rsqrt({0})", torch.rsqrt, lambda g, y, a: [g * -0.5 * (y * y * y)]),
    "pow": Pointwise("libdevice.pow({0}, {1})", torch.pow, _pow_gradients),
    "exp": Pointwise("tl.exp({0})", torch.exp, lambda g, y, a: [g * y]),
    "exp2": Pointwise("tl.exp2({0})", torch.exp2, lambda g, y, a: [g * y * math.log(2)]),
    "expm1": Pointwise("libdevice.expm1({0})", torch.expm1, lambda g, y, a: [g * (y + 1.0)]),
    "log": Pointwise("tl.log({0})", torch.log, lambda g, y, a: [g / a]),
    "log2": Pointwise("tl.log2({0})", torch.log2, lambda g, y, a: [g / (a * math.log(2))]),
    "log1p": Pointwise("libdevice.log1p({0})", torch.log1p, lambda g, y, a: [g / (a + 1.0)]),
    "sigmoid": Pointwise("tl.sigmoid({0})", torch.sigmoid, lambda g, y, a: [g * (y * (1.0 - y))]),
    "tanh": Pointwise("libdevice.tanh({0})", torch.tanh, lambda g, y, a: [g * (1.0 - y * y)]),
    # One instruction, good to 11 bits: for a result that the user rounds to bfloat16.
    "rough_tanh": Pointwise(
        'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [{0}], tl.float32, is_pure=True, pack=1)',
        torch.tanh,
        lambda g, y, a: [g * (1.0 - y * y)],
    ),
    "erf": Pointwise(
        "tl.erf({0})", torch.erf, lambda g, y, a: [g * apply("exp", -(a * a)) * (2 / math.sqrt(math.pi))]
    ),
    "sin": Pointwise("tl.sin({0})", torch.sin, lambda g, y, a: [g * apply("cos", a)]),
    "cos": Pointwise("tl.cos({0})", torch.cos, lambda g, y, a: [-(g * apply("sin", a))]),
    "maximum": Pointwise("tl.maximum({0}, {1}, tl.PropagateNan.ALL)", torch.maximum, _extreme("gt")),
    "minimum": Pointwise("tl.minimum({0}, {1}, tl.PropagateNan.ALL)", torch.minimum, _extreme("lt")),
    "where": Pointwise(
        "tl.where({0}, {1}, {2})",
        torch.where,
        lambda g, y, c, a, b: [None, where(c, g, 0.0), where(c, 0.0, g)],
    ),
    # Of integers, by a positive number. Triton's own round towards zero.
    "floor_divide": Pointwise("tl.where({0} % {1} < 0, -1, 0) + {0} // {1}", torch.floor_divide),
    "remainder": Pointwise("({0} % {1} + {1}) % {1}", torch.remainder),
    "bitwise_and": Pointwise("{0} & {1}", torch.bitwise_and),
    "bitwise_or": Pointwise("{0} | {1}", torch.bitwise_or),
    "bitwise_xor": Pointwise("{0} ^ {1}", torch.bitwise_xor),
    # (a & b) ^ c of int32, in one instruction. The compiler takes two where `b` and `c` are constants.
    "mask_and_flip": Pointwise(
        'tl.inline_asm_elementwise("lop3.b32 $0, $1, {1}, {2}, 0x6a;", "=r,r", [{0}], tl.int32, is_pure=True, pack=1)',
        lambda a, b, c: a & b ^ c,
    ),
    # 2²³ + 128 + a for an int8, as a float32: it moves four bytes at a time under that exponent.
    "biased_byte": Pointwise(
        'tl.inline_asm_elementwise("{{ .reg .b32 n; xor.b32 n, $4, 0x80808080;'
        + "".join(f" prmt.b32 ${at}, n, 0x4b000000, 0x744{at};" for at in range(4))
        + ' }}", "=r,=r,=r,=r,r", [{0}], tl.float32, is_pure=True, pack=4)',
        lambda a: a.float() + (2**23 + 128),
    ),
    # By less than the number of bits.
    "shift_left": Pointwise("{0} << {1}", torch.bitwise_left_shift),
    "shift_right": Pointwise("{0} >> {1}", torch.bitwise_right_shift),
    "lt": Pointwise("{0} < {1}", torch.lt),
    "le": Pointwise("{0} <= {1}", torch.le),
    "gt": Pointwise("{0} > {1}", torch.gt),
    "ge": Pointwise("{0} >= {1}", torch.ge),
    "eq": Pointwise("{0} == {1}", torch.eq),
    "ne": Pointwise("{0} != {1}", torch.ne),
    "logical_and": Pointwise("{0} & {1}", torch.logical_and),
    "logical_or": Pointwise("{0} | {1}", torch.logical_or),
    "logical_not": Pointwise("{0} == 0", torch.logical_not),
    "detach": Pointwise("{0}", torch.detach),
}

_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    **dict.fromkeys(("cast", "detach"), int),
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "shift_left": lambda a, b: a << b % 64, "shift_right": lambda a, b: a >> b % 64,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "maximum": max, "minimum": min,
    "where": lambda condition, a, b: a if condition else b,
}  # fmt: skip


def on_integers(term: Term, args: Sequence[int | None]) -> int | None:
    """The value of `term` for these values of its arguments, if it is an integer that its dtype is sure to hold."""
    if term.op == "const":
        value = int(term.detail) if term.detail % 1 == 0 else None
    else:
        value = None if None in args or term.op not in _ON_INTEGERS else _ON_INTEGERS[term.op](*args)
    if value is None or term.dtype.is_floating_point:
        return value if value is not None and abs(value) <= 256 and term.dtype.itemsize > 1 else None
    return bool(value) if term.dtype == torch.bool else wrapped(value, term.dtype)
