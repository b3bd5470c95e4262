"""Joins a convolution, its source and its result into one op, or leaves it to Inductor as pointwise code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr
from fusion_backend.lowerings.short_convolution import tiles
from fusion_backend.lowerings.short_convolution.op import ShortConvolution
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.patterns.short_convolution.call import Depthwise, depthwise
from fusion_backend.patterns.short_convolution.result import Result, results
from fusion_backend.patterns.short_convolution.source import Rows, Source, sources

# The gradient of shifted products takes more launches than PyTorch's, and its work grows as the square of the taps.
_MOST_SHIFTS, _FEWEST_SHIFTED = 4, 2**20


@dataclass(frozen=True)
class Fusion:
    call: Depthwise
    source: Source
    result: Result
    skipped: int  # The first token of the result ends at this one of the source.

    @property
    def at(self) -> Value:
        return self.source.at if self.uses_kernels else self.call.value

    @property
    def uses_kernels(self) -> bool:
        """A warp runs along the channels. For another layout Inductor's code is faster, but it has other bits."""
        x, value = self.source.x, self.call.value
        is_fast = x.has_adjacent_channels and value.shape[-2] >= tiles.FEWEST_CHANNELS
        return bool(is_fast or value.graph.options.batch_invariant)

    def objection(self) -> str | None:
        value, window = self.call.value, self.call.reach + 1
        if value.dtype not in FLOATS:
            return f"it computes in {value.dtype}. Use bfloat16, float16 or float32 to fuse."
        if window > tiles.LONGEST_WINDOW:
            return f"its taps span {window} tokens, and the kernels hold {tiles.LONGEST_WINDOW}."
        is_cheap = self.call.weight.shape[2] <= _MOST_SHIFTS and value.count >= _FEWEST_SHIFTED
        if value.fake.requires_grad and not (self.uses_kernels or is_cheap or value.graph.options.interpret):
            return (
                "it trains in a layout that the kernels are slow on, and is too small or has too many taps to "
                "gain without them. Pass the transpose of a [batch, tokens, channels] tensor with at least "
                f"{tiles.FEWEST_CHANNELS} channels to fuse."
            )
        return None

    def build(self, builder: Builder) -> dict[Value, Any]:
        if not self.uses_kernels:
            return {self.call.value: self.call.as_shifted_products(builder)}
        call, history = self.call, self.source.history
        x = self.source.x.first(self.skipped + self.result.length)
        batch, channels = (ix.numel(call.value.shape[:-2]), call.value.shape[-2])
        shape = (_named(batch, "batch"), _named(x.length, "tokens"), channels)
        op = ShortConvolution(
            Buffer("x", shape, x.element.dtype),
            Buffer("weight", (channels, call.weight.shape[2]), call.weight.dtype),
            Buffer("bias", (channels,), call.bias.dtype) if call.bias else None,
            Buffer("history", (shape[0], history.length, channels), history.value.dtype) if history else None,
            call.dilation,
            self.skipped,
            self.result.activation,
            self.result.value.dtype,
        )
        rows = self._tensor(builder, x)
        tensors = [
            rows if x.has_adjacent_channels else rows.contiguous(),
            builder.value(call.weight).squeeze(1),
        ]
        tensors += [builder.value(call.bias)] if call.bias else []
        tensors += [self._tensor(builder, history)] if history else []
        return self.result.replacement(builder, op(*tensors)[0])

    def _tensor(self, builder: Builder, rows: Rows) -> Any:
        """Eager may save only a padded copy for the backward pass."""
        read = builder.saveable if self.result.value.fake.requires_grad else builder.value
        return builder.evaluator(read, builder.size)(rows.element, rows.axes)


def find(value: Value) -> Fusion | None:
    """None unless `value` is a depthwise convolution of which no token in use reads past the input's last."""
    if (call := depthwise(value)) is None:
        return None
    ways = [*sources(call)]
    for result in results(value):
        for source in ways:
            skipped = sympy.expand(result.start + call.reach - call.padding - source.start)
            unread = sympy.expand(source.x.length - skipped - result.length)
            if not unread.is_nonnegative:
                break
            if skipped.is_Integer and skipped >= 0:
                return Fusion(call, source, result, int(skipped))
    return None


def again(found: Fusion, graph: Graph) -> Fusion | None:
    """The same, with the sizes that `graph` leaves symbolic."""
    other = find(graph.value(found.call.value.node))
    if other is None or other.result.owner.node is not found.result.owner.node:
        return None
    return other if (other.source.history is None) == (found.source.history is None) else None


def _named(size: Expr, name: str) -> Expr:
    return size if ix.is_static(size) else ix.size_symbol(name)
