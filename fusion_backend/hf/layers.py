"""One attention layer's share of a quantised cache.

The length stays on the device, and no graph reads a Python number that follows it. So one compiled step, and one
CUDA graph, serves every length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

from fusion_backend._torch import tracing
from fusion_backend._torch.marks import mark_static_address
from fusion_backend.hf.formats import Format


def selected(stored: Tensor, indices: Tensor) -> Tensor:
    """The samples at `indices`. In place if there are as many as before, because a CUDA graph holds the addresses."""
    samples = stored[indices.to(stored.device)]
    return stored.copy_(samples) if len(samples) == len(stored) and not stored.requires_grad else samples


class Store:
    """The keys or the values of a layer, as `codes` and `scales` of the shape `[batch, heads, slots, ...]`.

    Rounding has no gradient, so gradients go straight through it. While autograd records, they reach the stored
    tokens through `carrier`, a tensor of zeros that is added to the dequantised ones.
    """

    def __init__(self, states: Tensor, format: Format, slots: int) -> None:
        """Allocates for tokens like `states`."""
        self.format, self.dtype = format, states.dtype
        parts = format.encode(states.detach().float())
        self.codes, self.scales = (part.new_zeros((*part.shape[:2], slots, part.shape[3])) for part in parts)
        self.carrier: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Autograd's history cannot be copied or saved."""
        return vars(self) | {"carrier": None}

    def read(self) -> Tensor:
        return self._dequantised(self.codes, self.scales, self.carrier)

    def append(self, states: Tensor, write: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`write(stored, new)` puts the new tokens in their slots, and returns what every position holds."""
        self.dtype = states.dtype
        codes, scales = self.format.encode(states.detach().float())
        codes, scales = write(self.codes, codes), write(self.scales, scales)
        if not (torch.is_grad_enabled() and (states.requires_grad or self.carrier is not None)):
            self.carrier = None
            return self._dequantised(codes, scales, None)
        shape = (*self.codes.shape[:3], states.shape[3])
        self.carrier = states.new_zeros(shape) if self.carrier is None else self.carrier.clone()
        return self._dequantised(codes, scales, write(self.carrier, states - states.detach()))

    def clear(self) -> None:
        self.codes.zero_()
        self.scales.zero_()
        self.carrier = None

    def select(self, samples: Tensor) -> None:
        self.codes, self.scales = selected(self.codes, samples), selected(self.scales, samples)
        if self.carrier is not None:
            self.carrier = self.carrier[samples.to(self.carrier.device)]

    def _dequantised(self, codes: Tensor, scales: Tensor, carrier: Tensor | None) -> Tensor:
        states = self.format.decode(codes, scales).to(self.dtype)
        return states if carrier is None else states + carrier


class QuantizedLayer(StaticLayer):
    """`keys` and `values` dequantise on each read. Cross-attention reads them in place of calling `update`."""

    cumulative_length: Tensor
    is_initialized: bool
    is_croppable = True

    def __init__(self, max_cache_len: int, format: Format, **settings: Any) -> None:
        """`settings` are for the layer's other states, if it has any."""
        super().__init__(max_cache_len=max_cache_len, **settings)
        self.format, self.slots, self.is_fresh = format, max_cache_len, True
        self.stores: tuple[Store, ...] = ()  # of the keys and of the values
        self.shown: int | None = None  # how many positions the model sees, if no mask hides the empty ones

    def _refuse_assignment(self, states: Tensor | None) -> None:
        if states is not None:  # `StaticLayer` begins with None.
            raise AttributeError(
                "a quantised cache's keys and values cannot be assigned; call update() instead"
            )

    def _read(self, which: int) -> Tensor | None:
        return self._cut(self.stores[which].read()) if self.stores else None

    keys = property(lambda self: self._read(0), _refuse_assignment)
    values = property(lambda self: self._read(1), _refuse_assignment)

    @property
    def is_settled(self) -> bool:
        """Whether the next update only writes in place, and leaves the layer no new tensor."""
        return not self.is_fresh and all(store.carrier is None for store in self.stores)

    def tensors(self) -> list[Tensor]:
        """Those that an update writes to."""
        stored = [tensor for store in self.stores for tensor in (store.codes, store.scales)]
        return [*stored, self.cumulative_length]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.batch_size, self.num_heads = key_states.shape[:2]
        self.stores = tuple(Store(states, self.format, self.slots) for states in (key_states, value_states))
        self.cumulative_length = torch.zeros((), dtype=torch.int64, device=self.device)
        self._mark_static()
        self.is_initialized = True

    def show(self, count: int) -> None:
        """Before an update for cross-attention, which has no mask for empty slots, and so must see none."""
        if (shown := (self.shown or 0) + count) > self.slots:
            raise ValueError(
                f"cross-attention reads all {shown} of the encoder's tokens, and this layer keeps {self.slots}. "
                "Use an Int8Cache with a max_cache_len of at least that."
            )
        self.shown = shown

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Appends the new tokens, and returns all `max_cache_len` positions dequantised."""
        batch, _, count, _ = key_states.shape
        if count > self.max_cache_len:
            raise ValueError(f"{count} tokens do not fit a cache with max_cache_len={self.max_cache_len}")
        if not self.is_initialized or batch != self.stores[0].codes.shape[0]:
            if not self.is_fresh:
                raise ValueError(
                    f"the cache holds a batch of {self.batch_size}, not of {batch}; reset() it first"
                )
            self.lazy_initialization(key_states, value_states)
        self.is_fresh = False
        positions = torch.arange(count, device=self.device) + self.cumulative_length
        # Past the end, the cache's own assert fails. An index out of range could fail first, and name no cause.
        positions = positions.clamp(max=self.max_cache_len - 1)
        self.cumulative_length.add_(count)

        def write(stored: Tensor, new: Tensor) -> Tensor:
            return self._write(stored, positions, new)

        keys, values = self.stores[0].append(key_states, write), self.stores[1].append(value_states, write)
        return self._cut(keys), self._cut(values)

    def reset(self) -> None:
        self.is_fresh, self.shown = True, None
        self.cumulative_length.zero_()
        for store in self.stores:
            store.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """Takes a negative count. The tokens stay where they are, and the model's causal mask hides them."""
        self.cumulative_length.add_(tokens_to_remove)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Takes positions in the batch, or a mask over it."""
        if not self.is_initialized:
            return
        for store in self.stores:
            store.select(indices)
        self.batch_size = len(self.stores[0].codes)
        self._mark_static()

    def _cut(self, states: Tensor) -> Tensor:
        return states if self.shown is None else states[:, :, : self.shown]

    def _mark_static(self) -> None:
        if not tracing.is_tracing():
            for tensor in self.tensors():
                mark_static_address(tensor)

    def _write(self, stored: Tensor, positions: Tensor, new: Tensor) -> Tensor:
        """Stores `new` at `positions`, and returns what every position holds."""
        stored[:, :, positions] = new
        return stored


class WindowLayer(QuantizedLayer):
    """Keeps the last `window` tokens in a ring: position `t` is in slot `t % window`.

    The model still sees `max_cache_len` positions, so its masks need no offset that follows the length.
    Those outside the window repeat the ring, and the model's mask hides them.
    """

    is_sliding = True
    is_croppable = False

    def __init__(self, max_cache_len: int, format: Format, window: int, **settings: Any) -> None:
        super().__init__(max_cache_len, format, **settings)
        self.slots = window

    def _write(self, stored: Tensor, positions: Tensor, new: Tensor) -> Tensor:
        slots = torch.arange(self.max_cache_len, device=self.device) % self.slots
        if new.shape[2] == 1:
            return super()._write(stored, positions % self.slots, new)[:, :, slots]
        # The first new tokens attend to slots that the last ones are about to take, so they read a copy.
        unrolled = super()._write(stored[:, :, slots], positions, new)
        last = positions[-1] - torch.arange(self.slots, device=self.device)
        # Each slot is written once, or its gradient would count twice. Slots not yet in use get the first token.
        super()._write(stored, last % self.slots, unrolled[:, :, last.clamp(min=0)])
        return unrolled
