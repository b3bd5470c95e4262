"""Index arithmetic: sympy expressions over axes whose ranges are known."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import sympy

Expr: TypeAlias = Any  # a sympy expression, or an int where one is passed in
ZERO = sympy.Integer(0)
Function = TypeVar("Function", bound=Callable[..., Any])


def _cached(function: Function) -> Function:
    """`lru_cache` for a function that takes lists. Sympy is slow, and a graph repeats its index arithmetic."""
    cached = functools.lru_cache(maxsize=8192)(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return function(*args, **kwargs)
        return cached(*[tuple(arg) if isinstance(arg, list) else arg for arg in args])

    return cast(Function, call)


class Axis(sympy.Symbol):
    """An index that runs over `range(size)`."""

    size: Expr

    def __new__(cls, name: str, size: Expr) -> Axis:
        # A subclass adds to the object that it gets, so it cannot share one.
        return (_shared_axis if cls is Axis else _new_axis)(cls, name, sympy.sympify(size))

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self.size)


def _new_axis(cls: type[Axis], name: str, size: Expr) -> Axis:
    axis = sympy.Symbol.__xnew__(cls, name, integer=True, nonnegative=True)
    axis.size = size
    return axis


# Sets and dicts find the same object at once. To compare two equal ones, they must ask sympy.
_shared_axis: Callable[..., Axis] = functools.lru_cache(maxsize=8192)(_new_axis)


class _Integral(sympy.Function):
    """An integer function that sympy leaves alone."""

    is_integer = True

    def _eval_expand_basic(self, **hints: Any) -> Expr:
        return self


class Quotient(_Integral):
    """`a // b` for `a >= 0`. Build it with `floordiv`."""


class Remainder(_Integral):
    """`a % b` for `a >= 0`. Build it with `mod`."""


class Least(_Integral):
    """The smaller of two sizes. Build it with `least`."""


class Greatest(_Integral):
    """The larger of two sizes. Build it with `greatest`."""


def size_symbol(name: str) -> Expr:
    """A size that is known only at run time."""
    return sympy.Symbol(name, integer=True, positive=True)


def is_static(*sizes: Expr) -> bool:
    return all(sympy.sympify(size).is_Integer for size in sizes)


def numel(shape: Iterable[Expr]) -> Expr:
    return sympy.sympify(math.prod(shape))


def extent(axes: Iterable[Axis]) -> Expr:
    """How many points `axes` span."""
    return numel(axis.size for axis in axes)


def least(a: Expr, b: Expr) -> Expr:
    return sympy.Integer(min(a, b)) if is_static(a, b) else Least(a, b)


def greatest(a: Expr, b: Expr) -> Expr:
    return sympy.Integer(max(a, b)) if is_static(a, b) else Greatest(a, b)


def exceeds(a: Expr, b: Expr) -> Expr:
    """1 if `a > b`, else 0."""
    return least(1, greatest(0, a - b))


def ceildiv(a: Expr, b: Expr) -> Expr:
    if b == 1:
        return sympy.sympify(a)
    return sympy.Integer(-(-a // b)) if is_static(a, b) else Quotient(a + b - 1, b)


@functools.lru_cache(maxsize=8192)
def axes_of(*indices: Expr) -> frozenset[Axis]:
    return frozenset(s for index in indices for s in index.free_symbols if isinstance(s, Axis))


def by_name(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: (len(axis.name), axis.name)))


def axes_for(shape: Sequence[Expr], prefix: str = "i") -> tuple[Expr, ...]:
    """One index per dimension. A dimension of size 1 has only the index 0."""
    return tuple(ZERO if size == 1 else Axis(f"{prefix}{dim}", size) for dim, size in enumerate(shape))


def fresh_axes(sizes: Sequence[Expr], taken: Iterable[Axis] = ()) -> tuple[Expr, ...]:
    """Indices named `r0`, `r1`, ..., lowest free name first.

    This rule gives equal reductions equal names. It also lays a hole out in a kernel, where
    each name is one dimension of the tile.
    """
    used = {axis.name for axis in taken}
    names = (name for slot in itertools.count() if (name := f"r{slot}") not in used)
    return tuple(ZERO if size == 1 else Axis(next(names), size) for size in sizes)


def is_fresh(index: Expr) -> bool:
    """Whether `index` is an axis with a name that `fresh_axes` gives."""
    return isinstance(index, Axis) and index.name[0] == "r" and index.name[1:].isdigit()


@functools.lru_cache(maxsize=8192)
def addends(index: Expr) -> dict[Expr, Expr]:
    """`index` as {the part that varies: its coefficient}; the constant stands under 1."""
    found: dict[Expr, Expr] = {}
    for addend in sympy.Add.make_args(sympy.expand_mul(index, deep=False) if index.is_Mul else index):
        if addend.is_Mul and any(f.is_Add for f in addend.args):
            parts = addends(addend).items()
        else:
            varying = sympy.Mul(*(f for f in sympy.Mul.make_args(addend) if axes_of(f)))
            parts = {varying: addend / varying}.items()
        for part, coefficient in parts:
            found[part] = found.get(part, ZERO) + coefficient
    return {part: coefficient for part, coefficient in found.items() if coefficient != 0}


def _total(parts: Mapping[Expr, Expr]) -> Expr:
    return sympy.Add(
        *(c * part for part, coefficient in parts.items() for c in sympy.Add.make_args(coefficient))
    )


@functools.lru_cache(maxsize=8192)
def bounds(index: Expr) -> tuple[Expr, Expr]:
    """The least and the greatest value that `index` can take, or wider."""
    if isinstance(index, Axis):
        return ZERO, index.size - 1
    if not axes_of(index):
        return index, index
    if isinstance(index, Remainder):
        return ZERO, index.args[1] - 1
    if isinstance(index, Quotient):
        high, divisor = bounds(index.args[0])[1], index.args[1]
        if (count := exact_quotient(high + 1, divisor)) is not None:
            return ZERO, count - 1
        most = high // divisor  # Where sympy cannot divide, it leaves a `floor` of fractions.
        return ZERO, Quotient(high, divisor) if most.has(sympy.floor) else most
    low = high = ZERO
    for part, coefficient in addends(index).items():
        if part.is_Mul or part.is_Pow:
            return -sympy.oo, sympy.oo
        start, end = bounds(part)[:: -1 if coefficient.is_negative else 1]
        low, high = low + coefficient * start, high + coefficient * end
    return sympy.expand(low), sympy.expand(high)


@functools.lru_cache(maxsize=8192)
def within(index: Expr, start: Expr, end: Expr) -> bool:
    """Whether `start <= index < end` is certain."""
    low, high = bounds(sympy.sympify(index))
    return bool(sympy.expand(low - start).is_nonnegative and sympy.expand(end - 1 - high).is_nonnegative)


@functools.lru_cache(maxsize=8192)
def exact_quotient(a: Expr, b: Expr) -> Expr | None:
    """`a / b` if that is certain to be an integer."""
    quotient = sympy.sympify(a) / b
    if not quotient.is_Number:
        quotient = sympy.expand(quotient)
    return quotient if quotient.is_integer else None


def _divide(index: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`index` as `whole * divisor + rest`, with `rest >= 0`."""
    whole, rest = {}, {}
    for part, coefficient in addends(sympy.sympify(index)).items():
        if (quotient := exact_quotient(coefficient, divisor)) is not None:
            whole[part] = quotient
        elif part == 1 and is_static(coefficient, divisor):
            whole[part], rest[part] = divmod(coefficient, divisor)
        else:
            rest[part] = coefficient
    if not bounds(_total(rest))[0].is_nonnegative:
        return ZERO, index
    return _total(whole), _total(rest)


@functools.lru_cache(maxsize=8192)
def floordiv(index: Expr, divisor: Expr) -> Expr:
    whole, rest = _divide(index, divisor)
    if within(rest, 0, divisor):
        return whole
    if isinstance(rest, Quotient):
        return whole + floordiv(rest.args[0], rest.args[1] * divisor)
    for step in addends(rest).values() if is_static(divisor) else ():
        # A position within a block of 64 does not decide which group of 128 the block is in.
        if is_static(step) and 1 < step < divisor and divisor % step == 0:
            blocks, inside = _divide(rest, step)
            if within(inside, 0, step):
                return whole + floordiv(blocks, divisor // step)
    return whole + Quotient(rest, divisor)


@functools.lru_cache(maxsize=8192)
def mod(index: Expr, divisor: Expr) -> Expr:
    _, rest = _divide(index, divisor)
    return rest if within(rest, 0, divisor) else Remainder(rest, divisor)


@functools.lru_cache(maxsize=8192)
def simplify(index: Expr) -> Expr:
    """A sum of products, in which `d * (a // d) + a % d` has become `a`."""
    parts = addends(sympy.sympify(index))
    for part, coefficient in parts.items():
        if isinstance(part, Remainder):
            dividend, divisor = part.args
            quotient = floordiv(dividend, divisor)
            if any(isinstance(p, Quotient) and p in parts for p in addends(quotient)):
                joined = _total(parts) + coefficient * (dividend - divisor * quotient - part)
                if not any(isinstance(p, Quotient) and p in addends(joined) for p in addends(quotient)):
                    return simplify(joined)
    return _total(parts)


def substitute(index: Expr, mapping: Mapping[Expr, Expr]) -> Expr:
    """`index` with symbols replaced, all at once, and simplified under the new ranges."""
    if index.is_Atom:
        return sympy.sympify(mapping.get(index, index))
    if index.free_symbols.isdisjoint(mapping):
        return index
    builders: dict[Any, Any] = {Quotient: floordiv, Remainder: mod, Least: least, Greatest: greatest}
    build = builders.get(index.func, index.func)
    return simplify(build(*(substitute(arg, mapping) for arg in index.args)))


def dense_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(numel(shape[dim + 1 :]) for dim in range(len(shape)))


@_cached
def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major position of an element."""
    return simplify(sum((i * stride for i, stride in zip(indices, dense_strides(shape), strict=True)), ZERO))


@_cached
def unflatten(position: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The indices of the element at a row-major position."""
    indices = [ZERO] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    for dim in reversed(dims[1:]):
        indices[dim], position = mod(position, shape[dim]), floordiv(position, shape[dim])
    if dims:
        indices[dims[0]] = sympy.sympify(position)
    return tuple(indices)


def position_in(axes: Sequence[Axis]) -> Expr:
    """The row-major position that runs through `axes`."""
    return flatten(axes, [axis.size for axis in axes])


def flattened(axes: Sequence[Axis], position: Expr) -> dict[Axis, Expr]:
    """The substitution that runs `axes` together into one row-major `position`."""
    return dict(zip(axes, unflatten(position, [axis.size for axis in axes]), strict=True))


@_cached
def reshape(indices: Sequence[Expr], shape: Sequence[Expr], source: Sequence[Expr]) -> tuple[Expr, ...]:
    """The indices into a tensor of shape `source` for `indices` into its reshape to `shape`."""
    if not shape or not source:
        return (ZERO,) * len(source)
    for ours, theirs in itertools.product(range(1, len(shape) + 1), range(1, len(source) + 1)):
        if numel(shape[:ours]) == numel(source[:theirs]):
            head = unflatten(flatten(indices[:ours], shape[:ours]), source[:theirs])
            return head + reshape(indices[ours:], shape[ours:], source[theirs:])
    return unflatten(flatten(indices, shape), source)
