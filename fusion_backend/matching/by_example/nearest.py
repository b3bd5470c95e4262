"""For a user's pattern that matches nothing: the code that is most like it, and where that first differs.

The two are laid side by side as ATen calls, from their results backwards. Casts, and views that keep all elements,
are left out.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend._torch import aten_calls, eager, fx_nodes, pytree
from fusion_backend.matching.by_example.formula import Formula
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.lifting.array import MOVES
from fusion_backend.matching.match import Nearest

_MOST_SKIPPED = 2  # calls in a row that only one side has
_COMMUTING = {"add", "mul", "maximum", "minimum"}
_REORDERING = {"cat", "stack", "gather", "index", "index_select", "flip"}
_SEVERAL = (
    "it has the operations of one of the pattern's results. Each of them must be computed from the same arguments, "
    "with no write to those in between, and be used."
)
_OTHERWISE = "it has the pattern's operations, but other views or casts between them, or other operands."


@dataclass(frozen=True, eq=False)
class _Step:
    name: str
    operands: tuple[_Step | None, ...]  # None for an argument of the pattern, or an input of the graph
    settings: dict[str, Any]
    value: Value | None  # None in the pattern

    @functools.cached_property
    def calls(self) -> int:
        """The score of code that is just like it."""
        return 1 + sum(operand.calls for operand in self.operands if operand)


@dataclass(frozen=True)
class _Likeness:
    score: float = 0.0
    differences: tuple[tuple[int, str], ...] = ()  # each after its position in the graph

    def __add__(self, other: _Likeness) -> _Likeness:
        return _Likeness(self.score + other.score, self.differences + other.differences)


def nearest(formula: Formula, graph: Graph) -> Nearest | None:
    """None unless some code has half of the pattern's calls."""
    wanted = _steps(formula.example_calls, {}, None)[formula.anchors[0].index]
    steps: dict[Any, _Step | None] = {}
    for value in graph:
        if (recording := graph.trace.recording(value.maker)) is not None:
            known = {id(operand.fake): steps.get(operand.node) for operand in value.operands}
            results = zip(
                pytree.tree_leaves(fx_nodes.example(value.maker)),
                _steps(recording, known, value),
                strict=False,
            )
            steps[value.node] = next((step for result, step in results if result is value.fake), None)
    if wanted is None:
        return None
    compare = _Comparison([formula.examples[at] for at in formula.numbers]).of
    scored = [(compare(wanted, step, 0), step.value) for step in dict.fromkeys(steps.values()) if step]
    best, at = max(scored, key=lambda pair: pair[0].score, default=(_Likeness(), None))
    if at is None or 2 * best.score < wanted.calls:
        return None
    _, difference = min(best.differences, default=(0, _SEVERAL if formula.terms[1:] else _OTHERWISE))
    return Nearest(at, f"it matches nothing. The nearest code ends here, and {difference}")


def _steps(
    recording: aten_calls.Recording, known: dict[int, _Step | None], value: Value | None
) -> list[_Step | None]:
    """The step that gives each of the recording's results. `known` has those of its inputs, by `id`."""
    for call in recording.calls:
        tensors = [leaf for leaf in pytree.tree_leaves(call.arguments) if isinstance(leaf, torch.Tensor)]
        operands = tuple(known.get(id(tensor)) for tensor in tensors)
        settings = {name: own for name, own in call.arguments.items() if _is_plain(own)}
        if tensors and settings.get("dim") is not None:  # counted from the last, whatever the rank
            rank = max(tensors[0].dim(), 1)
            settings["dim"] = [dim % rank - rank for dim in pytree.tree_leaves(settings["dim"])]
        name = call.name.removesuffix("_")
        if name not in MOVES - _REORDERING:
            step: _Step | None = _Step(name, operands, settings, value)
        elif operands[0] and _count(pytree.tree_leaves(call.result)[0]) < _count(tensors[0]):
            step = _Step("slice", operands[:1], {}, value)
        else:
            step = operands[0]
        known |= dict.fromkeys(map(id, pytree.tree_leaves(call.result)), step)
    return [known.get(id(result)) for result in pytree.tree_leaves(recording.result)]


def _count(tensor: torch.Tensor) -> int:
    return eager.typical(tensor.numel())


def _is_plain(argument: Any) -> bool:
    return all(leaf is None or type(leaf) in (bool, int, float, str) for leaf in pytree.tree_leaves(argument))


class _Comparison:
    def __init__(self, captured: Sequence[float]) -> None:
        self._captured = captured
        self.of = functools.cache(self._of)

    def _of(self, wanted: _Step | None, found: _Step | None, skipped: int) -> _Likeness:
        if wanted is None:
            return _Likeness()
        if found is None:
            return _Likeness(-0.25, ((-1, f"it lacks the pattern's `{wanted.name}`."),))
        pairs = itertools.permutations(found.operands) if found.name in _COMMUTING else [found.operands]
        below = _best(
            sum((self.of(*pair, 0) for pair in zip(wanted.operands, own, strict=False)), _Likeness())
            for own in pairs
        )
        if wanted.name == found.name:
            return below + self._settings(wanted, found)
        options = [
            below + _differing(found, f"calls `{found.name}` where the pattern calls `{wanted.name}`.")
        ]
        if skipped < _MOST_SKIPPED:
            extra = _differing(found, f"calls `{found.name}`, which the pattern does not.", -0.25)
            missing = _differing(found, f"lacks the pattern's `{wanted.name}` after it.")
            options += [self.of(wanted, own, skipped + 1) + extra for own in found.operands if own]
            options += [self.of(own, found, skipped + 1) + missing for own in wanted.operands if own]
        return _best(options)

    def _settings(self, wanted: _Step, found: _Step) -> _Likeness:
        for name, own in wanted.settings.items():
            theirs = found.settings.get(name, own)
            is_captured = type(own) is not bool and own in self._captured
            if theirs != own and not is_captured and name not in ("keepdim", "equation", "normalized_shape"):
                return _differing(
                    found, f"calls `{found.name}` with {name}={theirs}, and the pattern with {own}.", 0.75
                )
        return _Likeness(1.0)


def _differing(step: _Step, text: str, score: float = 0.0) -> _Likeness:
    assert step.value is not None
    return _Likeness(
        score, ((step.value.position, f"it first differs at {step.value.source}, which {text}"),)
    )


def _best(options: Iterable[_Likeness]) -> _Likeness:
    return max(options, key=lambda option: option.score)
