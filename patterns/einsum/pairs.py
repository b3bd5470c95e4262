"""Groups the factors of a sum in the user's graph into products of two operands, and makes ops of those."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import symints
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.codegen.products.product import ALIGNMENT, Product, shape_of
from fusion_backend.ir import algebra, codes, index_checks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.size_hints import example_size, points
from fusion_backend.patterns.einsum.operands import StoredOperand, stored, strides, unscaled

TOTAL = Buffer("sum", (), torch.float32)[()]  # the placeholder of the sum in the code after it


@dataclass(frozen=True)
class Pair:
    """Two operands and their product, which a later pair may read as `placeholder`."""

    graph: Graph
    left: StoredOperand
    right: StoredOperand
    product: Product
    placeholder: Buffer | None = None

    @property
    def sides(self) -> list[tuple[StoredOperand, tuple[Axis, ...]]]:
        """Each operand with the axes that only it has."""
        return [(self.left, self.product.rows), (self.right, self.product.columns)]

    def count(self, *axes: Axis) -> int:
        return points(self.graph, axes)

    @property
    def aligned(self) -> list[Axis]:
        """The contiguous axes whose symbolic size was a multiple of 16. A match guards that it stays one."""
        runs = [axis for operand, _ in self.sides for axis, step in operand.strides.items() if step == 1]
        contiguous = dict.fromkeys((*runs, *self.product.axes[-1:]))
        found = [axis for axis in contiguous if axis.size.is_Symbol and self.count(axis) % ALIGNMENT == 0]
        return [a for a in found if not symints.is_declared(example_size(self.graph, a.size), ranged=True)]


def is_pair(factors: Sequence[Term], template: Product) -> bool:
    return len(factors) == 2 and all(factor.free.issuperset(template.summed) for factor in factors)


def as_one_pair(graph: Graph, factors: Sequence[Term], template: Product) -> Pair | None:
    """`template` with these two factors, if each is a stored element, perhaps scaled, that spans the sum."""
    operands = [operand for factor in factors if (operand := StoredOperand.of(unscaled(factor)))]
    if not is_pair(factors, template) or [own.term.free for own in operands] != [own.free for own in factors]:
        return None
    left, right = factors
    largest = max(operands, key=lambda operand: points(graph, operand.term.free))
    summed = template.summed if template.invariant else tuple(largest.by_stride(template.summed))
    product = dataclasses.replace(template, left=left, right=right, summed=summed)
    return Pair(graph, operands[0], operands[1], product)


def as_many_pairs(root: Value, factors: Sequence[Term], template: Product) -> list[Pair]:
    """Three or more operands, two at a time in `torch.einsum`'s order. Empty if they are not that."""
    operands = [operand for factor in factors if (operand := StoredOperand.of(factor))]
    if len(operands) != len(factors) or len(factors) < 3:
        return []
    pairs: list[Pair] = []
    for first, second, goes_last in _pairings(root, len(operands)):
        right, left = operands.pop(second), operands.pop(first)
        later = set(template.axes).union(*(operand.term.free for operand in operands))
        own = [a for a in (*template.axes, *template.summed) if a in left.term.free | right.term.free]
        axes, summed = tuple(a for a in own if a in later), tuple(a for a in own if a not in later)
        if not set(summed) <= left.term.free & right.term.free or not (operands or axes == template.axes):
            return []
        product = dataclasses.replace(template, left=left.term, right=right.term, axes=axes, summed=summed)
        placeholder = Buffer(f"partial{len(pairs)}", shape_of(axes), template.dtype)
        pairs.append(Pair(root.graph, left, right, product, placeholder))
        steps = {axis: pairs[-1].count(*axes[at:]) for at, axis in enumerate(axes, 1)}
        operands.insert(len(operands) if goes_last else 0, StoredOperand(placeholder[axes], steps))
    return pairs


def _pairings(value: Value, operands: int) -> list[tuple[int, int, bool]]:
    """The order in which `torch.einsum` contracts: two positions, and whether their result goes last."""
    calls = recording.calls if (recording := value.graph.trace.recording(value.node)) else []
    path = next((call.arguments["path"] for call in calls if call.name == "einsum"), None)
    if path and len(path) == 2 * (operands - 1):
        return [(min(pair), max(pair), True) for pair in zip(path[::2], path[1::2], strict=True)]
    return [(0, 1, False)] * (operands - 1)


@dataclass(frozen=True)
class OpWithInputs:
    op: ContractionOp
    inputs: Inputs
    geometry: list[tuple[list[int], list[int] | None]]  # each input's traced shape, and strides if known


def carried(pair: Pair, hole: Term, partials: Mapping[Any, Any]) -> OpWithInputs:
    """`pair` and the code after it as an op. `partials` will hold the tensor of each earlier `placeholder`."""
    product, inputs = pair.product, Inputs(by_role=True)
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
    names = {stored(pair.right.term): "b", stored(pair.left.term): "a"}
    made = {renamed.total}
    factors, checks = product.factors, tuple[index_checks.IndexCheck, ...]()

    def carry(term: Term) -> Term:
        return inputs.take(index_checks.clamped(tm.substitute(term, ours)))[0]

    if product.decodes:  # Its codes and scales are read at more than plain axes, so no view of them would do.
        inputs.parameter(max(codes.stored(product.left), key=lambda read: read.tensor.count).tensor, "weight")
        factors[0] = carry(product.left)
        checks = tuple(check.map(carry, inputs.size) for check in index_checks.need([product.left]))
        made |= set(tm.walk(factors[:1]))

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
            buffer, steps = inputs.view(name, term, axes), term.tensor and strides(term)
        geometry.append(([pair.count(a) for a in axes], [steps[a] for a in axes] if steps else None))
        made.add(element := buffer[tuple(ours[axis] for axis in axes)])
        return element

    left, right, result = algebra.inline([*factors, hole], for_op)
    renamed = dataclasses.replace(renamed, left=left, right=right)
    return OpWithInputs(ContractionOp(inputs.buffers, renamed, result, checks=checks), inputs, geometry)
