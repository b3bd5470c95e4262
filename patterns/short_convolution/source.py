"""Where a convolution's input comes from: new tokens, after zeros or a state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fusion_backend._torch import eager
from fusion_backend.arguments import FLOATS
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.graph import Value
from fusion_backend.patterns.short_convolution.call import Depthwise


@dataclass(frozen=True)
class Rows:
    """A tensor as `[batch, tokens, channels]`. `element` is a read at `axes`."""

    element: Term
    axes: tuple[Expr, Axis, Expr]

    @property
    def value(self) -> Value:
        return self.element.tensor

    @property
    def length(self) -> Expr:
        return self.axes[1].size

    @property
    def has_adjacent_channels(self) -> bool:
        pairs = zip(self.element.indices, self.value.fake.stride(), strict=True)
        return all(eager.typical(stride) <= 1 for index, stride in pairs if index == self.axes[2])

    def first(self, length: Expr) -> Rows:
        """Only so many tokens."""
        batch, token, channel = self.axes
        shorter = Axis(token.name, length)
        return Rows(tm.substitute(self.element, {token: shorter}), (batch, shorter, channel))

    def peeled(self) -> Rows:
        """Without the transposes, copies and widening casts that lead to it. Any other view stays as it is."""
        body = algebra.opened(self.element)
        while body is not None and body.op == "cast" and algebra.is_exact(body):
            [body] = body.args
        if body is None or body.op != "read" or body.dtype not in FLOATS:
            return self
        pairs = zip(body.indices, body.tensor.shape, strict=True)
        is_whole = all(
            size == 1 or (index in self.axes and index != 0 and index.size == size) for index, size in pairs
        )
        return Rows(body, self.axes).peeled() if is_whole and not body.args else self


@dataclass(frozen=True)
class Source:
    """`x` begins at position `start` of the input. `history` is all that precedes it, unless that is zeros."""

    x: Rows
    start: Expr
    history: Rows | None
    at: Value  # where both can be read


def sources(call: Depthwise) -> Iterator[Source]:
    """The ways to read the input, from the one that saves the most copies."""
    *batch, channel, _ = call.x.axes
    token = Axis("token", call.x.shape[-1])
    whole = Rows(call.x[(*batch, channel, token)], (batch[0] if batch else ix.ZERO, token, channel))
    inner = whole.peeled()
    for x, start, history in _parts(inner, call.value):
        read = [x.value, *([history.value] if history else []), call.weight, *filter(None, [call.bias])]
        # Decoding overwrites the state between the `cat` and the convolution.
        for at in (call.value, inner.value)[: 1 if call.value.graph.trace.trains else 2]:
            if all(value.is_available(at) for value in read):
                yield Source(x, start, history, at)
                break
    yield Source(inner if inner.value.is_available(call.value) else whole, ix.ZERO, None, call.value)


def _parts(rows: Rows, convolution: Value) -> Iterator[tuple[Rows, Expr, Rows | None]]:
    """If `rows` is a `pad` with zeros or a `cat` of two along the tokens: the new tokens, their start, the state."""
    value, indices, token = rows.value, rows.element.indices, rows.axes[1]
    graph, trace = value.graph, value.graph.trace
    if token not in indices:
        return
    is_current = value.version == trace.version(value.node) and trace.trusts(value.node)
    recording = trace.recording(value.node) if is_current else None
    if not recording or len(recording.calls) != 1 or trace.modes[value.node] != trace.modes[convolution.node]:
        return
    dim, [call] = indices.index(token), recording.calls
    operands = {id(operand.fake): operand for operand in value.operands if operand.count}

    def piece(tensor: Any) -> Rows | None:
        if (own := operands.get(id(tensor))) is None or own.dtype not in FLOATS:
            return None
        axis = Axis(token.name, own.shape[dim])
        return Rows(
            own[(*indices[:dim], axis, *indices[dim + 1 :])], (rows.axes[0], axis, rows.axes[2])
        ).peeled()

    given = call.arguments
    if call.name == "constant_pad_nd" and type(given["value"]) in (int, float) and given["value"] == 0:
        widths = [*map(graph.size, given["pad"]), *[ix.ZERO] * 2 * len(indices)]
        at = 2 * (len(indices) - 1 - dim)
        (left, right), others = widths[at : at + 2], widths[:at] + widths[at + 2 :]
        if left.is_nonnegative and right.is_nonnegative and not any(others) and (x := piece(given["self"])):
            yield x, left, None
    elif call.name == "cat" and given["dim"] % len(indices) == dim and len(given["tensors"]) == 2:
        state, x = map(piece, given["tensors"])
        if state and x and ix.is_static(state.length) and not _must_be_copied(state.value):
            yield x, state.length, state


def _must_be_copied(state: Value) -> bool:
    """The op gives a state no gradient, and its backward pass reads the state again."""
    return state.graph.trace.trains and (state.fake.requires_grad or state.is_overwritten)
