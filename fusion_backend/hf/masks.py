"""Moves the making of a decode step's masks into its graph.

Over a static cache, `generate` makes them ahead with a dozen eager kernels, while the GPU waits for the step.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel, StaticCache
from transformers.masking_utils import create_masks_for_generate

from fusion_backend._torch.hooks import has_forward_hooks
from fusion_backend.hf import steps

# The kinds of layer whose masks are the same if the padding mask is filled up with zeros.
_ATTENDING = {"full_attention", "sliding_attention", "hybrid", "hybrid_sliding"}
_KINDS = _ATTENDING | {"linear_attention", "conv"}


@dataclass
class DeferredMasks:
    """Stands for a step's masks between `generate` and the model."""

    arguments: dict[str, Any]  # of `create_masks_for_generate`
    cache_name: str  # The model gets the cache too, and Dynamo would guard it twice.


def with_masks(
    forward: Callable[..., Any], /, *args: Any, attention_mask: DeferredMasks, **kwargs: Any
) -> Any:
    name = attention_mask.cache_name
    masks = create_masks_for_generate(**attention_mask.arguments, **{name: kwargs[name]})
    return forward(*args, attention_mask=masks, **kwargs)


class MaskMaker:
    """Takes the place of `create_masks_for_generate`, in a model that has none of its own."""

    def __init__(self, model: PreTrainedModel, forward: Callable[..., Any]) -> None:
        """`forward` is the one that knows `DeferredMasks`."""
        self._model, self._forward = model, forward
        self._config = model.config.get_text_config()
        kinds = set(getattr(self._config, "layer_types", None) or ["full_attention"])
        self._knows_layers = kinds <= _KINDS and bool(kinds & _ATTENDING)

    def __call__(self, **arguments: Any) -> Any:
        name = "cache" if "cache" in arguments else "past_key_values"
        if not (isinstance(cache := arguments.get(name), StaticCache) and self._defers(cache, arguments)):
            return create_masks_for_generate(**arguments)
        if (padding := arguments["attention_mask"]) is not None:
            padding = _filled_up(padding, cache.get_max_length())
        own = {"config": self._config, "inputs_embeds": arguments["inputs_embeds"], "attention_mask": padding}
        return DeferredMasks(own, name)

    def _defers(self, cache: StaticCache, arguments: dict[str, Any]) -> bool:
        like = arguments["inputs_embeds"]
        return (
            self._knows_layers
            and like.shape[1] == 1
            and self._is_unseen()
            and self._config._attn_implementation in ("sdpa", "eager")
            and arguments.get("block_sequence_ids") is None
            and not steps.counts_in_python(cache)
            and isinstance(length := cache.get_seq_length(), Tensor)
            and length.device == like.device
        )

    def _is_unseen(self) -> bool:
        """Whether no other code gets the masks on their way to `forward`."""
        model = self._model
        prepare = getattr(model.prepare_inputs_for_generation, "__func__", None)
        is_stock = prepare is GenerationMixin.prepare_inputs_for_generation
        return (
            is_stock
            and model.forward is self._forward
            and not has_forward_hooks(model)
            and _is_for_generate()
        )


def _is_for_generate() -> bool:
    """A user's own loop may also call `prepare_inputs_for_generation`, and give the masks to any model."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and not module.startswith("transformers."):
            return False
        if frame.f_code.co_name == "generate":
            return True
    return False


def _filled_up(padding: Tensor, capacity: int) -> Tensor:
    """In one size for every step, and in bytes, which attention reads faster than `generate`'s int64."""
    whole = padding.new_zeros((len(padding), capacity), dtype=torch.bool)
    whole[:, : padding.shape[1]] = padding[:, :capacity]
    return whole
