"""The settings with which a user can speed up a `transformers` model. Each changes the model in place."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

Setting = Callable[[Any], Any]

# The models' functions, with flash-linear-attention's module and function for each.
_FLA = {
    "torch_chunk_gated_delta_rule": ("gated_delta_rule", "chunk_gated_delta_rule"),
    "torch_recurrent_gated_delta_rule": ("gated_delta_rule", "fused_recurrent_gated_delta_rule"),
    "chunk_kimi_delta_attention": ("kda", "chunk_kda"),
}


def twin(model: Any, settings: Sequence[Setting]) -> Any:
    """A copy with `settings`, which shares the weights. The oracle still runs `model` as it is written."""
    weights = itertools.chain(model.parameters(), model.buffers())
    own = copy.deepcopy(model, {id(weight): weight for weight in weights})
    for setting in settings:
        setting(own)
    return own


def fusion(**arguments: Any) -> Setting:
    return lambda model: importlib.import_module("fusion_backend.hf").compile(model, **arguments)


def inductor(model: Any) -> None:
    model.forward = torch.compile(model.forward)


def loss_only(model: Any) -> None:
    """Before `inductor`, this spares it the logits that the model returns beside its loss."""
    forward = model.forward
    model.forward = lambda *args, **kwargs: {"loss": forward(*args, **kwargs).loss}


def attention(implementation: str) -> Setting:
    def choose(model: Any) -> None:
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation, "the model kept its attention"

    return choose


def grouped_experts(model: Any) -> None:
    """Keeps `generate` from swapping the grouped products for `batched_mm`, which copies each token's experts."""
    model._optimize_model_for_decode = contextlib.nullcontext


def liger(model: Any, **kernels: bool) -> None:
    """As Trainer's `use_liger_kernel` does it."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model, **kernels)


def liger_loss(model: Any) -> None:
    """Liger has the head and its loss, and Inductor has the layers."""
    liger(model, rope=False, rms_norm=False, swiglu=False)
    inductor(model.base_model)


def fla(method: str) -> Setting:
    """flash-linear-attention's kernels, in calls of `method`. Compiled by PyTorch 2.11, a model would not take them."""

    def patch(model: Any) -> None:
        code = sys.modules[type(model).__module__]
        kernels: dict[str, Any] = {
            own: _with_known_arguments(getattr(importlib.import_module(f"fla.ops.{module}"), theirs))
            for own, (module, theirs) in _FLA.items()
            if hasattr(code, own)
        }
        setattr(model, method, mock.patch.multiple(code, **kernels)(getattr(model, method)))

    return patch


def _with_known_arguments(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Models pass on all their keyword arguments. `transformers` too drops those that the kernel does not name."""
    known = tuple(inspect.signature(kernel).parameters)
    return lambda *args, **kwargs: kernel(*args, **{name: kwargs[name] for name in kwargs if name in known})


@contextlib.contextmanager
def hidden(package: str) -> Iterator[None]:
    """Keeps `transformers` from finding a package that is not imported yet."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
