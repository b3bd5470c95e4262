"""Gathers the labels of all the code that chooses words into one table, `[label, token]`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.lowerings.linear_log_softmax.tiles import MOST_LABELS
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.linear_log_softmax.readers import TOO_MANY_LABELS, Choice


class Labels:
    """Choices for different tokens, as a loop over the batch makes, share their rows of the table."""

    def __init__(self, choices: Mapping[Choice, Buffer]) -> None:
        self._choices, self.count = choices, 0
        self.first: dict[Buffer, int] = {}  # each choice's first row, by its placeholder
        sharing: dict[int, list[Choice]] = {}
        for choice, buffer in choices.items():
            free = (row for row, others in sharing.items() if all(_may_share(choice, own) for own in others))
            row = self.first[buffer] = next(free, self.count)
            sharing.setdefault(row, []).append(choice)
            self.count = max(self.count, row + choice.count)
        if self.count > MOST_LABELS:
            raise Unfusable(TOO_MANY_LABELS)

    def table(self, builder: Builder, tokens: Expr) -> Any:
        """A token that nothing chooses for has the label 0."""
        zero = builder.tensor(tm.const(0, torch.int64), [])
        # Inductor mistranslates a put into an `expand`.
        table = zero.new_zeros([builder.size(self.count * tokens)])
        for choice, buffer in self._choices.items():
            place = tm.index(ix.simplify((self.first[buffer] + choice.which) * tokens + choice.token))
            axes = [*ix.by_name(place.free), ix.ZERO]
            table = table.index_put((builder.tensor(place, axes),), builder.tensor(choice.label, axes))
        return table.view(self.count, -1)


def _may_share(a: Choice, b: Choice) -> bool:
    (a_first, a_last), (b_first, b_last) = ix.bounds(a.token), ix.bounds(b.token)
    return a.count == b.count and bool((b_first - a_last).is_positive or (a_first - b_last).is_positive)
