"""Rewrites the code that reads rows of logits so that it reads each token's statistics, which `Head` lists."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax.head import WeightedSum, rounded, shift_for
from fusion_backend.lowerings.linear_log_softmax.tiles import MOST_LABELS
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Unfusable
from fusion_backend.matching.regions import may_be_one_sample
from fusion_backend.patterns.linear_log_softmax.region import MAXIMA, bare

ONE = tm.const(1, torch.float32)
_OTHER_USE = (
    "it takes more from a token's logits than chosen words, the logsumexp, the entropy and sums with a fixed weight "
    "for each word. Take only those, and give classes as indices, to fuse."
)


@dataclass(frozen=True)
class Choice:
    """`label` for the token at `token`. A token has one label for each point of `among`."""

    label: Term
    token: Expr
    among: tuple[Axis, ...]

    @property
    def count(self) -> int:
        return int(ix.numel(axis.size for axis in self.among))

    @property
    def which(self) -> Expr:
        return ix.flatten(self.among, [axis.size for axis in self.among])


@dataclass(frozen=True)
class _Monomial:
    """`scale · weight · u^power`, times `exp(u + offset)` if there is an offset. `u` is the logit, mostly shifted.

    `weight` varies with the word alone, and `scale` and `offset` not with the word.
    """

    scale: Term = ONE
    weight: Term = ONE
    power: int = 0
    offset: Term | None = None

    def __mul__(self, other: _Monomial) -> _Monomial:
        if self.offset and other.offset:
            raise Unfusable(_OTHER_USE)
        scale, weight = _times(self.scale, other.scale), _times(self.weight, other.weight)
        return _Monomial(scale, weight, self.power + other.power, self.offset or other.offset)


def _times(a: Term, b: Term) -> Term:
    return a if b is ONE else b if a is ONE else a * b


def opened(read: Term, rounds: bool) -> Term | None:
    """How an element is computed. With `rounds`, it has the roundings that eager gives it."""
    body, dtype = algebra.unstacked(read) or algebra.opened(read), read.dtype
    return (
        rounded(body, dtype) if body and rounds and dtype.is_floating_point and dtype.itemsize == 2 else body
    )


class Readers:
    """For `logits`, whose words lie along `dim`, and the values `after` them."""

    def __init__(self, logits: Value, dim: int, after: Collection[Value]) -> None:
        self._logits, self._dim, self._after = logits, dim, after
        self._rows = [size for at, size in enumerate(logits.shape) if at != dim]
        self.word, tokens = Axis("word", logits.shape[dim]), ix.numel(self._rows)
        self.max, self.log_total, self.mean = (
            Buffer(name, (tokens,), torch.float32) for name in ("max", "log_total", "mean")
        )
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

    def tokens_of(self, value: Value) -> list[Expr]:
        """The tokens whose logits an element of `value` is computed from."""
        [term] = algebra.inline(
            [value[value.axes]], lambda t: opened(t, False) if t.tensor in self._after else None
        )
        return list(dict.fromkeys(map(self._token, self._reads(term, self._logits))))

    def _rule(self, term: Term, trains: bool) -> Term | None:
        if term.tensor is self._logits:
            return None if self._word_of(term) else self._chosen(term)
        if term.op == "log" and (inner := bare(term.args[0])).op == "exp" and not _is_detached(term.args[0]):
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
        token = self._token(logit)
        if term.op == "sum":
            monomials, is_shifted = self._summands(body, logit)
            total = functools.reduce(
                operator.add, (self._summed(m, word, token, is_shifted) for m in monomials)
            )
        elif term.op not in MAXIMA or bare(body) is not logit:
            return None
        elif term.op == "peak":
            total = self.max[token]
        elif trains and not _is_detached(body):
            raise Unfusable(
                "the maximum of its logits has a gradient. Take it of the detached logits to fuse."
            )
        else:  # The user's own maximum does not ignore NaN.
            is_nan = tm.apply("ne", self.log_total[token], self.log_total[token])
            total = tm.where(is_nan, float("nan"), self.max[token])
        return tm.reduce(term.op, [axis for axis in term.detail if axis != word], total)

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
        if not all(
            isinstance(own.tensor, Value) and own.tensor is not self._logits for own in tm.reads(label)
        ):
            raise Unfusable(_OTHER_USE)
        if not ix.is_static(*(axis.size for axis in choice.among)) or choice.count > MOST_LABELS:
            raise Unfusable(f"it chooses more than {MOST_LABELS} words for each token. Choose fewer to fuse.")
        buffer = Buffer(f"choice{len(self.choices)}", (choice.count, *self.max.shape), torch.float32)
        return self.choices.setdefault(choice, buffer)[choice.which, token]

    def _as_log_softmax(self, a: Term, b: Term) -> Term | None:
        """`a - b`, where one is a logsumexp, in the order of `log_softmax`: its maximum is subtracted first."""
        for logit, total in ((a, b), (b, a)):
            if bare(total).op == "add" and not _is_detached(total):
                log_total, shift = bare(total).args
                if {read.tensor for read in tm.reads(shift)} == {self.max} and self._reads(
                    log_total, self.log_total
                ):
                    return logit - shift - log_total if logit is a else log_total - (logit - shift)
        return None

    def _summands(self, body: Term, logit: Term) -> tuple[list[_Monomial], bool]:
        """The monomials of a sum over words, and whether their `u` is shifted.

        Sums that the kernel takes apart may cancel where the user's summands do not, so it takes as few as it can.
        """
        if all(term.op != "exp" for term in tm.walk([body]) if self._word_of(logit) in term.free):
            plain = self._expanded(body, logit, is_shifted=False)
            if all(m.power == 1 for m in plain):
                return _with_joined_weights(plain), False
        shifted = self._expanded(body, logit, is_shifted=True)
        linear = [m for m in shifted if not m.offset]
        if any(m.power for m in linear) and not all(m.power or self._normalises(m.scale) for m in linear):
            raise Unfusable(
                "it adds a number to each logit before the sum over words, and summed apart the two may cancel. "
                "Sum each by itself to fuse."
            )
        return _with_joined_weights(shifted), True

    def _normalises(self, scale: Term) -> bool:
        """Whether each addend of `scale` is a multiple of one of the token's own statistics."""
        if scale.op in ("add", "sub"):
            return all(map(self._normalises, scale.args))
        if scale.op in ("mul", "div", "neg", "cast", "detach"):
            return any(map(self._normalises, scale.args))
        return any(read.tensor in (self.max, self.log_total) for read in tm.reads(scale))

    def _expanded(self, term: Term, logit: Term, is_shifted: bool) -> list[_Monomial]:
        """`term` as a sum of monomials."""
        word = self._word_of(logit)
        if word not in term.free:
            return [_Monomial(scale=tm.cast(term, torch.float32))]
        if term is logit:
            shift = _Monomial(scale=shift_for(self.max[self._token(logit)]))
            return [_Monomial(power=1), *[shift] * is_shifted]
        if term.free == {word} and all(_is_fixed(read, logit) for read in tm.reads(term)):
            return [_Monomial(weight=tm.cast(term, torch.float32))]
        if term.op not in ("add", "sub", "neg", "mul", "square", "div", "exp", "cast"):
            raise Unfusable(_OTHER_USE)
        first, last = (self._expanded(arg, logit, is_shifted) for arg in (term.args[0], term.args[-1]))
        negated = [replace(m, scale=-m.scale) for m in last]
        if term.op in ("add", "sub", "neg"):
            return _collected({"add": first + last, "sub": first + negated, "neg": negated}[term.op])
        if term.op in ("mul", "square"):
            return _collected([a * b for a in first for b in last])
        if term.op == "div" and word not in term.args[1].free:
            return [replace(m, scale=m.scale / last[0].scale) for m in first]
        if term.op == "exp" and len(first) == 2 and _Monomial(power=1) in first:
            [constant] = [m for m in first if m != _Monomial(power=1)]
            if constant == _Monomial(scale=constant.scale):
                return [_Monomial(offset=constant.scale)]
        if term.op == "cast" and algebra.is_skippable(term):
            return first
        raise Unfusable(_OTHER_USE)

    def _summed(self, m: _Monomial, word: Axis, token: Expr, is_shifted: bool) -> Term:
        if m.power > 1 or (m.offset and m.weight is not ONE):
            raise Unfusable(_OTHER_USE)
        if m.offset:
            total = tm.apply("exp", self.log_total[token] + m.offset)
            return _times(m.scale, total * self.mean[token] if m.power else total)
        if not m.power:
            return _times(m.scale, tm.reduce("sum", [word], m.weight))
        buffer = Buffer(f"weighted{len(self.sums)}", self.max.shape, torch.float32)
        weighted = WeightedSum(tm.substitute(m.weight, {word: self.word}), is_shifted)
        return _times(m.scale, self.sums.setdefault(weighted, buffer)[token])


def _collected(monomials: list[_Monomial]) -> list[_Monomial]:
    """Those that differ only in their scale become one."""
    scales: dict[_Monomial, Term] = {}
    for m in monomials:
        like = replace(m, scale=ONE)
        scales[like] = scales[like] + m.scale if like in scales else m.scale
    return [replace(m, scale=scale) for m, scale in scales.items()]


def _with_joined_weights(monomials: list[_Monomial]) -> list[_Monomial]:
    """Monomials that differ only in their weight and a number become one: `u - u · banned` is `u · (1 - banned)`."""
    groups: dict[_Monomial, list[tuple[float, _Monomial]]] = {}
    for m in monomials:
        number, rest = _without_number(m.scale)
        groups.setdefault(m if m.offset else replace(m, scale=rest, weight=ONE), []).append((number, m))
    if sum(like.power == 1 and not like.offset for like in groups) > 1:
        raise Unfusable(
            "it adds several multiples of a logit, which may cancel, with factors that differ by token. "
            "Sum each over the words by itself to fuse."
        )
    return [
        replace(like, weight=functools.reduce(operator.add, (m.weight * number for number, m in group)))
        if len(group) > 1
        else group[0][1]
        for like, group in groups.items()
    ]


def _without_number(scale: Term) -> tuple[float, Term]:
    """`scale` as a number times the rest."""
    if scale.op == "const":
        return scale.detail, ONE
    if scale.op not in ("neg", "mul", "div", "add", "cast"):
        return 1.0, scale
    parts = [*map(_without_number, scale.args)]
    (a, first), (b, last) = parts[0], parts[-1]
    if scale.op == "neg":
        return -a, first
    if scale.op == "mul":
        return a * b, _times(first, last)
    if scale.op == "div" and b:
        return a / b, first if last is ONE else first / last
    if scale.op == "add" and first is last:
        return a + b, first
    return (a, ONE) if scale.op == "cast" and first is ONE and scale.dtype == torch.float32 else (1.0, scale)


def _is_fixed(read: Term, logit: Term) -> bool:
    """Whether `read` may be part of a weight that all tokens share."""
    value = read.tensor
    is_other = isinstance(value, Value) and value is not logit.tensor
    return is_other and not value.fake.requires_grad and not may_be_one_sample(value)


def _is_detached(term: Term) -> bool:
    return term.op == "detach" or (term.op == "cast" and _is_detached(term.args[0]))


def _counted(lookup: tm.Lookup) -> Axis:
    """The axis that an index counts along, as the `arange` does in `logits[torch.arange(n), labels]`."""
    position = lookup.term
    # Negative ones wrap.
    if position.op == "where" and position.args[0] is tm.apply("lt", position.args[2], 0):
        position = position.args[2]
    body = algebra.opened(algebra.peel(position))
    if (
        body is None
        or body.op != "index"
        or type(body.detail) is not Axis
        or not ix.within(body.detail, 0, lookup.size)
    ):
        raise Unfusable("its tokens are chosen by a tensor. Choose them before the product to fuse.")
    return body.detail
