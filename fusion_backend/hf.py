"""An int8 key-value cache for `transformers`, in plain PyTorch.

It holds no kernel and changes no model. It hands the model its keys and values dequantised, and
`backend="fusion"` finds the attention over them and reads the codes instead.
"""

from __future__ import annotations

from typing import Any

import torch

from fusion_backend._torch.marks import mark_static_address

try:
    from transformers import PreTrainedConfig
    from transformers.cache_utils import Cache, StaticLayer, get_layer_types_and_kwargs
except ImportError as error:
    raise ImportError(
        "fusion_backend.hf needs transformers 5.17: pip install 'fusion-backend[hf]'"
    ) from error

# Windows and chunks are left to the model's mask, so every layer keeps all its tokens.
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


class Int8Cache(Cache):
    """A static cache of `max_cache_len` tokens, as int8 with one float32 scale per token and head.

    Pass it as `past_key_values`. It allocates on its first update.
    """

    def __init__(self, config: PreTrainedConfig, max_cache_len: int) -> None:
        if max_cache_len < 1:
            raise ValueError(f"max_cache_len must be at least 1, not {max_cache_len}")
        kinds, _ = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
        if others := set(kinds) - _LAYER_TYPES:
            raise ValueError(f"Int8Cache holds attention layers only, and this model has {sorted(others)}")
        super().__init__(layers=[Int8Layer(max_cache_len) for _ in kinds])


class Int8Layer(StaticLayer):
    """One layer's `keys` and `values`, `[batch, heads, tokens, size]`, and their scales."""

    cumulative_length: torch.Tensor

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        super().lazy_initialization(key_states.to(torch.int8), value_states.to(torch.int8))
        self.dtype = key_states.dtype
        self.key_scales = self.keys.new_zeros((*self.keys.shape[:3], 1), dtype=torch.float32)
        self.value_scales = torch.zeros_like(self.key_scales)
        if not torch.compiler.is_compiling():
            mark_static_address(self.key_scales)
            mark_static_address(self.value_scales)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Appends the new tokens, and returns the whole cache dequantised."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        count = key_states.shape[-2]
        if not torch.compiler.is_compiling() and count > self.max_cache_len:
            raise ValueError(f"{count} tokens do not fit a cache with max_cache_len={self.max_cache_len}")
        positions = torch.arange(count, device=self.device) + self.cumulative_length
        self.cumulative_length.add_(count)
        return (
            _append(self.keys, self.key_scales, positions, key_states),
            _append(self.values, self.value_scales, positions, value_states),
        )

    def reset(self) -> None:
        super().reset()
        if self.is_initialized:
            self.key_scales.zero_()
            self.value_scales.zero_()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """In place, because a CUDA graph holds the addresses."""
        if self.is_initialized:
            for tensor in (self.keys, self.values, self.key_scales, self.value_scales):
                tensor.copy_(tensor[beam_idx.to(self.device)])


def _append(
    codes: torch.Tensor, scales: torch.Tensor, positions: torch.Tensor, new: torch.Tensor
) -> torch.Tensor:
    wide = new.detach().float()
    scale = (wide.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    codes.index_copy_(2, positions, (wide / scale).round().to(torch.int8))
    scales.index_copy_(2, positions, scale)
    return (codes * scales).to(new.dtype)
