"""Joins a low-rank update of the logits, such as LoRA's, to their product: `x Wᵀ + h Bᵀ` is `[x, h] [W, B]ᵀ`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusion_backend.arguments import FLOATS
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax.head import Tensors
from fusion_backend.matching import prefilter
from fusion_backend.patterns.linear_log_softmax import skeleton
from fusion_backend.patterns.linear_log_softmax.readers import ONE, without_number

_STEP = 64  # columns. The rows of the joined operands then stay aligned to 128 bytes.


@dataclass(frozen=True)
class Adapter:
    """`update` is `scale · Σ over rank of low · up`, and is added to `product`."""

    product: Term
    update: Term
    low: Term
    up: Term
    rank: Axis
    scale: float

    @staticmethod
    def added_to(product: Term, holes: Sequence[Term], word: Axis) -> Adapter | None:
        """The adapter, if `holes` use `product` only with its update added."""

        def is_factor(term: Term) -> bool:
            return word not in term.free or len(term.free & product.free) == 1

        outside = [*tm.walk(holes, lambda term: () if _addend(term, product) else term.args)]
        updates = [*{update for term in outside if (update := _addend(term, product))}]
        if product in outside or len(updates) != 1 or updates[0].free != product.free:
            return None
        # Applied before the sum, the scale could take float16 out of its range.
        if product.dtype == torch.float16:
            return None
        found = algebra.contraction(updates[0], is_factor)
        if len(found.axes) != 1 or not ix.is_static(found.axes[0].size) or len(found.inner) != 2:
            return None
        scale, rest = without_number(algebra.product(found.outer))
        if rest is not ONE or any(own.dtype not in FLOATS for own in found.inner):
            return None
        rank = Axis("rank", found.axes[0].size)
        factors = [tm.substitute(factor, {found.axes[0]: rank}) for factor in found.inner]
        if algebra.is_extreme(scale) or not (parts := skeleton.bind_product([rank], factors, word)):
            return None
        return Adapter(product, updates[0], *parts, rank, scale)

    @property
    def products(self) -> list[fx.Node]:
        """The call that multiplies `low` and `up`."""
        before = prefilter.nearby(
            (read.tensor for read in tm.reads(self.update)),
            lambda value: () if value.operations & prefilter.PRODUCTS else value.operands,
        )
        return [value.node for value in before if value.operations & prefilter.PRODUCTS]

    @property
    def columns(self) -> int:
        return self._unpadded + -self._unpadded % _STEP

    @property
    def _unpadded(self) -> int:
        return int(self.rank.size) * (3 if self._is_wider else 1)

    @property
    def _is_wider(self) -> bool:
        """Whether its factors have more bits than the head's, as PEFT's have by default."""
        return self.product.dtype != torch.float32 and {self.low.dtype, self.up.dtype} != {self.product.dtype}

    def removed_from(self, holes: Sequence[Term]) -> list[Term]:
        """`holes`, for a product that includes the update."""
        sums = {term for term in tm.walk(holes) if _addend(term, self.product) is self.update}
        return algebra.inline(holes, lambda term: tm.cast(self.product, term.dtype) if term in sums else None)

    def joined(self, tensors: Tensors) -> dict[str, Any]:
        """The head's tensors, with the adapter's columns after those of both operands."""
        dtype, low, up = self.product.dtype, tensors["low"].float() * self.scale, tensors["up"]
        if self._is_wider:
            # Two pieces hold 16 bits of each factor. The product of the small pieces is left out.
            (low_big, low_small), (up_big, up_small) = _pieces(low), _pieces(up.float())
            low, up = torch.cat([low_big, low_big, low_small], 1), torch.cat([up_big, up_small, up_big], 1)
        padding = self.columns - self._unpadded
        low, up = (F.pad(factor.to(dtype), (0, padding)) for factor in (low, up))
        hidden, weight = (
            torch.cat([tensors["hidden"], low], 1),
            torch.cat([tensors["weight"], up.detach()], 1),
        )
        return {**tensors, "hidden": hidden, "weight": weight, "low": low.detach(), "up": up}


def _addend(term: Term, product: Term) -> Term | None:
    """What `term` adds to `product`, if it is such a sum."""
    for own, other in (term.args, term.args[::-1]) if term.op == "add" else ():
        own = algebra.peel(own, keep=lambda part: part.op == "read")
        if own is product and product not in tm.reads(other):
            return other
    return None


def _pieces(factor: Any) -> tuple[Any, Any]:
    """A float32 tensor rounded to bfloat16, and the rest, which takes the gradient.

    It rounds in integers, because Inductor would skip a cast there and back.
    """
    big = ((factor.detach().view(torch.int32) + (1 << 15)) & -(1 << 16)).view(torch.float32)
    return big, factor - big
