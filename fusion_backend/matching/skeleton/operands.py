"""The holes on a generated kernel's operands: what it computes as it loads them, so that no weight is copied."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import torch
from torch import fx

from fusion_backend._torch import symints
from fusion_backend.codegen.naming import POINTER
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.product import holds
from fusion_backend.ir import algebra, index_checks
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.stages import Region, Stage
from fusion_backend.ir.term import Term
from fusion_backend.matching import quantisation
from fusion_backend.matching.size_hints import example_size
from fusion_backend.matching.skeleton.bound import Bound
from fusion_backend.matching.unfusable import Unfusable


class OperandHoles:
    """`region` has quantised weights decoded in the kernel, and a norm's gain on the input in place of the weight."""

    def __init__(self, m: Bound, region: Region, decoded: Collection[fx.Node], trains: bool) -> None:
        self._m, self._parts = m, {buffer: m.terms[name] for name, buffer in m.buffers.items()}
        self._views: dict[Term, Buffer] = {}
        self.decoded: frozenset[Term] = frozenset()
        self.checks: tuple[index_checks.IndexCheck, ...] = ()
        if any(
            operand.tensor in self._parts and operand.args
            for own in region.stages
            for operand in own.operands
        ):
            raise Unfusable("an operand is gathered. Give the skeleton a `lower` of its own to fuse.")
        is_joined = len(m.sums) > len(region.stages)  # Several weights are then the rows of one.
        stages = self._in_range(region.stages)
        if not is_joined:
            stages = self._with_decoding(stages, decoded, trains) or tuple(map(self._with_gain_moved, stages))
        self.region = dataclasses.replace(region, stages=stages)
        weights = {operand for stage in stages for operand in stage.operands if operand.tensor in self._parts}
        # The operands that are written out for the kernel, and that Inductor would not write.
        self.copied = [own for own in weights if is_joined or self._parts[own.tensor].op in ("mul", "div")]

    def _axes(self, element: Term) -> list[tuple[Axis, ...]]:
        """The user's axes for each dimension of a part."""
        by_name = {index.name: axes for index, axes in self._m.axes.items()}
        parts = (part for own in self._m.sums.values() for part in own.terms)
        part = next(part for part in parts if part.tensor.name == element.tensor.name)
        return [by_name[index.name] for index in part.indices]

    def _in_range(self, stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
        """Widens float16 products to float32, if a norm or a scale may have moved from a wider operand to their sums.

        Only with that factor does the operand fit in float16.
        """
        has_moved = self._m.search.outline.is_over_rows or any(len(set(s.operands)) == 1 for s in stages)
        halves = [stage for stage in stages if stage.dtype == torch.float16]
        if not has_moved or all(
            holds(torch.float16, own.dtype) for stage in halves for own in stage.operands
        ):
            return stages
        return tuple(dataclasses.replace(s, dtype=torch.float32) if s in halves else s for s in stages)

    def _with_decoding(
        self, stages: tuple[Stage, ...], decoded: Collection[fx.Node], trains: bool
    ) -> tuple[Stage, ...] | None:
        """None unless each product has a quantised weight, and it pays to decode that for so few rows."""
        m, is_invariant = self._m, self._m.at.graph.options.batch_invariant
        if not decoded or m.search.outline.is_over_rows or (trains and not is_invariant):
            return None
        found: dict[Term, Term] = {}
        for stage in (own for own in stages if len(set(own.operands)) > 1):
            if len(stage.axes) > 1 or not all(operand.tensor in self._parts for operand in stage.operands):
                return None
            terms = {own: self._in_op_axes(own) for own in stage.operands}
            weights = {own: quantisation.decoding(term, m.at, decoded, trains) for own, term in terms.items()}
            others = [own for own, weight in weights.items() if weight is None]
            depth = stage.axes[0].size
            if len(others) != 1 or not ix.is_static(depth) or depth % tiles.SHORTEST_DECODED_STEP:
                return None
            rows = ix.extent(a for axes in self._axes(others[0]) for a in axes) / depth
            count = compute(rows, lambda symbol: example_size(m.at.graph, symbol))
            if not (is_invariant or symints.is_at_most(count, tiles.MOST_DECODED_ROWS[stage.dtype.itemsize])):
                return None
            found |= {own: weight for own, weight in weights.items() if weight}
        if not all(read.tensor.is_available(m.result) for read in tm.reads(*found.values())):
            return None

        def carried(term: Term) -> Term:
            return m.inputs.take(index_checks.clamped(term))[0]

        self.checks = tuple(check.map(carried, m.inputs.size) for check in index_checks.need(found.values()))
        ours = {element: carried(weight) for element, weight in found.items()}
        self.decoded = frozenset(ours.values())
        return tuple(
            dataclasses.replace(s, operands=tuple(ours.get(o, o) for o in s.operands)) for s in stages
        )

    def _in_op_axes(self, element: Term) -> Term:
        """The user's term for an element of a part."""
        at: dict[Axis, Expr] = {}
        for axes, index in zip(self._axes(element), element.indices, strict=True):
            at |= ix.flattened(axes, index)
        return tm.substitute(self._parts[element.tensor], at)

    def _with_gain_moved(self, stage: Stage) -> Stage:
        """Not in float16, where the gain times an input that is not yet normalised might overflow."""
        if stage.dtype == torch.float16 or len(stage.operands) != 2:
            return stage
        for weight, other in (stage.operands, stage.operands[::-1]):
            if weight.tensor not in self._parts or any(len(axes) != 1 for axes in self._axes(weight)):
                continue
            theirs = [axis for [axis] in self._axes(weight)]
            summed = {
                axis: own for axis, own in zip(theirs, weight.indices, strict=True) if own in stage.axes
            }
            factors = _factors(self._parts[weight.tensor])
            gains = [factor for factor in factors if factor.free <= summed.keys()]
            if gains and len(factors) == len(gains) + 1:
                [matrix] = [factor for factor in factors if factor not in gains]
                gain = self._view("gain", tm.cast(algebra.product(gains), torch.float32), [*summed])
                stored = self._view("weight", algebra.peel(matrix), theirs)
                scaled = tm.cast(other, torch.float32) * gain[tuple(summed.values())]
                return dataclasses.replace(stage, operands=(stored[weight.indices], scaled))
        return stage

    def _view(self, role: str, term: Term, axes: list[Axis]) -> Buffer:
        if term not in self._views:
            self._views[term] = self._m.inputs.view(f"{role}{len(self._views)}{POINTER}", term, axes)
        return self._views[term]


def _factors(term: Term) -> list[Term]:
    if term.op == "mul" or (term.op == "cast" and algebra.is_skippable(term) and term.args[0].op == "mul"):
        return [factor for arg in term.args for factor in _factors(arg)]
    return [term]
