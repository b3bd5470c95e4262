"""The result's gradient, in the forms that keep the backward pass in range wherever eager's is.

Eager multiplies it by the routing weights before any product. The kernels gather it as it is, and scale other things.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.layer import ExpertLayer, scale_and_rest

_EXPONENT_BITS = 0x7F800000  # of a float32
_MODERATE = 2.0**12
_HEADROOM = {torch.float16: 2.0**14}  # A row's largest element, where 1 would flush its small ones.


@dataclass(frozen=True)
class Upstream:
    """The layer's result is `scale · total + rest`, and `grad` is the gradient of its sum."""

    layer: ExpertLayer

    @functools.cached_property
    def _split(self) -> tuple[Term, Term | None]:
        found = scale_and_rest(self.layer.result, self.layer.down.at(self.layer.down.column))
        assert found is not None, "see `ExpertLayer.objection`"
        return found

    @property
    def scale(self) -> Term:
        return self._split[0]

    @property
    def rest(self) -> Term | None:
        return self._split[1]

    @property
    def grad(self) -> Term:
        return self._rows("out_grad", self.layer.out_dtype if self._is_narrow else self.layer.dtype)

    @property
    def unit(self) -> Term:
        """`grad / size`, whose product with a weight is in range if the weight is."""
        return self._rows("unit_grad", self.layer.dtype)

    @property
    def size(self) -> Term:
        """A power of two near a token's largest gradient."""
        return Buffer("grad_size", (self.layer.token.size,), torch.float32)[self.layer.token]

    @property
    def is_extreme(self) -> Term:
        """Whether `scale` could take an activation out of range that `grad` would bring back."""
        return tm.const(True, torch.bool) if self._is_narrow else Buffer("is_extreme", (1,), torch.bool)[0]

    @property
    def _is_narrow(self) -> bool:
        return self.layer.dtype == torch.float16

    def _rows(self, name: str, dtype: torch.dtype) -> Term:
        token, column = self.layer.token, self.layer.down.column
        return Buffer(name, (token.size, column.size), dtype)[token, column]

    def tensors(
        self, buffers: Sequence[Buffer], tensors: Sequence[Tensor], grad: Tensor
    ) -> dict[Buffer, Tensor]:
        routes = self.layer.routes
        largest = grad.detach().abs().amax(1).float()
        size = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp(2.0**-110, 2.0**126)
        size = size / _HEADROOM.get(self.layer.dtype, 1)
        found = {self.grad: grad, self.size: size, self.unit: grad / size[:, None]}
        if not self._is_narrow:
            scale = on_tensors(buffers, tensors)(
                routes.at_own_expert(self.scale), (routes.token, routes.choice)
            ).abs()
            may_flush = (scale > 0) & (scale < 1 / _MODERATE) & (size[:, None] > _MODERATE)
            found[self.is_extreme] = (may_flush | (scale > _MODERATE)).any()[None]
        return {term.tensor: tensor.to(term.dtype) for term, tensor in found.items()}
