"""The backward pass. Kernels find the gradient of each term that reads an input, and autograd undoes the views."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusion_backend.codegen.op import recomputed_gradients
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import gradient
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.backward import ExpertsBackward
from fusion_backend.lowerings.experts.by_expert import SumsByExpert
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul
from fusion_backend.lowerings.experts.sorting import SortedPairs


def of_inputs(
    layer: ExpertLayer, buffers: Sequence[Buffer], tensors: Sequence[Tensor], saved: Sequence[Tensor], grad: Tensor,
    needed: Sequence[bool],
) -> Sequence[Tensor | None]:  # fmt: skip
    routes = layer.routes
    if routes.pairs == 0:
        return [
            torch.zeros_like(tensor) if need else None for tensor, need in zip(tensors, needed, strict=True)
        ]
    wanted = tuple(buffer for buffer, need in zip(buffers, needed, strict=True) if need)
    op = ExpertsBackward(tuple(buffers), layer, wanted)
    upstream, memory = op.upstream, dict(zip(op.inputs, [*tensors, *saved], strict=False))
    memory |= upstream.tensors(buffers, tensors, grad)
    memory |= zip(op.outputs, op(*(memory[buffer] for buffer in op.inputs)), strict=True)
    found: list[tuple[Term, Sequence[Axis], Tensor]] = []  # a term, its axes and its gradient there

    def summed(factors: dict[Axis, Term], dtype: torch.dtype) -> Tensor:
        # `upstream.size` is passed for its shape, which gives the op a symbolic number of tokens.
        reads = tm.reads(*factors.values(), routes.chosen, upstream.size)
        inputs = tuple(dict.fromkeys([*SortedPairs(routes).buffers, *(read.tensor for read in reads)]))
        sums = SumsByExpert(inputs, routes, tuple(factors.values()), tuple(factors), dtype, layer.tf32)
        return sums(*(memory[buffer] for buffer in inputs))[0]

    def sum_by_expert(term: Term, factors: dict[Axis, Term], dtype: torch.dtype) -> None:
        found.append((term, (routes.expert, *factors), summed(factors, dtype)))

    @functools.cache
    def column_sums(rows: Buffer) -> Tensor:
        """Sums each expert's whole rows. Interleaved biases share this pass, and so need no strided loads."""
        every = Axis(layer.down.summed.name, rows.shape[1])
        return summed({every: rows[routes.place, every]}, torch.float32)

    def of_weight(matmul: Matmul, of_totals: Term, rows: Term) -> None:
        if op.wants(matmul.weight):
            factors = [(matmul.column, of_totals), (matmul.summed, rows)]
            is_transposed = _is_contiguous_along(matmul.weight, matmul.column, memory)
            sum_by_expert(matmul.weight, dict(factors[:: -1 if is_transposed else 1]), layer.dtype)

    if op.x_grad:
        found.append((layer.x, op.x_axes, memory[op.x_grad.tensor]))
    pair, column = (routes.token, routes.choice), layer.down.column
    found += [(read, pair, memory[at.tensor]) for read, at in op.of_pair_reads.items()]
    for read, at in op.of_expert_reads.items():
        sums = Buffer("sums", (routes.expert.size, at.tensor.shape[1]), torch.float32)
        own, axes = sums[routes.expert, at.indices[1]], (routes.expert, layer.down.summed)
        found.append((read, axes, on_tensors([sums], [column_sums(at.tensor)])(own, axes)))
    seeds = [(upstream.rest, tm.cast(upstream.grad, torch.float32), ())] if upstream.rest else []
    for read, of_read in gradient.of_reads(seeds, lambda read: read.tensor in wanted, None).items():
        if read.free.isdisjoint(pair):
            sum_by_expert(read, {column: of_read}, torch.float32)
        else:
            routed = tm.where(routes.is_routed, routes.at_own_expert(of_read), 0.0)
            evaluate = on_tensors([*memory], [*memory.values()])
            found.append((read, (*pair, column), evaluate(routed, (*pair, column))))
    # The larger gradient comes first, so that its larger operand is freed before the other gradient is allocated.
    for up in layer.ups:
        of_weight(up, op.up_grad(up, up.column), layer.x)
    scaled = tm.cast(upstream.grad * upstream.scale, layer.dtype)
    is_always = upstream.is_extreme.op == "const"
    of_weight(
        layer.down, scaled if is_always else tm.where(upstream.is_extreme, scaled, upstream.grad), op.hidden
    )

    def terms(*leaves: Tensor) -> list[Tensor]:
        evaluate = on_tensors(buffers, leaves)
        return [evaluate(tm.cast(term, own.dtype), axes) for term, axes, own in found]

    return recomputed_gradients(terms, tensors, [own for *_, own in found], needed)


def _is_contiguous_along(weight: Term, axis: Axis, memory: dict[Buffer, Tensor]) -> bool:
    """A weight's gradient gets the weight's layout, so that autograd need not copy it."""
    read = tm.reads(weight)[0]
    strides = zip(read.indices, memory[read.tensor].stride(), strict=True)
    return any(index == axis and guard_or_false(stride == 1) for index, stride in strides)
