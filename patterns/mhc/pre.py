"""Which of the blocks that have the pre step's skeleton are hyper-connections, and the op for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc.operands import MOST_STREAMS, WIDEST, WIDEST_NORM, Gate, Operands
from fusion_backend.lowerings.mhc.pre import MhcPre
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Match, Miss
from fusion_backend.patterns.mhc import misses
from fusion_backend.patterns.mhc.norm import row_epilogue
from fusion_backend.skeleton import BoundRows

_LOGITS = {n * (n + 2): n for n in range(2, MOST_STREAMS + 1)}  # how many there are for n streams
_WIDE_PRODUCT = 128  # rows of the weight, padded: those of eight streams
_ELEMENTS_PER_SUM = (
    2**20
)  # of a residual, on which we then lose what Inductor's launches for one sum in the gates take


def may_be_step(m: BoundRows) -> bool:
    """By names and sizes alone: a step has a mix, sums a square matrix for each token, or has logits for one."""

    def is_summed_square(value: Value) -> bool:
        shape, sums = value.traced_shape, prefilter.SUMS - {prefilter.SDPA}
        is_square = any(shape.count(n) > 1 and value.count == m.traced_rows * n * n for n in shape)
        return is_square and any(user.operations & sums for user in value.users)

    has_logits = any(value.count == m.traced_rows * width for value in m.reach.values for width in _LOGITS)
    return m.reach.may_weigh_operand() or has_logits or any(map(is_summed_square, m.reach.values))


def _has_hidden_gates(m: BoundRows) -> bool:
    """Whether the logits of all three gates go to a custom op or leave the graph. A router's might, but by chance."""
    n = _LOGITS.get(m.width)
    if n is None or m.rows.parts > 1 or m.rows.column.size % n:
        return False
    return (n > 2 or n in m.rows.source.traced_shape[-2:-1]) and bool(misses.obstacle_to_gates(m))


def steps(m: BoundRows) -> Iterator[BoundRows]:
    """Several steps may read one residual."""
    taken: set[Value] = set()
    if m.hole.is_too_large:
        yield m
    while not m.hole.is_too_large and (own := _first_group(m)):
        others = {projection.value for projection in m.hole.projections.values()} - own
        step = BoundRows(m.skeleton, m.rows, taken | others) if others else m
        if step.is_complete and (
            step.weighted_sums or any(map(has_sinkhorn, step.terms)) or _has_hidden_gates(step)
        ):
            yield step
        if not others:
            return
        taken |= own
        m = BoundRows(m.skeleton, m.rows, set(taken))


def _first_group(m: BoundRows) -> set[Value]:
    """The products of the first step. A second mix or a second Sinkhorn starts another step."""
    projections, results = m.hole.projections, [term for _, term in m.results]
    roles = [("mix", mix.weight) for mix in m.weighted_sums]
    roles += [("sinkhorn", term) for term in results if has_sinkhorn(term)]
    reads = [(role, set(m.projections_in(term))) for role, term in roles + [("", term) for term in results]]
    group: set[Buffer] = set()
    filled: set[str] = set()
    for placeholder in projections:
        own = {placeholder}
        for _ in projections:  # Products that meet in one result stay together.
            own = own.union(*(found for _, found in reads if own & found))
        plays = {role for role, found in reads if role and own & found}
        fits = m.rows.parts * sum(projections[product].width for product in group | own) <= WIDEST
        if not group or (fits and not plays & filled):
            group, filled = group | own, filled | plays
    return {projections[placeholder].value for placeholder in group}


def lower(m: BoundRows) -> Iterator[Match | Miss]:
    yield (found := _lowered(m))
    if isinstance(found, Match) and not (m.weighted_sums or any(map(has_sinkhorn, m.terms))):
        yield Miss(m.at, f"the norm and the product are fused, but {misses.obstacle_to_gates(m)}")


def _lowered(m: BoundRows) -> Match | Miss:
    if (width := m.rows.parts * m.width) > WIDEST and not m.hole.is_too_large:
        return Miss(
            m.at,
            f"the product is {width} wide, and at most {WIDEST} (8 streams) fit. Use fewer streams to fuse.",
        )
    if reason := m.objection():
        return Miss(m.at, reason)
    terms = m.for_op(around=True)
    operands = Operands(terms.inputs[0], terms.inputs[1], m.rows.parts > 1)
    layouts = [layout for layout, _ in m.results]
    gates = tuple(Gate(out.indices[1:], value, out.dtype) for out, value in terms.results)
    mix, after = m.weighted_sums[0].layout if m.weighted_sums else None, None
    trains = any(layout.value.fake.requires_grad for layout in [*layouts, *filter(None, [mix])])
    if trains and _trains_faster_in_inductor(m, operands, gates):
        return Miss(
            m.at,
            "with this many streams and tokens in float32 or float16, Inductor's backward pass is faster. "
            "Keep the residual in bfloat16 to fuse.",
        )
    # In training the mix must be written anyway, so a norm after it stays apart.
    if mix and not trains and operands.column.size <= WIDEST_NORM:
        placeholder = operands.mixed_element(mix.value.dtype)
        mix, after = row_epilogue(m.rows, mix, operands.column, placeholder, m.at) or (mix, None)
    after = m.inputs.take(after)[0] if after else None
    op = MhcPre(
        operands,
        parameters=m.inputs.buffers[2:],
        gates=gates,
        mix=terms.weight,
        mix_dtype=mix.value.dtype if mix else operands.residual.dtype,
        trains=trains,
        batch_invariant=m.at.graph.options.batch_invariant,
        after_mix=after,
    )
    return m.replace(op, [*layouts, *filter(None, [mix])])


def _trains_faster_in_inductor(m: BoundRows, operands: Operands, gates: Sequence[Gate]) -> bool:
    """Whether cutting a wide product's gradient for each block of columns costs more than the launches that we save."""
    options, elements = m.at.graph.options, ix.numel(operands.residual.shape)
    if options.batch_invariant or options.interpret or not ix.is_static(elements):
        return False
    if operands.residual.dtype == torch.bfloat16 or operands.row_block < _WIDE_PRODUCT:
        return False
    sums = sum(term.op in tm.REDUCTIONS for term in tm.walk(gate.value for gate in gates))
    return elements > _ELEMENTS_PER_SUM * sums


def has_sinkhorn(result: Term) -> bool:
    """Whether a square matrix is summed along one axis and later along the other."""

    def summed(term: Term, args: list[set[Axis]]) -> set[Axis]:
        sizes = [axis.size for axis in term.detail] if term.op == "sum" else []
        is_square = len(sizes) == 1 and sizes == [axis.size for axis in term.free]
        return set(term.detail if is_square else ()).union(*args)

    return len(tm.fold([result], summed)[0]) > 1
