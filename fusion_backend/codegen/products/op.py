"""The op behind `Skeleton.register`: several sums in one main loop, and the user's code on their results."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import sweep
from fusion_backend.codegen.op import TemplateOp, recomputed_gradients
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products import kernels
from fusion_backend.codegen.products.contraction import Factors, contracted, evaluated, in_float32
from fusion_backend.codegen.products.product import Product, Sums
from fusion_backend.codegen.products.results import ProductOutput
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Expr
from fusion_backend.ir.index_checks import IndexCheck
from fusion_backend.ir.term import Term


@dataclass(frozen=True)
class Products(TemplateOp, name="products"):
    buffers: tuple[Buffer, ...]
    sums: Sums
    results: tuple[tuple[Term, Term], ...]  # an element of each output, and its value in terms of the totals
    symbols: tuple[Expr, ...] = ()  # the sizes that no buffer has
    checks: tuple[IndexCheck, ...] = ()  # of the indices that the operands clamp

    @property
    def inputs(self) -> Sequence[Buffer]:
        return self.buffers

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [element.tensor for element, _ in self.results]

    @property
    def sizes(self) -> Sequence[Expr]:
        return self.symbols

    @property
    def stores(self) -> list[ProductOutput]:
        def is_aligned(buffer: Buffer) -> bool:
            last = [size for size in buffer.shape if size != 1][-1:]
            return ix.exact_quotient(ix.numel(last) * buffer.dtype.itemsize, 16) is not None

        return [ProductOutput(element, value, is_aligned(element.tensor)) for element, value in self.results]

    def as_batch_invariant(self) -> Products:
        products = tuple(dataclasses.replace(product, invariant=True) for product in self.sums.products)
        return dataclasses.replace(self, sums=dataclasses.replace(self.sums, products=products))

    def plan(self, planner: Planner) -> None:
        with sweep.checking(planner, self.checks):
            kernels.plan(planner, self.sums, self.stores, self.name, exact=self.sums.first.invariant)

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._in_steps(in_float32, *tensors)

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        """Each sum is computed again, as a `ContractionOp`. Autograd does the rest."""
        return recomputed_gradients(
            functools.partial(self._in_steps, self._contracted), tensors, grads, needed
        )

    def _contracted(self, product: Product, factors: Factors) -> torch.Tensor:
        # A norm or a scale after the product may take the sum's gradient out of float16's range.
        if product.dtype == torch.float16 and (self.sums.vectors or self.sums.small is not None):
            product = dataclasses.replace(product, dtype=torch.float32)
        return contracted(product, factors, product.axes, torch.float32)

    def _in_steps(
        self, multiply: Callable[[Product, Factors], torch.Tensor], *tensors: torch.Tensor
    ) -> list[torch.Tensor]:
        """The results, by way of the sums in memory."""
        evaluate, first = on_tensors(self.buffers, tensors), self.sums.first
        totals = [multiply(product, evaluated(product, evaluate)) for product in self.sums.products]
        for vector in self.sums.vectors:
            summand = functools.reduce(operator.mul, (tm.cast(f, torch.float32) for f in vector.factors))
            totals.append(evaluate(tm.reduce("sum", first.summed, summand), vector.total.indices))
        buffers = [*self.buffers, *(total.tensor for total in self.sums.totals)]
        evaluate = on_tensors(buffers, [*tensors, *totals])
        return [evaluate(tm.cast(value, element.dtype), element.indices) for element, value in self.results]
