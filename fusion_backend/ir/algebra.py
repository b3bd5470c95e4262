"""Sees through spelling: views, harmless casts, the order of factors and where a scale is applied."""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

_DEEPEST_PRODUCT = 256
_DEEPEST_LOOP = 64
_LARGEST_SCALE = 2.0**16  # float16's range


class Computed(abc.ABC):
    """A tensor whose elements may have a formula, which the functions here look into. Any other tensor is opaque."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[Expr, ...]: ...

    @property
    @abc.abstractmethod
    def axes(self) -> tuple[Axis, ...]: ...

    @abc.abstractmethod
    def at(self, indices: Sequence[Expr]) -> Term | None:
        """How the element at `indices` is computed, if that is known."""

    @property
    @abc.abstractmethod
    def stacking(self) -> tuple[int, int] | None:
        """If it is a `stack` or a `cat`: how many tensors it joins, and along which dimension."""


def opened(term: Term) -> Term | None:
    """How the element that `term` reads is computed; None if it is no read, or has no body."""
    return term.tensor.at(term.indices) if isinstance(term.tensor, Computed) else None


def is_exact(cast: Term) -> bool:
    """Whether a cast from one float to another keeps every value."""
    source, target = cast.args[0].dtype, cast.dtype
    return source.is_floating_point and target.is_floating_point and source.itemsize < target.itemsize


def is_skippable(cast: Term) -> bool:
    """Whether a cast at most rounds to a 16-bit float, which a fused region may skip. float8 it may not."""
    return is_exact(cast) or (
        cast.args[0].dtype.is_floating_point and cast.dtype.is_floating_point and cast.dtype.itemsize > 1
    )


def peel(
    term: Term, through: Callable[[Term], bool] = is_exact, keep: Callable[[Term], bool] = lambda term: False
) -> Term:
    """`term` without the views, copies and casts around it. `through` says which casts go.

    A read stays a read, of the first value that computes something or that `keep` holds. A `detach` stays, outermost.
    """
    detached = False
    while True:
        inner = None if keep(term) else term if term.op != "read" else opened(term)
        while inner is not None and (inner.op == "detach" or (inner.op == "cast" and through(inner))):
            detached |= inner.op == "detach"
            inner = term = inner.args[0]
        if inner is None or inner.op != "read":
            return tm.apply("detach", term) if detached else term
        term = inner


def inline(
    roots: Sequence[Term], expand: Callable[[Term], Term | None], done: dict[Term, Term] | None = None
) -> list[Term]:
    """Replaces terms top down. `expand` gives a term's replacement, which is expanded in turn, or None.

    Pass the same `done` again to share work between calls.
    """
    done = {} if done is None else done
    replacements: dict[Term, Term | None] = {}

    def children(term: Term) -> Iterable[Term]:
        replacement = replacements[term] = expand(term)
        return [t for t in (term.args if replacement is None else [replacement]) if t not in done]

    for term in tm.walk([root for root in roots if root not in done], children):
        replacement = replacements[term]
        done[term] = (
            tm.rebuild(term, [done[arg] for arg in term.args]) if replacement is None else done[replacement]
        )
    return [done[root] for root in roots]


@dataclass(frozen=True)
class Contraction:
    """`product(outer) * sum over axes of product(inner)`. Each inner factor depends on some of the axes."""

    axes: tuple[Axis, ...]
    inner: tuple[Term, ...]
    outer: tuple[Term, ...]


def product(factors: Sequence[Term]) -> Term:
    """The product of `factors`. A factor `1 / a` divides."""
    above = [f for f in factors if not _is_reciprocal(f)] or [tm.const(1, torch.float32)]
    below = [f.args[1] for f in factors if _is_reciprocal(f)]
    return functools.reduce(operator.truediv, below, functools.reduce(operator.mul, above))


def _is_reciprocal(term: Term) -> bool:
    return term.op == "div" and term.args[0].op == "const" and term.args[0].detail == 1


def is_extreme(alpha: float) -> bool:
    """Whether it matters where BLAS applies this `alpha`, which may be before the sum or after it."""
    return 0 < abs(alpha) < 2.0**-16 or 2.0**16 < abs(alpha) < math.inf


def may_regroup(*products: Term) -> bool:
    """Whether the factors of `products` may be multiplied together in float32, if eager never does so.

    All but one must lie in float16's range, by dtype or by value. Two of float32's might overflow or flush to zero.
    """
    factors, pending = [], list(products)
    while pending:
        term = pending.pop()
        if term.op in ("mul", "div") or (term.op == "cast" and is_exact(term)):
            pending += term.args
        else:
            factors.append(peel(term))
    numbers = [abs(factor.detail) for factor in factors if factor.op == "const"]
    tensors = [factor for factor in factors if factor.op != "const"]
    wide = [factor for factor in tensors if factor.dtype != torch.float16 and factor.dtype.itemsize > 1]
    return len(wide) < 2 and math.prod(max(n, 1 / n) for n in numbers if n) <= _LARGEST_SCALE


def contraction(term: Term, keep: Callable[[Term], bool] = lambda term: False) -> Contraction:
    """`term` as one sum of products: nested sums merge, and what does not depend on their axes moves out.

    A factor for which `keep` is true is not looked into. Casts between floats of 16 bits or more are
    skipped on the way to a factor. Two equal factors become one `square`. The user's grouping is lost: see
    `may_regroup`.
    """
    axes: list[Axis] = []
    inner: list[Term] = []
    outer: list[Term] = []
    pending = [(term, False)]
    for _ in range(_DEEPEST_PRODUCT):
        if not pending:
            break
        factor, detached = pending.pop()
        varies = not axes or not factor.free.isdisjoint(axes)
        body = peel(factor, is_skippable, keep) if varies and not keep(factor) else None
        if body is not None and body.op == "read" and not keep(body):
            factor, body = body, unstacked(body) or opened(body)
        if body is None or body.op not in ("mul", "div", "neg", "detach", "sum"):
            factor = body if body is not None and body.op in ("read", "square") else factor
            (inner if varies else outer).append(tm.apply("detach", factor) if detached else factor)
        elif body.op == "sum":
            own = ix.fresh_axes([axis.size for axis in body.detail], {*term.free, *axes})
            axes += own
            pending.append((tm.substitute(body.args[0], dict(zip(body.detail, own, strict=True))), detached))
        elif body.op == "div":
            divisor = tm.apply("detach", body.args[1]) if detached else body.args[1]
            inner.append(1.0 / divisor)
            pending.append((body.args[0], detached))
        else:
            outer += [tm.const(-1, body.dtype)] * (body.op == "neg")
            pending += [(arg, detached or body.op == "detach") for arg in reversed(body.args)]
    inner += [tm.apply("detach", factor) if detached else factor for factor, detached in pending]
    outer += [factor for factor in inner if factor.free.isdisjoint(axes)]
    inner = [factor for factor in inner if not factor.free.isdisjoint(axes)]
    if len(inner) == 2 and peel(inner[0], keep=keep) is peel(inner[1], keep=keep):
        inner = [inner[0] * inner[0]]
    return Contraction(tuple(axes), tuple(inner), tuple(outer))


def addends(term: Term, keep: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """`term` as a flat sum, without the zero that it may start from."""
    found: list[Term] = []
    pending = [term]
    while pending and len(found) < _DEEPEST_PRODUCT:
        body = addend = pending.pop()
        if not keep(addend):
            body = peel(addend, is_skippable, keep)
            body = (None if keep(body) else unstacked(body) or opened(body)) or body
        if body.op == "add":
            pending += reversed(body.args)
        elif (number := opened(peel(addend)) or addend).op != "const" or number.detail != 0:
            found.append(addend)
    return found + pending


def without_sign(term: Term) -> Term:
    """`x` for `abs(x)`, which has the same square; else `term`."""
    body = opened(peel(term)) or term
    return body.args[0] if body.op == "abs" else term


def same_element(a: Term, b: Term) -> bool:
    """Whether two terms are equal, or read one element of one value, both detached or neither."""
    if a is b:
        return True
    if a.op == b.op == "detach":
        a, b = a.args[0], b.args[0]
    if a.op != "read" or a.tensor is not b.tensor:
        return False
    return ix.flatten(a.indices, a.tensor.shape) == ix.flatten(b.indices, b.tensor.shape)


def is_reshape(element: Term, view: Computed) -> bool:
    """Whether `element`, the read that `view` has at its axes, runs through all of its value in order."""
    source = element.tensor
    same_place = ix.flatten(element.indices, source.shape) == ix.flatten(view.axes, view.shape)
    return same_place and ix.numel(source.shape) == ix.numel(view.shape)


def ungathered(term: Term, lookup: tm.Lookup, axis: Axis) -> Term:
    """`term` with `axis` wherever it has the index `lookup`."""

    def plain(part: Term) -> Term | None:
        if lookup not in tm.lookups(part.indices):
            return None
        indices = [ix.substitute(index, {lookup: axis}) for index in part.indices]
        return tm.read(part.tensor, indices) if part.op == "read" else tm.index(indices[0])

    return tm.rewrite([term], plain)[0]


def rolled(terms: Sequence[Term], axis: Axis) -> Term | None:
    """One term over `axis` that gives `terms` in turn: the body of the Python loop that wrote them."""

    @functools.cache
    def roll(turns: tuple[Term, ...], depth: int) -> Term | None:
        first, *others = turns = tuple(peel(term, lambda cast: False) for term in turns)
        if all(other is first for other in others):
            return first
        if first.op == "read" and all(other.tensor is first.tensor for other in others):
            return None if any(read.args for read in turns) else _stepped(turns, axis)
        bodies = [opened(term) or term for term in turns]
        kinds = {(body.op, body.dtype, len(body.args), body.detail) for body in bodies}
        if len(kinds) > 1 or depth == _DEEPEST_LOOP or bodies[0].op in ("read", "index"):
            return None
        args = [roll(own, depth + 1) for own in zip(*(body.args for body in bodies), strict=True)]
        return tm.rebuild(bodies[0], [*filter(None, args)]) if all(args) else None

    return roll(tuple(terms), 0)


def unstacked(read: Term) -> Term | None:
    """How an element of a `stack` or a `cat` is computed, if a loop wrote the pieces."""
    value = read.tensor
    if not isinstance(value, Computed) or value.stacking is None:
        return None
    count, dim = value.stacking
    if count < 2 or (size := ix.exact_quotient(value.shape[dim], count)) is None:
        return None
    piece, within = Axis("piece", count), ix.axes_for([size], "within")[0]
    turns = [value.at([*value.axes[:dim], at * size + within, *value.axes[dim + 1 :]]) for at in range(count)]
    if (body := rolled([*filter(None, turns)], piece)) is None:
        return None
    place = {piece: ix.floordiv(read.indices[dim], size), within: ix.mod(read.indices[dim], size)}
    return tm.substitute(body, dict(zip(value.axes, read.indices, strict=True)) | place)


def _stepped(reads: Sequence[Term], axis: Axis) -> Term | None:
    """One read over `axis` that gives `reads` of one value in turn, if they step evenly through it."""
    steps = [ix.simplify(b - a) for a, b in zip(reads[0].indices, reads[1].indices, strict=True)]
    if not ix.is_static(*steps):
        return None
    whole = reads[0].tensor[
        tuple(start + step * axis for start, step in zip(reads[0].indices, steps, strict=True))
    ]
    return whole if all(tm.substitute(whole, {axis: at}) is read for at, read in enumerate(reads)) else None


def reductions(term: Term | None) -> list[Term]:
    """The outermost reductions in `term`."""
    parts = tm.walk([term] if term else [], lambda t: () if t.op in tm.REDUCTIONS else t.args)
    return [part for part in parts if part.op in tm.REDUCTIONS]
