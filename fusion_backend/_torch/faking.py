"""Runs a function on fake tensors of its own, apart from the graph that is being compiled."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # takes an op and its arguments, and calls it


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Inside, new tensors are fake, and neither inference mode nor the caller's saved-tensor hooks apply.

    A call that fails raises, but is not logged.
    """
    grad, thread, log = (
        torch.is_grad_enabled(),
        threading.get_ident(),
        logging.getLogger(FakeTensor.__module__),
    )

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with (
        mock.patch.object(log, "filters", [*log.filters, is_anothers]),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),  # as under Dynamo
        FakeTensorMode(),
    ):
        yield


class Dispatching(TorchDispatchMode):
    """Hands each ATen call to `handler`."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an ATen call under its name in the schema, with defaults filled in."""
    return {
        argument.name: args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value)
        for at, argument in enumerate(op._schema.arguments)
    }


def writes(op: Any) -> bool:
    return op._schema.is_mutable


def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`. Any other op, and one with no such twin, is returned as it is."""
    twin = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    return getattr(twin, op._overloadname, op)
