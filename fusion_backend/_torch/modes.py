"""The grad mode, autocast and other switches under which each node of a Dynamo graph runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.nn import attention

from fusion_backend._torch import eager
from fusion_backend._torch.fx_nodes import call_node, target_name

set_grad_enabled = torch._C._set_grad_enabled

_SWITCHES = {
    "_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode", "_enter_dual_level", "_exit_dual_level",
    "_enter_autocast", "_exit_autocast", "set_autocast_enabled", "set_autocast_dtype",
}  # fmt: skip


@dataclass(frozen=True)
class Modes:
    """The switches that change what a node computes."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype | None], ...]
    tangents: bool = False  # forward-mode differentiation is under way
    limits_sdpa: bool = False  # one of SDPA's kernels is switched off, as by `sdpa_kernel`

    @staticmethod
    def current() -> Modes:
        kinds = ("cpu", "cuda")
        autocast = tuple(
            (k, torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None) for k in kinds
        )
        limits_sdpa = _limits_sdpa(backend.name for backend in attention._cur_sdpa_kernel_backends())
        return Modes(torch.is_grad_enabled(), autocast, eager.in_forward_mode(), limits_sdpa)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast:
                stack.enter_context(eager.autocast_state(kind, dtype))
            yield


def _limits_sdpa(enabled: Iterable[str]) -> bool:
    return not {"CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"}.issubset(enabled)


def modes_by_node(graph: fx.Graph, modes: Modes) -> dict[fx.Node, Modes]:
    """The modes in force just before each node."""
    found: dict[fx.Node, Modes] = {}
    undo: dict[Any, contextlib.ExitStack] = {}
    levels = int(modes.tangents)
    # Autocast has defaults and refusals of its own, so its switches are really thrown.
    with modes.entered(), contextlib.ExitStack() as open_blocks:
        for node in graph.nodes:
            found[node] = modes
            args: Any = node.args
            if node.target is attention._sdpa_kernel:  # Each kernel that it enables is a node with a name.
                modes = replace(modes, limits_sdpa=_limits_sdpa(backend.args[0] for backend in args[0]))
            if (name := target_name(node)) not in _SWITCHES:
                continue
            if name == "_enter_autocast":
                undo[node] = open_blocks.enter_context(contextlib.ExitStack())
                undo[node].enter_context(torch.autocast(*args))
            elif name == "_exit_autocast":
                undo[args[0]].close()
            elif name in ("set_autocast_enabled", "set_autocast_dtype"):
                call_node(node, args, node.kwargs)
            elif name in ("_enter_dual_level", "_exit_dual_level"):
                levels += 1 if name == "_enter_dual_level" else -1
            elif name == "_set_grad_enabled":
                set_grad_enabled(bool(args[0]))
            else:
                set_grad_enabled(not args[0] if name == "_enter_inference_mode" else found[args[0]].grad)
            modes = replace(Modes.current(), tangents=levels > 0, limits_sdpa=modes.limits_sdpa)
    return found
