"""Turns terms back into PyTorch calls, on tensors or on FX proxies.

Nothing here asks a tensor for its shape, and a read becomes a view wherever one exists.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import intervals
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.pointwise import POINTWISE
from fusion_backend.ir.term import REDUCTIONS, Lookup, SafeLookup, Tensor, Term, walk

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "Quotient": operator.floordiv,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Remainder": operator.mod,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Least": torch.sym_min,
    "Min": torch.sym_min,
    "Greatest": torch.sym_max,
    "Max": torch.sym_max,
}


def compute(expr: Expr, symbol: Callable[[Expr], Any]) -> Any:
    """The value of an integer expression, given those of its symbols: ints, SymInts or tensors."""
    expr = sympy.sympify(expr)
    if expr.is_Atom:
        return int(expr) if expr.is_Integer else symbol(expr)
    if (combine := _ARITHMETIC.get(type(expr).__name__)) is None:
        raise NotImplementedError(f"the size {expr} is not integer arithmetic")
    return functools.reduce(combine, (compute(arg, symbol) for arg in expr.args))


class Evaluator:
    """Evaluates terms. `tensor` and `symbol` supply what they read and their run-time sizes, and
    `make(factory, *args)` calls `torch.full` or `torch.arange` on the right device.

    Each intermediate has one dimension per axis that it depends on, in the order of their names.
    Like the kernels, it computes in float32 or wider and rounds only at casts.
    """

    def __init__(
        self, tensor: Callable[[Tensor], Any], symbol: Callable[[Expr], Any], make: Callable[..., Any]
    ) -> None:
        self._tensor, self._symbol, self._make = tensor, symbol, make
        self._done: dict[Term, Any] = {}

    def __call__(self, term: Term, axes: Sequence[Expr]) -> Any:
        """The tensor whose element at `axes` is `term`. The index 0 gives a dimension of size 1."""
        shape = self.sizes(axis.size if isinstance(axis, Axis) else 1 for axis in axes)
        if term.op == "read" and (view := self._view(term, axes)) is not None:
            return view.expand(shape)
        for part in walk([term], lambda t: [arg for arg in t.args if arg not in self._done]):
            self._done[part] = self._evaluate(part)
        return self._aligned(term, axes).to(term.dtype).expand(shape)

    def sizes(self, shape: Any) -> list[Any]:
        return [compute(size, self._symbol) for size in shape]

    def _aligned(self, term: Term, axes: Sequence[Expr]) -> Any:
        return _align(self._done[term], ix.by_name(term.free), axes)

    def _evaluate(self, term: Term) -> Any:
        axes = ix.by_name(term.free)
        wide = torch.float32 if term.dtype.is_floating_point and term.dtype.itemsize < 4 else term.dtype
        if term.op == "const":
            return self._make(torch.full, (), term.detail, dtype=wide)
        if term.op == "index":
            return self._positions(term.detail, axes)
        if term.op == "read":
            if (view := self._view(term, axes)) is None:
                # The extra dimension keeps PyTorch from reading a lone position on the host.
                view = self._tensor(term.tensor)[tuple(self._positions(i, axes)[None] for i in term.indices)][
                    0
                ]
            return view.to(wide)
        if term.op in REDUCTIONS:
            body = self._aligned(term.args[0], (*axes, *term.detail))
            return _reduce(term.op, body, tuple(range(-len(term.detail), 0)))
        args = [self._aligned(arg, axes) for arg in term.args]
        if term.op == "cast":
            return args[0].to(term.dtype).to(wide)
        if term.op == "bitcast":
            return torch.stack(torch.broadcast_tensors(*args), -1).view(term.dtype)[..., 0].to(wide)
        result = POINTWISE[term.op].torch(*args)
        if term.op in ("maximum", "minimum") and term.detail != 0.5:
            return torch.where(args[0] == args[1], args[0 if term.detail else 1], result)
        return result

    def _positions(self, index: Expr, axes: Sequence[Axis]) -> Any:
        def symbol(s: Expr) -> Any:
            if isinstance(s, Lookup):
                return self._checked(s, self._aligned(s.term, axes).long())
            if not isinstance(s, Axis):
                return self._symbol(s)
            return _align(self._make(torch.arange, *self.sizes([s.size])), [s], axes)

        return self._make(torch.full, [1] * len(axes), 0, dtype=torch.int64) + compute(index, symbol)

    def _checked(self, lookup: Lookup, position: Any) -> Any:
        """`position`, through an indexing call that fails unless it is in range. A negative one must not wrap."""
        if isinstance(lookup, SafeLookup) or intervals.is_inside(lookup.term, lookup.size):
            return position
        [size] = self.sizes([lookup.size])
        return self._make(torch.arange, size)[position.masked_fill(position < 0, size)[None]][0]

    def _view(self, term: Term, axes: Sequence[Expr]) -> Any:
        """A read as reshapes, slices and a permutation, or None. Axes it ignores get size 1."""
        if term.args:
            return None
        used = [axis for axis in axes if axis in term.free]
        position, pieces = _linearised(ix.flatten(term.indices, term.tensor.shape), used)
        steps = dict(ix.addends(position))
        start = steps.pop(sympy.S.One, ix.ZERO)
        order = _nested(steps, ix.numel(term.tensor.shape))
        if order is None or set(order) != {piece for group in pieces for piece in group}:
            return None
        edges = [ix.numel(term.tensor.shape), *(steps[axis] for axis in order), 1]
        grid = [ix.exact_quotient(a, b) for a, b in itertools.pairwise(edges)]
        corner, extents = ix.unflatten(start, grid), [*(axis.size for axis in order), 1]
        if not all(ix.within(c + n - 1, 0, g) for c, n, g in [*zip(corner, extents, grid, strict=True)][1:]):
            return None
        view = self._tensor(term.tensor).reshape(self.sizes(grid))
        for dim, (first, count) in enumerate(zip(corner, extents, strict=True)):
            if count != grid[dim]:
                view = view.narrow(dim, *self.sizes([first, count]))
        view = view.permute([*(order.index(piece) for group in pieces for piece in group), len(order)])
        return view.reshape(self.sizes(axis.size if axis in term.free else 1 for axis in axes))


def on_tensors(buffers: Sequence[Tensor], tensors: Sequence[torch.Tensor]) -> Evaluator:
    """An evaluator that reads each buffer from the tensor beside it, and run-time sizes from their shapes."""
    memory = dict(zip(buffers, tensors, strict=True))
    sizes = {
        s: n for buffer, tensor in memory.items() for s, n in zip(buffer.shape, tensor.shape, strict=True)
    }

    def make(factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return factory(*args, **kwargs, device=tensors[0].device)

    return Evaluator(memory.__getitem__, sizes.__getitem__, make)


def is_injective(position: Expr, size: Expr) -> bool:
    """Whether `position`, in `range(size)`, is certain to differ for any two points of its axes."""
    position, pieces = _linearised(position, ix.by_name(ix.axes_of(position)))
    steps = {axis: step for axis, step in ix.addends(position).items() if axis != 1}
    if (order := _nested(steps, size)) is None or set(order) != {*itertools.chain(*pieces)}:
        return False
    return all(
        sympy.expand(steps[a] - b.size * steps[b]).is_nonnegative for a, b in itertools.pairwise(order)
    )


def _align(value: Any, has: Sequence[Axis], wanted: Sequence[Expr]) -> Any:
    order = [has.index(axis) for axis in wanted if axis in has]
    if order != sorted(order):
        value = value.permute(order)
    for dim, axis in enumerate(wanted):
        if axis not in has:
            value = value.unsqueeze(dim)
    return value


def _reduce(op: str, body: Any, dims: tuple[int, ...]) -> Any:
    if op == "peak":
        return body.detach().amax(dims)
    if op in ("max", "min"):
        return getattr(body.flatten(dims[0]), op)(-1)[0]
    return getattr(body, op)(dims)


def _linearised(position: Expr, axes: Sequence[Axis]) -> tuple[Expr, list[list[Axis]]]:
    """Splits axes where `position` divides them. Returns it, and the pieces of each axis."""
    pieces = [[axis] for axis in axes]
    while True:
        cuts = sorted(position.atoms(ix.Quotient, ix.Remainder), key=str)
        for axis, divisor in (cut.args for cut in cuts if isinstance(cut.args[0], Axis)):
            if (count := ix.exact_quotient(axis.size, divisor)) is not None:
                high, low = Axis(f"{axis.name}h", count), Axis(f"{axis.name}l", divisor)
                position = ix.substitute(position, {axis: high * divisor + low})
                pieces = [
                    [p for old in group for p in ((high, low) if old == axis else (old,))] for group in pieces
                ]
                break
        else:
            return position, pieces


def _nested(steps: dict[Expr, Expr], total: Expr) -> list[Axis] | None:
    """The axes from the largest step down, if each step divides the one before."""
    if not all(isinstance(axis, Axis) and step.is_positive for axis, step in steps.items()):
        return None
    order = sorted(
        steps, key=lambda a: sum(ix.exact_quotient(s, steps[a]) is not None for s in steps.values())
    )
    edges = [total, *(steps[axis] for axis in order)]
    return order if all(ix.exact_quotient(a, b) is not None for a, b in itertools.pairwise(edges)) else None
