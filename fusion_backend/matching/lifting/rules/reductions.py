"""Reductions, norms, softmaxes and products. Every kind of matrix product becomes the same sum."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term, apply, reduce
from fusion_backend.matching.lifting.array import (
    RULES,
    Array,
    Call,
    Element,
    Indices,
    NoRule,
    fresh,
    replaced,
    rule,
)

# Gives a reduction's value from the element that it runs over and its axes.
Fold = Callable[[Term, Sequence[Expr]], Term]


def _dims(x: Array, dims: Any) -> list[int]:
    """No `dim`, or an empty list of them, means all."""
    if dims is None or dims == [] or x.rank == 0:
        return list(range(x.rank))
    return sorted(x.dim(dim) for dim in (dims if isinstance(dims, list | tuple) else [dims]))


def _along(call: Call, dims: Sequence[int], at: Indices, fold: Fold) -> Term:
    """`fold` over `dims` of the first argument, at the other indices of `at`."""
    axes = fresh([call.x.shape[dim] for dim in dims], [i for dim, i in enumerate(at) if dim not in dims])
    inner = dict(enumerate(at)) | dict(zip(dims, axes, strict=True))
    return fold(_input(call, list(inner.values())), axes)


def _input(call: Call, at: Indices) -> Term:
    term = call.x(at)
    return tm.cast(term, call.result_dtype) if call.get("dtype") or not term.dtype.is_floating_point else term


def _reduced(call: Call, fold: Fold) -> Element:
    dims = _dims(call.x, call.get("dim"))

    def element(at: Indices) -> Term:
        kept = iter(at)
        full = (
            at if call.get("keepdim") else [ix.ZERO if d in dims else next(kept) for d in range(call.x.rank)]
        )
        return _along(call, dims, full, fold)

    return element


def _count(axes: Sequence[Expr]) -> Expr:
    return ix.numel(axis.size for axis in axes if axis != 0)


def _mean(x: Term, axes: Sequence[Expr]) -> Term:
    return reduce("sum", axes, x) / tm.as_number(_count(axes), x.dtype)


def _variance(x: Term, axes: Sequence[Expr], correction: Any = 0) -> Term:
    centred = x - _mean(x, axes)
    return reduce("sum", axes, centred * centred) / tm.as_number(_count(axes) - correction, x.dtype)


def _log_sum_exp(x: Term, axes: Sequence[Expr]) -> Term:
    row_max = reduce("peak", axes, x)
    row_max = tm.where(apply("eq", apply("abs", row_max), math.inf), 0.0, row_max)
    return apply("log", reduce("sum", axes, apply("exp", x - row_max))) + row_max


def _plain(op: str) -> Callable[[Call], Any]:
    def lift(call: Call) -> Any:
        if isinstance(call.get("other"), Array):
            return RULES[f"{op}imum"](call)
        if call.result_dtype == torch.bool:
            raise NoRule
        by_dim = op in ("max", "min") and call.get("dim") is not None
        kind = op if by_dim or op not in ("max", "min") else f"a{op}"
        element = _reduced(call, lambda x, axes: reduce(kind, axes, x))
        return [element, None] if by_dim else element

    return lift


RULES.update({op: _plain(op) for op in ("sum", "amax", "amin", "max", "min")})
RULES.update(mean=lambda call: _reduced(call, _mean), logsumexp=lambda call: _reduced(call, _log_sum_exp))


def _correction(call: Call) -> int:
    correction = call.get("correction", int(call.get("unbiased", True)))
    if correction not in (0, 1):
        raise NoRule
    return int(correction)


@rule("var")
def _var(call: Call) -> Element:
    return _reduced(call, functools.partial(_variance, correction=_correction(call)))


@rule("std")
def _std(call: Call) -> Element:
    correction = _correction(call)
    return _reduced(call, lambda x, axes: apply("norm_root", _variance(x, axes, correction)))


@rule("linalg_vector_norm", "norm")
def _vector_norm(call: Call) -> Element:
    order = call.get("ord", call.get("p", 2))
    if order == 1:
        return _reduced(call, lambda x, axes: reduce("sum", axes, apply("abs", x)))
    if order == 2:
        return _reduced(call, lambda x, axes: apply("norm_root", reduce("sum", axes, x * x)))
    raise NoRule


def _softmax(normalise: Callable[[Term, Term], Term]) -> Callable[[Call], Element]:
    """`normalise` gets an element less its row's maximum, and the row's sum of the exponentials of those."""

    def element(call: Call, at: Indices) -> Term:
        dims = _dims(call.x, call.dim)
        row_max = _along(call, dims, at, lambda x, axes: reduce("peak", axes, x))
        total = _along(call, dims, at, lambda x, axes: reduce("sum", axes, apply("exp", x - row_max)))
        return normalise(_input(call, at) - row_max, total)

    return lambda call: functools.partial(element, call)


rule("softmax", "_softmax")(_softmax(lambda x, total: apply("exp", x) / total))
rule("log_softmax", "_log_softmax")(_softmax(lambda x, total: x - apply("log", total)))


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(call: Call) -> list[Element | None]:
    """The loss, and the total weight of the targets that count. `reduction` is 0 for none, 1 for mean, 2 for sum."""
    x, dim = call.x, min(call.x.rank - 1, 1)
    shape = replaced(x.shape, dim)

    def weighted(at: Indices, factor: Callable[[Expr], Term]) -> Term:
        target = tm.cast(call.target(at or [ix.ZERO]), torch.int64)
        is_ignored = apply("eq", target, call.operand(call.ignore_index, at, torch.int64))
        label = tm.Lookup(tm.where(is_ignored, 0, target), x.shape[dim])
        term = factor(label) if call.weight is None else factor(label) * call.weight([label])
        return tm.where(is_ignored, 0.0, term)

    def loss(at: Indices) -> Term:
        return weighted(at, lambda label: -x([*at[:dim], label, *at[dim:]]))

    def total_weight(at: Indices) -> Term:
        axes = fresh(shape, at)
        return reduce("sum", axes, weighted(axes, lambda label: tm.const(1, x.dtype)))

    def reduced(at: Indices) -> Term:
        axes = fresh(shape, at)
        total = reduce("sum", axes, loss(axes))
        return total / total_weight(at) if call.reduction == 1 else total

    return [reduced, total_weight] if call.reduction else [loss, None]


def _normalised(centre: bool) -> Callable[[Call], Element]:
    def lift(call: Call) -> Element:
        dims = range(call.x.rank - len(call.normalized_shape), call.x.rank)
        # Without `eps`, PyTorch takes that of the type it computes in.
        eps = call.get("eps", torch.finfo(torch.promote_types(call.x.dtype, torch.float32)).eps)

        def element(at: Indices) -> Term:
            term = call.x(at) - _along(call, dims, at, _mean) if centre else call.x(at)
            spread = _along(call, dims, at, _variance if centre else lambda x, axes: _mean(x * x, axes))
            term = term * apply("rsqrt", spread + eps)
            term = term if call.get("weight") is None else term * call.weight(at)
            return term if call.get("bias") is None else term + call.bias(at)

        return element

    return lift


RULES.update(rms_norm=_normalised(centre=False), layer_norm=_normalised(centre=True))


def contract(operands: Sequence[Array], labels: Sequence[Sequence[Any]], result: Sequence[Any]) -> Element:
    """Einstein's notation, with any hashable labels. A size of 1 broadcasts."""
    sizes: dict[Any, Expr] = {}
    for operand, own in zip(operands, labels, strict=True):
        sizes |= {
            label: size for label, size in zip(own, operand.shape, strict=True) if sizes.get(label, 1) == 1
        }
    summed = [label for label in sizes if label not in result]

    def element(at: Indices) -> Term:
        axes = fresh([sizes[label] for label in summed], at)
        where = dict(zip([*result, *summed], [*at, *axes], strict=True))
        factors = (
            operand([where[label] for label in own]) for operand, own in zip(operands, labels, strict=True)
        )
        return reduce("sum", axes, functools.reduce(operator.mul, factors))

    return element


def _batch(count: int) -> list[int]:
    return list(range(-count, 0))


def _matrix_product(a: Array, b: Array) -> Element:
    rows, columns = ["m"] * (a.rank > 1), ["n"] * (b.rank > 1)
    labels = [[*_batch(a.rank - 2), *rows, "k"], [*_batch(b.rank - 2), "k", *columns]]
    return contract([a, b], labels, [*_batch(max(a.rank, b.rank) - 2), *rows, *columns])


@rule("matmul", "mm", "bmm", "mv", "dot")
def _matmul(call: Call) -> Element:
    return _matrix_product(*call.arrays)


@rule("linear")
def _linear(call: Call) -> Element:
    batch, columns = _batch(call.x.rank - 1), ["n"] * (call.weight.rank - 1)
    product = contract([call.x, call.weight], [[*batch, "k"], [*columns, "k"]], [*batch, *columns])
    return product if call.bias is None else lambda at: product(at) + call.bias(at)


def _with_addend(call: Call, product: Element) -> Element:
    if call.alpha == 0:  # BLAS then skips the product, so its NaNs do not spread.
        raise NoRule
    if isinstance(call.alpha, int | float) and algebra.is_extreme(call.alpha):
        raise NoRule

    def element(at: Indices) -> Term:
        term = product(at) if call.alpha == 1 else product(at) * call.operand(call.alpha, at)
        if call.beta == 0:  # The addend is not read, so its NaNs do not spread.
            return term
        return term + (call.x(at) if call.beta == 1 else call.x(at) * call.operand(call.beta, at))

    return element


@rule("addmm", "baddbmm", "addmv")
def _add_matmul(call: Call) -> Element:
    return _with_addend(call, _matrix_product(*call.arrays[1:]))


@rule("addbmm")
def _addbmm(call: Call) -> Element:
    return _with_addend(call, contract(call.arrays[1:], ["bmk", "bkn"], "mn"))


@rule("tensordot")
def _tensordot(call: Call) -> Element:
    a, b = call.arrays
    shared = {
        b.dim(theirs): ("a", a.dim(ours))
        for ours, theirs in zip(call.dims_self, call.dims_other, strict=True)
    }
    labels = [[("a", dim) for dim in range(a.rank)], [shared.get(dim, ("b", dim)) for dim in range(b.rank)]]
    return contract(
        [a, b], labels, [label for own in labels for label in own if label not in shared.values()]
    )


@rule("einsum")
def _einsum(call: Call) -> Element:
    left, arrow, right = call.equation.replace(" ", "").partition("->")

    def parse(text: str, rank: int) -> list[Any]:
        before, dots, after = text.partition("...")
        return [*before, *_batch(rank - len(before) - len(after) if dots else 0), *after]

    if not arrow:
        right = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    labels = [parse(text, operand.rank) for text, operand in zip(left.split(","), call.tensors, strict=True)]
    return contract(call.tensors, labels, parse(right, len(call.shape)))
