"""Attention's backward pass: the kernels of `backward.py`, with autograd for the code before and after them.

After the kernels' sums come the user's normalisation and sinks, which have one value for each row. Before them
come the views, gathers and decoding that make the operands. Autograd differentiates both from their terms.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusion_backend.codegen.op import recomputed_gradients
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import tiles
from fusion_backend.lowerings.attention.backward import ROW_SHIFT, KeyGradients, QueryGradients
from fusion_backend.lowerings.attention.masking import Masks, Span, joined, passes_nan
from fusion_backend.lowerings.attention.segment import MAX, ONE, CacheProduct, Segment, element, sum_of
from fusion_backend.lowerings.attention.summary import MaskSummary

if TYPE_CHECKING:
    from fusion_backend.lowerings.attention.op import Attention

Seed = tuple[Term, Sequence[Axis], Tensor]  # a term, the axes of a tensor of it, and that tensor's gradient


class Backward:
    def __init__(
        self, op: Attention, tensors: Sequence[Tensor], saved: Sequence[Tensor], grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> None:  # fmt: skip
        self._op, self._saved, self._grads = op, saved, grads
        self._memory = dict(zip(op.inputs, tensors, strict=True))
        self._wanted = {buffer for buffer, need in zip(op.inputs, needed, strict=True) if need}
        self._by_row = (*op.caches, *op.rows.axes)

    def run(self) -> list[Tensor | None]:
        op, (out, row_max, *denominators) = self._op, self._saved
        statistics = {MAX: self._add("maxima", self._by_row, row_max)}
        for segment, tensor in zip(op.segments, denominators, strict=True):
            statistics[sum_of(segment.name, 0)] = self._add(
                f"{segment.name}denominators", self._by_row, tensor
            )
        assert op.coefficient is not None
        coefficient, *row_results = tm.rewrite([op.coefficient, *op.row_results], statistics.get)
        coefficient = tm.cast(coefficient, torch.float32)

        # The kernels keep no accumulator, but it is `result / coefficient`.
        grad, result = self._add("grad_out", op.axes, self._grads[0]), self._add("result", op.axes, out)
        total = tm.reduce("sum", op.channels, tm.cast(grad, torch.float32) * tm.cast(result, torch.float32))
        grad_coefficient = tm.where(tm.apply("eq", coefficient, 0.0), 0.0, total / coefficient)
        seeds: list[Seed] = [(t, self._by_row, g) for t, g in zip(row_results, self._grads[1:], strict=False)]
        _, *sums = statistics.values()
        estimate = coefficient, self._by_row, self._tensor(grad_coefficient, self._by_row)
        grad_sums = self._pulled_back([estimate, *seeds], {read.tensor for read in sums})

        # A dead row has no live key, so the kernels find all its weights 0. Eager's may be NaN.
        is_dead = tm.apply("eq", statistics[MAX], -math.inf)

        def by_row(name: str, term: Term, keeps_dead_rows: bool = False) -> Term:
            term = term if keeps_dead_rows else tm.where(is_dead, 0.0, term)
            return self._add(name, self._by_row, self._tensor(term, self._by_row).contiguous())

        shared = {"grad": grad, "row_max": by_row("shifts", statistics[MAX])}
        shared["coefficient"] = by_row("coefficients", coefficient)
        values_nan = None  # NaN weights reach the gradient of every value in their cache
        if all(Masks.of(own).may_leave_no_key(own.token) for own in op.segments):
            is_nan = masks.all_of([is_dead, _is_nan_or_infinite(coefficient)])
            nan = tm.reduce("amax", op.rows.axes, tm.where(is_nan, math.nan, 0.0))
            values_nan = self._add("values_nan", op.caches, self._tensor(nan, op.caches))
        # A sink's gradient adds up that estimate over all the rows, and with it the rounding of 16-bit weights and
        # results. The scores' gradients give it unrounded.
        refines = self._is_wanted([(coefficient, ())]) and op.segments[0].values.dtype.itemsize < 4
        shares = []
        for segment, denominator in zip(op.segments, sums, strict=True):
            own = grad_sums.get(denominator.tensor, torch.zeros_like(row_max))
            shared["grad_denominator"] = by_row(
                f"{segment.name}grad_denominators",
                self._add("grad_sums", self._by_row, own),
                passes_nan(segment),
            )
            more, grad_shift = self._through_kernels(segment, shared, values_nan, refines)
            seeds += more
            if grad_shift:
                shares.append((grad_shift - shared["grad_denominator"] * denominator) / coefficient)
        if refines:
            refined = sum(shares[1:], shares[0])
            is_unusable = joined("logical_or", [is_dead, _is_nan_or_infinite(refined + grad_coefficient)])
            grad_coefficient = tm.where(is_unusable, grad_coefficient, refined)
        seeds.append((coefficient, self._by_row, self._tensor(grad_coefficient, self._by_row)))
        found = self._pulled_back(seeds, self._wanted)
        return [found.get(buffer) for buffer in op.inputs]

    def _through_kernels(
        self, segment: Segment, shared: dict[str, Term], values_nan: Term | None, sums_rows: bool
    ) -> tuple[list[Seed], Term | None]:
        """Also gives the sum of each row's scores' gradients, if it `sums_rows`."""
        op, token = self._op, segment.token
        per_query = [axis for axis in op.axes if axis not in op.channels]
        queries = [(tm.cast(p.left, p.dtype), (*per_query, p.axis)) for p in segment.keys]
        keys = [(tm.cast(p.cached, p.dtype), (*op.caches, token, p.axis)) for p in segment.keys]
        keys.append((tm.cast(segment.scaled_values, segment.values.dtype), (*op.caches, token, *op.channels)))
        names = [f"{kind}{at or ''}" for kind in ("q_in", "k_in") for at in range(len(segment.keys))] + [
            "v_in"
        ]
        reads = [
            self._add(n, axes, self._tensor(t, axes))
            for n, (t, axes) in zip(names, queries + keys, strict=True)
        ]
        count = len(segment.keys)
        products = tuple(
            CacheProduct(reads[at], reads[count + at], p.axis, p.dtype) for at, p in enumerate(segment.keys)
        )
        values = dataclasses.replace(segment.values, left=ONE, cached=reads[-1])
        plain = dataclasses.replace(segment, keys=products, values=values)
        fields: dict[str, Any] = {
            "caches": op.caches,
            "rows": op.rows,
            "channels": op.channels,
            "segment": plain,
        }
        fields |= shared | {"pieces": op.pieces}

        parameters = [read for read in tm.reads(segment.score) if read.tensor in self._wanted]
        of_keys = [read for read in parameters if token in read.free and read.free.isdisjoint(op.rows.axes)]
        of_queries = [
            (read, (*per_query, token))
            if token in read.free
            else (tm.cast(read, torch.float32), self._by_row)
            for read in parameters
            if read not in of_keys
        ]
        seeds: list[Seed] = []
        grad_shift = None
        if self._is_wanted(wanted := queries + of_queries) or sums_rows:
            outputs = [element(f"grad{at}", axes, term.dtype) for at, (term, axes) in enumerate(wanted)]
            pairs = [*zip([read for read in parameters if read not in of_keys], outputs[count:], strict=True)]
            pairs += [(ROW_SHIFT, element("grad_shifts", self._by_row))] * sums_rows
            span = op.span(segment)
            if passes_nan(segment):
                span = span.whole_where(_is_nan_or_infinite(shared["grad_denominator"]), token)
            kernel = QueryGradients(
                **fields, span=span, operands=tuple(outputs[:count]), parameters=tuple(pairs)
            )
            found = kernel.on(self._memory)
            seeds += [(*pair, grad) for pair, grad in zip(wanted, found, strict=False)]
            grad_shift = (
                self._add(f"{segment.name}grad_shifts", self._by_row, found[-1]) if sums_rows else None
            )
        if self._is_wanted(
            wanted := keys + [(tm.cast(r, torch.float32), (*op.caches, token)) for r in of_keys]
        ):
            part = Axis("part", _parts(op, segment))
            outputs = [
                element(f"grad{at}", axes, term.dtype)
                if part.size == 1
                else element(f"grad{at}", (part, *axes))
                for at, (term, axes) in enumerate(wanted)
            ]
            found = KeyGradients(
                **fields,
                span=self._span_of_rows(segment),
                operands=tuple(outputs[: count + 1]),
                parameters=tuple(zip(of_keys, outputs[count + 1 :], strict=True)),
                part=part,
                values_nan=values_nan,
                revived=self._revived(segment, shared),
            ).on(self._memory)
            for (term, axes), grad in zip(wanted, found, strict=True):
                seeds.append((term, axes, grad if part.size == 1 else grad.sum(0).to(term.dtype)))
        return seeds, grad_shift

    def _span_of_rows(self, segment: Segment) -> Span:
        op = self._op
        position = Axis("position", ix.numel(axis.size for axis in op.rows.masked))
        found = Masks.of(segment).at(ix.flattened(op.rows.masked, position))
        summary = MaskSummary.of(
            "key_summary", found, (*op.caches, segment.token), position, False, op.inputs[0]
        )
        if summary:
            [self._memory[summary.outputs[0]]] = summary.on(self._memory)
        return found.span(position, summary.elements if summary else ())

    def _revived(self, segment: Segment, shared: dict[str, Term]) -> tuple[Term, ...]:
        """The range of the rows that reach masked keys: with a weight under a finite mask, or with a NaN."""
        op, reasons = self._op, [_is_nan_or_infinite(shared["grad_denominator"])] * passes_nan(segment)
        if skips_hidden := op.skips_hidden(segment):
            share = tm.apply("abs", shared["coefficient"]) + tm.apply("abs", shared["grad_denominator"])
            reasons.append(masks.all_of([tm.apply("logical_not", skips_hidden), tm.apply("ne", share, 0.0)]))
        if not reasons:
            return ()
        is_revived = joined("logical_or", reasons)
        row = tm.index(ix.flatten(op.rows.axes, [axis.size for axis in op.rows.axes]))
        ends = {
            "first_rows": tm.reduce("amin", op.rows.axes, tm.where(is_revived, row, tm.index(op.rows.size))),
            "last_rows": tm.reduce("amax", op.rows.axes, tm.where(is_revived, row + 1, 0)),
        }
        return tuple(
            self._add(n, op.caches, self._tensor(tm.cast(t, torch.int32), op.caches)) for n, t in ends.items()
        )

    def _is_wanted(self, pairs: Sequence[tuple[Term, Any]]) -> bool:
        return any(read.tensor in self._wanted for read in tm.reads(*(term for term, _ in pairs)))

    def _add(self, name: str, axes: Sequence[Axis], tensor: Tensor) -> Term:
        """Lets terms read `tensor`."""
        read = element(name, axes, tensor.dtype)
        self._memory[read.tensor] = tensor.reshape(1) if tensor.dim() == 0 else tensor
        return read

    def _tensor(self, term: Term, axes: Sequence[Axis]) -> Tensor:
        return on_tensors(list(self._memory), list(self._memory.values()))(term, axes or [ix.ZERO])

    def _pulled_back(self, seeds: Sequence[Seed], wanted: set[Buffer]) -> dict[Buffer, Tensor]:
        """The gradient of each wanted buffer that the seeds' terms read."""
        buffers = list(self._memory)

        def evaluated(*tensors: Tensor) -> list[Tensor]:
            evaluate = on_tensors(buffers, tensors)
            return [evaluate(term, axes or [ix.ZERO]) for term, axes, _ in seeds]

        grads, needed = [grad for *_, grad in seeds], [buffer in wanted for buffer in buffers]
        found = recomputed_gradients(evaluated, list(self._memory.values()), grads, needed)
        return {buffer: grad for buffer, grad in zip(buffers, found, strict=True) if grad is not None}


def _is_nan_or_infinite(term: Term) -> Term:
    return tm.apply("logical_not", tm.apply("lt", tm.apply("abs", term), math.inf))


def _parts(op: Attention, segment: Segment) -> int:
    """How many programs share a block of keys: more than one where many heads share few keys."""
    keys, width = ix.numel(axis.size for axis in (*op.caches, segment.token)), segment.values.axis.size
    if not ix.is_static(keys, op.rows.size):
        return 4 if ix.is_static(op.rows.alike) and op.rows.alike >= 16 else 1
    tile = tiles.choose(tiles.KEY_GRADIENTS.stored, segment.values.dtype.itemsize, width)
    blocks = ix.ceildiv(keys, tile.held)
    return int(max(1, min(tiles.BLOCKS_TO_FILL // blocks, op.rows.size // tiles.FEWEST_ROWS_PER_PART, 16)))
