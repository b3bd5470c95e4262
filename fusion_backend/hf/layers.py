"""One attention layer's share of a quantised cache.

The length stays on the device, and no Python number follows it. So one compiled step, and one CUDA graph,
serves every length.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

from fusion_backend._torch.marks import mark_static_address
from fusion_backend.hf.formats import FORMATS, Format


class QuantizedLayer(StaticLayer):
    """The codes `keys` and `values`, `[batch, heads, tokens, bytes]`, and their scales."""

    cumulative_length: Tensor
    is_initialized: bool
    is_croppable = True

    def __init__(self, max_cache_len: int, format: Format) -> None:
        super().__init__(max_cache_len)
        self.format, self.slots, self.is_fresh = format, max_cache_len, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.batch_size, self.num_heads = key_states.shape[:2]
        self.keys, self.key_scales = self._allocate(key_states)
        self.values, self.value_scales = self._allocate(value_states)
        self.cumulative_length = torch.zeros((), dtype=torch.int64, device=self.device)
        if not torch.compiler.is_compiling():
            for tensor in (*self._tensors(), self.cumulative_length):
                mark_static_address(tensor)
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Appends the new tokens, and returns all `max_cache_len` positions dequantised."""
        batch, _, count, _ = key_states.shape
        if count > self.max_cache_len:
            raise ValueError(f"{count} tokens do not fit a cache with max_cache_len={self.max_cache_len}")
        if not self.is_initialized or batch != self.keys.shape[0]:
            if not self.is_fresh:
                raise ValueError(
                    f"the cache holds a batch of {self.batch_size}, not of {batch}; reset() it first"
                )
            self.lazy_initialization(key_states, value_states)
        self.is_fresh = False
        positions = torch.arange(count, device=self.device) + self.cumulative_length
        self.cumulative_length.add_(count)
        return (
            self._append(self.keys, self.key_scales, positions, key_states),
            self._append(self.values, self.value_scales, positions, value_states),
        )

    def reset(self) -> None:
        self.is_fresh = True
        if self.is_initialized:
            for tensor in (*self._tensors(), self.cumulative_length):
                tensor.zero_()

    def crop(self, tokens_to_remove: int) -> None:
        """Takes a negative count. The tokens stay where they are, and the model's causal mask hides them."""
        self.cumulative_length.add_(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, because a CUDA graph holds the addresses."""
        if self.is_initialized:
            for tensor in self._tensors():
                tensor.copy_(tensor[beam_idx.to(self.device)])

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.keys, self.key_scales, self.values, self.value_scales

    def _allocate(self, states: Tensor) -> list[Tensor]:
        parts = self.format.encode(states.detach().float())
        return [part.new_zeros((*part.shape[:2], self.slots, part.shape[3])) for part in parts]

    def _append(self, codes: Tensor, scales: Tensor, positions: Tensor, states: Tensor) -> Tensor:
        new_codes, new_scales = self.format.encode(states.detach().float())
        # A graph cannot raise an error without a device-side assert. Where the host had no chance to
        # check the length, tokens that do not fit make the result NaN.
        new_scales = torch.where(positions[-1] < self.max_cache_len, new_scales, torch.nan)
        positions = positions.clamp(max=self.max_cache_len - 1)
        codes, scales = self._write(codes, positions, new_codes), self._write(scales, positions, new_scales)
        return self.format.decode(codes, scales).to(states.dtype)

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

    def __init__(self, max_cache_len: int, format: Format, window: int) -> None:
        super().__init__(max_cache_len, format)
        self.slots = window

    def _write(self, stored: Tensor, positions: Tensor, new: Tensor) -> Tensor:
        slots = torch.arange(self.max_cache_len, device=self.device) % self.slots
        if new.shape[2] == 1:
            return super()._write(stored, positions % self.slots, new)[:, :, slots]
        # The first new tokens attend to slots that the last ones are about to take, so they read a copy.
        unrolled = super()._write(stored[:, :, slots], positions, new)
        last = (positions[-1] - torch.arange(self.slots, device=self.device)).clamp(min=0)
        super()._write(stored, last % self.slots, unrolled[:, :, last])
        return unrolled


class Int8Layer(QuantizedLayer):
    """A layer of `Int8Cache`."""

    def __init__(self, max_cache_len: int) -> None:
        super().__init__(max_cache_len, FORMATS["int8"])
