"""Writes a part of the graph out as one term, with the cheap code that feeds it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits, prefilter, regions
from fusion_backend.matching.graph import Value
from fusion_backend.matching.unfusable import Unfusable

_FARTHEST = 128  # values looked at for one question


def is_pointwise(value: Value) -> bool:
    return value.body is not None and not algebra.reductions(value.body)


def selects(value: Value) -> bool:
    """Whether `value` only picks elements of others: a view, a copy, a gather or a `cat`."""

    def choices(term: Term) -> Iterable[Term]:
        return term.args[1:] if term.op == "where" else term.args if term.op == "detach" else ()

    return (
        value.body is not None
        and not value.operations & prefilter.WRITES
        and all(t.op in ("read", "where", "detach", "const") for t in tm.walk([value.body], choices))
    )


def is_free(value: Value) -> bool:
    """Whether computing `value` where it is used costs nothing beside reading it."""
    if (body := value.body) is None or not is_pointwise(value):
        return False
    if body.op in ("read", "const", "detach") or value.dtype in (torch.bool, torch.int32, torch.int64):
        return True
    if body.op == "cast":
        return value.dtype.itemsize > 1 and (
            algebra.is_exact(body) or not body.args[0].dtype.is_floating_point
        )
    return body.op in ("mul", "div", "neg") and sum(bool(arg.free) for arg in body.args) <= 1


def why_unsupported(*terms: Term) -> str | None:
    """The reason for a miss, if `terms` have a dtype that the kernels lack."""
    return (reason := unsupported(*terms)) and f"{reason}. Use bfloat16, float16 or float32 to fuse."


def inlined(
    root: Term,
    at: Value,
    must: Callable[[Value], bool],
    may: Callable[[Value], bool],
    trains: Callable[[Value], bool],
) -> tuple[Term, set[Value]]:
    """Writes `root` out for a kernel placed before `at`. Returns the term, and the values that it computes.

    Values that `must` accepts are always computed. Values that `may` accepts are computed if their inputs are
    unchanged at `at`. A `detach` is kept only around a value that needs a gradient and that `trains` accepts.
    """
    opened: set[Value] = set()

    def opens(term: Term) -> bool:
        if term.op == "detach":
            return not any(read.tensor.fake.requires_grad and trains(read.tensor) for read in tm.reads(term))
        if (value := term.tensor).body is None:
            return False
        if not must(value):
            intact = all(source.is_available(at) or _is_filled(source) for source in value.sources)
            if not (may(value) and intact) or unsupported(value.body):
                return False
        opened.add(value)
        if len(opened) > limits.MOST_VALUES:
            raise Unfusable(limits.TOO_LARGE)
        return True

    return regions.backward(root, opens), opened


def _is_filled(value: Value) -> bool:
    """Whether `value` is one number, which a kernel need not read, whatever is written over it later."""
    return value.body is not None and value.body.op == "const"


def is_computable(value: Value, at: Value) -> bool:
    """Whether `Builder.tensor` can give `value` just before `at`."""
    needed = prefilter.nearby([value], lambda own: () if own.is_available(at) else own.sources, _FARTHEST)
    return len(needed) < _FARTHEST and all(own.is_available(at) or own.body for own in needed)
