"""Writes a program out as an FX graph, which Dynamo traces in place of the function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusion_backend._torch import aten_calls, eager
from fusion_backend.arguments import FLOATS
from fusion_backend.matching.copying import COPY
from fusion_backend.patterns.recurrence import dimensions, logarithms, playing
from fusion_backend.patterns.recurrence.identifying import Identity
from fusion_backend.patterns.recurrence.plain import PLAIN_RECURRENCE
from fusion_backend.patterns.recurrence.program import (
    Applied,
    ArgumentNode,
    Constant,
    HoleNode,
    Output,
    ReturnedTensor,
    Roles,
    Runner,
)


def graph_of(identity: Identity, tensors: Sequence[torch.Tensor]) -> fx.Graph:
    """It takes the function's tensor arguments, and returns what the function does."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    arguments = [fx.Proxy(graph.placeholder(f"tensor{at}"), tracer) for at in range(len(tensors))]
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    writer = _Writer(identity, arguments, tracer, tensors[0].device, trains)
    length = eager.typical(dimensions.size_at([tensor.shape for tensor in tensors], identity.dimensions.time))
    pairs = zip(identity.program.results, identity.layouts_near(length), strict=True)
    results = [result and layout and writer.returned(result, layout.strides) for result, layout in pairs]
    graph.output(tracer.create_arg(identity.structure.unflatten(results)))
    return graph


class _Writer(Runner):
    def __init__(
        self, identity: Identity, arguments: list[Any], tracer: Any, device: torch.device, trains: bool
    ) -> None:
        shapes, found = [argument.shape for argument in arguments], identity.dimensions
        super().__init__(
            arguments, dimensions.size_at(shapes, found.batch), dimensions.size_at(shapes, found.time)
        )
        self._tracer, self._device, self._trains = tracer, device, trains
        self._program = identity.program

    def returned(self, result: ReturnedTensor, strides: Sequence[int]) -> Any:
        """Dense, with its dimensions in the function's order."""
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        tensor = self.result(result).to(result.dtype).permute(order).contiguous()
        return tensor.permute([order.index(dim) for dim in sorted(order)])

    def constant(self, hole: Constant) -> Any:
        values, where = hole.values, {"dtype": hole.dtype, "device": self._device}
        if (values == (first := values.flatten()[0])).all():
            return self._call(torch.full, (1, 1, *hole.shape), first.item(), **where)
        return self._call(torch.tensor, [[values.tolist()]], **where)

    def applied(self, hole: Applied) -> Any:
        step = hole.step
        operands = [
            self.view(view).to(slot.layout.dtype)
            for view, slot in zip(hole.operands, step.operands, strict=True)
        ]
        if step.name == "log_sigmoid_forward":  # Its second result differs by device.
            return F.logsigmoid(*operands)
        args, kwargs = playing.shifted(step, operands, 2)
        return self._call(aten_calls.out_of_place(step.op), *args, **kwargs).to(hole.dtype)

    def logarithm(self, factor: Applied) -> Any:
        return logarithms.computed(factor, self.hole)

    def recurrence(self, roles: Roles, tensors: dict[str, Any]) -> Sequence[Any]:
        # The backward pass needs it, and a cache is about to overwrite it.
        if self._trains and "state" in tensors:
            tensors = tensors | {"state": self._call(COPY, tensors["state"])}
        floats = [x if roles.views[name].hole.dtype in FLOATS else x.float() for name, x in tensors.items()]
        is_bfloat16 = all(
            _main_argument(view.hole).dtype == torch.bfloat16 for view in (roles.q, roles.k, roles.v)
        )
        settings = " ".join(tensors), roles.delta_rule, repr(roles.scale), self._out_dtype(), is_bfloat16
        results = self._call(PLAIN_RECURRENCE, floats, *settings)
        return results[0], results[1]

    def _out_dtype(self) -> torch.dtype:
        """That in which the recurrence's result is used, or float32 if there are several."""
        uses = [(result.view, result.dtype) for result in self._program.results if result]
        for hole in self._program.holes:
            if isinstance(hole, Applied):
                uses += zip(hole.operands, (slot.layout.dtype for slot in hole.step.operands), strict=True)
        dtypes = {dtype for view, dtype in uses if isinstance(view.hole, Output) and not view.hole.is_state}
        return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(FLOATS) else torch.float32

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, args, kwargs)


def _main_argument(hole: HoleNode) -> ArgumentNode:
    """The argument with the most features for each token, of those that `hole` is computed from."""
    timed = [
        source for source in hole.ancestry if isinstance(source, ArgumentNode) and source.time is not None
    ]
    return max(timed, key=lambda argument: (math.prod(argument.shape), argument.position))
