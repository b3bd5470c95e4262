"""Reverse-mode differentiation of terms, so that a hole's backward is the user's code too."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import sympy
import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.pointwise import POINTWISE
from fusion_backend.ir.term import Term


def of_reads(
    seeds: Sequence[tuple[Term, Term, Sequence[Axis]]], is_wanted: Callable[[Term], bool], kept: Axis | None
) -> dict[Term, Term]:
    """The gradient of each wanted read, over that read's own axes.

    A seed is a result, its gradient, and the axes that they are stored over. Nothing is summed over
    `kept`: a read that ignores it gets one gradient for each of its values. With None, nothing is summed at all.
    """
    order = list(tm.walk(result for result, *_ in seeds))
    live: set[Term] = set()
    for term in order:
        flows = term.dtype.is_floating_point and term.op not in ("detach", "peak")
        if flows and (is_wanted(term) if term.op == "read" else not live.isdisjoint(term.args)):
            live.add(term)
    grads: dict[Term, Term] = {}

    def add(term: Term, grad: Term, axes: Iterable[Axis]) -> None:
        if term in live:
            grad = (
                grad if kept is None else tm.reduce("sum", ix.by_name(set(axes) - term.free - {kept}), grad)
            )
            grads[term] = grads[term] + grad if term in grads else grad

    for result, grad, axes in seeds:
        add(result, grad, axes)
    for term in reversed(order):
        if term in grads and term.op != "read":
            for arg, part in zip(term.args, _of_arguments(term, grads[term]), strict=True):
                if isinstance(part, Term):
                    add(arg, part, term.free)
    return {term: grads[term] for term in order if term.op == "read" and term in grads}


def scattered(parts: Iterable[tuple[Expr, Term]], position: Expr, kept: Axis) -> Term:
    """The gradient at `position` of a flat tensor, from the (position, gradient) of each read of it."""
    totals = []
    for source, grad in parts:
        hit = (
            tm.where(tm.apply("eq", tm.index(source), tm.index(position)), grad, 0.0)
            if source != position
            else grad
        )
        totals.append(tm.reduce("sum", ix.by_name(tm.index(source).free - {kept}), hit))
    return functools.reduce(operator.add, totals) if totals else tm.const(0.0, torch.float32)


def placed(parts: Sequence[tuple[Expr, Term]], size: int, kept: Axis, taken: set[Axis]) -> dict[Expr, Term]:
    """The same for all `size` elements: the gradient at each of some positions, which cover them once.

    Reads that share no element keep their own positions. `scattered` would compare each with all the others.
    """
    runs = [_run(source) for source, _ in parts]
    edges = [0, *(edge for run in sorted(filter(None, runs)) for edge in run), size]
    if None in runs or edges != sorted(edges):
        [position] = ix.fresh_axes([size], taken)
        return {position: scattered(parts, position, kept)}
    unread = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
    zero = tm.const(0.0, torch.float32)
    return dict(parts) | {start + ix.fresh_axes([end - start], taken)[0]: zero for start, end in unread}


def _run(position: Expr) -> tuple[int, int] | None:
    """The start and the end of the run whose elements `position` takes once each, if there is one."""
    addends = dict(ix.addends(position))
    start, length = addends.pop(sympy.S.One, 0), 1
    for axis, step in sorted(addends.items(), key=lambda pair: pair[1]):
        if not isinstance(axis, Axis) or step != length:
            return None
        length *= int(axis.size)
    return int(start), int(start) + length


def _of_arguments(term: Term, grad: Term) -> Sequence[object]:
    if term.op in ("cast", "sum"):
        return [grad]
    if term.op == "mul" and (gate := term.args[1]).op == "sigmoid" and gate.args[0] is term.args[0]:
        # SiLU, as PyTorch takes it. By the product rule, `grad * x` could overflow before it met the slope of 0.
        return [grad * (gate + term.args[0] * (gate * (1.0 - gate))), None]
    if term.op not in tm.REDUCTIONS:
        return POINTWISE[term.op].gradients(grad, term, *term.args)  # type: ignore[misc]
    wins = tm.apply("eq", term.args[0], term)
    if term.op in ("amax", "amin"):
        return [tm.where(wins, grad / tm.reduce("sum", term.detail, tm.cast(wins, torch.float32)), 0.0)]
    place = tm.index(ix.flatten(term.detail, [axis.size for axis in term.detail]))
    first = tm.reduce("amin", term.detail, tm.where(wins, place, 2**30))
    return [tm.where(tm.apply("eq", place, first), grad, 0.0)]
