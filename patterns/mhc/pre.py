"""Which of the blocks that have the pre step's skeleton are hyper-connections, and the op for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc.operands import MOST_STREAMS, WIDEST, WIDEST_NORM, Gate, Operands
from fusion_backend.lowerings.mhc.pre import MhcPre
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.skeleton.binding import BoundSum
from fusion_backend.matching.skeleton.row_scope import RowScope
from fusion_backend.matching.surgery import memory_order
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.mhc import misses, norm
from fusion_backend.skeleton import Bound

_LOGITS = {
    n * (n + 2): n for n in range(2, MOST_STREAMS + 1)
}  # from the number of logits to the number of streams
_WIDE_PRODUCT = 128  # rows of the weight, padded: those of eight streams
# With a wide product, our backward pass loses on this many elements what Inductor spends on one sum in the gates.
_ELEMENTS_PER_SUM = 2**20


def may_be_step(hole: RowScope) -> bool:
    """By names and sizes alone: a step has a mix, sums a square matrix for each token, or has logits for one."""
    rows, reach = hole.traced_rows, hole.reach

    def is_summed_square(value: Value) -> bool:
        shape, sums = value.traced_shape, prefilter.SUMS - {prefilter.SDPA}
        is_square = any(shape.count(n) > 1 and value.count == rows * n * n for n in shape)
        return is_square and any(user.operations & sums for user in value.users)

    has_logits = any(value.count == rows * width for value in reach.values for width in _LOGITS)
    return reach.may_weigh_operand() or has_logits or any(map(is_summed_square, reach.values))


def steps(m: Bound) -> Iterator[Bound]:
    """The steps among the products in `m`. Several may read one residual, each with a mix or a Sinkhorn of its own."""
    taken: set[Value] = set()
    search, hole = m.search, m.scope
    if hole.is_too_large:
        yield m
    while not hole.is_too_large and (own := _first_group(hole)):
        others = set(hole.products.values()) - own
        step = search.over_rows(RowScope(hole.outline, hole.rows, taken | others) if others else hole)
        if search.is_complete(step) and (_has_mix_or_sinkhorn(step.scope) or _has_hidden_gates(step)):
            yield step
        if not others:
            return
        taken |= own
        hole = RowScope(hole.outline, hole.rows, set(taken)).grown()


def _first_group(hole: RowScope) -> set[Value]:
    """The products of the first step. A second mix or a second Sinkhorn starts another step."""
    roles = [("mix", term) for _, term in hole.further]
    roles += [("sinkhorn" * has_sinkhorn(term), term) for _, term in hole.results]
    reads = [(role, set(hole.products_in(term))) for role, term in roles]
    group: set[BoundSum] = set()
    filled: set[str] = set()
    for product in hole.products:
        own = {product}
        for _ in hole.products:  # Products that meet in one result stay together.
            own = own.union(*(found for _, found in reads if own & found))
        plays = {role for role, found in reads if role and own & found}
        fits = hole.rows.parts * sum(other.width for other in group | own) <= WIDEST
        if not group or (fits and not plays & filled):
            group, filled = group | own, filled | plays
    return {hole.products[product] for product in group}


def _has_mix_or_sinkhorn(hole: RowScope) -> bool:
    return bool(hole.further) or any(has_sinkhorn(term) for _, term in hole.results)


def _has_hidden_gates(m: Bound) -> bool:
    """Whether the product is as wide as all three gates, and its result goes to a custom op or leaves the graph."""
    rows, n = m.scope.rows, _LOGITS.get(m.scope.width(m.sums.values()))
    if n is None or rows.parts > 1 or rows.column.size % n:
        return False
    return (n > 2 or n in rows.source.traced_shape[-2:-1]) and bool(misses.obstacle_to_gates(m))


def lower(m: Bound) -> Iterator[Match | Miss]:
    try:
        yield _match(m)
    except Unfusable as reason:
        yield Miss(m.at, str(reason))
        return
    if not _has_mix_or_sinkhorn(m.scope):
        yield Miss(m.at, f"the norm and the product are fused, but {misses.obstacle_to_gates(m)}")


def _match(m: Bound) -> Match:
    if (width := m.scope.width(m.sums.values())) > WIDEST and not m.scope.is_too_large:
        raise Unfusable(
            f"the product is {width} wide, and at most {WIDEST} (8 streams) fit. Use fewer streams to fuse."
        )
    residual = _around(m)
    terms = m.for_op(Axis("token", ix.numel(residual.shape[::2])) if residual else None)
    operands = Operands(residual or terms.inputs[0], terms.inputs[1], m.scope.rows.parts > 1)
    gates = tuple(Gate(out.indices[1:], value, out.dtype) for out, value in terms.results)
    layouts, known, after = [layout for layout, _ in m.results], len(m.inputs.buffers), None
    trains = any(layout.value.fake.requires_grad for layout in layouts)
    if trains and _trains_faster_in_inductor(m, operands, gates):
        raise Unfusable(
            "with this many streams and tokens in float32 or float16, Inductor's backward pass is faster. "
            "Keep the residual in bfloat16 to fuse."
        )
    # In training the mix must be written anyway, so a norm after it stays apart.
    if terms.weight and not trains and operands.column.size <= WIDEST_NORM:
        placeholder = operands.mixed_element(layouts[-1].value.dtype)
        if found := norm.after_mix(m, layouts[-1], operands.column, placeholder):
            layouts[-1], [after] = found[0], m.inputs.take(found[1])
    op = MhcPre(
        operands,
        parameters=(*terms.inputs[2:], *m.inputs.buffers[known:]),
        gates=gates,
        mix=terms.weight,
        mix_dtype=layouts[-1].value.dtype if terms.weight else operands.residual.dtype,
        trains=trains,
        batch_invariant=m.at.graph.options.batch_invariant,
        after_mix=after,
    )
    return m.replace(op, layouts)


def _around(m: Bound) -> Buffer | None:
    """The residual as `[outer, n, inner, H]`, if some tokens lie between its streams in memory."""
    rows, element = m.scope.rows, m.terms["residual"]
    _, streams, columns = (m.axes[index] for index in m.scope.outline.operand.indices)
    read = tm.reads(element)[-1]
    dims = [(read.indices[dim], rows.source.shape[dim]) for dim in memory_order(rows.source.fake)]
    last = max((at for at, (index, _) in enumerate(dims) if index.has(*streams)), default=len(dims))
    inner = ix.numel(size for index, size in dims[last + 1 :] if rows.row in ix.axes_of(index))
    if inner == 1 or ix.exact_quotient(rows.count, inner) is None:
        return None
    m.inputs.size(rows.count, "tokens")
    return m.inputs.view_around("residual", element, [rows.row, *streams, *(columns or [ix.ZERO])], inner)


def _trains_faster_in_inductor(m: Bound, operands: Operands, gates: Sequence[Gate]) -> bool:
    """Whether splitting a wide product's gradient into bfloat16 pieces costs more than the launches that we save."""
    options, elements = m.at.graph.options, ix.numel(operands.residual.shape)
    if options.batch_invariant or options.interpret or not ix.is_static(elements):
        return False
    if operands.residual.dtype == torch.bfloat16 or operands.row_block < _WIDE_PRODUCT:
        return False
    sums = sum(term.op in tm.REDUCTIONS for term in tm.walk(gate.value for gate in gates))
    return elements > _ELEMENTS_PER_SUM * sums


def has_sinkhorn(result: Term) -> bool:
    """Whether a token's own square matrix is summed along one axis and later along the other."""

    def summed(term: Term, args: list[set[Axis]]) -> set[Axis]:
        sizes = [axis.size for axis in term.detail] if term.op == "sum" else []
        is_square = len(sizes) == 1 and sizes == [axis.size for axis in term.free]
        return set(term.detail if is_square and not _is_linear_layer(term) else ()).union(*args)

    return len(tm.fold([result], summed)[0]) > 1


def _is_linear_layer(total: Term) -> bool:
    """Whether `total` multiplies a vector by a matrix that all tokens share. A token's own values are buffers."""
    body = algebra.peel(total.args[0], algebra.is_skippable)
    matrices = [factor for factor in body.args if factor.free == body.free] if body.op == "mul" else [body]
    return bool(matrices) and not any(isinstance(read.tensor, Buffer) for read in tm.reads(*matrices))
