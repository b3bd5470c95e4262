"""A call of a depthwise convolution along one dimension."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from fusion_backend.ir import index as ix
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value

# What a call may do around its convolution: autocast's casts, and giving a lone sample a batch.
_AROUND = {"to", "_to_copy", "unsqueeze", "squeeze"}


@dataclass(frozen=True)
class Depthwise:
    """`x` and `value` are `[batch, channels, tokens]`, or have no batch."""

    value: Value
    x: Value
    weight: Value
    bias: Value | None
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """How many tokens the first tap lies before the last."""
        return (int(self.weight.shape[2]) - 1) * self.dilation

    def as_shifted_products(self, builder: Builder) -> Any:
        """`value` as pointwise code, which Inductor fuses with the padding, the slices and the activation."""
        x, weight = builder.value(self.x).float(), builder.value(self.weight).float()
        x = F.pad(x, (self.padding, self.padding)) if self.padding else x
        length = builder.size(self.value.shape[-1])
        products = [
            x.narrow(-1, tap * self.dilation, length) * weight.select(2, tap)
            for tap in range(self.weight.shape[2])
        ]
        total = sum(products[1:], products[0])
        return (total + builder.value(self.bias).float()[:, None] if self.bias else total).to(
            self.value.dtype
        )


def depthwise(value: Value) -> Depthwise | None:
    """The call that computes `value`, if it has a stride of 1, several taps, and one static filter for each channel."""
    graph, trace = value.graph, value.graph.trace
    recording = trace.recording(value.node)
    calls = [call for call in recording.calls if call.name not in _AROUND] if recording else []
    if recording is None or [call.name for call in calls] != ["convolution"] or not value.count:
        return None
    operands = {id(operand.fake): operand for operand in value.operands}
    for call in recording.calls[: recording.calls.index(calls[0])]:
        if operand := operands.get(id(next(iter(call.arguments.values())))):
            operands[id(call.result)] = operand
    given = calls[0].arguments
    x, weight, bias = (operands.get(id(given[name])) for name in ("input", "weight", "bias"))
    if x is None or weight is None or (bias is None) != (given["bias"] is None):
        return None
    if len(weight.shape) != 3 or given["transposed"] or not all(trace.trusts(v.node) for v in (value, x)):
        return None
    stride, padding, dilation = (graph.size(given[name][0]) for name in ("stride", "padding", "dilation"))
    (filters, per_filter, taps), channels = weight.shape, x.shape[-2]
    if not ix.is_static(channels, taps, padding, dilation):
        return None
    is_depthwise = (filters, per_filter, stride) == (channels, 1, 1) and channels > 1 and taps > 1
    return Depthwise(value, x, weight, bias, int(padding), int(dilation)) if is_depthwise else None
