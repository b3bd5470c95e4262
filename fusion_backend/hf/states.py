"""The states that a cache keeps as they are: those of convolutions, recurrences and indexers.

`transformers` has a class for each kind of layer, and its code updates them.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from fusion_backend._torch.pytree import tree_leaves, tree_map_only
from fusion_backend.hf.layers import QuantizedLayer, selected


def plain_tensors(layer: object) -> list[Tensor]:
    """All that a layer of any kind holds, but for its quantised keys and values."""
    return [value for value in tree_leaves(vars(layer)) if isinstance(value, Tensor)]


def select_samples(layer: object, indices: Tensor) -> None:
    """Keeps these samples of the plain tensors. Counters have no batch, and every state has it first."""

    def select(state: Tensor) -> Tensor:
        return selected(state, indices) if state.dim() > 1 else state

    vars(layer).update(tree_map_only(Tensor, select, vars(layer)))


@functools.cache
def with_states(quantised: type[QuantizedLayer], stock: Any) -> type[QuantizedLayer]:
    """A layer with the keys and values of `quantised`, and the other states of the `StaticLayer` class `stock`.

    It derives from both, because `transformers` goes by a layer's type.
    """

    class LayerWithStates(quantised, stock):  # type: ignore[valid-type, misc]
        _layer_type = None  # A subclass that has one takes the place of `stock` in every other cache.

        def __reduce__(self) -> tuple[Any, ...]:
            return _blank, (quantised, stock), vars(self)

        @property
        def is_croppable(self) -> bool:
            return quantised.is_croppable and super(QuantizedLayer, self).is_croppable  # type: ignore[misc]

        def get_max_length(self) -> int:
            return self.max_cache_len

        def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:
            (stock if states else quantised).lazy_initialization(self, *keys_and_values, **states)

        def reset(self) -> None:
            quantised.reset(self)
            is_initialized, self.is_initialized = self.is_initialized, False  # type: ignore[has-type]
            stock.reset(self)  # It would dequantise the keys to clear them.
            self.is_initialized = is_initialized

        def crop(self, tokens_to_remove: int) -> None:
            """Only some releases' layers take the tokens off the length themselves."""
            length = self.cumulative_length + tokens_to_remove
            stock.crop(self, tokens_to_remove)
            self.cumulative_length.copy_(length)

    return LayerWithStates


def _blank(quantised: Any, stock: Any) -> QuantizedLayer:
    return object.__new__(with_states(quantised, stock))
