"""Looks inside the tensor subclasses that wrap plain tensors, such as torchao's quantised weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fusion_backend._torch import aten_calls, fake_tensors, fx_nodes, pytree, writes
from fusion_backend._torch.calls import Impure, ListedCall
from fusion_backend._torch.modes import Modes
from fusion_backend.sharding import is_sharded


def is_wrapper(value: Any) -> bool:
    """DTensors have a route of their own, and nested tensors none."""
    is_dense = isinstance(value, torch.Tensor) and not value.is_nested
    return is_dense and is_traceable_wrapper_subclass(value) and not is_sharded(value)


def takes_inner_tensor(node: fx.Node) -> bool:
    """Whether `node` takes one of the tensors that a wrapper holds."""
    return node.target is getattr and is_wrapper(fx_nodes.example(node.all_input_nodes[0]))


def calls_of(
    function: Callable[..., Any], args: Any, kwargs: Any, modes: Modes
) -> tuple[list[ListedCall], Any]:
    """The ATen calls on plain tensors that `function` comes to, and its result. They tell nothing of its gradient."""
    given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    listed = [call for tensor in given for call in _unwrapping(tensor)]
    plain = [t for t in (*given, *(call.result for call in listed)) if not is_wrapper(t)]
    if not all(map(fake_tensors.is_fake, plain)):
        raise Impure("it takes a tensor subclass that wraps no plain tensors")
    storages = set(map(fake_tensors.storage, plain))

    def on_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(map(is_wrapper, pytree.tree_leaves((args, kwargs)))):
            return NotImplemented  # The subclass has its turn, and its calls come back here.
        if not storages.isdisjoint(writes.written_storages(op, args, kwargs)):
            raise Impure("it writes to an argument")
        result = op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default and not result.dim():  # a number, as in `x[mask] = 0`
            settings = {"dtype": result.dtype, "device": result.device}
            listed.append(
                ListedCall("call_function", torch.full, ((), fake_tensors.folded(result)), settings, result)
            )
        elif op.namespace != "prim":
            listed.append(ListedCall("call_function", op, args, kwargs, result))
        return result

    with fake_tensors.faking(plain, modes):
        with aten_calls.Dispatching(on_call):
            result = function(*args, **kwargs)
        if any(dtype for _, dtype in modes.autocast) and not all(map(_ignores_autocast, listed)):
            raise Impure("it computes outside autocast")
    return listed, result


def _unwrapping(tensor: Any) -> Iterator[ListedCall]:
    for name in tensor.__tensor_flatten__()[0] if is_wrapper(tensor) else ():
        yield ListedCall("call_function", getattr, (tensor, name), {}, inner := getattr(tensor, name))
        yield from _unwrapping(inner)


def _ignores_autocast(call: ListedCall) -> bool:
    """In the graph, autocast sees each call a second time."""
    again = call.target(*call.args, **call.kwargs)
    return getattr(again, "dtype", None) == getattr(call.result, "dtype", None)
