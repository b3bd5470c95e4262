"""Which calls of a model are decode steps that a CUDA graph can replay, and what Dynamo must know of their caches."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, StaticSlidingWindowLayer
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.integrations import is_deepspeed_zero3_enabled

from fusion_backend._torch import marks
from fusion_backend.hf.layers import QuantizedLayer
from fusion_backend.hf.states import plain_tensors


def parts(cache: Cache) -> list[Cache]:
    """The first is the one that grows with each token."""
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def is_settled(cache: Cache) -> bool:
    """Whether a step only writes to tensors that the cache already has."""
    return all(
        layer.is_compileable
        and (
            layer.is_settled if isinstance(layer, QuantizedLayer) else getattr(layer, "is_initialized", True)
        )
        for part in parts(cache)
        for layer in part.layers
    ) and all(part.layers for part in parts(cache))


def repeats(cache: Cache, arguments: Mapping[str, Any]) -> bool:
    """Whether the next step over a settled cache will have this one's addresses and sizes.

    If not, each step would record a CUDA graph that none replays.
    """
    growing = parts(cache)[0]
    if isinstance(growing, DynamicCache) or growing.offloading or _has_moved(growing):
        return False
    prefix = "decoder_" * (growing is not cache)
    mask = arguments.get(f"{prefix}attention_mask")
    is_padding = isinstance(mask, Tensor) and mask.dim() == 2
    if counts_in_python(growing):
        return mask is not None and not is_padding and arguments.get(f"{prefix}position_ids") is not None
    return not is_padding or mask.shape[1] == growing.get_max_length()  # type: ignore[union-attr]


def keeps_weights_in_place(model: PreTrainedModel) -> bool:
    """Sharded and offloaded weights come to new addresses in each call."""
    places = {*getattr(model, "hf_device_map", {}).values()}
    is_offloaded = len(places) > 1 and bool(places & {"cpu", "disk"})
    return not (is_offloaded or is_fsdp_managed_module(model) or is_deepspeed_zero3_enabled())


def counts_in_python(cache: Cache) -> bool:
    """Whether masks and positions that are made from the cache depend on a Python number that follows its length."""
    return any(issubclass(kind, StaticSlidingWindowLayer) for kind in {*map(type, cache.layers)})


def _has_moved(cache: Cache) -> bool:
    """Whether the keys are new since the last call. Beam search replaces every layer's, so the first will do."""
    keys = next((own["keys"] for own in map(vars, cache.layers) if own.get("keys") is not None), None)
    return keys is not None and not marks.has_static_address(keys)


def mark_static(cache: Cache) -> None:
    """A static cache does this itself when it allocates, but not inside a graph."""
    for layer in (layer for part in parts(cache) if part.is_compileable for layer in part.layers):
        for tensor in plain_tensors(layer) + (layer.tensors() if isinstance(layer, QuantizedLayer) else []):
            marks.mark_static_address(tensor)


def mark_growing(cache: Cache, arguments: Mapping[str, Any]) -> None:
    """Marks a step's lengths as varying. Dynamo would first compile a step for this length alone."""
    growing = parts(cache)[0]
    layers = (layer for layer in growing.layers if isinstance(layer, DynamicLayer))
    for tensor in (tensor for layer in layers for tensor in (layer.keys, layer.values)):
        if tensor is not None and tensor.dim() == 4 and not marks.mark_varying(tensor, 2):
            break  # Marked tensors come from a step that already serves all lengths.
    mask = arguments.get("decoder_" * (growing is not cache) + "attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] != growing.get_max_length():
        marks.mark_varying(mask, 1)


def with_varying_lengths(cache: Cache) -> contextlib.AbstractContextManager[None]:
    """Sliding-window layers count their tokens in Python. A step that is compiled inside serves every count."""
    if any(parts(cache)[0].is_sliding):
        return marks.varying_numbers(r".*\]\.cumulative_length(_int)?$")
    return contextlib.nullcontext()
