"""Finds a mix whose weights are known before the post step, as when they are the gates of the sublayer before."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc.pre import MhcPostPre
from fusion_backend.matching import inlining, prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.skeleton.binding import Binder
from fusion_backend.matching.skeleton.scopes import FormulaScope
from fusion_backend.skeleton import Group, Hole, Index, Operand, Sum

t, i, h = Group("token"), Index("i"), Index("column")
_RESIDUAL = Operand("residual")[t, i, h]
_MIX = Sum(i, Hole("mix")[t, i] * _RESIDUAL)


@dataclass(frozen=True)
class ShiftedMix:
    value: Value
    weight: Term
    axes: tuple[Expr, Expr]  # the token and the stream

    def added_to(self, op: MhcPostPre) -> MhcPostPre:
        """The op then takes the weights last, and returns the mix last."""
        pre, operands = op.pre, op.pre.operands
        weights = Buffer("mix_weights", operands.residual.shape[:2], torch.float32)
        mix, parameters = weights[operands.token, operands.stream], (*pre.parameters, weights)
        pre = dataclasses.replace(pre, parameters=parameters, mix=mix, mix_dtype=self.value.dtype)
        return dataclasses.replace(op, pre=pre)


def mix_of(residual: Value) -> ShiftedMix | None:
    """A mix of a post step's result `[tokens, n, H]` with known weights. It ends after any narrowing cast."""
    tokens, streams, hidden = residual.shape
    token = Axis("token", tokens) if tokens != 1 else ix.ZERO
    stream, column = Axis("i", streams), Axis("column", hidden)
    count = residual.count // residual.traced_shape[1]
    found = []
    for value in prefilter.nearby([residual], lambda own: own.users if own.count >= count else ()):
        if value.count != count or value.is_view or value.dtype not in FLOATS or value.fake.requires_grad:
            continue
        if ix.numel(value.shape) != tokens * hidden:
            continue
        axes = {t: (token,) * (tokens != 1), i: (stream,), h: (column,)}
        binder = Binder(axes, FormulaScope(frozenset([column])), {_RESIDUAL: residual[token, stream, column]})
        if bindings := binder.bind_formula(_MIX, value[ix.unflatten(token * hidden + column, value.shape)]):
            [weight] = bindings.values()
            is_early = all(inlining.is_computable(read.tensor, residual) for read in tm.reads(weight))
            if is_early and weight.dtype in FLOATS:
                found.append(ShiftedMix(value, tm.cast(weight, torch.float32), (token, stream)))
    return min(found, key=lambda mix: mix.value.dtype.itemsize, default=None)
