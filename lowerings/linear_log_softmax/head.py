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
from fusion_backend.ir.index import Axis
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
    | `mean` | `Σ softmax · u`, if `has_mean`: the entropy needs it |
    | `sum0`, ... | each of `sums`: label smoothing needs one |
    """

    token: Axis
    word: Axis
    depth: Axis | None  # of the product. Without one, its result is the input `logits`.
    has_bias: bool
    dtype: torch.dtype  # of the product and its operands
    logit: Term  # in terms of `PRODUCT`, and of buffers over the token, the word, both or neither
    labels: int
    has_mean: bool
    sums: tuple[WeightedSum, ...]
    invariant: bool
    tf32: bool  # whether the invariant product of float32 operands rounds them

    @property
    def weights(self) -> list[Term]:
        return [own.weight for own in self.sums]

    @property
    def statistics(self) -> list[str]:
        chosen = [f"chosen{at}" for at in range(self.labels)]
        sums = [f"sum{at}" for at in range(len(self.weights))]
        return ["max", "log_total", *chosen, *["mean"] * self.has_mean, *sums]

    @property
    def summaries(self) -> list[str]:
        """The statistics of a part of a row. `log_total` is `Σ exp(u)` and `mean` is `Σ exp(u) · u`.

        `weight0`, ... is the part's total of each weight, which moves a shifted sum to the row's maximum.
        """
        return [*self.statistics, *(f"weight{at}" for at, own in enumerate(self.sums) if own.is_shifted)]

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
        product = source + element("bias", self.dtype, self.word) if self.has_bias else source
        product = rounded(product, self.dtype) if self.invariant and self.depth is not None else product
        return tm.cast(tm.rewrite([self.logit], {PRODUCT: product}.get)[0], torch.float32)

    @property
    def label_table(self) -> Buffer:
        return Buffer("labels", (self.labels, self.token.size), torch.int64)

    @property
    def elements(self) -> list[Term]:
        """A read of each input but the labels."""
        reads = tm.reads(self.logit_from(self.source), *self.weights)
        others = [read for read in reads if read is not self.source]
        return [*([self.source] if self.depth is None else self.operands), *others]

    @property
    def inputs(self) -> list[Buffer]:
        return [*(read.tensor for read in self.elements), *[self.label_table] * bool(self.labels)]

    def over_stored_logits(self) -> Head:
        return dataclasses.replace(self, depth=None, has_bias=False)

    def slab(self, tensors: Tensors, start: int, width: int) -> tuple[Head, Tensors]:
        """The head of at most `width` words from `start` on, and its tensors."""
        word = Axis(self.word.name, min(width, int(self.word.size) - start))
        if word == self.word:
            return self, tensors

        def narrowed(term: Term) -> Term | None:
            axes = [ix.substitute(axis, {self.word: word}) for axis in term.indices]
            return element(term.tensor.name, term.dtype, *axes) if axes else None

        logit, *weights = tm.rewrite([self.logit, *self.weights], narrowed)
        own = {
            read.tensor.name: tensors[read.tensor.name].narrow(
                read.indices.index(self.word), start, int(word.size)
            )
            for read in self.elements
            if self.word in read.free
        }
        own |= {"labels": tensors["labels"] - start} if self.labels else {}
        sums = tuple(WeightedSum(new, old.is_shifted) for new, old in zip(weights, self.sums, strict=True))
        return dataclasses.replace(self, word=word, logit=logit, sums=sums), {**tensors, **own}
