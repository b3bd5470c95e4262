"""Arranges a region's stages as the sums of one main loop: which axes are rows, which columns, and which is small."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.loop import numbered
from fusion_backend.codegen.products.product import Product, Sums, VectorSum, allows_tf32, extent, shape_of
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.stages import Region, Stage
from fusion_backend.ir.term import Term
from fusion_backend.matching.unfusable import Unfusable

Results = tuple[tuple[Term, Term], ...]

MOST_SUMS = 8


class Arrangement:
    """The right operands have the small index, if there is one, and otherwise the results' last axis.

    No size has a say in that, so a batch of one is added up as any other is.
    """

    def __init__(self, region: Region, left: frozenset[Term] = frozenset()) -> None:
        """The operands in `left` are put on that side, unless they have the small index."""
        placeholders = {stage.total.tensor for stage in region.stages}
        later = [
            s for s in region.stages if any(read.tensor in placeholders for read in tm.reads(*s.operands))
        ]
        self.stages = [stage for stage in region.stages if stage not in later]
        self.products = [stage for stage in self.stages if _is_product(stage)]
        self._elements = [element for element, _ in region.results]
        self._values = _written_out([value for _, value in region.results], later)
        longest = sorted(self._elements, key=lambda element: -len(element.indices))
        self._kept = [
            *dict.fromkeys(a for own in longest for a in own.indices if a != 0 and not ix.is_fresh(a))
        ]
        _require(self.products, "it has no product of two matrices")
        _require(len(self.stages) <= MOST_SUMS, f"it has more than {MOST_SUMS} sums")
        _require(
            len({(shape_of(stage.axes), shape_of(self._small(stage))) for stage in self.products}) == 1
            and len({shape_of(stage.axes) for stage in self.stages}) == 1,
            "its sums differ in their length or their width",
        )
        _require(len({stage.dtype for stage in self.products}) == 1, "its products differ in their dtype")
        self.sides = {stage: self._sides(stage, left) for stage in self.products}
        varying = {tuple(own.free.intersection(self._kept) for own in pair) for pair in self.sides.values()}
        _require(len(varying) == 1, "its products have different indices")
        [(self._of_left, self._of_right)] = varying
        _require(
            self._of_left | self._of_right == set(self._kept),
            "a result has an index that its first products lack, as with two products in a chain",
        )

    def _small(self, stage: Stage) -> list[Axis]:
        return [axis for axis in stage.total.indices if isinstance(axis, Axis) and axis not in self._kept]

    def _sides(self, stage: Stage, left: frozenset[Term]) -> tuple[Term, Term]:
        small = set(self._small(stage))

        def rank(operand: Term) -> tuple[bool, bool, list[bool]]:
            has = [axis in operand.free for axis in reversed(self._kept)]
            return bool(small & operand.free), operand not in left, has

        first, second = sorted(stage.operands, key=rank)
        _require(small.isdisjoint(first.free), "its hole combines sums along an index of both operands")
        return first, second

    def for_kernel(self, invariant: bool, decodes: bool = False) -> tuple[Sums, Results]:
        """Under the generator's own names for axes, sums and outputs. Axes of size 1 are dropped."""
        first = self.products[0]
        names = self._renamed_axes()
        summed = tuple(Axis(_name("k", at, first.axes), axis.size) for at, axis in enumerate(first.axes))
        size = extent(self._small(first))
        _require(
            ix.is_static(size) and size <= tiles.LARGEST_SMALL_INDEX,
            f"its hole combines more than {tiles.LARGEST_SMALL_INDEX} sums, or a symbolic number",
        )
        small = None if size == 1 else Axis("small", size)
        axes = (*(names[axis] for axis in self._kept), *filter(None, [small]))
        tf32 = allows_tf32() and all(stage.is_matmul for stage in self.products)
        products, vectors, totals = [], [], {}
        for number, stage in enumerate([*self.products, *(s for s in self.stages if s not in self.sides)]):
            at = names | dict(zip(stage.axes, summed, strict=True))
            at |= ix.flattened(self._small(stage), small or ix.ZERO)
            factors = tuple(tm.substitute(term, at) for term in self.sides.get(stage, stage.operands))
            name = numbered("total", number)
            if stage in self.sides:
                left, right = factors
                product = Product(left, right, axes, summed, stage.dtype, tf32=tf32, invariant=invariant)
                products.append(dataclasses.replace(product, decodes=decodes, name=name))
                totals[stage] = products[-1].total
            else:
                own = tuple(axis for axis in axes if any(axis in factor.free for factor in factors))
                totals[stage] = Buffer(name, shape_of(own), torch.float32)[own]
                vectors.append(VectorSum(totals[stage], factors, self._is_of_rows(stage)))
        results = self._results(names, totals, small)
        has_inner_axes = any(map(ix.is_fresh, {a for pair in results for t in tm.walk(pair) for a in t.free}))
        _require(
            small or not has_inner_axes, "its hole reduces or widens, but not along an index of its sums"
        )
        return Sums(tuple(products), tuple(vectors), small), results

    def _renamed_axes(self) -> dict[Axis, Expr]:
        left, right = self._of_left, self._of_right
        names: dict[Axis, Expr] = dict.fromkeys(self._kept, ix.ZERO)
        for letter, group in (("h", left & right), ("m", left - right), ("n", right - left)):
            own = [axis for axis in self._kept if axis in group and axis.size != 1]
            names |= {axis: Axis(_name(letter, at, own), axis.size) for at, axis in enumerate(own)}
        return names

    def _is_of_rows(self, stage: Stage) -> bool:
        varying, small = stage.total.free.intersection(self._kept), self._small(stage)
        if varying <= self._of_left and not small:
            return True
        _require(
            varying <= self._of_right and shape_of(small) == shape_of(self._small(self.products[0])),
            "a sum beside its products varies with more than one operand does",
        )
        return False

    def _results(self, names: dict[Axis, Expr], totals: dict[Stage, Term], small: Axis | None) -> Results:
        stages = {stage.total.tensor: stage for stage in self.stages}

        def renamed(term: Term) -> Term | None:
            if (stage := stages.get(term.tensor)) is None:
                return None
            at, own, total = (
                dict(zip(stage.total.indices, term.indices, strict=True)),
                self._small(stage),
                totals[stage],
            )
            _require(
                all(at[axis] == names[axis] for axis in at if axis in names),
                "its hole mixes rows of its sums",
            )
            position = ix.flatten([at[axis] for axis in own], shape_of(own))
            return total.tensor[tuple(position if axis == small else axis for axis in total.indices)]

        values = tm.rewrite([tm.substitute(value, names) for value in self._values], renamed)
        elements = [
            Buffer(numbered("out", number), own.tensor.shape, own.dtype)[tm.substitute(own, names).indices]
            for number, own in enumerate(self._elements)
        ]
        return tuple((own, tm.cast(value, own.dtype)) for own, value in zip(elements, values, strict=True))


def _name(letter: str, number: int, among: Sequence[Axis]) -> str:
    return f"{letter}{number}" if len(among) > 1 else letter


def _is_product(stage: Stage) -> bool:
    return len(stage.operands) == 2 and stage.operands[0].free != stage.operands[1].free


def _written_out(values: Sequence[Term], stages: Sequence[Stage]) -> Sequence[Term]:
    """`values` with a reduction in place of each read of `stages`, whose sums are over small indices."""
    for stage in reversed(stages):
        summand = functools.reduce(operator.mul, (tm.cast(term, torch.float32) for term in stage.operands))
        taken = {axis for term in tm.walk([summand]) for axis in term.free}
        own = ix.fresh_axes(shape_of(stage.axes), taken)
        total = tm.reduce("sum", own, tm.substitute(summand, dict(zip(stage.axes, own, strict=True))))
        reads = {
            read: tm.substitute(total, dict(zip(stage.total.indices, read.indices, strict=True)))
            for read in tm.reads(*values)
            if read.tensor == stage.total.tensor
        }
        values = tm.rewrite(values, reads.get)
    return values


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Unfusable(
            f"{problem}, so no kernel can be generated. Give the skeleton a `lower` of its own to fuse."
        )
