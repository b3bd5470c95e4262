"""The holes on a generated kernel's operands: what it computes as it loads them, so that no weight is copied."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from torch import fx

from fusion_backend._torch import symints
from fusion_backend.codegen.products import tiles
from fusion_backend.ir import index as ix
from fusion_backend.ir import index_checks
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
    """`region` has quantised weights decoded in the kernel."""

    def __init__(self, m: Bound, region: Region, decoded: Collection[fx.Node], trains: bool) -> None:
        self._m, self._parts = m, {buffer: m.terms[name] for name, buffer in m.buffers.items()}
        self.decoded: frozenset[Term] = frozenset()
        self.checks: tuple[index_checks.IndexCheck, ...] = ()
        if any(
            operand.tensor in self._parts and operand.args
            for own in region.stages
            for operand in own.operands
        ):
            raise Unfusable("an operand is gathered. Give the skeleton a `lower` of its own to fuse.")
        is_joined = len(m.sums) > len(region.stages)  # Several weights are then the rows of one.
        stages = region.stages
        if not is_joined:
            stages = self._with_decoding(stages, decoded, trains) or stages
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

    def _with_decoding(
        self, stages: tuple[Stage, ...], decoded: Collection[fx.Node], trains: bool
    ) -> tuple[Stage, ...] | None:
        """None unless each product has a quantised weight, and it pays to decode that for so few rows."""
        m, is_invariant = self._m, self._m.at.graph.options.batch_invariant
        if not decoded or m.search.outline.is_over_rows or (trains and not is_invariant):
            return None
        found: dict[Term, Term] = {}
        for stage in (own for own in stages if len(set(own.operands)) > 1):
            stored = [own for own in stage.operands if own.tensor in self._parts]
            weights = {
                own: quantisation.decoding(self._in_op_axes(own), m.at, decoded, trains) for own in stored
            }
            others, depth = [own for own in stage.operands if weights.get(own) is None], stage.axes[0].size
            is_whole = (
                len(stage.axes) == 1 and ix.is_static(depth) and depth % tiles.SHORTEST_DECODED_STEP == 0
            )
            if len(others) != 1 or not is_whole:
                return None
            rows = (
                ix.extent(a for index in m.axes for a in m.axes[index] if index.name in _names(others[0]))
                / depth
            )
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


def _names(term: Term) -> set[str]:
    return {axis.name for axis in term.free}
