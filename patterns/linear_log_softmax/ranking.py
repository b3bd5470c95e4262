"""Finds each `argmax` over a head's words: the most likely word, from which an accuracy is taken."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.regions import descendants
from fusion_backend.patterns.linear_log_softmax.uses import LogitUses

_NORMALISATIONS = prefilter.SOFTMAXES - {"logsumexp"}


@dataclass(frozen=True)
class Ranking:
    """`value` is the `argmax` of the row of `ranked` at `indices`, or of its softmax if `is_normalised`."""

    value: Value
    ranked: Value
    indices: tuple[Expr, ...]
    is_normalised: bool


def rankings(uses: LogitUses, logits: Value, dim: int, after: Collection[Value]) -> Iterator[Ranking]:
    """Each `argmax` of `logits`, or of an earlier value of their shape. `after` is the head's other code."""
    for value in dict.fromkeys(user for large in uses.large for user in large.users):
        if (
            value.dtype != torch.int64
            or not value.operations & {"argmax", "max"}
            or not value.outside_uses([])
        ):
            continue
        # A word that goes on to choose among the logits is needed before the op runs.
        chooses = not descendants([value], uses.values[-1]).isdisjoint(own.node for own in after)
        if not chooses and (ranking := _ranking(value, uses, logits, dim)):
            yield ranking


def _ranking(value: Value, uses: LogitUses, logits: Value, dim: int) -> Ranking | None:
    word = Axis("word", logits.shape[dim])
    read, is_normalised = _row(value, word), False
    while read is not None and read.tensor in uses.large:
        if read.tensor is logits or (not is_normalised and _leads_to(read.tensor, logits, uses)):
            others = ix.axes_of(*read.indices[:dim], *read.indices[dim + 1 :])
            is_row = read.indices[dim] == word and word not in others and not read.args
            return Ranking(value, read.tensor, read.indices, is_normalised) if is_row else None
        if (body := algebra.opened(read)) is None:
            break
        # A softmax keeps the order. In 16 bits it also makes ties, which only the whole row's total shows.
        if _is_softmax(read.tensor, body, word) and read.dtype == torch.float32 and not is_normalised:
            read, is_normalised = next(own for own in tm.reads(body) if word in own.free), True
        else:
            read = tm.undetached(algebra.peel(body, keep=lambda term: term.op == "read"))
    return None


def _row(value: Value, word: Axis) -> Term | None:
    """The elements that one of `value` is the `argmax` of, if those lie along one dimension as long as `word`."""
    recording = value.graph.trace.recording(value.maker)
    if recording is None or len(recording.calls) != 1 or not value.graph.trace.is_pure(value.maker):
        return None
    [source], arguments = value.operands[:1], recording.calls[0].arguments
    if arguments.get("dim") is None or source.shape[dim := arguments["dim"] % len(source.shape)] != word.size:
        return None
    return source[(*value.axes[:dim], word, *value.axes[dim + arguments["keepdim"] :])]


def _leads_to(value: Value, logits: Value, uses: LogitUses) -> bool:
    """Whether `logits` follow from `value` element for element. Under batch invariance, that code may stay outside."""
    is_alike = value.shape == logits.shape and [*uses.large[value]] == [*uses.large[logits]]
    is_inside = value in uses.elementwise and not value.graph.options.batch_invariant
    return is_alike and is_inside and logits.node in descendants([value], logits)


def _is_softmax(value: Value, body: Term, word: Axis) -> bool:
    """Whether `value` is a softmax or a log-softmax along `word`, after at most an upcast."""
    is_along = all(word not in total.free for total in algebra.reductions(body))
    is_exact = all(algebra.is_exact(term) for term in tm.walk([body]) if term.op == "cast")
    normalises = bool(value.operations & _NORMALISATIONS) and prefilter.only(value, _NORMALISATIONS)
    return normalises and is_along and is_exact
