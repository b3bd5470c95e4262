"""Calls a user's replacement from the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import fake_tensors, fx_nodes, pytree, saving
from fusion_backend._torch.modes import Modes
from fusion_backend._torch.writes import overwritten
from fusion_backend.codegen.op import recomputed_gradients
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.by_example.formula import Formula
from fusion_backend.matching.unfusable import Unfusable


def call_replacement(
    builder: Builder,
    formula: Formula,
    replacement: Callable[..., Any],
    args: Sequence[Any],
    spare: Sequence[bool],
) -> Any:
    """The replacement's results, as a tuple. One that has no gradient of its own gets the pattern's.

    So does one that overwrites an argument. It is given a copy of that, unless the tensor is marked in `spare`.
    """
    tensors = [arg for arg in args if isinstance(arg, fx.Proxy)]
    constants = [None if isinstance(arg, fx.Proxy) else [arg] for arg in args]

    def of_tensors(function: Callable[..., Any]) -> Callable[..., tuple[torch.Tensor, ...]]:
        def replaced(*given: torch.Tensor) -> tuple[torch.Tensor, ...]:
            remaining = iter(given)
            return tuple(
                pytree.tree_leaves(function(*(arg[0] if arg else next(remaining) for arg in constants)))
            )

        return replaced

    forward = of_tensors(replacement)
    fakes = [fx_nodes.example(tensor.node) for tensor in tensors]
    try:
        with fake_tensors.faking(fakes, builder.modes):
            if written := overwritten(forward, fakes):
                forward = _with_copies(forward, written, spare)
            if builder.modes.grad and (written or not _is_differentiable(forward, fakes)):
                forward = _with_gradient_of(of_tensors(formula.function), forward, builder.modes)
        results = builder.call(forward, *tensors)
    except Exception as error:
        raise Unfusable(
            f"the replacement cannot be traced on these arguments ({type(error).__name__}: {error})."
        ) from error
    saving.mark_as_replacement(results.node)
    builder.given_up |= {fake_tensors.storage(fakes[at]) for at in written if spare[at]}
    if (count := len(fx_nodes.example(results.node))) != len(formula.terms):
        raise Unfusable(
            f"the replacement returns {count} results where the pattern returns {len(formula.terms)}."
        )
    return results


def _with_copies(
    function: Callable[..., Any], written: set[int], spare: Sequence[bool]
) -> Callable[..., Any]:
    def replaced(*tensors: torch.Tensor) -> Any:
        # `detach` keeps a change of shape in place from the graph's own tensor.
        own = {at: tensors[at].detach() if spare[at] else tensors[at].clone() for at in sorted(written)}
        return function(*(own.get(at, tensor) for at, tensor in enumerate(tensors)))

    return replaced


def _is_differentiable(function: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> bool:
    inputs = [fake.detach().requires_grad_(fake.requires_grad) for fake in fakes]
    outputs = [output for output in function(*inputs) if output.is_floating_point()]
    try:
        torch.autograd.grad(
            outputs, [t for t in inputs if t.requires_grad], [*map(torch.empty_like, outputs)]
        )
    except RuntimeError:
        return False
    return True


def _with_gradient_of(
    pattern: Callable[..., Any], replacement: Callable[..., Any], modes: Modes
) -> Callable[..., Any]:
    class Replaced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: torch.Tensor) -> Any:
            ctx.save_for_backward(*tensors)
            return replacement(*tensors)

        @staticmethod
        def backward(ctx: Any, *grads: torch.Tensor) -> Any:
            def again(*tensors: torch.Tensor) -> Any:
                with modes.entered():
                    return pattern(*tensors)

            return tuple(recomputed_gradients(again, ctx.saved_tensors, grads, ctx.needs_input_grad))

    def replaced(*tensors: torch.Tensor) -> Any:
        return Replaced.apply(*tensors)

    return replaced
