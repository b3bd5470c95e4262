"""The two shapes in which the kernels take a residual.

`[tokens, n, H]` may have any strides. `[outer, n, inner, H]` has `outer * inner` tokens, as when the streams are folded
into the batch or stacked in front of it. No strides could describe the former of those.
"""

from __future__ import annotations

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term


def sizes(residual: Buffer) -> tuple[Expr, Expr, Expr]:
    """The tokens, the streams and their width."""
    outer, n, *inner, hidden = residual.shape
    return ix.numel([outer, *inner]), n, hidden


def element(residual: Buffer, token: Expr, stream: Expr, column: Expr) -> Term:
    if len(residual.shape) == 3:
        return residual[token, stream, column]
    outer, inner = ix.unflatten(token, residual.shape[::2])
    return residual[outer, stream, inner, column]


def by_token(residual: torch.Tensor) -> torch.Tensor:
    """As `[tokens, n, H]`."""
    return residual.transpose(1, 2).flatten(0, 1) if residual.dim() == 4 else residual


def shaped_like(residual: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Undoes `by_token`."""
    return (
        result.unflatten(0, residual.shape[::2]).transpose(1, 2).contiguous()
        if residual.dim() == 4
        else result
    )
