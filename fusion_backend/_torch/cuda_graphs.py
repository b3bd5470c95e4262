"""Makes a graph that Inductor replays as a CUDA graph behave as any other, for callers who did not ask for replays.

A replay overwrites the results of the one before it, all replays on a GPU share their memory, and none can be captured.
"""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config, cudagraph_trees

from fusion_backend._torch import fake_tensors, fx_nodes, pytree

_lock = threading.RLock()
_last_streams: dict[int, torch.cuda.Stream] = {}  # by GPU


def has_gradients(gm: fx.GraphModule) -> bool:
    return any(isinstance(result, Tensor) and result.requires_grad for result in _results(gm))


def shielded(gm: fx.GraphModule, compile: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """The function that `compile` makes of `gm`, with results that are the caller's own, in any thread and stream."""
    inputs = [fx_nodes.example(node) for node in gm.graph.find_nodes(op="placeholder")]
    tensors = [tensor for tensor in inputs if isinstance(tensor, Tensor)]
    given, gpus = {*map(fake_tensors.storage, tensors)}, {t.get_device() for t in tensors if t.is_cuda}
    sharing: dict[int, list[int]] = collections.defaultdict(list)  # the results in each new storage
    for at, result in enumerate(_results(gm)):
        if isinstance(result, Tensor) and fake_tensors.storage(result) not in given:
            sharing[fake_tensors.storage(result)].append(at)
    compiled = compile()

    @functools.wraps(compiled, assigned=())
    def call(*inputs: Any) -> Any:
        with _lock:
            if gpus and torch.cuda.is_current_stream_capturing():
                with config.patch({"triton.cudagraph_capture_sizes": ()}):
                    return compiled(*inputs)
            _prepare_thread()
            for gpu in gpus:
                _follow_last_stream(gpu)
            results = list(compiled(*inputs))
            for places in sharing.values():
                for at, copy in zip(places, _copies([results[at] for at in places]), strict=True):
                    results[at] = copy
            return results

    return call


def reset() -> None:
    """Frees CUDA graphs, as `torch.compiler.reset` does for Inductor."""
    if torch.cuda.is_initialized():
        _prepare_thread()
        cudagraph_trees.reset_cudagraph_trees()


def _results(gm: fx.GraphModule) -> list[Any]:
    nodes = pytree.tree_leaves(gm.graph.output_node().args)
    return [fx_nodes.example(node) if isinstance(node, fx.Node) else node for node in nodes]


def _copies(views: Sequence[Tensor]) -> list[Tensor]:
    """Copies of views of one storage, which share their memory and have their strides."""
    if (len(views) == 1 and views[0].is_contiguous()) or type(views[0]) is not Tensor:
        return [view.clone() for view in views]
    storage = views[0].untyped_storage().clone()
    return [
        view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride()) for view in views
    ]


def _prepare_thread() -> None:
    """In 2.11, only the thread that first imported Inductor's CUDA graphs has their tables."""
    local = cudagraph_trees.local
    if not hasattr(local, "tree_manager_containers"):
        local.tree_manager_containers, local.tree_manager_locks = {}, collections.defaultdict(threading.Lock)


def _follow_last_stream(gpu: int) -> None:
    last = _last_streams.get(gpu)
    if last is None or last.cuda_stream != torch._C._cuda_getCurrentRawStream(gpu):
        _last_streams[gpu] = current = torch.cuda.current_stream(gpu)
        current.wait_stream(last or current)
