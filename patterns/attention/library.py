"""Never lose: where PyTorch's own attention kernel is the faster one, it stays or is called.

Batch invariance needs our kernels throughout.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F

from fusion_backend._torch import eager, fx_nodes
from fusion_backend.codegen.device import describe, is_previewing
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.lowerings.attention import normalisation
from fusion_backend.lowerings.attention.masking import Masks
from fusion_backend.lowerings.attention.op import Attention
from fusion_backend.lowerings.attention.segment import ONE, product_at, sum_of
from fusion_backend.matching import prefilter, quantisation
from fusion_backend.matching.graph import Value
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.attention import cost

if TYPE_CHECKING:
    from fusion_backend.ir.evaluate import Evaluator
    from fusion_backend.patterns.attention.block import FusedAttention

DEVICE = "cuda"  # where PyTorch has its fast kernels
WIDEST = 256  # head that PyTorch's fast kernels take
FEWEST_TOKENS = 9  # Below this, Inductor's pointwise code beats a tile that is mostly padding.
LARGE_SIZE = 2048  # stands for each symbolic size in the estimates
CLEAR_GAIN = 0.95  # The estimates are rough, so a near tie goes to Inductor.
MOST_WRITTEN_SCORES = 2**30  # Above this, our kernels are taken for the memory that they save.
_REACH = 24  # values between codes and the SDPA that reads them
_STAYS = "PyTorch's own kernel runs this call at least as fast as ours would. Nothing needs to change."


def check_call(mix: Value) -> None:
    """Raises for an SDPA with no copy before it, and no mask that could save work. This needs no lifting."""
    if prefilter.SDPA not in mix.operations or mix.graph.options.batch_invariant:
        return
    if (mask := _mask(mix)) is not None and not _is_dense_bias(mask, mix):
        return
    sources = [prefilter.origins(operand) for operand in mix.operands[1:3]]
    is_copied = any(own[0].count > source.count for own in sources for source in own)
    before = (
        value for operand in mix.operands[:3] for value in prefilter.nearby([operand], _earlier, _REACH)
    )
    if not is_copied and mix.traced_shape[-1] <= WIDEST and not any(map(quantisation.are_codes, before)):
        raise Unfusable(_STAYS)


def _earlier(value: Value) -> list[Value]:
    return [] if value.operations & prefilter.PRODUCTS else value.operands


def _mask(sdpa: Value) -> Any:
    recording = sdpa.graph.trace.recording(sdpa.node)
    calls = (call for call in (recording.calls if recording else ()) if call.name == prefilter.SDPA)
    return next((call.arguments.get("attn_mask") for call in calls), None)


def _is_dense_bias(mask: Any, sdpa: Value) -> bool:
    """Whether `mask` stores a number for each head, query and key, as T5's does, and needs no gradient."""
    if not mask.is_floating_point() or mask.requires_grad or mask.dim() < 3:
        return False
    is_whole = all(eager.typical(mask.size(d)) > 1 and eager.typical(mask.stride(d)) for d in (-3, -2, -1))
    return is_whole and sdpa.dtype.itemsize == 2


def check_block(block: FusedAttention) -> None:
    op, options = block.op, block.mix.graph.options
    if options.batch_invariant or op.is_quantised:
        return
    is_unmasked_sdpa = prefilter.SDPA in block.mix.operations and _mask(block.mix) is None
    if is_unmasked_sdpa and op.trains and is_causal(op) is not None:
        raise Unfusable(_STAYS)
    if not options.interpret and sum(segment.token.size for segment in op.segments) < FEWEST_TOKENS:
        raise Unfusable(
            f"it has fewer than {FEWEST_TOKENS} keys, where Inductor is faster. Nothing needs to change."
        )


def check_cost(block: FusedAttention) -> None:
    """Raises where Inductor is about as fast. SDPA in 16 bits, with its copies or its mask, never is."""
    op, options, is_sdpa = block.op, block.mix.graph.options, prefilter.SDPA in block.mix.operations
    if options.batch_invariant or options.interpret:
        return
    if (is_sdpa and block.mix.dtype.itemsize == 2) or is_called(block):
        return
    # A symbolic size may grow, and Inductor's memory with its square, so it is taken to be large.
    work = cost.SizedAttention(op, lambda size: int(compute(size, lambda _: LARGE_SIZE)), _copies(block.mix))
    ours, theirs = cost.generated(work, describe(block.end.fake.device)), cost.inductor(work)
    scores = ix.numel(a.size for a in (*op.caches, *op.rows.axes)) * sum(s.token.size for s in op.segments)
    saves_memory = not is_sdpa and ix.is_static(scores) and scores > MOST_WRITTEN_SCORES
    if ours > CLEAR_GAIN * theirs and not saves_memory:
        raise Unfusable(
            f"Inductor's kernels are estimated at {theirs:.0f} µs and ours at {ours:.0f} µs. "
            "Nothing needs to change."
        )


def _copies(mix: Value) -> int:
    """How many times the product reads each head of the values: they are repeated, or `matmul` broadcasts them."""
    repeats = [
        own.count // max(source.count, 1)
        for own in mix.operands[:3]
        for source in prefilter.origins(own)
        if source.dtype.is_floating_point  # and so neither a mask nor the index of a gather
    ]
    if "matmul" in mix.operations and len((values := mix.operands[-1]).traced_shape) > 2:
        repeats.append(math.prod(mix.traced_shape[:-2]) // max(math.prod(values.traced_shape[:-2]), 1))
    return max(1, *repeats)


def is_causal(op: Attention) -> bool | None:
    """For plain attention of many queries, as PyTorch's fast kernels take it: whether it is causal. Else None."""
    [segment, *others], rows = op.segments, op.rows
    if others or op.row_results or op.is_quantised or op.coefficient is None or op.is_tiled == 0:
        return None
    [keys, *more], values, found = segment.keys, segment.values, Masks.of(segment)
    operands = (keys.left, keys.cached, values.cached)
    are_stored = all(term.op == "read" and not term.args and term.dtype == keys.dtype for term in operands)
    if more or values.left is not ONE or not are_stored:
        return None
    fits = keys.axis.size == values.axis.size and keys.axis.size <= WIDEST and keys.axis.size % 8 == 0
    is_half = keys.dtype.itemsize == 2 and op.result.dtype == keys.dtype == values.dtype
    if not (fits and is_half and rows.axes and _scale(op)):
        return None
    if found.biases or not normalisation.is_plain_softmax(op.coefficient, sum_of(segment.name, 0)):
        return None
    if not found.conditions:
        return False
    limit = masks.limit(found.conditions[0], segment.token)
    if len(set(found.conditions)) > 1 or not limit or len(rows.masked) != 1:
        return None
    is_diagonal = limit.upper and pieces.decided(limit.at) is tm.index(rows.masked[0] + 1)
    return True if is_diagonal and rows.masked[0].size == segment.token.size else None


def _scale(op: Attention) -> float | None:
    score, scale = Masks.of(op.segments[0]).inner_score, 1.0
    while score.op == "mul" and score.args[1].op == "const":
        score, scale = score.args[0], scale * score.args[1].detail
    return scale if score is product_at(0) and 1e-6 < scale < 1e6 else None


def is_called(block: FusedAttention) -> bool:
    """Whether the block becomes a call of SDPA. Not in training: its backward pass adds with atomics.

    Nor where the user has switched off one of its kernels: those left may be slow, or refuse the call.
    """
    fake = block.end.fake
    return (
        (fake.device.type == DEVICE or is_previewing())
        and not (fake.requires_grad or block.op.batch_invariant)
        and not block.end.graph.trace.modes[block.end.node].limits_sdpa
        and is_causal(block.op) is not None
    )


def called(op: Attention, evaluate: Evaluator) -> Any:
    """The op's result from SDPA."""
    [segment] = op.segments
    [keys], token = segment.keys, segment.token
    position = op.rows.masked[0] if op.rows.masked else max(op.rows.axes, key=_length)
    heads = [axis for axis in op.rows.axes if axis != position]
    query_axes = [*op.caches, *heads, position]

    def four_dimensions(term: tm.Term, shared: list[ix.Axis], along: ix.Axis, columns: Any) -> Any:
        groups = (op.caches[:-1], [*op.caches[-1:], *shared], [along], columns)
        tensor = evaluate(term, [axis for group in groups for axis in group])
        tensor = tensor.reshape(evaluate.sizes(ix.extent(group) for group in groups))
        # Unless a head's elements are contiguous, SDPA takes its slow path, which writes the scores.
        return tensor if fx_nodes.example(tensor.node).stride(-1) == 1 else tensor.contiguous()

    out = F.scaled_dot_product_attention(
        four_dimensions(keys.left, heads, position, [keys.axis]),
        four_dimensions(keys.cached, [], token, [keys.axis]),
        four_dimensions(segment.values.cached, [], token, op.channels),
        is_causal=bool(is_causal(op)),
        scale=_scale(op),
        enable_gqa=bool(heads),
    )
    order = [*query_axes, *op.channels]
    return out.reshape(evaluate.sizes(axis.size for axis in order)).permute([order.index(a) for a in op.axes])


def _length(axis: ix.Axis) -> float:
    return int(axis.size) if ix.is_static(axis.size) else float("inf")
