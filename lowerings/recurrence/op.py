"""The differentiable op, and the op of its backward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion_backend.codegen import variants
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.ir import index as ix
from fusion_backend.lowerings.recurrence import tiles
from fusion_backend.lowerings.recurrence.kernels import Kernels
from fusion_backend.lowerings.recurrence.layer import BATCH, LENGTH, Layer


@dataclass(frozen=True)
class Recurrence(TemplateOp, name="recurrence"):
    """Its outputs are the result and the last state. The backward pass keeps only its inputs."""

    layer: Layer
    # Token by token at every length, so that its bits do not depend on where a sequence is cut or padded.
    stepwise: bool = False

    @property
    def inputs(self) -> Sequence[Buffer]:
        return [*self.layer.inputs.values()]

    @property
    def outputs(self) -> Sequence[Buffer]:
        layer = self.layer
        return [
            Buffer("out", layer.inputs["v"].shape, layer.out_dtype),
            Buffer("last_state", (BATCH, layer.heads, layer.key_size, layer.value_size), torch.float32),
        ]

    def as_batch_invariant(self) -> Recurrence:
        return dataclasses.replace(self, stepwise=True)

    def overwriting(self, output: int, tensors: Sequence[torch.Tensor]) -> tuple[TemplateOp, int] | None:
        """Not in chunks, whose repair needs the first state."""
        if output == 1 and "state" in self.layer.inputs and (self.stepwise or _are_few(tensors[0])):
            return RecurrenceInPlace(self.layer), len(tensors) - 1
        return None

    def plan(self, planner: Planner) -> None:
        is_chunked = 0 if self.stepwise else ix.exceeds(LENGTH, tiles.FEW_TOKENS)
        kernels = Kernels(planner, self.layer, self.inputs, self.outputs, is_chunked)
        if not self.stepwise:
            kernels.chunks()
            kernels.scan()
        kernels.steps(only_repairs=is_chunked)

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.layer.reference(dict(zip(self.layer.inputs, tensors, strict=True)))

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        layer, given = self.layer, dict(zip(self.layer.inputs, tensors, strict=True))
        # The kernels have no gradient of their own, and for a decode step's few tokens plain code is faster.
        if torch.is_grad_enabled() or _are_few(given["v"]):
            return super().backward(tensors, outputs, grads, needed)
        gradients = RecurrenceGradients(layer, tiles.ENOUGH_CHUNKS, per_sample=self.stepwise)
        found = dict(zip(given, gradients(*tensors, *grads), strict=True))
        for name, epsilon in (("q", layer.query_epsilon), ("k", layer.key_epsilon)):
            found[name] = _through_norm(found[name].unflatten(2, (layer.key_heads, -1)), given[name], epsilon)
        return [
            found[name].to(given[name].dtype) if need else None
            for name, need in zip(given, needed, strict=True)
        ]


@dataclass(frozen=True)
class RecurrenceInPlace(TemplateOp, name="recurrence_in_place"):
    """Goes token by token, and writes the last state over the first. No graph calls it: see `overwriting`."""

    layer: Layer

    @property
    def inputs(self) -> Sequence[Buffer]:
        return Recurrence(self.layer).inputs

    @property
    def outputs(self) -> Sequence[Buffer]:
        return Recurrence(self.layer).outputs[:1]

    def plan(self, planner: Planner) -> None:
        Kernels(planner, self.layer, self.inputs, self.outputs).steps(last="state")


@dataclass(frozen=True)
class RecurrenceGradients(TemplateOp, name="recurrence_gradients"):
    """The gradient of each input of a `Recurrence`. `_through_norm` finishes those of `q` and `k`."""

    layer: Layer
    enough_chunks: int  # for bfloat16 products, over all heads. Fewer get float32 products.
    per_sample: bool = False  # whether they are counted in one sample, or in the whole batch

    @property
    def inputs(self) -> Sequence[Buffer]:
        forward = Recurrence(self.layer)
        return [*forward.inputs, *(Buffer(f"grad_{b.name}", b.shape, b.dtype) for b in forward.outputs)]

    @property
    def outputs(self) -> Sequence[Buffer]:
        layer, operand = self.layer, tiles.operand_dtype(self.layer)
        each_head = (BATCH, LENGTH, layer.heads, layer.key_size)
        return [
            Buffer(
                f"grad_{name}",
                each_head if name in ("q", "k") else b.shape,
                operand if name in ("q", "k", "v") else b.dtype,
            )
            for name, b in layer.inputs.items()
        ]

    def as_batch_invariant(self) -> RecurrenceGradients:
        return dataclasses.replace(self, per_sample=True)

    def plan(self, planner: Planner) -> None:
        candidates = tiles.gradient_precisions(
            self.layer, 1 if self.per_sample else BATCH, self.enough_chunks
        )
        for layer, active in variants.first_fitting(candidates):
            kernels = Kernels(planner, layer, self.inputs, self.outputs, active)
            kernels.chunks(for_backward=True)
            kernels.scan(for_backward=True)
            kernels.reverse_scan()
            kernels.gradients()


def _are_few(tokens: torch.Tensor) -> bool:
    return statically_known_true(tokens.shape[1] <= tiles.FEW_TOKENS)


def _through_norm(partials: torch.Tensor, x: torch.Tensor, epsilon: float | None) -> torch.Tensor:
    """The gradient of `x[B, T, G, K]`, from `partials[B, T, G, H / G, K]` that take its norm for a constant."""
    if epsilon is None and partials.shape[3] == 1:
        return partials.squeeze(3)
    grad, x = partials.sum(3, dtype=torch.float32), x.float()
    if epsilon is None:
        return grad
    return grad - x * ((grad * x).sum(-1, keepdim=True) / (x.square().sum(-1, keepdim=True) + epsilon))
