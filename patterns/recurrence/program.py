"""What replaces the function: holes on its arguments, one recurrence, and holes on its results.

Every value here has the dimensions `[batch, length, *features]`, with size 1 where it has no batch or no length.
So one program serves all sizes, whether the function applied a hole to the sequence, to a chunk or to a token.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.patterns.recurrence.tape import Step

Piece = tuple[int, int]  # a size, and its step through the flattened features
Dim = tuple[Piece, ...]  # the pieces that one dimension merges, outermost first


@dataclass(frozen=True, eq=False)
class HoleNode:
    shape: tuple[int, ...]  # of its features
    dtype: torch.dtype

    @property
    def sources(self) -> Sequence[HoleNode]:
        return ()

    @functools.cached_property
    def ancestry(self) -> frozenset[HoleNode]:
        """Itself, and all that it is computed from."""
        return frozenset([self]).union(*(source.ancestry for source in self.sources))


@dataclass(frozen=True)
class View:
    """Features of a hole, rearranged. A step of 0 repeats them."""

    hole: HoleNode
    offset: int
    dims: tuple[Dim, ...]

    @staticmethod
    def whole(hole: HoleNode) -> View:
        steps = [math.prod(hole.shape[at + 1 :]) for at in range(len(hole.shape))]
        return View(hole, 0, tuple(merged([piece]) for piece in zip(hole.shape, steps, strict=True)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.dims))

    @functools.cached_property
    def _cut(self) -> tuple[Piece, list[int], list[Piece], list[Piece]] | None:
        """A window on the features, a grid to reshape it to, what to keep in each dimension, and the pieces."""
        pieces = sorted(
            (piece for dim in self.dims for piece in dim if piece[1]), key=lambda piece: -piece[1]
        )
        total = math.prod(self.hole.shape)
        for start, length in ((0, total), (self.offset, math.prod(pieces[0]) if pieces else 1)):
            edges = [length, *(step for _, step in pieces), 1]
            if start + length > total or any(a % b for a, b in itertools.pairwise(edges)):
                continue
            grid = [a // b for a, b in itertools.pairwise(edges)]
            corner = [(self.offset - start) // step % n for step, n in zip(edges[1:], grid, strict=True)]
            kept = list(zip(corner, [*(size for size, _ in pieces), 1], strict=True))
            if all(first + count <= n for (first, count), n in zip(kept, grid, strict=True)):
                return (start, length), grid, kept, pieces
        return None

    @property
    def is_possible(self) -> bool:
        """Whether reshapes, slices and a permutation can make it."""
        return self._cut is not None

    def of(self, tensor: Any) -> Any:
        """The view, given the hole's tensor or FX proxy."""
        if self == View.whole(self.hole):
            return tensor
        assert self._cut is not None
        (start, length), grid, kept, pieces = self._cut
        tokens = tensor.shape[0], tensor.shape[1]
        if length < math.prod(self.hole.shape):
            tensor = tensor.flatten(2).narrow(2, start, length)
        tensor = tensor.reshape(*tokens, *grid)
        for dim, ((first, count), size) in enumerate(zip(kept, grid, strict=True)):
            tensor = tensor if count == size else tensor.narrow(2 + dim, first, count)
        wanted = [piece for dim in self.dims for piece in dim]
        tensor = tensor.permute(0, 1, *(2 + pieces.index(p) for p in wanted if p[1]), 2 + len(pieces))
        if not all(step for _, step in wanted):
            tensor = tensor.reshape(*tokens, *(size if step else 1 for size, step in wanted))
            tensor = tensor.expand(-1, -1, *(size for size, _ in wanted))
        return tensor.reshape(*tokens, *self.shape)


def size_of(dim: Dim) -> int:
    return math.prod(size for size, _ in dim)


def merged(pieces: Sequence[Piece]) -> Dim:
    """The shortest form of these pieces."""
    dim: list[Piece] = []
    for size, step in pieces:
        if dim and dim[-1][1] == size * step:
            dim[-1] = dim[-1][0] * size, step
        elif size > 1:
            dim.append((size, step))
    return tuple(dim)


@dataclass(frozen=True, eq=False)
class ArgumentNode(HoleNode):
    position: int
    batch: int | None  # which of its dimensions that is
    time: int | None


@dataclass(frozen=True, eq=False)
class Constant(HoleNode):
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class Applied(HoleNode):
    """A step of the function, pointwise or along features."""

    step: Step
    operands: tuple[View, ...]

    @property
    def sources(self) -> Sequence[HoleNode]:
        return [operand.hole for operand in self.operands]


@dataclass(frozen=True, eq=False)
class Negated(HoleNode):
    source: HoleNode

    @property
    def sources(self) -> Sequence[HoleNode]:
        return [self.source]


@dataclass(frozen=True, eq=False)
class Logarithm(HoleNode):
    """Of a factor for which `logarithms.has_one` holds."""

    factor: Applied

    @property
    def sources(self) -> Sequence[HoleNode]:
        return [self.factor]


@dataclass(frozen=True)
class Roles:
    """The recurrence's inputs, each with one dimension of heads, then any of channels."""

    heads: int
    delta_rule: bool
    scale: float
    q: View
    k: View
    v: View
    decay: View | None
    beta: View | None
    state: View | None = None

    @property
    def views(self) -> dict[str, View]:
        names = ("q", "k", "v", "decay", "beta", "state")
        return {name: view for name in names if (view := getattr(self, name))}


@dataclass(frozen=True, eq=False)
class Output(HoleNode):
    """The recurrence's result, or its last state."""

    roles: Roles
    is_state: bool

    @property
    def sources(self) -> Sequence[HoleNode]:
        return [view.hole for view in self.roles.views.values()]


@dataclass(frozen=True)
class ReturnedTensor:
    """A tensor that the function returns. Its `view` has size 1 in the place of its batch and its length."""

    view: View
    batch: int | None
    time: int | None
    dtype: torch.dtype


@dataclass(frozen=True)
class RecurrenceProgram:
    roles: Roles
    results: list[ReturnedTensor | None]  # for each leaf of what the function returns

    @property
    def holes(self) -> set[HoleNode]:
        return {hole for result in self.results if result for hole in result.view.hole.ancestry}


class Runner(abc.ABC):
    """Computes holes from the function's tensor arguments: in a trial, or as nodes of a graph."""

    def __init__(self, arguments: Sequence[Any], batch: Any, length: Any) -> None:
        self._arguments, self._batch, self._length = arguments, batch, length
        self._done: dict[HoleNode, Any] = {}
        self._outputs: dict[Roles, Sequence[Any]] = {}

    @abc.abstractmethod
    def constant(self, hole: Constant) -> Any: ...

    @abc.abstractmethod
    def applied(self, hole: Applied) -> Any: ...

    @abc.abstractmethod
    def logarithm(self, factor: Applied) -> Any: ...

    @abc.abstractmethod
    def recurrence(self, roles: Roles, tensors: dict[str, Any]) -> Sequence[Any]:
        """The result and the last state."""

    def view(self, view: View) -> Any:
        return view.of(self.hole(view.hole))

    def hole(self, hole: HoleNode) -> Any:
        if hole not in self._done:
            self._done[hole] = self._computed(hole)
        return self._done[hole]

    def result(self, result: ReturnedTensor) -> Any:
        tensor, rank = self.view(result.view), len(result.view.dims)
        tokens = {result.batch: 0, result.time: 1}
        order = [tokens.get(dim, 2 + dim) for dim in range(rank)]
        rest = [dim for dim in range(rank + 2) if dim not in order]
        return tensor.permute(*order, *rest).squeeze((rank, rank + 1))

    def _computed(self, hole: HoleNode) -> Any:
        match hole:
            case ArgumentNode():
                return self._argument(hole)
            case Constant():
                return self.constant(hole)
            case Applied():
                return self.applied(hole)
            case Negated():
                return -self.hole(hole.source)
            case Logarithm():
                return self.logarithm(hole.factor)
        assert isinstance(hole, Output)
        if hole.roles not in self._outputs:
            self._outputs[hole.roles] = self.recurrence(hole.roles, self._inputs(hole.roles))
        out, state = self._outputs[hole.roles]
        return state.unsqueeze(1) if hole.is_state else out

    def _argument(self, hole: ArgumentNode) -> Any:
        given = [dim for dim in (hole.batch, hole.time) if dim is not None]
        tensor = self._arguments[hole.position]
        tensor = tensor.movedim(given, list(range(len(given)))) if given else tensor
        tensor = tensor.unsqueeze(0) if hole.batch is None else tensor
        return tensor.unsqueeze(1) if hole.time is None else tensor

    def _inputs(self, roles: Roles) -> dict[str, Any]:
        """In the shapes that a `Layer` takes."""
        key_heads = math.lcm(roles.q.shape[0], roles.k.shape[0])
        tensors = {}
        for name, view in roles.views.items():
            repeats = (key_heads if name in ("q", "k") else roles.heads) // view.shape[0]
            tensor = self.view(
                View(view.hole, view.offset, (merged([*view.dims[0], (repeats, 0)]), *view.dims[1:]))
            )
            tensor = tensor.expand(
                self._batch, 1 if name == "state" else self._length, *[-1] * len(view.dims)
            )
            tensors[name] = tensor.squeeze(1) if name == "state" else tensor
        return tensors
