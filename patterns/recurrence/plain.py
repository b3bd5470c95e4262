"""The call that stands for a recurrence from the time Dynamo traces it until the search puts the kernels there.

It runs, token by token, only under `fusion.verify` or after a retreat.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fusion_backend._torch import eager
from fusion_backend.codegen.op import recomputed_gradients
from fusion_backend.ir import index as ix
from fusion_backend.lowerings.recurrence.tiles import FEW_TOKENS
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match
from fusion_backend.patterns.recurrence import operands
from fusion_backend.patterns.recurrence.operands import NormedOperand


def find_calls(graph: Graph) -> Iterator[Match]:
    return (
        _match(graph, node) for node in graph.trace.nodes if node.target is PLAIN_RECURRENCE and node.users
    )


def _match(graph: Graph, node: fx.Node) -> Match:
    arguments: Any = node.args
    tensors, names, delta_rule, scale, out_dtype, is_bfloat16 = arguments
    values = {name: graph.value(tensor, node) for name, tensor in zip(names.split(), tensors, strict=True)}
    results: dict[Value, Any] = {graph.value(user): user.args[1] for user in node.users}
    # A hole in float32 on bfloat16 arguments need not cost the 16-bit products. Single steps have none.
    is_stepwise = graph.options.batch_invariant or (
        ix.is_static(n := values["v"].shape[1]) and n <= FEW_TOKENS
    )

    def build(builder: Builder) -> dict[Value, Any]:
        outputs = operands.call(
            builder,
            {name: NormedOperand(value[value.axes], value.axes) for name, value in values.items()},
            delta_rule=delta_rule,
            scale=float(scale),
            out_dtype=out_dtype,
            in_bfloat16=("q", "k", "v") if is_bfloat16 and not is_stepwise else (),
        )
        return {value: outputs[position] for value, position in results.items()}

    return Match(min(results, key=lambda result: result.position), build)


@torch.library.custom_op("fusion::_plain_recurrence", mutates_args=())
def _plain_recurrence(
    tensors: list[Tensor], names: str, delta_rule: bool, scale: str, out_dtype: torch.dtype, is_bfloat16: bool
) -> tuple[Tensor, Tensor]:
    """`names` has each tensor's role. `is_bfloat16` says that the function took q, k and v in that dtype.

    The scale is text, or Dynamo would make it a symbol.
    """
    out, state = _reference(tensors, names, delta_rule, scale, out_dtype)
    return out.contiguous(), state.contiguous()


def _reference(
    tensors: Any, names: str, delta_rule: bool, scale: str, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    given = dict(zip(names.split(), tensors, strict=True))
    with eager.without_autocast(tensors[0].device):
        return operands.layer_of(given, out_dtype, delta_rule=delta_rule, scale=float(scale)).reference(given)


@_plain_recurrence.register_fake
def _(
    tensors: list[Tensor], names: str, delta_rule: bool, scale: str, out_dtype: torch.dtype, is_bfloat16: bool
) -> tuple[Tensor, Tensor]:
    k, v = tensors[1:3]
    state = v.new_empty(v.shape[0], v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)
    return v.new_empty(v.shape, dtype=out_dtype), state


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.settings = inputs[1:5]


def _backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
    def reference(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        return _reference(tensors, *ctx.settings)

    return recomputed_gradients(reference, ctx.saved_tensors, grads, ctx.needs_input_grad[0]), *[None] * 5


_plain_recurrence.register_autograd(_backward, setup_context=_save)
PLAIN_RECURRENCE = torch.ops.fusion._plain_recurrence.default
