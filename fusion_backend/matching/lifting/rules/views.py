"""Views, copies and gathers: ops that only choose which element to read."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import sympy
import torch

from fusion_backend.ir import algebra, intervals
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.lifting.array import Array, Call, Element, Indices, NoRule, move, replaced
from fusion_backend.matching.lifting.rules.bits import reinterpreted


@move("lift_fresh", "alias", "clone", "contiguous", "expand", "broadcast_to", "expand_as")
def _same(call: Call) -> Element:
    return call.x


@move("detach")
def _detach(call: Call) -> Element:
    """PyTorch also detaches what `zeros` and its kin return. Those stay plain constants."""
    return lambda at: tm.apply("detach", term) if tm.reads(term := call.x(at)) else term


@move("to", "_to_copy", "type_as")
def _convert(call: Call) -> Element:
    return lambda at: tm.cast(call.x(at), call.result_dtype)


@move(
    "view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"
)
def _reshape(call: Call) -> Element:
    if call.x.dtype != call.result_dtype:
        return reinterpreted(call)
    return lambda at: call.x(ix.reshape(at, call.shape, call.x.shape))


def _permuted(x: Array, order: Sequence[int]) -> Element:
    return lambda at: x([at[order.index(dim)] for dim in range(x.rank)])


@move("permute")
def _permute(call: Call) -> Element:
    return _permuted(call.x, [call.x.dim(dim) for dim in call.dims])


@move("transpose", "t")
def _transpose(call: Call) -> Element:
    a, b = call.x.dim(call.get("dim0", 0)), call.x.dim(call.get("dim1", -1))
    return _permuted(call.x, [{a: b, b: a}.get(dim, dim) for dim in range(call.x.rank)])


def from_start(position: Expr, size: Expr) -> Expr:
    """A position that may count from the end."""
    position = sympy.sympify(position)
    if position.is_nonnegative:
        return position
    if position.is_negative:
        return position + size
    raise NoRule


def _selected(x: Array, dim: int, position: Expr) -> Element:
    return lambda at: x([*at[:dim], position, *at[dim:]])


@move("select")
def _select(call: Call) -> Element:
    dim = call.x.dim(call.dim)
    return _selected(call.x, dim, from_start(call.index, call.x.shape[dim]))


@move("slice")
def _slice(call: Call) -> Element:
    dim = call.x.dim(call.dim)
    size = call.x.shape[dim]
    start = ix.ZERO if call.shape[dim] == size else from_start(call.get("start", 0), size)
    if ix.is_static(start):
        start = max(start, ix.ZERO)
    elif not start.is_nonnegative and sympy.expand(start + call.shape[dim] - size) != 0:
        raise NoRule  # It may have been clamped to 0.
    return lambda at: call.x(replaced(at, dim, ix.simplify(start + at[dim] * call.step)))


@move("split", "split_with_sizes", "unsafe_split", "chunk")
def _split(call: Call) -> list[Element]:
    dim = call.x.dim(call.dim)

    def piece(start: Expr) -> Element:
        return lambda at: call.x(replaced(at, dim, start + at[dim]))

    return [
        piece(start) for start in itertools.accumulate((shape[dim] for shape in call.shapes[:-1]), initial=0)
    ]


@move("unbind")
def _unbind(call: Call) -> list[Element]:
    return [_selected(call.x, call.x.dim(call.dim), sympy.Integer(at)) for at in range(len(call.shapes))]


@move("diagonal")
def _diagonal(call: Call) -> Element:
    starts = {call.x.dim(call.dim1): max(-call.offset, 0), call.x.dim(call.dim2): max(call.offset, 0)}

    def element(at: Indices) -> Term:
        others = iter(at)
        return call.x([at[-1] + starts[dim] if dim in starts else next(others) for dim in range(call.x.rank)])

    return element


@move("diag_embed")
def _diag_embed(call: Call) -> Element:
    row, column = (int(dim) % len(call.shape) for dim in (call.dim1, call.dim2))
    if call.offset:
        raise NoRule

    def element(at: Indices) -> Term:
        entry = call.x([*(i for dim, i in enumerate(at) if dim not in (row, column)), at[row]])
        return tm.where(tm.apply("eq", tm.index(at[row]), tm.index(at[column])), entry, 0)

    return element


@move("flip")
def _flip(call: Call) -> Element:
    dims = {call.x.dim(dim) for dim in call.dims}
    return lambda at: call.x([call.shape[d] - 1 - i if d in dims else i for d, i in enumerate(at)])


@move("repeat")
def _repeat(call: Call) -> Element:
    return lambda at: call.x(
        [ix.mod(i, size) for i, size in zip(at[len(at) - call.x.rank :], call.x.shape, strict=True)]
    )


@move("repeat_interleave")
def _repeat_interleave(call: Call) -> Element:
    if isinstance(call.repeats, Array):
        raise NoRule
    if call.dim is None:
        return lambda at: call.x(ix.unflatten(ix.floordiv(at[0], call.repeats), call.x.shape))
    dim = call.x.dim(call.dim)
    return lambda at: call.x(replaced(at, dim, ix.floordiv(at[dim], call.repeats)))


@move("cat")
def _cat(call: Call) -> Element:
    return joined(call.tensors, int(call.dim) % len(call.shape), call.result_dtype)


def clamped(position: Expr, size: Expr) -> Expr:
    """The nearest position in `range(size)`."""
    low = tm.apply("maximum", tm.index(position), 0, detail=0.5)
    return tm.SafeLookup(tm.apply("minimum", low, tm.index(size - 1), detail=0.5), size)


def joined(pieces: Sequence[Array], dim: int, dtype: torch.dtype) -> Element:
    """A chain of `where`s. Each piece is read at a position that is always inside it."""
    ends = list(itertools.accumulate(piece.shape[dim] for piece in pieces))

    def element(at: Indices) -> Term:
        result = None
        for piece, end in reversed(list(zip(pieces, ends, strict=True))):
            size = piece.shape[dim]
            position = ix.simplify(at[dim] - end + size)
            if ix.within(position, 0, size):
                return tm.cast(piece(replaced(at, dim, position)), dtype)
            least, most = ix.bounds(position)
            if sympy.expand(least - size).is_nonnegative or most.is_negative:
                continue
            value = tm.cast(piece(replaced(at, dim, clamped(position, size))), dtype)
            is_inside = tm.apply("lt", tm.index(at[dim]), tm.index(end))
            result = value if result is None else tm.where(is_inside, value, result)
        assert result is not None
        return result

    return element


@move("stack")
def _stack(call: Call) -> Element:
    dim = int(call.dim) % len(call.shape)

    def unsqueezed(piece: Array) -> Array:
        shape = (*piece.shape[:dim], sympy.Integer(1), *piece.shape[dim:])
        return Array(shape, piece.dtype, lambda at: piece(replaced(at, dim)))

    return joined([*map(unsqueezed, call.tensors)], dim, call.result_dtype)


def lookup(position: Term, size: Expr, wraps: bool = False) -> Expr:
    """`position` as an index into a dimension of `size`. With `wraps`, a negative one counts from the end."""
    if size == 1 and intervals.is_inside(algebra.inline([position], _of_integers)[0], 1):
        return ix.ZERO  # as in `x[torch.arange(batch), ...]` for a batch of one
    if wraps:
        position = tm.where(tm.apply("lt", position, 0), position + tm.index(size), position)
    return tm.Lookup(position, size)


def _of_integers(term: Term) -> Term | None:
    return None if term.dtype.is_floating_point else algebra.opened(term)


@move("index_select")
def _index_select(call: Call) -> Element:
    dim = call.x.dim(call.dim)
    if call.x.rank == 0:
        raise NoRule
    return lambda at: call.x(replaced(at, dim, lookup(call.index([at[dim]]), call.x.shape[dim])))


@move("gather")
def _gather(call: Call) -> Element:
    dim = call.x.dim(call.dim)
    if call.x.rank == 0:
        raise NoRule
    return lambda at: call.x(replaced(at, dim, lookup(call.index(at), call.x.shape[dim])))


@move("index")
def _index(call: Call) -> Element:
    dims = [dim for dim, positions in enumerate(call.indices) if positions is not None]
    if any(call.indices[dim].dtype not in (torch.int32, torch.int64) for dim in dims):
        raise NoRule
    rank = max(call.indices[dim].rank for dim in dims)
    first = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0

    def element(at: Indices) -> Term:
        shared, others = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
        return call.x(
            [
                lookup(call.indices[dim](shared), size, wraps=True) if dim in dims else next(others)
                for dim, size in enumerate(call.x.shape)
            ]
        )

    return element
