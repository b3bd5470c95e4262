"""The convolution and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.codegen.op import TemplateOp, recomputed_gradients
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.ir import gradient
from fusion_backend.ir import index as ix
from fusion_backend.ir.evaluate import compute, on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.short_convolution import tiles
from fusion_backend.lowerings.short_convolution.walk import TokenWalk

# What an activation reads: the sum over the taps, with the bias. Its derivative also reads its result's gradient.
_ELEMENT = Axis("element", ix.size_symbol("elements"))
TOTAL, _GRAD = (Buffer(name, (_ELEMENT.size,), torch.float32)[_ELEMENT] for name in ("total", "grad"))


@dataclass(frozen=True)
class ShortConvolution(TemplateOp, name="short_convolution"):
    """`y[b, t - skipped, c] = activation(bias[c] + Σ_k weight[c, k] · x[b, t - reach + k · dilation, c])`.

    Before the first token of `x` comes `history`, if there is one, and before that zeros. `history` gets no gradient.
    """

    x: Buffer  # [batch, tokens, channels]
    weight: Buffer
    bias: Buffer | None
    history: Buffer | None
    dilation: int
    skipped: int  # the first tokens, which have no result
    activation: Term  # of `TOTAL`
    dtype: torch.dtype

    @property
    def inputs(self) -> Sequence[Buffer]:
        return [buffer for buffer in (self.x, self.weight, self.bias, self.history) if buffer]

    @property
    def outputs(self) -> Sequence[Buffer]:
        batch, tokens, channels = self.x.shape
        return [Buffer("y", (batch, tokens - self.skipped, channels), self.dtype)]

    @property
    def taps(self) -> int:
        return int(self.weight.shape[1])

    @property
    def reach(self) -> int:
        """How many tokens the first tap lies before the last."""
        return (self.taps - 1) * self.dilation

    def as_batch_invariant(self) -> ShortConvolution:
        return self

    def plan(self, planner: Planner) -> None:
        walk = TokenWalk(planner, self, tiles.forward(planner.device, self.x.shape, self.reach))
        walk.define("activation", self.activation, TOTAL)
        walk.launch("short_convolution", y=self.outputs[0])

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        given = {buffer: tensor.float() for buffer, tensor in zip(self.inputs, tensors, strict=True)}
        x, weight = given[self.x], given[self.weight]
        rows = torch.cat([given[self.history], x], 1) if self.history else x
        rows = F.pad(rows, (0, 0, self.reach + x.shape[1] - rows.shape[1], 0))
        total = given[self.bias] if self.bias else weight.new_zeros(())
        for tap in range(self.taps):
            start = tap * self.dilation
            total = total + weight[:, tap] * rows[:, start + self.skipped : start + x.shape[1]]
        result = on_tensors([TOTAL.tensor], [total.flatten()])(self.activation, [_ELEMENT])
        return [result.reshape(total.shape).to(self.dtype)]

    def backward(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        op = ShortConvolutionBackward(self, of_x=needed[0], of_parameters=any(needed[1:]))
        if not op.outputs:
            return [None] * len(tensors)
        results = op(*tensors, _with_adjacent_channels(grads[0]))
        found = {self.x: results[0]} if op.of_x else {}
        if op.of_parameters:
            sums = results[-1].sum((0, 1))
            found |= {self.weight: sums[: self.taps].T} | ({self.bias: sums[-1]} if self.bias else {})
        pairs = zip(self.inputs, needed, strict=True)
        return [found[buffer].to(buffer.dtype).contiguous() if need else None for buffer, need in pairs]


@dataclass(frozen=True)
class ShortConvolutionBackward(TemplateOp, name="short_convolution_backward"):
    """Takes the convolution's inputs and its result's gradient, and computes the sums over the taps again.

    Returns the gradient of `x`, then each span's share of the gradients of the taps and the bias.
    """

    forward: ShortConvolution
    of_x: bool
    of_parameters: bool

    @property
    def inputs(self) -> Sequence[Buffer]:
        return [*self.forward.inputs, Buffer("y_grad", self.forward.outputs[0].shape, self.forward.dtype)]

    @property
    def outputs(self) -> Sequence[Buffer]:
        x = self.forward.x
        return [Buffer("x_grad", x.shape, x.dtype)] * self.of_x + [self._shares] * self.of_parameters

    @property
    def _shares(self) -> Buffer:
        (batch, tokens, channels), rows = self.forward.x.shape, self.forward.taps + bool(self.forward.bias)
        span = tiles.gradient_span(self.forward.x.shape)
        return Buffer("shares", (batch, tiles.spans(tokens, span), rows, channels), torch.float32)

    def plan(self, planner: Planner) -> None:
        forward = self.forward
        walk = TokenWalk(planner, forward, tiles.backward(planner.device, forward.x.shape, forward.reach))
        found = gradient.of_reads([(forward.activation, _GRAD, [])], lambda read: True, None)
        walk.define("through_activation", found.get(TOTAL, _GRAD * 0.0), TOTAL, _GRAD)
        buffers = {"x_grad": None, "shares": None} | {buffer.name: buffer for buffer in self.outputs}
        walk.launch("short_convolution_backward", y_grad=self.inputs[-1], **buffers)

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The first span's share is the whole sum."""
        forward, (*inputs, grad) = self.forward, tensors
        wide = [inputs[0], *(tensor.float() for tensor in inputs[1:])]
        needed = [buffer != forward.history for buffer in forward.inputs]
        x_grad, *others = (
            g for g in recomputed_gradients(forward.reference, wide, [grad], needed) if g is not None
        )
        sums = torch.cat([others[0].T, *(of_bias[None] for of_bias in others[1:])])
        sizes = dict(zip(forward.x.shape, x_grad.shape, strict=True))
        batch, spans = (compute(size, sizes.__getitem__) for size in self._shares.shape[:2])
        shares = F.pad(sums[None, None], (0, 0, 0, 0, 0, spans - 1, 0, batch - 1))
        return [x_grad] * self.of_x + [shares] * self.of_parameters


def _with_adjacent_channels(grad: Tensor) -> Tensor:
    if grad.stride(2) == 1:
        return grad
    dense = grad.contiguous()
    return dense.as_strided(
        dense.shape, dense.stride()
    )  # Else Inductor 2.11 gives the copy the layout of `grad`.
