"""Makes fake tensors, and runs PyTorch code on them."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fusion_backend._torch import eager, pytree
from fusion_backend._torch.modes import Modes


def is_fake(value: Any) -> bool:
    """Whether `value` stands for an ordinary dense tensor, not a subclass or a vmapped one."""
    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and not value.is_conj()
        and not value.is_neg()
    )


def storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def literal(tensor: torch.Tensor) -> Any:
    """The number in a real tensor of one element, whatever modes are on."""
    with eager.without_modes():
        return tensor.item()


def folded(fake: Any) -> Any:
    """The number in a fake tensor of one element that was computed from literals alone; else None."""
    return None if fake.constant is None else literal(fake.constant)


def as_fakes(make: Callable[[], Any]) -> Any:
    """What `make` returns, with fake tensors: it needs neither memory nor the device that it names."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return pytree.tree_map_only(
            torch.Tensor, lambda t: t if isinstance(t, FakeTensor) else mode.from_tensor(t), make()
        )


def distinct(fake: Any, view: Callable[[Any], Any] = lambda tensor: tensor) -> torch.Tensor:
    """Another tensor object for the same fake data, or for a view of it."""
    with faking([fake], Modes(False, ())):
        return view(fake.detach()).detach().requires_grad_(fake.requires_grad)


@contextlib.contextmanager
def faking(tensors: Collection[Any], modes: Modes) -> Iterator[None]:
    """Runs PyTorch calls on fake tensors as Dynamo did."""
    fake_mode = next(t.fake_mode for t in tensors if isinstance(t, FakeTensor))
    shapes = fake_mode.shape_env
    no_new_symbols = shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext()
    with fake_mode, enable_python_dispatcher(), modes.entered(), no_new_symbols:
        yield


@contextlib.contextmanager
def without_guards(fake: Any) -> Iterator[None]:
    """For trying something on fake tensors that the graph will not rely on. A failure is raised, but not logged."""
    shapes = fake.fake_mode.shape_env
    with _unlogged(), shapes.suppress_guards() if shapes else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Inside, new tensors are fake, and neither inference mode nor the caller's saved-tensor hooks apply.

    A call that fails raises, but is not logged.
    """
    grad = torch.is_grad_enabled()
    with (
        _unlogged(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),  # as under Dynamo
        FakeTensorMode(),
    ):
        yield


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """A call on fake tensors that fails in this thread raises, but is not logged."""
    thread, log = threading.get_ident(), logging.getLogger(FakeTensor.__module__)

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_anothers)
    try:
        yield
    finally:
        log.removeFilter(is_anothers)
