"""Lets an op write a result over its input, where the graph would end by copying the result there."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusion_backend._torch import context, fake_tensors
from fusion_backend.codegen.op import TemplateOp

aten = torch.ops.aten
_CONVERSIONS = {torch.ops.prims.convert_element_type.default, aten.clone.default, aten.copy.default}
_REARRANGEMENTS = {  # keep each element. One that repeats any fails `_is_same_view`.
    aten.permute.default, aten.reshape.default, aten.view.default, aten.squeeze.dim, aten.squeeze.dims,
    aten.unsqueeze.default, aten.expand.default,
}  # fmt: skip


@dataclass(frozen=True)
class Overwrite:
    op: TemplateOp  # the variant that writes in place
    input: int
    output: int
    steps: tuple[fx.Node, ...]  # from the output to the `copy_`, inclusive

    def finish(self, given: Sequence[Any], aligned: Sequence[Any], results: list[Any]) -> list[Any]:
        """After `op` is lowered on `aligned`: the results of the op that it stands for. The steps are not lowered."""
        # The kernel wrote to a copy if the input had moved. Otherwise both are one memory, and `copy_` does nothing.
        ir.InplaceCopyFallback.create(given[self.input], aligned[self.input])
        V.graph.env |= dict.fromkeys(self.steps, V.graph.env[self.steps[-1].all_input_nodes[0]])
        return [*results[: self.output], None, *results[self.output :]]


def find(op: TemplateOp, stored: Sequence[Any]) -> Overwrite | None:
    """For the call of `op` that is being lowered, whose tensors Inductor holds in `stored`."""
    call = V.graph.current_node
    arguments = cast(list[fx.Node], call.args[0])
    for result in call.users:
        if result.target is not operator.getitem:
            continue
        output = cast(int, result.args[1])
        if found := op.overwriting(output, [argument.meta["val"] for argument in arguments]):
            variant, at = found
            steps = _steps_to_copy(result)
            is_own_input = (
                stored[at].get_name() in V.graph.graph_inputs and arguments.count(arguments[at]) == 1
            )
            if steps and is_own_input and _returns_to(arguments[at], call, steps):
                return Overwrite(variant, at, output, steps)
    return None


def _steps_to_copy(result: fx.Node) -> tuple[fx.Node, ...]:
    """`result`, its views and casts, and the `copy_` that alone reads them. Empty if it has another use."""
    steps = [result]
    while len(steps[-1].users) == 1:
        steps += steps[-1].users
        if steps[-1].target is aten.copy.default and steps[-1].args[1] is not steps[-2]:
            break
        if steps[-1].target is aten.copy_.default:
            return tuple(steps)
        if steps[-1].target not in _REARRANGEMENTS | _CONVERSIONS:
            break
    return ()


def _returns_to(argument: fx.Node, call: fx.Node, steps: Sequence[fx.Node]) -> bool:
    """Whether `steps` put each element where `argument` has it, in an input of the graph that only `call` reads."""
    source, reader, copy = argument, call, steps[-1]
    while source.target in _REARRANGEMENTS and set(source.users) == {reader}:
        source, reader = cast(fx.Node, source.args[0]), source
    if source.op != "placeholder" or source is not copy.args[0] or set(source.users) - {reader, *steps}:
        return False
    target, placed = source.meta["val"], argument.meta["val"]
    for before, step in itertools.pairwise(steps[:-1]):
        if step.target in _REARRANGEMENTS:
            with V.fake_mode:
                placed = cast(Any, step.target)(placed, *fx.map_arg(step.args[1:], lambda n: n.meta["val"]))
        elif step.meta["val"].dtype not in (before.meta["val"].dtype, target.dtype):
            return False
    return _is_same_view(placed, target) and context.share_a_place(call, copy)


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if fake_tensors.storage(a) != fake_tensors.storage(b) or not statically_known_true(
        sym_eq(a.shape, b.shape)
    ):
        return False
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(statically_known_true((size == 1) | (ours == theirs)) for size, ours, theirs in strides)
