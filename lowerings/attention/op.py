"""The attention op, and its choice of kernels: `parts.py` for few queries and `tiled.py` for many."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import sweep
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.ir import codes, masks
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.index_checks import IndexCheck
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import normalisation, parts, tiled, tiles
from fusion_backend.lowerings.attention.finite_masks import ScoreCheck
from fusion_backend.lowerings.attention.gradients import Backward
from fusion_backend.lowerings.attention.masking import Masks, Span
from fusion_backend.lowerings.attention.segment import (
    MAX,
    ONE,
    Segment,
    accumulator_of,
    definitions,
    element,
    sum_of,
)
from fusion_backend.lowerings.attention.summary import MaskSummary
from fusion_backend.lowerings.attention.walk import QueryRows


@dataclass(frozen=True)
class Attention(TemplateOp, name="attention"):
    """Returns a tensor whose element at `axes` is `result`: a term of `MAX` and the segments' sums.

    Of `axes`, `caches` choose a cache (a sequence, a head) and `channels` an element of its values. The
    others are rows: queries that share one read. Axes are named as the kernels' variables are.

    Its inputs are `tensors`, the results of its `summaries`, and its `score_checks`.
    """

    tensors: tuple[Buffer, ...]
    axes: tuple[Axis, ...]
    caches: tuple[Axis, ...]
    channels: tuple[Axis, ...]
    segments: tuple[Segment, ...]
    result: Term
    row_results: tuple[Term, ...] = ()  # further outputs with one element for each row, such as a logsumexp
    trains: bool = False  # it also returns what the backward kernels need
    always_splits: bool = False  # into `parts`, however many rows there are
    parts: int | None = None  # by default, enough to fill the GPU
    batch_invariant: bool = False
    free_sizes: tuple[Expr, ...] = ()
    checks: tuple[IndexCheck, ...] = ()  # of the indices that its terms clamp

    @property
    def inputs(self) -> Sequence[Buffer]:
        summaries = (summary.outputs[0] for summary in self.summaries.values())
        return [*self.tensors, *summaries, *(check.element.tensor for check in self.score_checks.values())]

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [at.tensor for at in self.results]

    @property
    def sizes(self) -> Sequence[Expr]:
        return self.free_sizes

    @functools.cached_property
    def results(self) -> dict[Term, Term]:
        """An element of each output, and its value."""
        by_row = {f"row_result{at}": term for at, term in enumerate(self.row_results)}
        if self.trains:
            by_row |= {"maxima": MAX} | {
                f"{own.name}denominators": sum_of(own.name, 0) for own in self.segments
            }
        found = {element("out", self.axes, self.result.dtype): self.result}
        found |= {element(name, (*self.caches, *self.rows.axes), t.dtype): t for name, t in by_row.items()}
        if self._saves_unrounded_result:
            assert self.coefficient is not None
            total = functools.reduce(operator.add, (accumulator_of(own.name) for own in self.segments))
            found[element("unrounded", self.axes)] = total * self.coefficient
        return found

    @property
    def _product_dtypes(self) -> set[torch.dtype]:
        return {product.dtype for own in self.segments for product in (*own.keys, own.values)}

    @property
    def _saves_unrounded_result(self) -> bool:
        """The gradients need the result as precisely as the products have it, whatever it is cast to."""
        return (
            self.trains and self.result.dtype != torch.float32 and self._product_dtypes != {self.result.dtype}
        )

    @functools.cached_property
    def rows(self) -> QueryRows:
        rows = [axis for axis in self.axes if axis not in self.caches + self.channels]
        found = [(c, segment.token) for segment in self.segments for c in Masks.of(segment).conditions]
        limited = {
            axis for condition, token in found if masks.limit(condition, token) for axis in condition.free
        }
        masked = [axis for axis in rows if any(axis in condition.free for condition, _ in found)]
        masked.sort(key=lambda axis: axis not in limited)
        return QueryRows(tuple(masked), tuple(axis for axis in rows if axis not in masked))

    @functools.cached_property
    def coefficient(self) -> Term | None:
        """What turns the sum of the segments' accumulators into the result; None if the tiled kernel cannot."""
        for segment in self.segments:
            if segment.factors != (ONE,) or segment.values.left.free.intersection(self.rows.axes):
                return None
        if any(term.op in tm.REDUCTIONS for term in tm.walk([self.result, *self.row_results])):
            return None
        return normalisation.coefficient(self.result, [accumulator_of(own.name) for own in self.segments])

    @property
    def is_quantised(self) -> bool:
        cached = [product.cached for own in self.segments for product in (*own.keys, own.values)]
        return bool(codes.stored(*cached))

    @property
    def pieces(self) -> int:
        """Into how many the tiled kernels cut a float32. Where the user's products have 16 bits, two do."""
        return 3 if torch.float32 in self._product_dtypes else 2

    @functools.cached_property
    def is_tiled(self) -> Expr:
        """1 for the sizes that take the tiled kernel, else 0."""
        if self.always_splits or self.coefficient is None:
            return ix.ZERO
        # Over codes the split kernel rounds a score otherwise than the backward kernels, which reuse its maxima.
        if self.batch_invariant or (self.trains and self.is_quantised):
            return ix.numel([])
        rows, tokens = self.rows.size, sum(segment.token.size for segment in self.segments)
        many = ix.exceeds(rows, tiles.FEW_QUANTISED_ROWS if self.is_quantised else tiles.FEW_ROWS)
        long = ix.exceeds(tokens, tiles.FEW_TOKENS)
        few_programs = ix.exceeds(tiles.ROWS_TO_FILL, rows * ix.numel(axis.size for axis in self.caches))
        return many * (1 - long * few_programs)

    def skips_finite_masks(self, segment: Segment) -> bool:
        """Whether the split kernel takes its limits from `span`. Over codes it scans the scales instead.

        A check of the scores would read all the keys, which is half of what that kernel does in all.
        """
        found = Masks.of(segment)
        return bool(found.finite) and not self.is_quantised and not found.needs_score_check

    @functools.cached_property
    def score_checks(self) -> dict[str, ScoreCheck]:
        """By segment, where the queries and keys decide whether its finite masks may be skipped."""
        found = {own: Masks.of(own) for own in self.segments if self.is_tiled != 0 or self.trains}
        return {
            own.name: ScoreCheck.of(own, hidden.inner_score, hidden.depth, (*self.caches, *self.rows.axes))
            for own, hidden in found.items()
            if hidden.needs_score_check
        }

    @functools.cached_property
    def summaries(self) -> dict[str, MaskSummary]:
        """By segment, for the masks that are more than limits."""
        found = {
            own.name: MaskSummary.of(
                f"{own.name}summary",
                Masks.of(own),
                (*self.caches, *self.rows.axes),
                own.token,
                True,
                self.tensors[0],
            )
            for own in self.segments
            if self.is_tiled != 0 or self.trains or self.skips_finite_masks(own)
        }
        return {name: summary for name, summary in found.items() if summary}

    def span(self, segment: Segment) -> Span:
        """The keys that each row needs."""
        return Masks.of(segment).span(segment.token, self._summary(segment), self.skips_hidden(segment))

    def skips_hidden(self, segment: Segment) -> Term | None:
        """Whether a row may skip the keys that finite masks hide. None if there are no such masks."""
        if not (found := Masks.of(segment)).finite:
            return None
        is_live = found.has_live_key(segment.token, self._summary(segment))
        check = self.score_checks.get(segment.name)
        return masks.all_of([is_live, check.element]) if check else is_live

    def _summary(self, segment: Segment) -> Sequence[Term]:
        return summary.elements if (summary := self.summaries.get(segment.name)) else ()

    def as_batch_invariant(self) -> Attention:
        return dataclasses.replace(self, batch_invariant=True)

    def plan(self, planner: Planner) -> None:
        # The merge checks before it waits, when only the inputs of the kernel before it are sure to be complete.
        complete = set(tm.reads(*(term for segment in self.segments for term in segment.terms)))
        may_ride = complete.issuperset(tm.reads(*(check.position for check in self.checks)))
        with sweep.checking(planner, self.checks, may_ride):
            if self.is_tiled != 1:
                parts.plan(self, planner, 1 - self.is_tiled)
            if self.is_tiled != 0:
                tiled.plan(self, planner, self.is_tiled)

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        evaluate = on_tensors(self.inputs, tensors)
        values = tm.rewrite([*self.results.values()], definitions(self.segments).get)
        return [
            evaluate(tm.cast(v, at.dtype), at.indices) for at, v in zip(self.results, values, strict=True)
        ]

    def saved(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The result, the maxima and each segment's denominators."""
        statistics = outputs[1 + len(self.row_results) :][: 1 + len(self.segments)]
        return [outputs[-1 if self._saves_unrounded_result else 0], *statistics] if self.trains else ()

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        if not self.trains or torch.is_grad_enabled():  # The kernels have no gradient of their own.
            return super().backward(tensors, outputs, grads, needed)
        return Backward(self, tensors, outputs, grads, needed).run()
