"""Pointwise ops and constant tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from fusion_backend._torch import eager
from fusion_backend.ir import algebra, intervals
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term, apply, where
from fusion_backend.matching.lifting.array import RULES, Array, Call, Element, Indices, NoRule, rule


def _pointwise(function: Callable[..., Term], *names: str) -> Callable[[Call], Element]:
    """The rule for `function` of the named arguments."""
    return lambda call: lambda at: function(*(call.operand(getattr(call, name), at) for name in names))


def _primitive(op: str, *names: str, detail: Any = None) -> Callable[[Call], Element]:
    return _pointwise(lambda *args: apply(op, *args, detail=detail), *names)


_UNARY = "neg square abs sqrt rsqrt exp exp2 expm1 log log2 log1p sigmoid tanh erf sin cos"
RULES.update({op: _primitive(op, "x") for op in _UNARY.split()})
RULES.update({op: _primitive(op, "x", "other", detail=0.5) for op in ("maximum", "minimum")})
RULES.update(
    reciprocal=_pointwise(lambda x: 1.0 / x, "x"),
    silu=_pointwise(lambda x: x * apply("sigmoid", x), "x"),
    relu=_pointwise(lambda x: apply("maximum", x, 0, detail=0.0), "x"),
    leaky_relu=_pointwise(lambda x, slope: where(apply("gt", x, 0), x, x * slope), "x", "negative_slope"),
    log_sigmoid=_pointwise(
        lambda x: apply("minimum", x, 0, detail=0.5) - apply("log1p", apply("exp", -apply("abs", x))), "x"
    ),
    addcmul=_pointwise(lambda x, a, b, k: x + _scaled(a, k) * b, "x", "tensor1", "tensor2", "value"),
    addcdiv=_pointwise(lambda x, a, b, k: x + _scaled(a, k) / b, "x", "tensor1", "tensor2", "value"),
    rsub=_pointwise(lambda x, other, alpha: other - _scaled(x, alpha), "x", "other", "alpha"),
)


def _scaled(term: Term, factor: Term) -> Term:
    return term if factor.op == "const" and factor.detail == 1 else term * factor


def _by_count(op: str) -> Callable[[Call], Element]:
    """Integer division by a positive number, as in `position // page_size`."""

    def lift(call: Call) -> Element:
        counts = isinstance(call.other, int) and 0 < call.other < 2**30
        dtype = call.result_dtype
        if not counts or dtype.is_floating_point or call.other > torch.iinfo(dtype).max:
            raise NoRule
        wide = torch.promote_types(dtype, torch.int32)  # A byte would overflow on the way.
        return lambda at: apply(op, call.operand(call.x, at, wide), call.other)

    return lift


def _arithmetic(call: Call, function: Callable[..., Term], *names: str) -> Element:
    if call.result_dtype == torch.bool or call.get("rounding_mode"):
        raise NoRule
    return _pointwise(function, "x", *names)(call)


RULES.update(
    add=lambda call: _arithmetic(call, lambda x, y, alpha: x + _scaled(y, alpha), "other", "alpha"),
    sub=lambda call: _arithmetic(call, lambda x, y, alpha: x - _scaled(y, alpha), "other", "alpha"),
    mul=lambda call: _arithmetic(call, _scaled, "other"),
    div=lambda call: (
        _by_count("floor_divide")(call)
        if call.get("rounding_mode") == "floor"
        else _arithmetic(call, lambda x, y: x / y, "other")
    ),
    floor_divide=_by_count("floor_divide"),
    remainder=_by_count("remainder"),
)

POWERS: dict[float, Callable[[Term], Term]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}


@rule("pow")
def _pow(call: Call) -> Element:
    if not call.result_dtype.is_floating_point:
        raise NoRule
    if isinstance(call.exponent, int | float) and call.exponent in POWERS:
        return _pointwise(POWERS[call.exponent], "x")(call)
    return _primitive("pow", "x", "exponent")(call)


@rule("ldexp")
def _ldexp(call: Call) -> Element:
    """Where an integer's power of two is no normal float32, the result may still be one. So it takes several steps."""
    if call.result_dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NoRule
    if call.other.dtype.is_floating_point or not call.x.dtype.is_floating_point:
        return _pointwise(lambda x, other: x * apply("pow", 2.0, other), "x", "other")(call)

    def clamped(term: Term, limit: int) -> Term:
        return apply("minimum", apply("maximum", term, -limit, detail=0.5), limit, detail=0.5)

    def element(at: Indices) -> Term:
        term, exponent = call.x(at), tm.cast(call.other(at), torch.float32)
        [origin] = algebra.inline(
            [call.other(at)], lambda t: None if t.dtype.is_floating_point else algebra.opened(t)
        )
        steps = 2 if intervals.Interval(-252, 252).holds(intervals.of_term(origin)) else 3
        for _ in range(steps):
            step = clamped(exponent, 126)
            term, exponent = term * apply("exp2", step), exponent - step
        return term

    return element


@rule("gelu")
def _gelu(call: Call) -> Element:
    def gelu(x: Term) -> Term:
        if call.approximate == "tanh":
            return x * 0.5 * (1.0 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
        return x * 0.5 * (1.0 + apply("erf", x * math.sqrt(0.5)))

    return _pointwise(gelu, "x")(call)


@rule("softplus")
def _softplus(call: Call) -> Element:
    def softplus(x: Term, beta: Term, threshold: Term) -> Term:
        linear = apply("gt", _scaled(x, beta), threshold)
        return where(linear, x, apply("log1p", apply("exp", where(linear, 0.0, _scaled(x, beta)))) / beta)

    return _pointwise(softplus, "x", "beta", "threshold")(call)


@rule("clamp", "clamp_min", "clamp_max")
def _clamp(call: Call) -> Element:
    def element(at: Indices) -> Term:
        term = call.operand(call.x, at)
        for op, limit in (("maximum", call.get("min")), ("minimum", call.get("max"))):
            if limit is not None:
                share = eager.clamp_gradient_at_limit(isinstance(limit, Array))
                term = apply(op, term, call.operand(limit, at), detail=share)
        return term

    return element


@rule("nan_to_num")
def _nan_to_num(call: Call) -> Element:
    if not call.result_dtype.is_floating_point:
        return call.x
    largest = torch.finfo(call.result_dtype).max

    def replaced(x: Term) -> Term:
        finite = where(apply("eq", x, -math.inf), call.get("neginf", -largest), x)
        finite = where(apply("eq", x, math.inf), call.get("posinf", largest), finite)
        return where(apply("ne", x, x), call.get("nan", 0.0), finite)

    return _pointwise(replaced, "x")(call)


@rule("where")
def _where(call: Call) -> Element:
    if not hasattr(call, "other"):
        raise NoRule
    return lambda at: where(call.condition(at), call.operand(call.self, at), call.operand(call.other, at))


@rule("masked_fill")
def _masked_fill(call: Call) -> Element:
    return lambda at: where(call.mask(at), call.operand(call.value, at), call.x(at))


def _comparison(op: str) -> Callable[[Call], Element]:
    def compare(call: Call) -> Element:
        dtype = _compared_in(call)

        def side(value: Any, at: Indices) -> Term:
            """Eager converts a number, or a tensor of no dimensions, to `dtype` first: `255` is -1 beside int8."""
            term = call.operand(value, at, dtype)
            if dtype.is_floating_point:
                return _rounded(tm.cast(term, dtype) if isinstance(value, Array) and not value.rank else term)
            if term.op == "cast" and term.args[0].dtype.itemsize < dtype.itemsize:
                term = term.args[0]
            return tm.const(term.detail, torch.int64) if term.op == "const" else tm.cast(term, torch.int64)

        return lambda at: apply(op, side(call.x, at), side(call.other, at))

    return compare


def _compared_in(call: Call) -> torch.dtype:
    """PyTorch's promotion: a tensor of no dimensions, and then a number, counts only if it is of a higher kind."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != torch.bool)

    tiers = [[array.dtype for array in call.arrays if bool(array.rank) == ranked] for ranked in (True, False)]
    if not isinstance(call.other, Array | bool):
        tiers.append([torch.float32 if isinstance(call.other, float) else torch.int64])
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=kind)


def _float_test(test: Callable[[Term], Term]) -> Callable[[Call], Element]:
    return lambda call: lambda at: test(call.operand(call.x, at, torch.float32))


RULES.update(
    isnan=_float_test(lambda x: apply("ne", x, x)),
    isinf=_float_test(lambda x: apply("eq", apply("abs", x), math.inf)),
    isneginf=_float_test(lambda x: apply("eq", x, -math.inf)),
    isfinite=_float_test(lambda x: apply("lt", apply("abs", x), math.inf)),
)


def _rounded(term: Term) -> Term:
    if term.op == "const" and term.dtype.is_floating_point and term.dtype.itemsize < 4:
        return tm.cast(tm.const(term.detail, torch.float32), term.dtype)
    return term


def _logical(op: str, *names: str) -> Callable[[Call], Element]:
    def combine(call: Call) -> Element:
        if call.result_dtype != torch.bool:
            raise NoRule
        return _primitive(op, *names)(call)

    return combine


RULES.update({op: _comparison(op) for op in tm.COMPARISONS})
RULES.update({op: _logical(op, "x", "other") for op in ("logical_and", "logical_or")})
RULES["logical_not"] = _logical("logical_not", "x")


def _filled(value: Callable[[Call], Any]) -> Callable[[Call], Element]:
    return lambda call: lambda at: call.operand(value(call), at)


for _form in ("{}", "{}_like", "new_{}"):
    RULES[_form.format("zeros")] = RULES[_form.format("empty")] = _filled(lambda call: 0)
    RULES[_form.format("ones")] = _filled(lambda call: 1)
    RULES[_form.format("full")] = _filled(lambda call: call.fill_value)
RULES["scalar_tensor"] = _filled(lambda call: call.x)


@rule("arange")
def _arange(call: Call) -> Element:
    start, step = sympy.sympify(call.get("start", 0)), sympy.sympify(call.get("step", 1))
    if not (start.is_integer and step.is_integer):
        raise NoRule
    return lambda at: tm.cast(tm.index(ix.simplify(start + step * at[0])), call.result_dtype)


@rule("eye")
def _eye(call: Call) -> Element:
    return lambda at: tm.cast(apply("eq", tm.index(at[0]), tm.index(at[1])), call.result_dtype)


def _triangle(keeps: str) -> Callable[[Call], Element]:
    def lift(call: Call) -> Element:
        far = 2**62  # A diagonal past this says the same, and would wrap.
        diagonal = min(max(call.diagonal, -far), far) if isinstance(call.diagonal, int) else call.diagonal
        return lambda at: where(apply(keeps, tm.index(at[-1]), tm.index(at[-2] + diagonal)), call.x(at), 0)

    return lift


RULES.update(tril=_triangle("le"), triu=_triangle("ge"))
