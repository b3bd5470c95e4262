"""The differentiable op, and the calls that lead from a head's inputs to its statistics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from fusion_backend.codegen.asserts import checked_index
from fusion_backend.codegen.block import SMALLEST_BLOCK
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.invariant.tiles import SOFTMAX_CHUNK, WHOLE_SOFTMAX
from fusion_backend.lowerings.linear_log_softmax import backward, tiles
from fusion_backend.lowerings.linear_log_softmax.head import Head, Tensors
from fusion_backend.lowerings.linear_log_softmax.summaries import HERE, Summaries, summary_buffer


def statistics(head: Head, tensors: Tensors, flow: backward.Flow, keeps: bool, device: Device) -> Any:
    """`[statistic, token]`. With `keeps`, the product is an ordinary linear layer that autograd differentiates."""
    if keeps:
        head, tensors = _multiplied(head, tensors)
    fixed, words = {name: tensor.detach() for name, tensor in tensors.items()}, int(head.word.size)
    width = _part_width(head, device)
    slabs: Iterable[tuple[Head, Tensors]] = [(head, fixed)]
    summaries, parts = [], 0
    if head.invariant and head.depth is not None:
        # `log_softmax` needs a part's maximum before it adds, and a part is wider than any product's tile.
        is_small = ix.is_static(head.token.size) and head.token.size <= tiles.FEW_TOKENS
        step = words if is_small else max(width, tiles.SLAB)
        slabs = (_multiplied(*head.slab(fixed, start, step)) for start in range(0, words, step))
    for slab, own in slabs:
        op = Summaries(slab, width, parts * width)
        summaries += [op(*(own[buffer.name] for buffer in op.inputs))[0]]
        parts += op.parts
    joined = torch.cat(summaries) if len(summaries) > 1 else summaries[0]
    merge = Statistics(head, parts, flow)
    return merge(joined, *(tensors[buffer.name] for buffer in merge.inputs[1:]))[0]


def _multiplied(head: Head, tensors: Tensors) -> tuple[Head, Tensors]:
    logits = F.linear(tensors["hidden"], tensors["weight"], tensors.get("bias"))
    return head.over_stored_logits(), {**tensors, "logits": logits}


def _part_width(head: Head, device: Device) -> int:
    row = block_for(head.word.size)
    if head.invariant:
        return row if row <= WHOLE_SOFTMAX else SOFTMAX_CHUNK
    if head.depth is None:
        return min(row, tiles.CHUNK)
    return min(max(row, SMALLEST_BLOCK), tiles.product(device, head.dtype.itemsize).columns)


@dataclass(frozen=True)
class Statistics(TemplateOp, name="linear_log_softmax"):
    """Merges the summaries. It takes the head's inputs and each token's `Normaliser` too, for the gradients."""

    head: Head
    parts: int
    flow: backward.Flow

    @property
    def inputs(self) -> Sequence[Buffer]:
        for_gradients = [*self.head.adapter, backward.normalisers(self.head)] if self.flow.statistics else []
        return [summary_buffer(self.head, self.parts), *self.head.inputs, *for_gradients]

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [self.head.table]

    def as_batch_invariant(self) -> Statistics | None:
        return self if self.head.invariant else None

    def plan(self, planner: Planner) -> None:
        head, part, width = self.head, Axis("part", self.parts), block_for(self.parts)
        rows = min(max(tiles.MERGED_ELEMENTS // width, 1), 128)
        tile = Tile(planner, {head.token: rows, part: width})
        labels = (tile.load(head.label_table[at, head.token]) for at in range(head.labels))
        planner.launch(
            HERE / "logit_statistics.py.jinja",
            [ix.ceildiv(head.token.size, rows)],
            num_warps=8,
            head=head,
            tile=tile,
            part=part,
            rows=rows,
            width=width,
            most_words=tiles.MOST_WORDS,
            label_checks=[checked_index(planner, label, head.word.size, "") for label in labels],
            parts={name: self.inputs[0][part, at, head.token] for at, name in enumerate(head.summaries)},
            out={name: self.outputs[0][at, head.token] for at, name in enumerate(head.statistics)},
        )

    def saved(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return outputs

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        names = [buffer.name for buffer in self.inputs]
        wanted = {name for name, need in zip(names, needed, strict=True) if need}
        given = dict(zip(names, tensors, strict=True))
        found = backward.gradients(self.head, self.flow, given, outputs[0], grads[0], wanted)
        return [found.get(name) for name in names]
