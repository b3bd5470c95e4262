"""How much to fuse with a contraction, and whether that is faster than Inductor."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fusion_backend._torch import symints
from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.device import describe
from fusion_backend.codegen.products.contraction import ContractionOp, is_affine
from fusion_backend.codegen.products.product import ALIGNMENT, FLOAT8, LONGEST_AXIS, Product, allows_tf32
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, regions
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.size_hints import example_size
from fusion_backend.matching.skeleton.scopes import is_spelt_out
from fusion_backend.matching.surgery import memory_order
from fusion_backend.patterns.einsum import cost, operands
from fusion_backend.patterns.einsum.pairs import TOTAL, Pair, as_many_pairs, as_one_pair, carried
from fusion_backend.skeleton import Bound, Match, Miss

LONGEST_PLAIN_REDUCTION = 8  # Inductor unrolls a multiply-and-sum this short


def lower(m: Bound, fusion: FusedProduct | None) -> Iterator[Match | Miss]:
    if fusion is None or fusion.is_plain():
        return
    if (reason := fusion.objection()) is None:
        m.search.taken.update(value.node for value in fusion.epilogue.values)
        yield Match(fusion.anchor, fusion.build)
    elif not fusion.spelt_out:
        yield Miss(m.at, reason)


def widest(m: Bound) -> FusedProduct | None:
    """The fusion with the longest epilogue, and with the operands' scales if possible."""
    bare = m.at.graph.options.batch_invariant
    for epilogue in epilogues(m):
        for scales in (False,) if bare else (True, False):
            if (found := m.factored(epilogue, scales, casts=not bare)) and (own := _fusion(found, scales)):
                return own
    return None


def epilogues(m: Bound) -> Iterator[regions.Epilogue]:
    """The code after the product that is worth taking in, longest first.

    Under batch invariance only the bare product is taken: whether it matches may depend on the batch,
    so its bits must be those of the invariant product that would run otherwise.
    """
    bare = m.at.graph.options.batch_invariant
    for own in m.epilogues(lambda v: v.dtype not in FLOAT8 and bool(not bare or algebra.reductions(v.body))):
        # Pointwise code that flows into another of Inductor's kernels costs nothing there.
        if algebra.reductions(own.end.body) or not any(map(inductor_generates, regions.consumers(own.end))):
            yield own


def written(root: Value) -> Term:
    """The product as the user wrote it."""
    return algebra.reductions(root.body)[0]


def taken_apart(m: Bound) -> tuple[Term, list[Term], Product]:
    """The epilogue in terms of `TOTAL`, the product's factors, and a `Product` with `TOTAL` in place of both."""
    [(_, hole)], [(placeholder, total)], own = m.results, m.sums.items(), written(m.at)
    found, is_invariant = m.scope.factors(total.written), m.at.graph.options.batch_invariant
    [hole] = tm.rewrite([hole], lambda term: TOTAL if term.tensor == placeholder else None)
    (hole, *factors), (axes, summed) = pieces.untangled([hole, *found.inner], m.scope.axes, found.axes)
    hole, alpha = _without_alpha(hole, m.at)
    tf32 = allows_tf32() and not is_spelt_out(own)
    product = Product(TOTAL, TOTAL, tuple(axes), tuple(summed), own.dtype, alpha, tf32, is_invariant)
    return tm.cast(hole, m.result.dtype), factors, product


def _fusion(m: Bound, scales: bool) -> FusedProduct | None:
    """One product of two operands, or else the several that the user's `einsum` would compute in turn."""
    root, epilogue, spelt_out = m.at, m.scope.epilogue, is_spelt_out(written(m.at))
    hole, factors, template = taken_apart(m)
    wider = [f.dtype for f in factors if spelt_out and f.dtype.is_floating_point and f.dtype not in FLOAT8]
    dtype = functools.reduce(torch.promote_types, wider, template.dtype)
    template = dataclasses.replace(template, dtype=dtype)
    if pair := as_one_pair(root.graph, factors, template):
        pairs = [pair]
    else:
        pairs = [] if scales or spelt_out or epilogue.sums else as_many_pairs(root, factors, template)
    fusion = FusedProduct(epilogue, pairs, hole)
    return fusion if pairs and (epilogue.end is root or fusion.can_take_hole()) else None


def inductor_generates(value: Value) -> bool:
    """Whether Inductor writes the kernel that computes `value`, and so can fuse pointwise code into it."""
    return value.body is not None and all(map(is_spelt_out, tm.sums(value.body)))


def _without_alpha(hole: Term, root: Value) -> tuple[Term, float]:
    """`hole` without the `alpha` that `addmm` and its kin put on their product, and that number."""
    for term in tm.walk([root.body] if root.body else []):
        if term.op == "mul" and term.args[0] is written(root) and (alpha := term.args[1]).op == "const":
            [hole] = tm.rewrite(
                [hole], lambda t: TOTAL if (t.op, t.args) == ("mul", (TOTAL, alpha)) else None
            )
            return hole, alpha.detail
    return hole, 1.0


@dataclass
class FusedProduct:
    """The products of one match, and `hole`: an element of the epilogue's end in terms of `TOTAL`."""

    epilogue: regions.Epilogue
    pairs: list[Pair]
    hole: Term
    tuned: dict[int, ContractionOp] = field(default_factory=dict)  # by position in `pairs`

    @property
    def root(self) -> Value:
        return self.epilogue.values[0]

    @property
    def written(self) -> Term:
        return written(self.root)

    @property
    def spelt_out(self) -> bool:
        return is_spelt_out(self.written)

    @property
    def reads_float8(self) -> bool:
        return any(operand.term.dtype in FLOAT8 for operand, _ in self.pairs[0].sides)

    @functools.cached_property
    def terms(self) -> list[Term]:
        return [self.hole, *(factor for pair in self.pairs for factor in pair.product.factors)]

    @functools.cached_property
    def sources(self) -> set[Value]:
        return {read.tensor for read in tm.reads(*self.terms) if isinstance(read.tensor, Value)}

    @functools.cached_property
    def copied(self) -> set[Value]:
        """The sources that Inductor would copy, convert or scale before it calls cuBLAS."""
        return set() if self.spelt_out else operands.staged(self.root, self.sources)

    @property
    def anchor(self) -> Value:
        """Where the new code goes: at the product, unless the hole reads something computed after it."""
        early = all(v.position < self.root.position and v.is_available(self.root) for v in self.sources)
        return self.root if early else self.epilogue.end

    def can_take_hole(self) -> bool:
        """Whether the kernel can compute `hole`. In training, its gradient may not need the sum, which is not kept."""

        def has_gradient(read: Term) -> bool:
            return isinstance(read.tensor, Value) and read.tensor.fake.requires_grad

        end = self.epilogue.end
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
        if self.epilogue.sums or self.reads_float8:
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
        if reason := inlining.why_unsupported(*self.terms, self.written):
            return reason
        if any(pair.count(*own) >= LONGEST_AXIS for pair in self.pairs for _, own in pair.sides):
            return "an operand has 2³¹ rows or more. Contract it in pieces to fuse."
        return self._kernel_objection()

    def _kernel_objection(self) -> str | None:
        device, options = self.root.fake.device, self.root.graph.options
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
        device, root, end = self.root.fake.device, self.root, self.epilogue.end
        ours = theirs = 0.0
        for at, pair in enumerate(self.pairs):
            work = cost.SizedPair(pair, end.dtype, end.fake.requires_grad, self.spelt_out)
            if measures:
                made = carried(pair, self._hole(pair), {})
                time, self.tuned[at] = cost.measure_generated(work, made, device)
                ours, theirs = ours + time, theirs + cost.measure_library(work, device)
            else:
                ours, theirs = ours + cost.generated(work, describe(device)), theirs + cost.library(work)
            for operand, _ in pair.sides:
                value, elements = operand.value, pair.count(*operand.term.free)
                # Inductor folds a copy into the kernel that computes its source.
                if value in self.copied and not (inductor_generates(value) and regions.sole_use(value)):
                    theirs += cost.memory_pass(elements, operand.term.dtype, pair.product.dtype)
        if end is not root and not self.spelt_out:
            theirs += cost.memory_pass(root.count, root.dtype, (root if self.epilogue.sums else end).dtype)
        return ours, theirs

    def _hole(self, pair: Pair) -> Term:
        return self.hole if pair is self.pairs[-1] else tm.cast(TOTAL, pair.product.dtype)

    def build(self, builder: Builder) -> dict[Value, Any]:
        partials: dict[Any, Any] = {}
        for at, pair in enumerate(self.pairs):
            for axis in pair.aligned:
                symints.guard_value(example_size(pair.graph, axis.size) % ALIGNMENT == 0)
            made = carried(pair, self._hole(pair), partials)
            result = partials[pair.placeholder] = made.inputs.call(self.tuned.get(at, made.op), builder)[0]
        end = self.epilogue.end
        return {end: builder.shaped_like(end, result, memory_order(end.fake))}


def is_per_head(pair: Pair) -> bool:
    """Whether an operand's rows lie outside its batch, as in `[tokens, heads, width]`, even for one token."""
    single = [operand.value is not None and operand.value.shape[:1] == (1,) for operand, _ in pair.sides]
    for (operand, own), is_single in zip(pair.sides, single, strict=True):
        batch_step = min(operand.strides[axis] or math.inf for axis in pair.product.batch)
        if max(operand.strides[axis] for axis in own) > batch_step if own else is_single and not all(single):
            return True
    return False
