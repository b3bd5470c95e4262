"""The hooks and modes that surround a compiled call, which must not see the backend's own work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """No saved-tensor hook, dispatch mode or function mode from outside sees the code inside.

    Checkpointing counts the tensors that its hook sees, and fails if the first run has more than the second.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing())
        stack.enter_context(_disable_current_modes())
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(_pop_mode_temporarily())
        yield


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook sees the arguments of a call of `module`."""
    shared = torch.nn.modules.module
    own = module._forward_pre_hooks or module._forward_hooks
    return bool(own or shared._global_forward_pre_hooks or shared._global_forward_hooks)
