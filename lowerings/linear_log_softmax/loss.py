"""A scalar loss whose gradients are taken in the forward pass, so that its logits are computed once and never all held.

The backward pass only multiplies those gradients by the loss's own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.codegen.device import describe
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax import backward, op, tiles
from fusion_backend.lowerings.linear_log_softmax.backward import FACTORS, Flow
from fusion_backend.lowerings.linear_log_softmax.head import Head, Tensors
from fusion_backend.lowerings.linear_log_softmax.summaries import HERE

TRAINABLE = frozenset({"hidden", "bias", *FACTORS})
UPSTREAM = Buffer("upstream", (), torch.float32)[()]  # the placeholder of the loss's own gradient


@dataclass(frozen=True)
class BlockedLoss(TemplateOp, name="linear_loss"):
    """Returns the statistics, a zero that is to be added to the loss, and the gradient of each of `trained`.

    Only that zero is differentiable. The head's number of tokens is a symbol, so that it serves each block too.
    """

    head: Head
    flow: Flow
    # The gradient of each statistic, from `UPSTREAM` and from what belongs to the same token.
    seeds: tuple[Term, ...]
    trained: tuple[str, ...]
    block: int  # tokens

    has_plan = False

    @functools.cached_property
    def inputs(self) -> Sequence[Buffer]:  # type: ignore[override]
        head = self.head
        read = dict.fromkeys(read.tensor for read in tm.reads(*self.seeds))
        vectors = [buffer for buffer in read if buffer not in (head.table, UPSTREAM.tensor)]
        return [*head.inputs, *head.adapter, backward.normalisers(head), *vectors]

    @property
    def outputs(self) -> Sequence[Buffer]:
        inputs = {buffer.name: buffer for buffer in self.inputs}
        grads = [
            Buffer(f"grad_{name}", inputs[name].shape, self.head.dtype if name == "hidden" else torch.float32)
            for name in self.trained
        ]
        return [self.head.table, Buffer("zero", (), torch.float32), *grads]

    def as_batch_invariant(self) -> BlockedLoss | None:
        return self if self.head.invariant else None

    def plan(self, planner: Planner) -> None:
        """Its kernels are those of the ops that `run` calls."""

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int] = ()) -> list[Tensor]:
        given, words = self._named(tensors), int(self.head.word.size)
        hidden, weight = given["hidden"], given["weight"]
        statistics = hidden.new_empty(len(self.head.statistics), len(hidden), dtype=torch.float32)
        allocate = hidden.new_empty if len(hidden) else hidden.new_zeros
        grads = {
            name: allocate(given[name].shape, dtype=hidden.dtype if name == "hidden" else torch.float32)
            for name in self.trained
        }
        for start in range(0, len(hidden), self.block):
            rows = slice(start, start + self.block)
            block = self._block(given, rows)
            logits, own = self._summarised(block)
            statistics[:, rows] = own
            self._overwrite.run(self._overwrite.arguments(block, logits, own))
            logits[:, words:] = 0
            for name, grad in grads.items():
                if name == "hidden":
                    torch.mm(logits, weight, out=grad[rows])
                elif name == "bias":
                    total = logits.sum(0, dtype=torch.float32)
                    grad.add_(total) if start else grad.copy_(total)
                else:
                    _accumulate(grad, logits.T, block[FACTORS[name]], keeps=start > 0)
            del logits  # The next block takes its memory.
        unpadded = [grad if name == "hidden" else grad[:words] for name, grad in grads.items()]
        return [statistics, statistics.new_full((), -0.0), *unpadded]

    def run_fake(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        """Takes all the tokens as one block too, so that its kernels are planned and listed."""
        given = self._named(tensors)
        logits, statistics = self._summarised(given)
        self._overwrite.run_fake(self._overwrite.arguments(given, logits, statistics), ())
        return super().run_fake(tensors, sizes)

    @property
    def _padding(self) -> int:
        """Words to add, since cuBLAS is slow unless a token's logits are whole 16 bytes."""
        return -int(self.head.word.size) % 8

    def _named(self, tensors: Sequence[Tensor]) -> Tensors:
        """By name, with zeros for the padding's weights."""
        given = {buffer.name: tensor.detach() for buffer, tensor in zip(self.inputs, tensors, strict=True)}
        if self._padding:
            for name in given.keys() & {"bias", *FACTORS}:
                given[name] = F.pad(given[name], [0, 0] * (given[name].dim() - 1) + [0, self._padding])
        return given

    def _block(self, given: Tensors, rows: slice) -> Tensors:
        def part(buffer: Buffer) -> Tensor:
            index = (rows if size == self.head.token.size else slice(None) for size in buffer.shape)
            return given[buffer.name][tuple(index)]

        return {buffer.name: part(buffer) for buffer in self.inputs}

    def _summarised(self, block: Tensors) -> tuple[Tensor, Tensor]:
        """A block's logits, with their padding, and its statistics."""
        head = self.head
        if head.invariant:
            padded = head.resized(head.word, head.word.size + self._padding)
            logits = backward.recomputed(padded, block, padded.product_from(padded.source), head.dtype)
        else:
            logits = F.linear(block["hidden"], block["weight"], block.get("bias"))
        stored, fixed = {**block, "logits": logits[:, : int(head.word.size)]}, Flow(frozenset(), False)
        return logits, op.statistics(head.over_stored_logits(), stored, fixed, False, describe(logits.device))

    @functools.cached_property
    def _overwrite(self) -> LogitGradients:
        head = self.head.over_stored_logits()
        seeds = tm.rewrite(self.seeds, {UPSTREAM: tm.const(1, torch.float32)}.get)
        grads = dict(zip(head.statistics, seeds, strict=True))
        return LogitGradients(head, backward.of_stored_logit(head, self.flow, grads))

    def saved(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [outputs[0], *outputs[2:]]

    def backward(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        (statistics, *taken), upstream, head = outputs, grads[1], self.head
        evaluate = on_tensors([*self.inputs, head.table, UPSTREAM.tensor], [*tensors, statistics, upstream])
        # An ignored token's gradient stays zero if `upstream` is infinite, as it is for a loss divided by no tokens.
        counts = functools.reduce(
            torch.logical_or, (evaluate(seed, [head.token]) != 0 for seed in self.seeds)
        )
        found = {
            name: grad * torch.where(counts[:, None] if name == "hidden" else counts.any(), upstream, 0.0)
            for name, grad in zip(self.trained, taken, strict=True)
        }
        return [found[own.name].to(own.dtype) if own.name in found else None for own in self.inputs]


def _accumulate(total: Tensor, left: Tensor, right: Tensor, keeps: bool) -> None:
    """Adds a product to `total`, or else replaces `total` by it, without rounding it to its operands' dtype."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(keeps), out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(keeps))


@dataclass(frozen=True)
class LogitGradients(TemplateOp, name="logit_gradients"):
    """Writes `gradient` over the stored logits. It is for `run` only, which autograd does not see."""

    head: Head
    gradient: Term

    @property
    def inputs(self) -> Sequence[Buffer]:
        return list(dict.fromkeys(read.tensor for read in tm.reads(self.head.source, self.gradient)))

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [self.head.source.tensor]

    def arguments(self, block: Tensors, logits: Tensor, statistics: Tensor) -> list[Tensor]:
        given = {**block, "logits": logits[:, : int(self.head.word.size)], "statistics": statistics}
        return [given[buffer.name] for buffer in self.inputs]

    def plan(self, planner: Planner) -> None:
        head, width = self.head, min(block_for(self.head.word.size), tiles.CHUNK)
        rows = max(tiles.FEWEST_ELEMENTS // width, 1)
        planner.launch(
            HERE / "logit_gradients.py.jinja",
            Grid(block=ix.ceildiv(head.token.size, rows), part=ix.ceildiv(head.word.size, width)),
            num_warps=8,
            head=head,
            tile=Tile(planner, {head.token: rows, head.word: width}),
            rows=rows,
            width=width,
            gradient=tm.cast(self.gradient, head.dtype),
        )
