"""A pattern's arguments, with each list of tensors taken apart: the search knows only single tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion_backend._torch import fake_tensors, pytree


class Signature:
    def __init__(self, name: str, example_inputs: Callable[[], Sequence[Any]]) -> None:
        given = fake_tensors.as_fakes(example_inputs)
        self._given = [given] if isinstance(given, torch.Tensor) else list(given)
        self.examples: list[Any] = []
        self.labels: list[str] = []  # what an error calls each
        for at, arg in enumerate(self._given):
            items = arg if _is_list(arg) else [arg]
            if any(_has_tensors(item) and not isinstance(item, torch.Tensor) for item in items):
                raise ValueError(
                    f"argument {at} of the pattern {name!r} is a {type(arg).__name__} that nests tensors. "
                    "Pass them one by one, or as a flat list."
                )
            self.examples += items
            self.labels += [f"argument {at}" + f"[{n}]" * _is_list(arg) for n in range(len(items))]

    def flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, taking arguments that are laid out as `examples`."""

        def call(*args: Any) -> Any:
            rest = iter(args)
            return function(
                *(
                    type(own)([next(rest) for _ in own]) if _is_list(own) else next(rest)
                    for own in self._given
                )
            )

        return call


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value))


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple) and _has_tensors(value)
