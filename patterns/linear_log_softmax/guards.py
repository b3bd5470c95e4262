"""Takes out of a sum over words the guards that keep `0 · -inf` from it: `nan_to_num`, `masked_fill`, `where`, `clamp`.

A guard is a test that has one outcome for every word with a probability above zero. What the guards give for the other
words, and in rows that are not finite, is found by evaluating the user's own arithmetic on one word of each kind.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusion_backend._torch import eager
from fusion_backend.ir import algebra, gradient
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import Evaluator
from fusion_backend.ir.softmax import ScoreRow, bare
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter

_LEAST_LOG = -87.0  # A probability whose logarithm is below this is no normal float32.


class _Word(NamedTuple):
    logit: float
    max: float
    log_total: float


_LIKELY, _UNLIKELY, _BANNED = (_Word(logit, 7.0, 1.0) for logit in (5.0, -1e4, -math.inf))
# The words of a row that has a NaN, of one that has +inf, and of one that is all -inf. Each row has the first.
_BAD_ROWS = [
    [_Word(logit, 7.0, math.nan) for logit in (math.nan, 5.0, -math.inf)],
    [_Word(logit, math.inf, math.inf) for logit in (math.inf, 5.0, -math.inf)],
    [_Word(-math.inf, -math.inf, -math.inf)],
]


@dataclass(frozen=True)
class Unguarded:
    """The sum is that of `body` over the words whose logit is not -inf. It is 0 if one of `zero_rows` holds."""

    body: Term
    zero_rows: tuple[Term, ...]
    protects_gradient: bool  # If not, eager's gradient is NaN for a row that has -inf.


def removed(body: Term, logit: Term, row_max: Term, log_total: Term, row: ScoreRow) -> Unguarded | None:
    """None if `body` has no guards, or if they do more than that."""
    if not any(term.op in ("where", "maximum") and logit in tm.reads(term) for term in tm.walk([body])):
        return None
    body, leaves = _with_bans_as_tests(body, logit), (logit, row_max, log_total)
    if not {*leaves}.issuperset(tm.reads(body)) or any(term.op == "index" for term in tm.walk([body])):
        return None
    trial = _Trial(leaves, row)
    [plain] = tm.rewrite([body], trial.for_likely_words)
    if plain is body or trial.value(body, _UNLIKELY) != 0 or trial.value(body, _BANNED) != 0:
        return None
    zero_rows = []
    for words in _BAD_ROWS:
        values, total = [trial.value(body, word) for word in words], words[0].log_total
        if not any(values):
            zero_rows.append(
                tm.apply(*(("eq", log_total, total) if total == total else ("ne", log_total, log_total)))
            )
        elif not math.isnan(values[0]):
            return None
    grads = gradient.of_reads([(body, tm.const(1, torch.float32), ())], leaves.__contains__, None)
    is_finite = not any(math.isnan(trial.value(grad, _BANNED)) for grad in grads.values())
    return Unguarded(plain, tuple(zero_rows), is_finite)


class _Trial:
    """Terms that read nothing but `leaves`: one word's logit, and its row's maximum and `log_total`."""

    def __init__(self, leaves: tuple[Term, Term, Term], row: ScoreRow) -> None:
        self._leaves, self._logit, self._row = leaves, leaves[0], row

    def value(self, term: Term, word: _Word) -> float:
        numbers = {leaf: tm.const(n, leaf.dtype) for leaf, n in zip(self._leaves, word, strict=True)}
        nothing: dict[Any, Any] = {}
        evaluate = Evaluator(
            nothing.get, nothing.get, lambda make, *args, **kwargs: make(*args, **kwargs, device="cpu")
        )
        with eager.without_modes():
            return float(evaluate(tm.rewrite([term], numbers.get)[0], []))

    def for_likely_words(self, term: Term) -> Term | None:
        """A rule for `rewrite`: what a guard does to every word that has a probability above zero."""
        if term.op in tm.COMPARISONS and self._is_guard(*term.args):
            return tm.const(self.value(term, _LIKELY), torch.bool)
        if term.op == "where" and not tm.reads(term.args[0]):
            return tm.cast(term.args[1 if self.value(term.args[0], _LIKELY) else 2], term.dtype)
        if (
            term.op == "maximum"
            and self._is_logarithm(clamped := term.args[0])
            and not tm.reads(term.args[1])
        ):
            is_normalised = self.value(clamped, _LIKELY) == _LIKELY.logit - _LIKELY.max - _LIKELY.log_total
            least = _LEAST_LOG if is_normalised else torch.finfo(clamped.dtype).min
            return tm.cast(clamped, term.dtype) if self.value(term.args[1], _LIKELY) <= least else None
        return None

    def _is_guard(self, tested: Term, limit: Term) -> bool:
        """Whether the comparison tests for NaN or for an infinity, or a probability against zero."""
        if self._logit not in tm.reads(tested) or (limit is not tested and tm.reads(limit)):
            return False
        number = math.inf if limit is tested else self.value(limit, _LIKELY)
        tested = tested.args[0] if tested.op == "abs" else tested
        summands = self._row.summands(tested)
        # A large factor or offset would take a likely word to infinity, and a small one to zero.
        is_bounded = 1e-2 < abs(self.value(tested, _LIKELY)) < 1e2 and all(
            own.exponent is not None
            and own.exponent.shifts
            and self._is_logarithm(own.exponent.score)
            and (own.scored is None or self._is_logarithm(own.scored))
            for own in summands
        )
        if number == 0:
            return is_bounded and len(summands) == 1 and not summands[0].scored
        return math.isinf(number) and (is_bounded or self._is_logarithm(tested))

    def _is_logarithm(self, term: Term) -> bool:
        """Whether `term` is the logit, less the row's statistics if anything."""
        return tm.undetached(self._row.unshifted(term).score) is self._logit


def _with_bans_as_tests(body: Term, logit: Term) -> Term:
    """`body`, with a test of the logit for -inf in place of the mask that has filled in the -inf."""
    masked = _unscaled(logit)
    fills = [bare(arg).op == "const" and bare(arg).detail == -math.inf for arg in masked.args[1:]]
    if masked.op != "where" or sum(fills) != 1:
        return body
    others = _unscaled(masked.args[2 if fills[0] else 1]).tensor
    # Unless the unmasked logits are a product's, they may have a -inf of their own.
    if others is None or not others.operations & prefilter.PRODUCTS:
        return body
    mask, test = _spelt_out(masked.args[0]), tm.apply("eq" if fills[0] else "ne", logit, -math.inf)
    tests = {mask: test, _negated(mask): tm.apply("logical_not", test)}
    [body] = tm.rewrite([body], lambda own: tests.get(_spelt_out(own)) if own.dtype == torch.bool else None)
    return body


def _unscaled(term: Term) -> Term:
    """`term` without casts and positive factors: the read of a product, or else how it is computed."""
    while (term := tm.undetached(algebra.peel(term, algebra.is_skippable))).op == "read":
        if term.tensor.operations & prefilter.PRODUCTS or (body := algebra.opened(term)) is None:
            break
        if body.op not in ("mul", "div") or body.args[1].op != "const" or not body.args[1].detail > 0:
            return body
        term = body.args[0]
    return term


def _spelt_out(mask: Term) -> Term:
    """`mask` in terms of what it is computed from, so that two copies of it are one term."""

    def expand(term: Term) -> Term | None:
        body = algebra.opened(term) if term.dtype == torch.bool else None
        return None if algebra.reductions(body) else body

    return algebra.inline([mask], expand)[0]


def _negated(mask: Term) -> Term:
    return mask.args[0] if mask.op == "logical_not" else tm.apply("logical_not", mask)
