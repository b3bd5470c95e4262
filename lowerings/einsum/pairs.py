"""Groups the factors of a sum in the user's graph into products of two operands, and makes ops of those."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.einsum.contraction import Contraction
from fusion_backend.lowerings.einsum.product import ALIGNMENT, Product, shape_of
from fusion_backend.lowerings.einsum.schedule import SMALLEST_BLOCK
from fusion_backend.matching import algebra, products, surroundings
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.products import Operand

TOTAL = Buffer("sum", (), torch.float32)[()]  # stands for a product's sum in the code after it


@dataclass(frozen=True)
class Pair:
    """Two operands and their product, which a later pair may read as `stand_in`."""

    graph: Graph
    left: Operand
    right: Operand
    product: Product
    stand_in: Buffer | None = None

    @property
    def sides(self) -> list[tuple[Operand, tuple[Axis, ...]]]:
        """Each operand with the axes that only it has."""
        return [(self.left, self.product.rows), (self.right, self.product.columns)]

    def count(self, *axes: Axis) -> int:
        return surroundings.points(self.graph, axes)

    @property
    def aligned(self) -> list[Axis]:
        """The contiguous axes whose symbolic size was a multiple of 16. A match guards that it stays one."""
        runs = [axis for operand, _ in self.sides for axis, step in operand.strides.items() if step == 1]
        contiguous = dict.fromkeys((*runs, *self.product.axes[-1:]))
        return [axis for axis in contiguous if axis.size.is_Symbol and self.count(axis) % ALIGNMENT == 0]


def as_one_pair(graph: Graph, factors: Sequence[Term], template: Product, trained: bool) -> Pair | None:
    """The two largest factors that span the sum are the operands. The others must be scales on them.

    `template` has everything but the factors.
    """
    spanning = [o for factor in factors if factor.free >= set(template.summed) and (o := Operand.of(factor))]
    largest = sorted(spanning, key=lambda operand: -surroundings.points(graph, operand.term.free))[:2]
    if len(largest) < 2 or largest[0].term.free | largest[1].term.free != {*template.axes, *template.summed}:
        return None
    left, right = (operand for operand in spanning if any(operand is other for other in largest))
    summed = template.summed if template.invariant else tuple(largest[0].by_stride(template.summed))
    scales = list(factors)
    scales.remove(left.term)
    scales.remove(right.term)
    on_left, on_right, on_steps = [], [], []
    stepwise = not trained and surroundings.points(graph, summed[-1:]) >= SMALLEST_BLOCK
    for scale in scales:
        if stepwise and summed[-1] not in scale.free:
            on_steps.append(scale)
        elif scale.free <= left.term.free:
            on_left.append(scale)
        elif scale.free <= right.term.free:
            on_right.append(scale)
        else:
            return None

    def scaled(term: Term, own: list[Term]) -> Term:
        return algebra.product([tm.cast(term, torch.float32), *own]) if own else term

    product = dataclasses.replace(
        template,
        left=scaled(left.term, on_left),
        right=scaled(right.term, on_right),
        summed=summed,
        weight=algebra.product(on_steps) if on_steps else None,
    )
    return Pair(graph, left, right, product)


def as_many_pairs(root: Value, factors: Sequence[Term], template: Product) -> list[Pair]:
    """Three or more operands, two at a time in `torch.einsum`'s order. Empty if they are not that."""
    operands = [operand for factor in factors if (operand := Operand.of(factor))]
    if len(operands) != len(factors) or len(factors) < 3:
        return []
    pairs: list[Pair] = []
    for first, second, goes_last in products.pairings(root, len(operands)):
        right, left = operands.pop(second), operands.pop(first)
        later = set(template.axes).union(*(operand.term.free for operand in operands))
        own = [a for a in (*template.axes, *template.summed) if a in left.term.free | right.term.free]
        axes, summed = tuple(a for a in own if a in later), tuple(a for a in own if a not in later)
        if not set(summed) <= left.term.free & right.term.free or not (operands or axes == template.axes):
            return []
        product = dataclasses.replace(template, left=left.term, right=right.term, axes=axes, summed=summed)
        stand_in = Buffer(f"partial{len(pairs)}", shape_of(axes), template.dtype)
        pairs.append(Pair(root.graph, left, right, product, stand_in))
        steps = {axis: pairs[-1].count(*axes[at:]) for at, axis in enumerate(axes, 1)}
        operands.insert(len(operands) if goes_last else 0, Operand(stand_in[axes], steps))
    return pairs


@dataclass(frozen=True)
class Carried:
    op: Contraction
    inputs: Inputs
    geometry: list[tuple[list[int], list[int] | None]]  # each input's traced shape, and strides if known


def carried(pair: Pair, hole: Term, partials: Mapping[Any, Any]) -> Carried:
    """`pair` and the code after it as an op. `partials` will hold the tensor of each earlier `stand_in`."""
    product, inputs = pair.product, Inputs()
    geometry: list[tuple[list[int], list[int] | None]] = []
    groups = {"h": product.batch, "m": product.rows, "n": product.columns, "k": product.summed}
    ours: dict[Expr, Axis] = {}
    for letter, group in groups.items():
        for at, axis in enumerate(group):
            name = f"{letter}{at}" if len(group) > 1 else letter
            ours[axis] = Axis(name, inputs.size(axis.size, f"size_{name}"))
    renamed = dataclasses.replace(
        product,
        axes=tuple(ours[axis] for axis in product.axes),
        summed=tuple(ours[axis] for axis in product.summed),
        aligned=tuple(dict.fromkeys(ours[axis].size for axis in pair.aligned)),
    )
    names = {products.stored(pair.right.term): "b", products.stored(pair.left.term): "a"}
    made = {renamed.total}

    def for_op(term: Term) -> Term | None:
        if term is TOTAL:
            return renamed.total
        if term.op not in ("read", "index") or term in made:
            return None
        name, steps = names.get(term, f"input{len(geometry)}"), None
        if isinstance(term.tensor, Buffer):
            axes = list(term.indices)
            buffer = Buffer(name, shape_of([ours[axis] for axis in axes]), term.dtype)
            inputs.add(buffer, lambda _: partials[term.tensor])
        else:
            axes = [axis for axis in (*product.axes, *product.summed) if axis in term.free]
            buffer, steps = inputs.view(name, term, axes), term.tensor and surroundings.strides(term)
        geometry.append(([pair.count(a) for a in axes], [steps[a] for a in axes] if steps else None))
        made.add(element := buffer[tuple(ours[axis] for axis in axes)])
        return element

    *factors, result = algebra.inline([*product.factors, hole], for_op)
    renamed = dataclasses.replace(renamed, **dict(zip(("left", "right", "weight"), factors, strict=False)))  # type: ignore[arg-type]
    return Carried(Contraction(inputs.buffers, renamed, result), inputs, geometry)
