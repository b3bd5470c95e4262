"""Products with a quantised weight, which the kernel decodes in registers instead of writing it out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from dataclasses import dataclass

from torch import fx

from fusion_backend._torch import symints
from fusion_backend.codegen.device import describe
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.product import Product, extent
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter, quantisation
from fusion_backend.matching.graph import Value
from fusion_backend.matching.size_hints import example_size
from fusion_backend.matching.skeleton.scopes import is_spelt_out
from fusion_backend.patterns.einsum import cost, fusing
from fusion_backend.patterns.einsum.operands import StoredOperand
from fusion_backend.patterns.einsum.pairs import Pair, is_pair
from fusion_backend.skeleton import Bound


def fusion(m: Bound, decoded: Collection[fx.Node]) -> Decoding | None:
    """None unless a factor is a weight among the `decoded` values."""
    if is_spelt_out(fusing.written(m.at)) or not any(operand.node in decoded for operand in m.at.operands):
        return None
    found = _widest(m, decoded)
    if found is None or (product := found.pairs[0].product).batch or ix.is_static(product.sizes.depth):
        return found
    # A layer's width is symbolic only because everything is, under `dynamic=True`.
    graph, free = m.at.graph, ix.numel(m.at.shape).free_symbols - product.sizes.depth.free_symbols
    free |= {own for own in graph.trace.size_sources if symints.is_declared(example_size(graph, own))}
    return _widest(dataclasses.replace(m, at=graph.assuming_static(but=free).value(m.at.node)), decoded)


def _widest(m: Bound, decoded: Collection[fx.Node]) -> Decoding | None:
    for epilogue in fusing.epilogues(m):
        if not (found := m.factored(epilogue, scales=False, casts=False)):
            continue
        hole, factors, template = fusing.taken_apart(found)
        if is_pair(factors, template) and (pair := _pair(m.at, factors, template, decoded)):
            own = Decoding(epilogue, [pair], hole)
            if epilogue.end is m.at or own.can_take_hole():
                return own
    return None


def _pair(root: Value, factors: list[Term], template: Product, decoded: Collection[fx.Node]) -> Pair | None:
    """The weight is the left operand: a tile is then tall in the weight's rows, and narrow in the few tokens."""
    other, weight = sorted(factors, key=lambda factor: quantisation.is_decoded(factor, decoded))
    sources = (source for read in tm.reads(other) for source in prefilter.origins(read.tensor))
    if any(source.is_parameter for source in sources):
        return None  # If the weight is the other factor, these are quantised activations or pixels.
    k = Axis("k", extent(template.summed))
    weight, other = (tm.substitute(term, ix.flattened(template.summed, k)) for term in (weight, other))
    codes = quantisation.decoding(weight, root, decoded, root.fake.requires_grad)
    if codes is None or (activation := StoredOperand.of(other)) is None:
        return None
    product = dataclasses.replace(template, left=codes, right=other, summed=(k,), decodes=True)
    return Pair(root.graph, StoredOperand(codes, {}), activation, product) if product.rows else None


@dataclass
class Decoding(fusing.FusedProduct):
    """A product whose left operand is a quantised weight, which the kernel decodes."""

    def is_plain(self) -> bool:
        return False

    def _kernel_objection(self) -> str | None:
        [pair] = self.pairs
        product, graph = pair.product, pair.graph
        depth = product.sizes.depth
        if stale := [value for value in self.sources if not value.is_available(self.anchor)]:
            name = min(value.name for value in stale)
            return f"`{name}` is modified in place after the weight is decoded. Modify it after the product to fuse."
        if not ix.is_static(depth) or depth % tiles.SHORTEST_DECODED_STEP:
            return (
                f"the quantised weight's width is symbolic, or no multiple of {tiles.SHORTEST_DECODED_STEP}. "
                "Pad it, and keep its shape static, to fuse."
            )
        if product.invariant:
            return None
        if self.epilogue.end.fake.requires_grad:
            return "its backward pass needs the quantised weight written out anyway. Nothing needs to change."
        most = tiles.MOST_DECODED_ROWS[product.dtype.itemsize]
        rows = compute(product.sizes.columns, functools.partial(example_size, graph))
        if not symints.is_at_most(rows, most):
            return (
                f"with more than {most} rows, the quantised weight is decoded once for cuBLAS. "
                "Nothing needs to change."
            )
        if graph.options.interpret:
            return None
        work = cost.SizedPair(pair, self.epilogue.end.dtype, trained=False, spelt_out=False)
        ours = cost.decoded_in_registers(work, describe(self.root.fake.device))
        theirs = cost.decoded_by_inductor(work) + cost.LAUNCH * (self.epilogue.end is not self.root)
        if ours < theirs:
            return None
        return (
            f"decoding the weight once for cuBLAS is estimated at {theirs:.0f} µs and the generated kernel at "
            f"{ours:.0f} µs. Nothing needs to change."
        )
