"""Contractions. Whatever its spelling, a match is

    total[batch, rows, columns] = Σ over summed of  left[batch, rows, summed] · right[batch, columns, summed]
    out = hole(total)

with any number of indices in each group. The operands are read where they lie, through the views,
copies, upcasts and scales before the product. The hole is the pointwise code after it, and `out` is
written in the layout that this code ends in.

cuBLAS takes matrices, so PyTorch copies whatever is not one. Saving those copies is the gain; a
product that has none to save stays with Inductor, but for the per-head ones that we stream faster.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.device import describe
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.einsum import cost
from fusion_backend.lowerings.einsum.contraction import Contraction, is_affine
from fusion_backend.lowerings.einsum.pairs import TOTAL, Pair, as_many_pairs, as_one_pair, carried
from fusion_backend.lowerings.einsum.product import (
    ALIGNMENT,
    FLOAT8,
    LONGEST_AXIS,
    Product,
    allows_tf32,
)
from fusion_backend.matching import algebra, outline, products, surroundings
from fusion_backend.matching.algebra import reductions
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.surroundings import Chain
from fusion_backend.registry import register_search

LONGEST_PLAIN_REDUCTION = 8  # Inductor unrolls a multiply-and-sum this short


@register_search("einsum", priority=0)
def find_contractions(graph: Graph) -> Iterator[Match | Miss]:
    taken: set[Value] = set()
    attention = functools.cache(lambda: products.around_softmaxes(graph))  # Inductor makes SDPA of these.
    for value in graph:
        if value in taken or not outline.may_multiply_and_sum(value) or is_linear_layer(value):
            continue
        if outline.SDPA in value.operations or value in attention():
            continue
        total = products.product_in(value)
        region = None if total is None else next(regions(value, total, taken), None)
        if region is None or region.is_plain():
            continue
        if (reason := region.objection()) is None:
            taken.update(region.chain.values)
            yield Match(region.anchor, region.build)
        elif not region.spelt_out:
            yield Miss(value, reason)


def is_linear_layer(value: Value) -> bool:
    """A first look, by names alone, for the commonest plain product: an activation times a stored matrix.

    It is not that if an operand is float8, the activation is an input, or the result is summed.
    """
    if not value.operations <= {"linear", "matmul", "mm", "addmm"}:
        return False
    operands = value.operands[1:] if "addmm" in value.operations else value.operands[:2]
    if len(operands) != 2 or any(len(source.traced_shape) != 2 for source in outline.origins(operands[1])):
        return False
    left, right = (outline.origins(operand, outline.SCALINGS) for operand in operands)
    is_stored = all(source.is_input or outline.only(source, frozenset()) for source in right)
    if not is_stored or any(source.dtype in FLOAT8 for source in left + right):
        return False
    direct = outline.origins(operands[0])
    if any(source.is_input and (len(source.traced_shape) > 1 or source in direct) for source in left):
        return False
    return not outline.is_summed(value)


def regions(root: Value, total: Term, taken: Collection[Value]) -> Iterator[Region]:
    """The ways to fuse `total`, the product in `root`. The one that takes in most comes first.

    Under batch invariance only the bare product is taken: whether it matches may depend on the batch,
    so its bits must be those of the invariant product that would run otherwise.
    """
    bare = root.graph.options.batch_invariant

    def joins(value: Value) -> bool:
        if value in taken or value.dtype in FLOAT8:
            return False
        if sums := reductions(value.body):  # as in `bmm(a, b).sum(0)`
            return all(t.op == "sum" and products.is_spelt_out(t) for t in sums) and value.count < root.count
        return not bare and value.count <= root.count

    for chain in reversed(list(surroundings.chains(root, joins))):
        # Pointwise code that flows into another of Inductor's kernels costs nothing there.
        if reductions(chain.end.body) or not any(map(products.inductor_generates, chain.users())):
            for scales in (False,) if bare else (True, False):
                if region := read_region(chain, total, taken, scales):
                    yield region


def read_region(chain: Chain, own: Term, taken: Collection[Value], scales: bool) -> Region | None:
    """`chain` as products and a hole, if it is that. With `scales`, scaled operands are looked into."""
    root, graph, element = chain.values[0], chain.end.graph, chain.element()
    spelt_out, invariant = products.is_spelt_out(own), graph.options.batch_invariant
    if element is None or len(totals := reductions(element)) != 1 or not chain.end.dtype.is_floating_point:
        return None

    def opens(value: Value, body: Term) -> bool:
        if value in taken or not all(read.tensor.is_available(root) for read in tm.reads(body)):
            return False
        if body.op in ("mul", "div") and surroundings.sole_use(value):
            return (scales and products.only_scales(body)) or (spelt_out and value.count > root.count)
        return products.only_moves(body) or (products.only_converts(body) and not invariant)

    found = products.factors(totals[0], own, opens)
    # The user's order of several scales is lost here, and `einsum` may apply a scale to an operand.
    if len(found.outer) > 1 or algebra.contraction(own, lambda term: term.op == "read").outer:
        return None
    [hole] = algebra.inline([element], {totals[0]: algebra.product([TOTAL, *found.outer])}.get)
    hole, alpha = without_alpha(hole, root, own)
    (hole, *factors), (axes, summed) = surroundings.untangled([hole, *found.inner], chain.axes, found.axes)
    wider = [f.dtype for f in factors if spelt_out and f.dtype.is_floating_point and f.dtype not in FLOAT8]
    dtype = functools.reduce(torch.promote_types, wider, own.dtype)
    tf32 = allows_tf32() and not spelt_out
    template = Product(TOTAL, TOTAL, tuple(axes), tuple(summed), dtype, alpha, tf32, invariant)
    if pair := as_one_pair(graph, factors, template):
        pairs = [pair]
    else:
        pairs = [] if scales or spelt_out or chain.sums else as_many_pairs(root, factors, template)
    region = Region(chain, pairs, tm.cast(hole, chain.end.dtype), own)
    return region if pairs and (chain.end is root or region.can_take_hole()) else None


def without_alpha(hole: Term, root: Value, own: Term) -> tuple[Term, float]:
    """`hole` without the `alpha` that `addmm` and its kin put on their product `own`, and that number."""
    for term in tm.walk([root.body] if root.body else []):
        if term.op == "mul" and term.args[0] is own and (alpha := term.args[1]).op == "const":
            [hole] = tm.rewrite(
                [hole], lambda t: TOTAL if (t.op, t.args) == ("mul", (TOTAL, alpha)) else None
            )
            return hole, alpha.detail
    return hole, 1.0


@dataclass
class Region:
    """The products of one match, and `hole`: an element of the chain's end in terms of `TOTAL`."""

    chain: Chain
    pairs: list[Pair]
    hole: Term
    written: Term  # the product as the user wrote it
    tuned: dict[int, Contraction] = field(default_factory=dict)  # by position in `pairs`

    @property
    def root(self) -> Value:
        return self.chain.values[0]

    @property
    def spelt_out(self) -> bool:
        return products.is_spelt_out(self.written)

    @functools.cached_property
    def terms(self) -> list[Term]:
        return [self.hole, *(factor for pair in self.pairs for factor in pair.product.factors)]

    @functools.cached_property
    def sources(self) -> set[Value]:
        return {read.tensor for read in tm.reads(*self.terms) if isinstance(read.tensor, Value)}

    @functools.cached_property
    def copied(self) -> set[Value]:
        """The sources that Inductor would copy, convert or scale before it calls cuBLAS."""
        return set() if self.spelt_out else surroundings.staged(self.root, self.sources)

    @property
    def anchor(self) -> Value:
        """Where the new code goes: at the product, unless the hole reads something computed after it."""
        early = all(v.position < self.root.position and v.is_available(self.root) for v in self.sources)
        return self.root if early else self.chain.end

    def can_take_hole(self) -> bool:
        """In training, only code whose gradient does not need the sum, which would be computed again."""

        def has_gradient(read: Term) -> bool:
            return isinstance(read.tensor, Value) and read.tensor.fake.requires_grad

        end = self.chain.end
        return (
            ((end.dtype in FLOATS and unsupported(self.hole) is None) or self.root.dtype not in FLOATS)
            and all(value.is_available(self.anchor) for value in self.sources)
            and (not end.fake.requires_grad or is_affine(self.hole, TOTAL, has_gradient))
        )

    def is_plain(self) -> bool:
        """Whether this is an ordinary matrix product or reduction, which is not even worth a miss."""
        first = self.pairs[0]
        product = first.product
        if self.spelt_out:
            short = len(product.summed) == 1 and first.count(*product.summed) <= LONGEST_PLAIN_REDUCTION
            return short or product.invariant or not (product.rows and product.columns)
        if self.chain.sums or any(operand.term.dtype in FLOAT8 for operand, _ in first.sides):
            return False
        return all(map(self._is_plain, self.pairs))

    def _is_plain(self, pair: Pair) -> bool:
        product, summed = pair.product, pair.left.by_stride(pair.product.summed)
        one_sum = all(operand.runs_together(summed, pair.count) for operand, _ in pair.sides)
        if len(self.written.detail) > 1 and (product.invariant or not one_sum):
            return False
        rearranged = [
            operand
            for operand, own in pair.sides
            if not all(
                operand.runs_together(operand.by_stride(g), pair.count) for g in (product.batch, own, summed)
            )
            and operand.value in self.copied
        ]
        upcast = product.operand_dtype != product.dtype
        if not product.batch:  # A linear layer: how its input is laid out is between Inductor's own kernels.
            stored_narrow = upcast and pair.left.is_input and pair.right.is_input and len(self.sources) == 2
            return not (stored_narrow or len(rearranged) == 2 or any(o.is_input for o in rearranged))
        batch_first = set(product.axes[: len(product.batch)]) == set(product.batch)
        return batch_first and not (upcast or rearranged or is_per_head(pair))

    def objection(self) -> str | None:
        """Why the region stays with Inductor."""
        device, options = self.root.fake.device, self.root.graph.options
        if reason := unsupported(*self.terms, self.written):
            return f"{reason}. Use bfloat16, float16 or float32 to fuse."
        if any(pair.count(*own) >= LONGEST_AXIS for pair in self.pairs for _, own in pair.sides):
            return "an operand has 2³¹ rows or more. Contract it in pieces to fuse."
        if options.batch_invariant or (options.interpret and device.type == "cpu"):
            return None
        measures = options.max_autotune and device.type == "cuda"
        ours, theirs = self._microseconds(measures)
        if ours < theirs:
            return None
        return (
            f"cuBLAS, with {'the copies it needs' if self.copied else 'no copy of an operand'}, is "
            f"{'measured' if measures else 'estimated'} at {theirs:.0f} µs and the generated kernel at "
            f"{ours:.0f} µs. Nothing needs to change"
            + ("." if measures else '; mode="max-autotune" measures both.')
        )

    def _microseconds(self, measures: bool) -> tuple[float, float]:
        """The region's time in our kernels and under Inductor."""
        device, root, end = self.root.fake.device, self.root, self.chain.end
        ours = theirs = 0.0
        for at, pair in enumerate(self.pairs):
            work = cost.Work(pair, end.dtype, end.fake.requires_grad, self.spelt_out)
            if measures:
                time, self.tuned[at] = cost.measure_generated(
                    work, carried(pair, self._hole(pair), {}), device
                )
                ours, theirs = ours + time, theirs + cost.measure_library(work, device)
            else:
                ours, theirs = ours + cost.generated(work, describe(device)), theirs + cost.library(work)
            for operand, _ in pair.sides:
                value, elements = operand.value, pair.count(*operand.term.free)
                # Inductor folds a copy into the kernel that computes its source.
                if value in self.copied and not (
                    products.inductor_generates(value) and surroundings.sole_use(value)
                ):
                    theirs += cost.memory_pass(elements, operand.term.dtype, pair.product.dtype)
        if end is not root and not self.spelt_out:
            theirs += cost.memory_pass(root.count, root.dtype, root.dtype if self.chain.sums else end.dtype)
        return ours, theirs

    def _hole(self, pair: Pair) -> Term:
        return self.hole if pair is self.pairs[-1] else tm.cast(TOTAL, pair.product.dtype)

    def build(self, builder: Builder) -> dict[Value, Any]:
        partials: dict[Any, Any] = {}
        for at, pair in enumerate(self.pairs):
            for axis in pair.aligned:
                surroundings.guard_multiple(pair.graph, axis.size, ALIGNMENT)
            made = carried(pair, self._hole(pair), partials)
            result = partials[pair.stand_in] = made.inputs.call(self.tuned.get(at, made.op), builder)[0]
        return {self.chain.end: builder.shaped_like(self.chain.end, result, self.chain.order)}


def is_per_head(pair: Pair) -> bool:
    """Whether an operand's rows lie outside its batch, as in `[tokens, heads, width]`, even for one token."""
    single = [operand.value is not None and operand.value.shape[:1] == (1,) for operand, _ in pair.sides]
    for (operand, own), is_single in zip(pair.sides, single, strict=True):
        batch_step = min(operand.strides[axis] or math.inf for axis in pair.product.batch)
        if max(operand.strides[axis] for axis in own) > batch_step if own else is_single and not all(single):
            return True
    return False
