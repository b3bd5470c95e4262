"""The contraction op: `out[axes] = result(alpha · Σ over summed of left · right)`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import sweep
from fusion_backend.codegen.device import Overrides
from fusion_backend.codegen.op import TemplateOp, recomputed_gradients
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products import kernels
from fusion_backend.codegen.products.product import Product, Sums, shape_of
from fusion_backend.codegen.products.results import ProductOutput
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import Evaluator, on_tensors
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.index_checks import IndexCheck
from fusion_backend.ir.term import Term

Factors = Sequence[tuple[torch.Tensor, Sequence[Expr]]]  # each with the axes of its dimensions


@dataclass(frozen=True)
class ContractionOp(TemplateOp, name="einsum"):
    """Takes `buffers`. But for a quantised weight's, each has one dimension per index that it is read at."""

    buffers: tuple[Buffer, ...]
    product: Product
    result: Term  # an element of the output, in terms of `product.total`
    in_place: bool = False  # the output is one more input; for `run` only, which autograd does not see
    overrides: Overrides = ()  # the tile that `max_autotune` measured to be best
    checks: tuple[IndexCheck, ...] = ()  # of the indices that `product` clamps

    @property
    def out(self) -> Buffer:
        return Buffer("out", shape_of(self.product.axes), self.result.dtype)

    @property
    def inputs(self) -> Sequence[Buffer]:
        return (*self.buffers, self.out) if self.in_place else self.buffers

    @property
    def outputs(self) -> Sequence[Buffer]:
        return (self.out,)

    @property
    def _epilogue(self) -> Term:
        """`result`, where `product.total` stands for the sum without `alpha`."""
        total, alpha = self.product.total, self.product.alpha
        return tm.rewrite([self.result], {total: total * alpha}.get)[0] if alpha != 1 else self.result

    def as_batch_invariant(self) -> ContractionOp:
        return dataclasses.replace(self, product=dataclasses.replace(self.product, invariant=True))

    def plan(self, planner: Planner) -> None:
        planner.device = planner.device.overriding(self.overrides)
        output = ProductOutput(
            self.out[self.product.axes], self._epilogue, self._is_aligned(planner), self.in_place
        )
        with sweep.checking(planner, self.checks):
            kernels.plan(planner, Sums((self.product,)), [output])

    def _is_aligned(self, planner: Planner) -> bool:
        if self.in_place and self.out not in planner.aligned:
            return False
        runs = zip(self.out.shape, planner.strides(self.out), strict=True)
        length = ix.numel(size for size, stride in runs if stride == 1)
        whole = ix.exact_quotient(length * self.out.dtype.itemsize, 16) is not None
        return whole or length in self.product.aligned

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        product, given = self.product, tensors[: len(self.buffers)]
        total = in_float32(product, evaluated(product, on_tensors(self.buffers, given)))
        return [
            on_tensors([*self.buffers, product.total.tensor], [*given, total])(self._epilogue, product.axes)
        ]

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        """Each factor's gradient is a contraction. Autograd does the pointwise code on either side."""
        product = self.product
        wanted = {buffer for buffer, need in zip(self.buffers, needed, strict=True) if need}
        terms = product.factors
        axes = [tuple(a for a in (*product.axes, *product.summed) if a in term.free) for term in terms]

        def factors(*leaves: torch.Tensor) -> list[torch.Tensor]:
            evaluate = on_tensors(self.buffers, leaves)
            return [evaluate(term, own) for term, own in zip(terms, axes, strict=True)]

        def finish(*leaves: torch.Tensor) -> list[torch.Tensor]:
            return [on_tensors([*self.buffers, product.total.tensor], leaves)(self.result, product.axes)]

        values = list(zip(factors(*tensors), axes, strict=True))
        if is_affine(self.result, product.total, lambda term: term.tensor in wanted):
            total = grads[0].new_zeros((), dtype=torch.float32).expand(grads[0].shape)  # never looked at
        else:
            total = contracted(product, values, product.axes, torch.float32)
        found: list[torch.Tensor | None] = [None] * len(tensors)
        upstream = grads[0]
        if self.result is not tm.cast(product.total, self.result.dtype):
            *found, last = recomputed_gradients(finish, [*tensors, total], grads, [*needed, True])
            if last is None:
                return found
            upstream = last
        varying = [at for at, term in enumerate(terms) if any(t.tensor in wanted for t in tm.reads(term))]
        seed = (upstream.to(product.dtype), product.axes)
        partial = [
            contracted(product, [seed, values[1 - at]], axes[at], terms[at].dtype).expand_as(values[at][0])
            for at in varying
        ]
        own = recomputed_gradients(
            lambda *leaves: [factor for at, factor in enumerate(factors(*leaves)) if at in varying],
            tensors,
            partial,
            needed,
        )
        return [a if b is None else b if a is None else a + b for a, b in zip(found, own, strict=True)]


def evaluated(product: Product, evaluate: Evaluator) -> Factors:
    axes = [[a for a in (*product.axes, *product.summed) if a in term.free] for term in product.factors]
    return [(evaluate(term, own), own) for term, own in zip(product.factors, axes, strict=True)]


def in_float32(product: Product, factors: Factors) -> torch.Tensor:
    """The sum without `alpha`, in plain PyTorch."""
    axes = [axis for axis in (*product.axes, *product.summed) if isinstance(axis, Axis)]
    kept = [axis for axis in product.axes if any(axis in own for _, own in factors)]
    operands = [part for tensor, own in factors for part in (tensor.float(), [*map(axes.index, own)])]
    total = torch.einsum(*operands, [*map(axes.index, kept)])
    return total[tuple(slice(None) if axis in kept else None for axis in product.axes)]


def contracted(like: Product, factors: Factors, axes: Sequence[Expr], dtype: torch.dtype) -> torch.Tensor:
    """`alpha` times the sum of two factors' product over all but `axes`, at the precision of `like`.

    An axis that neither factor has gets the size 1.
    """
    buffers = tuple(
        Buffer(name, shape_of(own), tensor.dtype) for name, (tensor, own) in zip("ab", factors, strict=True)
    )
    terms = [buffer[tuple(own)] for buffer, (_, own) in zip(buffers, factors, strict=True)]
    present = dict.fromkeys(a for _, own in factors for a in own if isinstance(a, Axis))
    product = dataclasses.replace(
        like,
        left=terms[0],
        right=terms[1],
        axes=tuple(axis if axis in present else ix.ZERO for axis in axes),
        summed=tuple(axis for axis in present if axis not in axes),
        decodes=False,
        name="total",
    )
    return ContractionOp(buffers, product, tm.cast(product.total, dtype))(*(t for t, _ in factors))[0]


def is_affine(result: Term, total: Term, has_gradient: Callable[[Term], bool]) -> bool:
    """Whether the gradients of `result` can be had without the value of `total`."""
    above: set[Term] = {total}
    for term in tm.walk([result]):
        if varying := [arg for arg in term.args if arg in above]:
            above.add(term)
            scales = term.op == "mul" or (term.op == "div" and varying[0] is term.args[0])
            others = [arg for arg in term.args if arg not in above]
            fixed = len(varying) == 1 and not any(map(has_gradient, tm.reads(*others)))
            if not (term.op in ("add", "sub", "neg", "cast", "detach") or (scales and fixed)):
                return False
    return True
