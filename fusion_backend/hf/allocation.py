"""Allocates a new static cache ahead of its prefill, so that one graph serves new caches and used ones.

A layer allocates when it is first updated, because only the model knows the shapes. So Dynamo's trace of the prefill
is watched. The first update of a kind of layer allocates all the layers of that kind, and the trace begins again.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, PreTrainedModel, StaticCache
from transformers.cache_utils import StaticLayer

from fusion_backend._torch import eager
from fusion_backend._torch.watching import watching
from fusion_backend.hf import steps

_KEYS, _CONVOLUTION, _RECURRENCE = "update", "update_conv_state", "update_recurrent_state"

_Sample = tuple[tuple[int, ...], torch.dtype, torch.device]  # a tensor, less its batch


@dataclass(frozen=True)
class _Slot:
    """What one update writes, in each layer of a kind."""

    kind: Hashable
    method: str
    state: int  # A layer may have several convolutions or recurrences.

    def flag(self, layer: Any) -> tuple[dict[Any, bool], Any]:
        """The dictionary and the key that say whether `layer` has allocated it."""
        if self.method == _KEYS:
            return vars(layer), "is_initialized"
        is_convolution = self.method == _CONVOLUTION
        return (
            layer.is_conv_states_initialized if is_convolution else layer.is_recurrent_states_initialized
        ), self.state

    def allocate(self, layer: Any, samples: Sequence[_Sample], batch: int) -> None:
        flags, key = self.flag(layer)
        if flags[key]:
            return
        with torch.inference_mode(False):
            like = [
                torch.empty((batch, *shape), dtype=dtype, device=device) for shape, dtype, device in samples
            ]
            if self.method == _KEYS:
                layer.lazy_initialization(*like)
            else:
                name = "conv_states" if self.method == _CONVOLUTION else "recurrent_states"
                layer.lazy_initialization(**{name: like[0]}, state_idx=self.state)


_Known = dict[_Slot, list[_Sample] | None]  # None where the layers allocate for themselves


class Allocator:
    """Remembers the shapes that one model writes to its caches."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._known: dict[Hashable, _Known] = {}  # by the model's dtype and device, and autocast's dtype

    def allocating(self, cache: Cache, batch: int) -> contextlib.AbstractContextManager[None]:
        """For a call that writes `batch` samples to `cache`."""
        if torch.is_grad_enabled() or not _is_new(cache) or self._may_notice:
            return contextlib.nullcontext()
        device = self._model.device
        is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        autocast = is_cast and torch.get_autocast_dtype(device.type)
        known = self._known.setdefault((self._model.dtype, device, autocast), {})
        names = getattr(self._model.config.get_text_config(decoder=True), "layer_types", None) or ()
        kinds = [*zip(map(type, cache.layers), itertools.chain(names, itertools.repeat(None)), strict=False)]
        allocation = _Allocation(cache, kinds, batch, known)
        for slot in known:
            allocation.allocate(slot)
        return watching(cache.layers, (_KEYS, _CONVOLUTION, _RECURRENCE), allocation.changes)

    @functools.cached_property
    def _may_notice(self) -> bool:
        """A few models, such as PaliGemma, take a cache that is allocated to mean that the prompt is over."""
        names = {type(part).__module__ for part in self._model.modules()}
        try:
            sources = [
                inspect.getsource(sys.modules[name]) for name in names if not name.startswith("torch.")
            ]
        except (KeyError, OSError, TypeError):
            return True
        return any(".is_initialized" in source for source in sources)


@dataclass
class _Allocation:
    cache: Cache
    kinds: Sequence[Hashable]  # of each layer
    batch: int
    known: _Known

    def allocate(self, slot: _Slot) -> None:
        if (samples := self.known[slot]) is not None:
            for layer in self._layers(slot):
                slot.allocate(layer, samples, self.batch)
            steps.mark_static(self.cache)

    def changes(self, at: int, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Hears of an update of the layer `at`, and says whether any layer has changed."""
        state = 0 if method == _KEYS else kwargs.get("state_idx", (*args, 0, 0)[1])
        slot, samples = _Slot(self.kinds[at], method, state), _samples(method, args, kwargs, self.batch)
        if slot not in self.known:
            self.known[slot] = samples if at == self.kinds.index(slot.kind) else None
            self.allocate(slot)
            return self.known[slot] is not None
        if self.known[slot] in (None, samples):
            return False
        self.known[slot] = None  # Layers of this kind differ.
        for flags, key in map(slot.flag, self._layers(slot, at)):
            flags[key] = False
        return True

    def _layers(self, slot: _Slot, first: int = 0) -> list[Any]:
        pairs = zip(self.cache.layers[first:], self.kinds[first:], strict=True)
        return [layer for layer, kind in pairs if kind == slot.kind]


def _samples(method: str, args: tuple[Any, ...], kwargs: dict[str, Any], batch: int) -> list[_Sample] | None:
    """What stands for an update's tensors when a layer allocates. None if they are not plain tensors of the batch."""
    samples = []
    given: Sequence[Any] = (*args, None, None)
    for tensor in given[: 2 if method == _KEYS else 1]:
        if not (eager.is_fake(tensor) and tensor.dim() > 1 and eager.hint(tensor.shape[0]) == batch):
            return None
        shape = [*map(eager.hint, tensor.shape[1:])]
        if method == _KEYS:
            shape[-2] = 1
        elif method == _CONVOLUTION and "conv_kernel_size" in kwargs:
            shape[-1] = kwargs["conv_kernel_size"]
        if None in shape:
            return None
        samples.append((tuple(shape), tensor.dtype, tensor.device))
    return samples


def _is_new(cache: Cache) -> bool:
    def is_used(layer: Any) -> bool:
        flags = (getattr(layer, f"is_{name}_states_initialized", {}) for name in ("conv", "recurrent"))
        return (isinstance(layer, StaticLayer) and layer.is_initialized) or any(
            any(own.values()) for own in flags
        )

    return isinstance(cache, StaticCache) and not cache.offloading and not any(map(is_used, cache.layers))
