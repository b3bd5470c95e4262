"""What a head computes, in terms of an op's buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

PRODUCT = Buffer("product", (), torch.float32)[()]  # the placeholder of the linear layer's result

Tensors = Mapping[str, Any]  # a tensor or an FX proxy for each of a head's buffers, by name


def element(name: str, dtype: torch.dtype, *axes: Axis) -> Term:
    """The read of a buffer that has one dimension for each axis."""
    return Buffer(name, tuple(axis.size for axis in axes), dtype)[axes]


def rounded(term: Term, dtype: torch.dtype) -> Term:
    """`term` with an explicit rounding, even if it has that dtype already."""
    return tm.cast(tm.cast(term, torch.float32), dtype)


def shift_for(row_max: Term) -> Term:
    """What is subtracted from the logits before the exponential: their maximum, or 0 if that is infinite."""
    return tm.where(tm.apply("eq", tm.apply("abs", row_max), float("inf")), 0.0, row_max)


@dataclass(frozen=True)
class WeightedSum:
    """`Σ weight · logit` over a token's words. If `is_shifted`, of the logits less `shift_for` their maximum."""

    weight: Term
    is_shifted: bool


@dataclass(frozen=True)
class Head:
    """Each token's statistics, in float32. With `u = logit - shift_for(max)`, they are in this order:

    | statistic | is |
    |---|---|
    | `max` | the largest logit. It ignores NaN, and has no gradient |
    | `log_total` | `log Σ exp(u)` |
    | `chosen0`, ... | the logit at each label, which is asserted to be a word |
    | `mean` | `Σ softmax · u`, if it is among `means`: the entropy needs it |
    | `safe_mean` | likewise, without the words whose logit is -inf |
    | `sum0`, ... | each of `sums`: label smoothing needs one |
    | `best` | the word that `argmax` takes of `ranked`, if there is that |
    """

    token: Axis
    word: Axis
    depth: Axis | None  # of the product. Without one, its result is the input `logits`.
    has_bias: bool
    dtype: torch.dtype  # of the product and its operands
    logit: Term  # in terms of `PRODUCT`, and of buffers over the token, the word, both or neither
    labels: int
    means: tuple[str, ...]
    sums: tuple[WeightedSum, ...]
    ranked: Term | None  # like `logit`, with each of eager's roundings, since those make the ties
    rank: int  # how many of the last columns of both operands are an adapter's
    invariant: bool
    tf32: bool  # whether the invariant product of float32 operands rounds them

    @property
    def weights(self) -> list[Term]:
        return [own.weight for own in self.sums]

    @property
    def statistics(self) -> list[str]:
        chosen = [f"chosen{at}" for at in range(self.labels)]
        sums = [f"sum{at}" for at in range(len(self.weights))]
        return ["max", "log_total", *chosen, *self.means, *sums, *["best"] * bool(self.ranked)]

    @property
    def summaries(self) -> list[str]:
        """The statistics of a part of a row. `log_total` is `Σ exp(u)` and `mean` is `Σ exp(u) · u`.

        `weight0`, ... is the part's total of each weight, which moves a shifted sum to the row's maximum.
        `top` is the largest of `ranked`. For a NaN, `best` is less `tiles.MOST_WORDS`, so that it comes first.
        """
        weights = [f"weight{at}" for at, own in enumerate(self.sums) if own.is_shifted]
        return [*self.statistics, *weights, *["top"] * bool(self.ranked)]

    @property
    def operands(self) -> list[Term]:
        """The hidden state and the weight."""
        assert self.depth is not None
        return [
            element("hidden", self.dtype, self.token, self.depth),
            element("weight", self.dtype, self.word, self.depth),
        ]

    @property
    def source(self) -> Term:
        """What a logit is computed from: the stored one, or the product's float32 sum."""
        name, dtype = ("logits", self.dtype) if self.depth is None else ("total", torch.float32)
        return element(name, dtype, self.token, self.word)

    def logit_from(self, source: Term) -> Term:
        """The logit, where `source` stands for `self.source`."""
        return self._over(self.logit, source, self.invariant)

    def ranked_from(self, source: Term) -> Term | None:
        return self.ranked and self._over(self.ranked, source, rounds=True)

    def product_from(self, source: Term) -> Term:
        """The linear layer's result, before it is rounded."""
        return source + element("bias", self.dtype, self.word) if self.has_bias else source

    def _over(self, hole: Term, source: Term, rounds: bool) -> Term:
        product = self.product_from(source)
        product = rounded(product, self.dtype) if rounds and self.depth is not None else product
        return tm.cast(tm.rewrite([hole], {PRODUCT: product}.get)[0], torch.float32)

    @property
    def table(self) -> Buffer:
        return Buffer("statistics", (len(self.statistics), self.token.size), torch.float32)

    @property
    def adapter(self) -> list[Buffer]:
        """The adapter's columns once more. `up` gets its gradient by itself, so that a frozen weight needs none."""
        sizes = {"low": self.token.size, "up": self.word.size} if self.rank else {}
        return [Buffer(name, (size, self.rank), self.dtype) for name, size in sizes.items()]

    @property
    def label_table(self) -> Buffer:
        return Buffer("labels", (self.labels, self.token.size), torch.int64)

    @property
    def elements(self) -> list[Term]:
        """A read of each input but the labels."""
        holes = self.logit_from(self.source), self.ranked_from(self.source)
        reads = tm.reads(*filter(None, holes), *self.weights)
        others = [read for read in reads if read is not self.source]
        return [*([self.source] if self.depth is None else self.operands), *others]

    @property
    def inputs(self) -> list[Buffer]:
        return [*(read.tensor for read in self.elements), *[self.label_table] * bool(self.labels)]

    def over_stored_logits(self) -> Head:
        return dataclasses.replace(self, depth=None, has_bias=False)

    def resized(self, old: Axis, size: Expr) -> Head:
        """This head with another number of tokens or of words."""
        change = {old: Axis(old.name, size)}

        def moved(term: Term) -> Term | None:
            axes = [ix.substitute(axis, change) for axis in term.indices]
            return element(term.tensor.name, term.dtype, *axes) if axes else None

        def hole(term: Term) -> Term:
            return tm.rewrite([term], moved)[0]

        return dataclasses.replace(
            self,
            token=change.get(self.token, self.token),
            word=change.get(self.word, self.word),
            logit=hole(self.logit),
            sums=tuple(WeightedSum(hole(own.weight), own.is_shifted) for own in self.sums),
            ranked=self.ranked and hole(self.ranked),
        )

    def slab(self, tensors: Tensors, start: int, width: int) -> tuple[Head, Tensors]:
        """The head of at most `width` words from `start` on, and its tensors."""
        if (width := min(width, int(self.word.size) - start)) == self.word.size:
            return self, tensors
        own = {
            read.tensor.name: tensors[read.tensor.name].narrow(read.indices.index(self.word), start, width)
            for read in self.elements
            if self.word in read.free
        }
        own |= {"labels": tensors["labels"] - start} if self.labels else {}
        return self.resized(self.word, width), {**tensors, **own}
