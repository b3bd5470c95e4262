"""Quantised key-value caches for `transformers`, in plain PyTorch.

They hold no kernel and change no model. They hand the model its keys and values dequantised, and
`backend="fusion"` finds the attention over them and reads the codes instead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    STATIC_LAYER_TYPE_MAPPING,
    Cache,
    StaticCache,
    StaticLayer,
    get_layer_types_and_kwargs,
)

from fusion_backend._torch import tracing
from fusion_backend.hf import states
from fusion_backend.hf.formats import FORMATS, Format
from fusion_backend.hf.layers import QuantizedLayer, WindowLayer

_PLAIN = "full_attention"
# Each kind of layer that has a window, with the kind that has the same states and none.
_WITHOUT_WINDOW = {
    "sliding_attention": _PLAIN,
    "chunked_attention": _PLAIN,
    "hybrid_sliding": "hybrid",
    "compressed_sparse_attention": "indexed_attention",
    "heavily_compressed_attention": "indexed_attention",
}
_EMPTY = "dummy"  # such as a layer that reads another's keys and values
_ENCODER_FLAGS = ("is_encoder_decoder", "add_cross_attention")
_FULL = "the cache is full: the tokens do not fit its max_cache_len"


class _Count:
    """The tokens in a cache, if the host knows them. A graph passes this on unread, so it guards no length."""

    def __init__(self, tokens: int | None = None) -> None:
        self.tokens = tokens


class CheckedCache(StaticCache):
    """Refuses what it cannot hold, before any layer is changed.

    `transformers` goes by the type `StaticCache` where it must hide empty slots, as from flash attention.
    """

    def __init__(self, config: PreTrainedConfig, max_cache_len: int, format: Format, rings: bool) -> None:
        """With `rings`, a sliding-window layer keeps only its window."""
        if max_cache_len < 1:
            raise ValueError(f"max_cache_len must be at least 1, not {max_cache_len}")
        kinds, settings = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
        if isinstance(settings, dict):  # transformers 5.17 has one for all layers.
            settings = [settings] * len(kinds)
        layers = [_layer(*own, max_cache_len, format, rings) for own in zip(kinds, settings, strict=True)]
        attending = [at for at, layer in enumerate(layers) if isinstance(layer, QuantizedLayer)]
        if not attending:
            raise ValueError(f"this model has no attention layer to quantise, only {sorted(set(kinds))}")
        Cache.__init__(self, layers=layers)  # `StaticCache` would make layers of its own.
        self._first = attending[0]
        self._has_states = any(_WITHOUT_WINDOW.get(kind, kind) not in (_PLAIN, _EMPTY) for kind in kinds)
        # Nothing tells a cache that it serves cross-attention, but only self-attention asks for its mask's sizes.
        self._has_encoder = any(getattr(config, name, False) for name in _ENCODER_FLAGS)
        self._is_masked = self._is_step_stored = False
        # The count now, the one before the last update, and the tokens that it added. `check_room` adds them up
        # later, because a graph that did would compile again for each length.
        self._count, self._earlier, self._added = _Count(0), _Count(), 0

    def check_room(self, count: int) -> None:
        """Raises unless `count` more tokens fit. Inside a graph, which cannot read the length, `update` asserts.

        A decode step goes by the host's own count, and so waits for no kernel. Any other call reads the length.
        """
        first = self.layers[self._first]
        if _is_in_graph(first.cumulative_length):
            return
        known = self._count
        if known.tokens is None and self._earlier.tokens is not None:
            known.tokens = self._earlier.tokens + self._added
        if count != 1 or known.tokens is None or known.tokens >= first.max_cache_len:
            known.tokens = int(first.cumulative_length)
        if (total := known.tokens + count) > first.max_cache_len:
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
            self._check_batch(key_states)
            self._begin_step(key_states.shape[-2])
        if self._has_encoder and not self._is_masked:
            self.layers[layer_idx].show(key_states.shape[-2])
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def update_conv_state(self, conv_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._check_batch(conv_states)
        return super().update_conv_state(conv_states, *args, **kwargs)

    def _check_batch(self, new: Tensor) -> None:
        """`transformers` allocates the other states once, and would broadcast one sample into them."""
        first = self.layers[self._first]
        if self._has_states and first.is_initialized and new.shape[0] != first.stores[0].codes.shape[0]:
            raise ValueError(
                f"the cache holds a batch of {first.batch_size}, not of {new.shape[0]}. The states of recurrences, "
                "convolutions and indexers keep their size through reset(), so make a new cache."
            )

    def _begin_step(self, count: int) -> None:
        if self._is_step_stored:
            raise ValueError(
                "self-attention and cross-attention both write to this cache. "
                "Give each its own, in an EncoderDecoderCache."
            )
        self.check_room(count)
        first = self.layers[self._first]
        if first.is_initialized:  # The host cannot count the replays of a user's own CUDA graph.
            tracing.assert_on_device(first.cumulative_length + count <= first.max_cache_len, _FULL)
        self._count, self._earlier, self._added = _Count(), self._count, count
        if self._is_masked:
            self._is_step_stored = True

    def reset(self) -> None:
        self._is_masked = self._is_step_stored = False
        self._count = _Count(0)
        super().reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (first := self.layers[self._first]).is_initialized:
            self.batch_select_indices(torch.arange(first.batch_size).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Takes positions in the batch, or a mask over it."""
        indices = torch.as_tensor(indices)
        for layer in self.layers:
            states.select_samples(layer, indices)
            if isinstance(layer, QuantizedLayer):
                layer.batch_select_indices(indices)

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Assisted decoding calls this first, to announce that it will take tokens back."""
        self._check_windows()
        super().activate_past_recording(**kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` tokens."""
        is_recording = [layer.record_past for layer in self.layers if hasattr(layer, "record_past")]
        # With a count of 0, a layer that records drops what it has recorded.
        if not (count := -int(tokens_to_remove)) and not any(is_recording):
            return
        self._check_windows()
        if not (self.is_croppable and all(is_recording)):
            raise ValueError(
                "tokens cannot be taken out of the state of this model's recurrences, convolutions or indexers"
                + self.is_croppable * " unless activate_past_recording() was called before them"
            )
        self.check_room(0)  # A graph whose assert failed may have overwritten the last token.
        length = int(self.get_seq_length(self._first))
        if not 0 <= count <= length:
            raise ValueError(f"crop takes a count from -{length} to 0 here, not {-count}")
        super().crop(-count)
        self._count = _Count(length - count)

    def _check_windows(self) -> None:
        if any(isinstance(layer, WindowLayer) for layer in self.layers):
            raise ValueError(
                "assisted decoding, prompt lookup too, takes tokens back, and this cache's sliding-window "
                "layers have dropped the ones before them. Int8Cache keeps every token."
            )


class QuantizedCache(CheckedCache):
    """A static cache of `max_cache_len` tokens, as `"int8"`, `"fp8"` or `"int4"`.

    Pass it as `past_key_values`. It allocates on its first update. Sliding-window layers keep only their window.
    The states of recurrences, convolutions and indexers are kept as they are.
    """

    def __init__(self, config: PreTrainedConfig, max_cache_len: int, format: str = "int8") -> None:
        if format not in FORMATS:
            raise ValueError(f"unknown format {format!r}; the valid ones are {', '.join(FORMATS)}")
        super().__init__(config, max_cache_len, FORMATS[format], rings=True)


class Int8Cache(CheckedCache):
    """As `QuantizedCache` with `"int8"`, but sliding-window layers keep all their tokens."""

    def __init__(self, config: PreTrainedConfig, max_cache_len: int) -> None:
        super().__init__(config, max_cache_len, FORMATS["int8"], rings=False)


def _layer(kind: str, settings: dict[str, Any], max_cache_len: int, format: Format, rings: bool) -> Any:
    """The layer that `StaticCache` has for `kind`, with its keys and values quantised if it has any."""
    stock = STATIC_LAYER_TYPE_MAPPING.get(_WITHOUT_WINDOW.get(kind, kind))
    if stock is not None and not issubclass(stock, StaticLayer):
        return stock(**settings)
    if stock is None or stock.update is not StaticLayer.update:
        raise ValueError(
            f"a quantised cache cannot hold this model's {kind!r} layers, which store their keys in their own way"
        )
    window = settings["sliding_window"] if rings and kind in _WITHOUT_WINDOW else max_cache_len
    ours, own = (WindowLayer, {"window": window}) if window < max_cache_len else (QuantizedLayer, {})
    joined = ours if stock is StaticLayer else states.with_states(ours, stock)
    return joined(max_cache_len, format, **own, **settings)


def _is_in_graph(tensor: Tensor) -> bool:
    """Whether work on `tensor` is being traced, or captured in a CUDA graph."""
    return tracing.is_tracing() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
