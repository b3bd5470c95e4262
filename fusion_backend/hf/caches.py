"""Quantised key-value caches for `transformers`, in plain PyTorch.

They hold no kernel and change no model. They hand the model its keys and values dequantised, and
`backend="fusion"` finds the attention over them and reads the codes instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import STATIC_LAYER_TYPE_MAPPING, Cache, StaticCache, get_layer_types_and_kwargs

from fusion_backend._torch import tracing
from fusion_backend.hf.formats import FORMATS
from fusion_backend.hf.layers import QuantizedLayer, WindowLayer

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_STORES_NOTHING = "dummy"  # such as a layer that reads another's keys and values
_ENCODER_FLAGS = ("is_encoder_decoder", "add_cross_attention")
_FULL = "the cache is full: the tokens do not fit its max_cache_len"


class CheckedCache(StaticCache):
    """Refuses what it cannot hold, before any layer is changed.

    `transformers` goes by the type `StaticCache` where it must hide empty slots, as from flash attention.
    """

    def __init__(
        self, config: PreTrainedConfig, max_cache_len: int, layer: Callable[[int | None], QuantizedLayer]
    ) -> None:
        """`layer` makes an attention layer, given its window if it has one."""
        if max_cache_len < 1:
            raise ValueError(f"max_cache_len must be at least 1, not {max_cache_len}")
        kinds, settings = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
        if others := set(kinds) - _ATTENTION - {_STORES_NOTHING}:
            name = type(self).__name__
            raise ValueError(f"{name} holds attention layers only, and this model has {sorted(others)}")
        if isinstance(settings, dict):  # transformers 5.17 has one for all layers.
            settings = [settings] * len(kinds)
        layers = [
            layer(None if kind == "full_attention" else own["sliding_window"])
            if kind in _ATTENTION
            else STATIC_LAYER_TYPE_MAPPING[kind]()
            for kind, own in zip(kinds, settings, strict=True)
        ]
        Cache.__init__(self, layers=layers)  # `StaticCache` would make layers of its own.
        self._first = next(at for at, kind in enumerate(kinds) if kind in _ATTENTION)
        # Nothing tells a cache that it serves cross-attention, but only self-attention asks for its mask's sizes.
        self._has_encoder = any(getattr(config, name, False) for name in _ENCODER_FLAGS)
        self._is_masked = self._is_step_stored = False

    def check_room(self, count: int) -> None:
        """Raises unless `count` more tokens fit. Inside a graph, which cannot read the length, `update` asserts."""
        first = self.layers[self._first]
        if _is_in_graph(first.cumulative_length):
            return
        if (total := int(first.cumulative_length) + count) > first.max_cache_len:
            raise ValueError(f"{total} tokens do not fit a cache with max_cache_len={first.max_cache_len}")

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """`generate` calls this before each step, outside the compiled code."""
        self.check_room(query_length)
        if self._has_encoder:
            self._is_masked, self._is_step_stored = True, False
        return super().get_mask_sizes(query_length, layer_idx)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == self._first:
            self._begin_step(key_states.shape[-2])
        if self._has_encoder and not self._is_masked:
            self.layers[layer_idx].show(key_states.shape[-2])
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def _begin_step(self, count: int) -> None:
        if self._is_step_stored:
            raise ValueError(
                "self-attention and cross-attention both write to this cache. "
                "Give each its own, in an EncoderDecoderCache."
            )
        self.check_room(count)
        first = self.layers[self._first]
        if first.is_initialized and _is_in_graph(first.cumulative_length):
            tracing.assert_on_device(first.cumulative_length + count <= first.max_cache_len, _FULL)
        if self._is_masked:
            self._is_step_stored = True

    def reset(self) -> None:
        self._is_masked = self._is_step_stored = False
        super().reset()

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Assisted decoding calls this first, to announce that it will take tokens back."""
        if not self.is_croppable:
            raise ValueError(
                "assisted decoding, prompt lookup too, takes tokens back, and this cache's sliding-window "
                "layers have dropped the ones before them. Int8Cache keeps every token."
            )

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` tokens."""
        if not (count := -int(tokens_to_remove)):
            return
        self.activate_past_recording()
        self.check_room(0)  # A graph whose assert failed may have overwritten the last token.
        length = int(self.get_seq_length(self._first))
        if not 0 < count <= length:
            raise ValueError(f"crop takes a count from -{length} to 0 here, not {-count}")
        super().crop(-count)


class QuantizedCache(CheckedCache):
    """A static cache of `max_cache_len` tokens, as `"int8"`, `"fp8"` or `"int4"`.

    Pass it as `past_key_values`. It allocates on its first update. Sliding-window layers keep only their window.
    """

    def __init__(self, config: PreTrainedConfig, max_cache_len: int, format: str = "int8") -> None:
        if format not in FORMATS:
            raise ValueError(f"unknown format {format!r}; the valid ones are {', '.join(FORMATS)}")

        def layer(window: int | None) -> QuantizedLayer:
            if window is None or window >= max_cache_len:
                return QuantizedLayer(max_cache_len, FORMATS[format])
            return WindowLayer(max_cache_len, FORMATS[format], window)

        super().__init__(config, max_cache_len, layer)


class Int8Cache(CheckedCache):
    """As `QuantizedCache` with `"int8"`, but sliding-window layers keep all their tokens."""

    def __init__(self, config: PreTrainedConfig, max_cache_len: int) -> None:
        super().__init__(config, max_cache_len, lambda window: QuantizedLayer(max_cache_len, FORMATS["int8"]))


def _is_in_graph(tensor: Tensor) -> bool:
    """Whether work on `tensor` is being traced, or captured in a CUDA graph."""
    return tracing.is_tracing() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
