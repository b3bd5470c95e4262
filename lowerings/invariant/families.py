"""The invariant form of each template op, for a model that calls `fusion_backend.ops` itself."""

from __future__ import annotations

from dataclasses import replace

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.lowerings.attention.op import Attention
from fusion_backend.lowerings.attention.summary import MaskSummary
from fusion_backend.lowerings.einsum.contraction import Contraction
from fusion_backend.lowerings.invariant.rows import RowSum, Softmax
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.lowerings.mhc.pre import MhcPostPre, MhcPre


def invariant_form(op: TemplateOp) -> TemplateOp | None:
    """None for an op that is not one of ours."""
    match op:
        case MhcPost() | RowSum() | Softmax() | MaskSummary():
            return op
        case Attention() | MhcPre():
            return replace(op, batch_invariant=True)
        case MhcPostPre():
            return replace(op, pre=replace(op.pre, batch_invariant=True))
        case Contraction():
            return replace(op, product=replace(op.product, invariant=True))
    return None
