"""The `lower` behind `Skeleton.register`: it makes a `Products` op of a block, if that is faster than Inductor."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import fx

from fusion_backend._torch import eager
from fusion_backend.codegen.device import describe
from fusion_backend.codegen.naming import POINTER
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products import cost
from fusion_backend.codegen.products.loop import numbered
from fusion_backend.codegen.products.op import Products
from fusion_backend.codegen.products.product import LONGEST_AXIS, Sums
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, quantisation
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.size_hints import points
from fusion_backend.matching.skeleton.arranging import Arrangement
from fusion_backend.matching.skeleton.bound import Bound
from fusion_backend.matching.skeleton.grouping import as_written
from fusion_backend.matching.skeleton.operands import OperandHoles
from fusion_backend.matching.unfusable import Unfusable

_VECTOR_BYTES = 16


class Generator:
    """Lowers the blocks of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @functools.cached_property
    def _decoded(self) -> set[fx.Node]:
        return quantisation.decoded_values(self._graph)

    def lower(self, m: Bound) -> Iterator[Match | Miss]:
        if op := self.op_for(m := as_written(m)):
            yield m.replace(op)

    def op_for(self, m: Bound) -> Products | None:
        """None for an empty block. Raises `Unfusable` for one that stays with Inductor."""
        graph, options = m.at.graph, m.at.graph.options
        # The symbols are named before the region is made, so that no name of a skeleton's becomes code.
        sizes = {
            m.inputs.size(ix.extent(axes), f"size_{number}"): points(graph, axes)
            for number, axes in enumerate(m.axes.values())
        }
        if 0 in sizes.values():
            return None
        if max(sizes.values()) >= LONGEST_AXIS:
            raise Unfusable("an operand has 2³¹ rows or more. Multiply it in pieces to fuse.")
        trains = any(layout.value.fake.requires_grad for layout, _ in m.results)
        region = m.region(_is_cheap)
        operands = OperandHoles(m, region, self._decoded, trains)
        arrangement = Arrangement(operands.region, operands.decoded)
        sums, results = arrangement.for_kernel(options.batch_invariant, decodes=bool(operands.decoded))
        op = _named(m, Products((), sums, results, (), operands.checks))
        if trains and op.sizes:
            raise Unfusable("its backward pass would need a symbolic integer. Pass that as a tensor to fuse.")
        if not (options.batch_invariant or options.interpret):
            estimate = cost.Estimate(op, _with_others(sizes, m, op), _is_aligned(m), trains)
            ours = estimate.ours(describe(m.at.fake.device)) + sum(map(estimate.copy, operands.copied))
            if ours >= (theirs := estimate.under_inductor()):
                raise Unfusable(
                    f"cuBLAS and Inductor's kernels are estimated at {theirs:.0f} µs and the generated kernel at "
                    f"{ours:.0f} µs. Nothing needs to change."
                )
        return op


def _is_cheap(value: Value) -> bool:
    """Whether a hole had better compute `value` than load it: a mask, an integer, a view or an upcast."""
    is_float = value.dtype.is_floating_point and not inlining.selects(value)
    return inlining.is_free(value) and (not is_float or (value.body is not None and value.body.op == "cast"))


def _named(m: Bound, op: Products) -> Products:
    """`op` with the inputs that its terms read. Those that have a skeleton's names get the generator's."""
    sums, parts = op.sums, set(m.buffers.values())
    names: dict[Buffer, Buffer] = {}
    others = [*(factor for vector in sums.vectors for factor in vector.factors), *(v for _, v in op.results)]
    groups = ("left", "", sums.lefts), ("right", "", sums.rights), ("part", POINTER, others)
    for stem, suffix, terms in groups:
        new = dict.fromkeys(read.tensor for read in tm.reads(*terms) if read.tensor in parts - names.keys())
        names |= {
            old: m.inputs.renamed(old, numbered(stem, number) + suffix) for number, old in enumerate(new)
        }

    def renamed(term: Term) -> Term:
        return tm.rewrite([term], lambda t: names[t.tensor][t.indices] if t.tensor in names else None)[0]

    products = (dataclasses.replace(p, left=renamed(p.left), right=renamed(p.right)) for p in sums.products)
    vectors = (dataclasses.replace(own, factors=tuple(map(renamed, own.factors))) for own in sums.vectors)
    sums = Sums(tuple(products), tuple(vectors), sums.small)
    results = tuple((element, renamed(value)) for element, value in op.results)
    terms = [*sums.lefts, *sums.rights, *map(renamed, others), *(check.position for check in op.checks)]
    buffers = tuple(
        dict.fromkeys(read.tensor for read in tm.reads(*terms) if read.tensor in m.inputs.buffers)
    )
    return Products(buffers, sums, results, m.inputs.sizes, op.checks)


def _with_others(sizes: Mapping[Expr, int], m: Bound, op: Products) -> dict[Expr, int]:
    """`sizes`, and the most that they give for each other symbol in an input's shape."""
    symbols = {symbol for buffer in op.inputs for size in buffer.shape for symbol in size.free_symbols}
    return dict.fromkeys(symbols, max(sizes.values())) | dict(sizes)


def _is_aligned(m: Bound) -> bool:
    """Whether each matrix among the parts has a contiguous dimension, and all its rows begin at 16 bytes."""
    reads = (read for name in m.buffers for read in tm.reads(algebra.peel(m.terms[name])))
    for fake in (read.tensor.fake for read in reads if len(read.free) > 1 and read.dtype != torch.bool):
        steps = [
            eager.typical(step) for step, size in zip(fake.stride(), fake.shape, strict=True) if size != 1
        ]
        if 1 not in steps or any(step * fake.itemsize % _VECTOR_BYTES for step in steps if step != 1):
            return False
    return True
