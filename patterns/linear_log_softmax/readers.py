"""Rewrites the code that reads rows of logits so that it reads each token's statistics, which `Head` lists."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra, softmax
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.softmax import Summand, bare
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax.head import WeightedSum, rounded, shift_for
from fusion_backend.lowerings.linear_log_softmax.tiles import MOST_LABELS
from fusion_backend.matching.graph import Value
from fusion_backend.matching.regions import may_be_one_sample
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.linear_log_softmax import guards, skeleton
from fusion_backend.patterns.linear_log_softmax.ranking import Ranking

ONE = tm.const(1, torch.float32)
TOO_MANY_LABELS = f"it chooses more than {MOST_LABELS} words for each token. Choose fewer to fuse."
_OTHER_USE = (
    "it takes more from a token's logits than chosen words, the most likely one, the logsumexp, the entropy and "
    "sums with a fixed weight for each word. Take only those, and give classes as indices, to fuse."
)


@dataclass(frozen=True)
class Choice:
    """`label` for the token at `token`. A token has one label for each point of `among`."""

    label: Term
    token: Expr
    among: tuple[Axis, ...]

    @property
    def count(self) -> int:
        return int(ix.extent(self.among))

    @property
    def which(self) -> Expr:
        return ix.position_in(self.among)


def opened(read: Term, rounds: bool) -> Term | None:
    """How an element is computed. With `rounds`, it has the roundings that eager gives it."""
    body, dtype = algebra.unstacked(read) or algebra.opened(read), read.dtype
    is_half = dtype.is_floating_point and dtype.itemsize == 2
    return rounded(body, dtype) if body and rounds and is_half else body


class Readers:
    """Rewrites the values `after` `logits`, whose words lie along `dim`, and collects the statistics that they need."""

    def __init__(self, logits: Value, dim: int, after: Collection[Value]) -> None:
        self._logits, self._dim, self._after = logits, dim, after
        self._rows = [size for at, size in enumerate(logits.shape) if at != dim]
        self.word, tokens = Axis("word", logits.shape[dim]), ix.numel(self._rows)
        names = "max", "log_total", "mean", "safe_mean", "best"
        self.named = [Buffer(name, (tokens,), torch.float32) for name in names]
        self.max, self.log_total, self.mean, self.safe_mean, self.best = self.named
        self.choices: dict[Choice, Buffer] = {}  # with the placeholder of the chosen logits
        self.sums: dict[WeightedSum, Buffer] = {}

    def express(self, value: Value) -> Term:
        """An element of `value` in terms of the placeholders, or else `Unfusable`."""

        def expand(term: Term) -> Term | None:
            if term.op == "detach" and not value.fake.requires_grad:
                return term.args[0]
            return opened(term, value.graph.options.batch_invariant) if term.tensor in self._after else None

        rule = functools.partial(self._rule, trains=value.fake.requires_grad)
        [term] = tm.rewrite(algebra.inline([value[value.axes]], expand), rule)
        if self._reads(term, self._logits):
            raise Unfusable(_OTHER_USE)
        return tm.cast(term, value.dtype)

    def best_word(self, ranking: Ranking) -> Term:
        """An element of the `argmax` that `ranking` describes."""
        token = self._token(self._logits[ranking.indices])
        word = tm.cast(self.best[token], torch.int64)
        is_finite = tm.apply("lt", tm.apply("abs", self.log_total[token]), float("inf"))
        return tm.where(is_finite, word, 0) if ranking.is_normalised else word  # Else the whole row is NaN.

    def tokens_of(self, value: Value) -> list[Expr]:
        """The tokens whose logits an element of `value` is computed from."""
        element = value[value.axes]
        [term] = algebra.inline([element], lambda t: opened(t, False) if t.tensor in self._after else None)
        return list(dict.fromkeys(map(self._token, self._reads(term, self._logits))))

    def _rule(self, term: Term, trains: bool) -> Term | None:
        """For `rewrite`: replaces a chosen logit, or a maximum or sum over a row, by the kernels' statistics."""
        if term.tensor is self._logits:
            return None if self._word_of(term) else self._chosen(term)
        if term.op == "log" and (inner := bare(term.args[0])).op == "exp":
            return inner.args[0] if self._reads(inner, self.log_total) else None
        if term.op == "sub":
            return self._as_log_softmax(*term.args)
        if term.op not in tm.REDUCTIONS:
            return None
        rows = [(read, self._word_of(read)) for read in self._reads(term, self._logits)]
        reduced = [(read, word) for read, word in rows if word and word in term.detail]
        if len(reduced) != 1:
            return None
        [(logit, word)], [body] = reduced, term.args
        row, token = softmax.ScoreRow(word, self._has_logits), self._token(logit)
        if term.op == "sum":
            total = self._total(row, body, logit, trains)
            return tm.reduce("sum", [axis for axis in term.detail if axis != word], total)
        shifted = row.unshifted(body)
        if term.op not in softmax.MAXIMA or shifted.score not in (logit, tm.apply("detach", logit)):
            return None
        if term.op == "peak":
            largest = tm.apply("detach", shifted.at(self.max[token])) if shifted.shifts else self.max[token]
        elif trains and shifted.score is logit:
            raise Unfusable(
                "the maximum of its logits has a gradient. Take it of the detached logits to fuse."
            )
        else:  # The user's own maximum does not ignore NaN.
            is_nan = tm.apply("ne", self.log_total[token], self.log_total[token])
            largest = shifted.at(tm.where(is_nan, float("nan"), self.max[token]))
        return tm.reduce(term.op, [axis for axis in term.detail if axis != word], largest)

    def _total(self, row: softmax.ScoreRow, body: Term, logit: Term, trains: bool) -> Term:
        """The sum of `body` over the words of `logit`'s row."""
        token = self._token(logit)
        mean, log_total = self.mean[token], self.log_total[token]
        if guarded := guards.removed(body, logit, self.max[token], log_total, row):
            body, mean = guarded.body, self.safe_mean[token]
            if trains and not guarded.protects_gradient:  # The plain mean brings eager's NaN to the gradient.
                plain = self.mean[token]
                mean = tm.where(tm.apply("ne", plain, plain), tm.apply("detach", mean), plain)
        summands, is_shifted = self._summands(row, body, logit)
        if guarded and not all(own.exponent for own in summands):
            raise Unfusable(_OTHER_USE)
        total = functools.reduce(
            operator.add, (self._summed(own, logit, mean, is_shifted) for own in summands)
        )
        for condition in guarded.zero_rows if guarded else ():
            total = tm.where(condition, 0.0, total)
        return total

    def _has_logits(self, term: Term) -> bool:
        return any(read.tensor in (self._logits, self.max, self.log_total) for read in tm.reads(term))

    @staticmethod
    def _reads(term: Term, tensor: object) -> list[Term]:
        return [read for read in tm.reads(term) if read.tensor == tensor]

    def _word_of(self, read: Term) -> Axis | None:
        """The axis by which `read` runs through a whole row."""
        word = read.indices[self._dim]
        is_whole = type(word) is Axis and word.size == self.word.size
        return word if is_whole and word not in ix.axes_of(self._token(read)) else None

    def _token(self, read: Term) -> Expr:
        token = ix.flatten([index for at, index in enumerate(read.indices) if at != self._dim], self._rows)
        return ix.substitute(token, {lookup: _counted(lookup) for lookup in tm.lookups([token])})

    def _chosen(self, read: Term) -> Term:
        word, token = read.indices[self._dim], self._token(read)
        # The kernel checks a label against the whole row. One into a slice of it must keep its own check.
        label = word.term if isinstance(word, tm.Lookup) and word.size == self.word.size else tm.index(word)
        choice = Choice(tm.cast(label, torch.int64), token, ix.by_name(label.free - ix.axes_of(token)))
        if any(own.tensor is self._logits or not isinstance(own.tensor, Value) for own in tm.reads(label)):
            raise Unfusable(_OTHER_USE)
        if not ix.is_static(*(axis.size for axis in choice.among)) or choice.count > MOST_LABELS:
            raise Unfusable(TOO_MANY_LABELS)
        buffer = Buffer(f"choice{len(self.choices)}", (choice.count, *self.max.shape), torch.float32)
        return self.choices.setdefault(choice, buffer)[choice.which, token]

    def _as_log_softmax(self, a: Term, b: Term) -> Term | None:
        """`a - b`, where one is a logsumexp, in the order of `log_softmax`: its maximum is subtracted first."""
        for logit, total in ((a, b), (b, a)):
            if bare(total).op == "add":
                log_total, shift = bare(total).args
                is_max = {read.tensor for read in tm.reads(shift)} == {self.max}
                if is_max and self._reads(log_total, self.log_total):
                    return logit - shift - log_total if logit is a else log_total - (logit - shift)
        return None

    def _summands(self, row: softmax.ScoreRow, body: Term, logit: Term) -> tuple[list[Summand], bool]:
        """The summands of a sum over words, and whether `logit` in them stands for the shifted logit.

        Separate sums can cancel where the user's single sum does not, so as many summands as possible are joined.
        """
        summands = row.summands(body)
        if is_shifted := any(own.exponent or not own.scored for own in summands):
            shift = shift_for(self.max[self._token(logit)])
            summands = row.summands(tm.rewrite([body], {logit: logit + shift}.get)[0])
        shares = tm.reads(*(factor for own in summands for factor in own.inner))
        is_bound = all(skeleton.has_sum(own, logit, logit.indices[self._dim]) for own in summands)
        if not is_bound or not all(_is_fixed(read.tensor) for read in shares):
            raise Unfusable(_OTHER_USE)
        linear = [own for own in summands if not own.exponent]
        numbers = [algebra.product(own.outer) for own in linear if not own.scored]
        if any(own.scored for own in linear) and not all(map(self._normalises, numbers)):
            raise Unfusable(
                "it adds a number to each logit before the sum over words, and summed apart the two may cancel. "
                "Sum each by itself to fuse."
            )
        return [own for own in summands if own.exponent] + _with_joined_weights(linear), is_shifted

    def _normalises(self, scale: Term) -> bool:
        """Whether each addend of `scale` is a multiple of one of the token's own statistics."""
        if scale.op in ("add", "sub"):
            return all(map(self._normalises, scale.args))
        if scale.op in ("mul", "div", "neg", "cast", "detach"):
            return any(map(self._normalises, scale.args))
        return any(read.tensor in (self.max, self.log_total) for read in tm.reads(scale))

    def _summed(self, summand: Summand, logit: Term, mean: Term, is_shifted: bool) -> Term:
        word, token, weight = logit.indices[self._dim], self._token(logit), _weight(summand)
        if summand.exponent:
            shift = functools.reduce(operator.add, summand.exponent.shifts)
            total = tm.apply("exp", self.log_total[token] - shift)
            total = total * mean if summand.scored else total
        elif summand.scored:
            buffer = Buffer(f"weighted{len(self.sums)}", self.max.shape, torch.float32)
            weighted = WeightedSum(tm.substitute(weight, {word: self.word}), is_shifted)
            total = self.sums.setdefault(weighted, buffer)[token]
        else:
            total = tm.reduce("sum", [word], weight)
        return algebra.product([*summand.outer, total])


def _weight(summand: Summand) -> Term:
    return algebra.product([tm.cast(factor, torch.float32) for factor in summand.inner])


def _with_joined_weights(summands: list[Summand]) -> list[Summand]:
    """Summands that differ only in their weight and a number become one: `u - u · banned` is `u · (1 - banned)`."""
    groups: dict[Summand, list[tuple[float, Summand]]] = {}
    for summand in summands:
        number, rest = without_number(algebra.product(summand.outer))
        groups.setdefault(Summand(outer=(rest,), scored=summand.scored), []).append((number, summand))
    if sum(like.scored is not None for like in groups) > 1:
        raise Unfusable(
            "it adds several multiples of a logit, which may cancel, with factors that differ by token. "
            "Sum each over the words by itself to fuse."
        )
    return [
        replace(like, inner=(functools.reduce(operator.add, (_weight(own) * n for n, own in group)),))
        if len(group) > 1
        else group[0][1]
        for like, group in groups.items()
    ]


def without_number(scale: Term) -> tuple[float, Term]:
    """`scale` as a number times the rest."""
    if scale.op == "const":
        return scale.detail, ONE
    if scale.op not in ("mul", "div", "add", "cast"):
        return 1.0, scale
    parts = [*map(without_number, scale.args)]
    (a, first), (b, last) = parts[0], parts[-1]
    if scale.op == "mul":
        return a * b, last if first is ONE else first if last is ONE else first * last
    if scale.op == "div" and b:
        return a / b, first if last is ONE else first / last
    if scale.op == "add" and first is last:
        return a + b, first
    return (a, ONE) if scale.op == "cast" and first is ONE and algebra.is_exact(scale) else (1.0, scale)


def _is_fixed(tensor: object) -> bool:
    """Whether `tensor` may be part of a weight that all tokens share."""
    return isinstance(tensor, Value) and not tensor.fake.requires_grad and not may_be_one_sample(tensor)


def _counted(lookup: tm.Lookup) -> Axis:
    """The axis that an index counts along, as the `arange` does in `logits[torch.arange(n), labels]`."""
    position = lookup.term
    # Negative ones wrap.
    if position.op == "where" and position.args[0] is tm.apply("lt", position.args[2], 0):
        position = position.args[2]
    body = algebra.opened(algebra.peel(position))
    if body and body.op == "index" and type(body.detail) is Axis and ix.within(body.detail, 0, lookup.size):
        return body.detail
    raise Unfusable("its tokens are chosen by a tensor. Choose them before the product to fuse.")
