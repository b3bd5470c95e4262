"""Reductions as plain functions: two for `fusion_backend.ops`, and those that they are made of."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

from fusion_backend import arguments, sharding
from fusion_backend.codegen import shortcut
from fusion_backend.lowerings.invariant import tiles
from fusion_backend.lowerings.invariant.rows import RowLayout, RowSum, Softmax

Dims = int | list[int] | tuple[int, ...] | None


def log_softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """`torch.log_softmax(x, dim)`. A row's bits do not depend on the other rows."""
    return shortcut.call(_log_softmax, x, dim)


def _log_softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    arguments.check_floats(x=x)
    if dim is None or isinstance(dim, (list, tuple)):
        raise TypeError(f"dim must be an int, not {type(dim).__name__}")
    dims = _dimensions(x, dim)
    if sharding.is_sharded(x):
        rows = [None if d in dims else d for d in range(x.dim())]
        return sharding.on_shards(lambda part: log_softmax(part, dim), {"x": (x, rows)}, [rows])[0]
    if not arguments.runs_kernels(x) or x.numel() == 0:
        return x.double().log_softmax(dim).to(x.dtype)  # float64's rounding hides the library's order.
    if arguments.is_exported():
        return torch.ops.fusion2.log_softmax.default(x, dims[0])
    return softmax(x, dim, x.dtype, log=True)


def mean_dim(
    x: torch.Tensor, dim: Dims, keepdim: bool = False, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`torch.mean(x, dim, keepdim, dtype=dtype)`. A mean's bits do not depend on the other means."""
    return shortcut.call(_mean_dim, x, dim, keepdim, dtype)


def _mean_dim(x: torch.Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> torch.Tensor:
    arguments.check_tensors(x=x)
    if dtype is None:
        arguments.check_floats(x=x)
    elif dtype not in arguments.FLOATS:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    dims = _dimensions(x, dim)
    dtype = dtype or x.dtype
    if sharding.is_sharded(x):
        rows = [None if d in dims else d for d in range(x.dim())]
        kept = [row for row in rows if keepdim or row is not None]
        return sharding.on_shards(lambda part: mean_dim(part, dim, keepdim, dtype), {"x": (x, rows)}, [kept])[
            0
        ]
    if not arguments.runs_kernels(x) or x.numel() == 0:
        return x.to(dtype).double().mean(dim, keepdim).to(dtype)
    if arguments.is_exported():
        return torch.ops.fusion2.mean_dim.default(x, dims, bool(keepdim), dtype)
    return total(converted(x, dtype), dim, keepdim, dtype, correction=0.0)


def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` with the values of `x.to(dtype)`. The kernels widen to float32 themselves."""
    return x if dtype == torch.float32 and x.dtype in arguments.FLOATS else x.to(dtype)


def total(
    x: torch.Tensor, dim: Dims, keepdim: bool = True, dtype: torch.dtype = torch.float32, *,
    correction: float | None = None, squared: bool = False, centre: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """`RowSum` over `dim`. `centre` is a float32 result of this function over the same `dim`."""
    dims = _dimensions(x, dim)
    rows = _as_rows(x, dims)
    extra = [] if centre is None else [centre.reshape(rows.shape[0], 1, rows.shape[2])]
    [result] = _row_sum(*_describe(rows), dtype, correction, squared, centre is not None)(rows, *extra)
    return result.view([1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims])


def softmax(x: torch.Tensor, dim: int, dtype: torch.dtype, log: bool) -> torch.Tensor:
    rows = _as_rows(x, _dimensions(x, dim))
    if _bound(rows.shape[1]) > tiles.LONGEST_SOFTMAX:
        shifted = x.float() - x.detach().amax(dim, keepdim=True)
        denominator = total(shifted.exp(), dim)
        return (shifted - denominator.log() if log else shifted.exp() / denominator).to(dtype)
    if _bound(rows.shape[1]) <= tiles.LONGEST_STRIDED_SOFTMAX:
        return _softmax(*_describe(rows), dtype, log)(rows)[0].view(x.shape)
    outer, length, inner = rows.shape
    rows = rows.mT.reshape(outer * inner, length, 1)
    rows = rows if guard_or_false(rows.stride(1) == 1) else rows.contiguous()
    [result] = _softmax(*_describe(rows), dtype, log)(rows)
    return result.view(outer, inner, length).mT.contiguous().view(x.shape)


def _dimensions(x: torch.Tensor, dim: Dims) -> list[int]:
    """In order, counted from the front. No `dim`, or an empty list, means all."""
    given: Any = () if dim is None else dim if isinstance(dim, (list, tuple)) else [dim]
    rank = max(x.dim(), 1)
    for d in given:
        if isinstance(d, bool) or not isinstance(d, (int, torch.SymInt)):
            raise TypeError(f"dim must be an int, not {type(d).__name__}")
        if not -rank <= d < rank:
            raise IndexError(f"dim {d} is out of range for a tensor of {x.dim()} dimensions")
    dims = sorted([arguments.static(d) % rank for d in given])
    if len(set(dims)) != len(dims):
        raise ValueError(f"dim names a dimension twice: {list(given)}")
    return dims or list(range(rank))


def _as_rows(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """`x` as `[outer, length, inner]`."""
    first, last = dims[0], dims[-1] + 1
    if last - first != len(dims):
        x = x.permute([d for d in range(x.dim()) if d not in dims] + dims)
        first, last = x.dim() - len(dims), x.dim()
    return x.reshape(math.prod(x.shape[:first]), math.prod(x.shape[first:last]), math.prod(x.shape[last:]))


def _describe(rows: torch.Tensor) -> tuple[torch.dtype, int, bool]:
    return rows.dtype, _bound(rows.shape[1]), not guard_or_false(rows.shape[2] == 1)


def _bound(length: Any) -> int:
    if has_static_value(length):
        return 1 << (arguments.static(length) - 1).bit_length()
    for bound in tiles.LENGTH_BOUNDS[:-1]:
        if guard_or_false(length <= bound):
            return bound
    return tiles.LENGTH_BOUNDS[-1]


@arguments.op_factory
def _row_sum(dtype: torch.dtype, bound: int, has_inner: bool, *rest: Any) -> RowSum:
    return RowSum(RowLayout(dtype, bound, has_inner), *rest)


@arguments.op_factory
def _softmax(dtype: torch.dtype, bound: int, has_inner: bool, *rest: Any) -> Softmax:
    return Softmax(RowLayout(dtype, bound, has_inner), *rest)
