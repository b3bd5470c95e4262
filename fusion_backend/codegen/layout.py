"""Reduces a tensor's strides to what a kernel is specialised on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy

from fusion_backend.codegen.plan import Buffer, Strides
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr

Layouts = tuple[Strides, ...]


def abstract(buffer: Buffer, shape: Sequence[Any], strides: Sequence[Any]) -> Strides:
    """Each stride as 0, as 1, as the extent of another dimension, or else as a symbol of its own."""
    if len(shape) != len(buffer.shape) or any(
        ix.is_static(ours, theirs) and ours != theirs
        for ours, theirs in zip(buffer.shape, shape, strict=True)
    ):
        raise ValueError(f"{buffer.name} must have the shape {list(buffer.shape)}, not {list(shape)}")
    if all(n == 1 or s == dense for n, s, dense in zip(shape, strides, ix.dense_strides(shape), strict=True)):
        return ix.dense_strides(buffer.shape)
    found = {
        dim: sympy.Integer(0 if n == 1 else strides[dim])
        for dim, n in enumerate(shape)
        if n == 1 or strides[dim] in (0, 1)
    }
    spans = {dim: strides[dim] * n for dim, n in enumerate(shape) if n != 1 and strides[dim] != 0}

    def stride(dim: int) -> Expr:
        if dim not in found:
            inner = next(
                (other for other, span in spans.items() if other != dim and span == strides[dim]), None
            )
            own = ix.size_symbol(f"{buffer.name}_stride{dim}")
            found[dim] = own if inner is None else stride(inner) * buffer.shape[inner]
        return found[dim]

    return tuple(stride(dim) for dim in range(len(shape)))


def is_aligned(buffer: Buffer, start: Any, strides: Sequence[Any], layout: Strides) -> bool:
    """Whether each contiguous run is certain to begin at a multiple of 16 bytes. `start` is in bytes."""
    steps = [step * buffer.dtype.itemsize for step, ours in zip(strides, layout, strict=True) if ours != 1]
    return start is not None and all(ix.exact_quotient(n, 16) is not None for n in (start, *steps))


def bind(
    buffers: Sequence[Buffer], layouts: Layouts, geometry: Sequence[tuple[Sequence[Any], Sequence[Any]]]
) -> dict[Expr, Any]:
    """The values of the symbols in the buffers' shapes and strides."""
    sizes: dict[Expr, Any] = {}
    steps: dict[Expr, Any] = {}
    for buffer, layout, (shape, strides) in zip(buffers, layouts, geometry, strict=True):
        for symbol, size in zip(buffer.shape, shape, strict=True):
            if (
                symbol.is_Symbol
                and (seen := sizes.setdefault(symbol, size)) != size
                and ix.is_static(seen, size)
            ):
                raise ValueError(f"{buffer.name} has {size} {symbol}, where an earlier input has {seen}")
        steps |= {symbol: step for symbol, step in zip(layout, strides, strict=True) if symbol.is_Symbol}
    return steps | sizes
