"""What a compiled model needs under a trainer: an output without logits, and input hooks that Dynamo can trace."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

# The forward hooks with which `transformers` and PEFT make the embeddings of a frozen model require a gradient.
_INPUT_HOOKS = {"make_inputs_require_grads", "make_inputs_require_grad"}


class LossOnly:
    """A model's `forward`, with None for the logits of a call that has `labels` in training mode."""

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any]) -> None:
        self.model, self.__wrapped__ = model, forward
        self._parameters = [*inspect.signature(forward).parameters]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        if not self.model.training or given.get("labels") is None:
            return self.__wrapped__(*args, **kwargs)
        output = self.__wrapped__(*args, **kwargs | {"return_dict": True})
        asked = kwargs.get("return_dict")
        if not (self.model.config.return_dict if asked is None else asked):
            return tuple(None if name == "logits" else value for name, value in output.items())
        # Assigning None would leave the tensor among the output's items.
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})


def make_input_hooks_traceable(model: PreTrainedModel) -> None:
    """Replaces the hooks that gradient checkpointing has put on the embeddings, and those that it puts there later."""
    model.enable_input_require_grads = _EnableInputGradients(model)
    for module in model.modules():
        own = module._forward_hooks
        for key in [key for key, hook in own.items() if _is_input_hook(hook)]:
            own[key] = _InputHook()  # under the same key, so that the hook's handle still removes it


def _is_input_hook(hook: Any) -> bool:
    package = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return package in ("transformers", "peft") and getattr(hook, "__name__", "") in _INPUT_HOOKS


@dataclasses.dataclass
class _EnableInputGradients:
    """Takes the place of `enable_input_require_grads`."""

    model: PreTrainedModel

    def __call__(self) -> None:
        type(self.model).enable_input_require_grads(self.model)
        make_input_hooks_traceable(self.model)


class _InputHook:
    """Makes a module's output require a gradient. `requires_grad_` would break the graph."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._leaf = torch.zeros((), device="cpu", requires_grad=True)

    def __call__(self, module: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return output.requires_grad_()
        if output.requires_grad or not torch.is_grad_enabled():
            return output
        return _DependOn.apply(output, self._leaf)


class _DependOn(torch.autograd.Function):
    """A copy of `tensor` that requires a gradient because `leaf` does. Neither gets one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None
