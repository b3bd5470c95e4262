"""Puts matches into the graph without changing what the rest of it sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import context, eager, fake_tensors, pytree, symints
from fusion_backend._torch.fx_nodes import example, example_or_body
from fusion_backend._torch.modes import modes_by_node
from fusion_backend.matching import prefilter
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Match
from fusion_backend.matching.trace import Trace, reads_storage, run, tensors_of
from fusion_backend.matching.unfusable import Unfusable

_MAY_ALIAS = {"reshape", "reshape_as", "flatten", "contiguous", "to"}


@dataclass(frozen=True)
class Patch:
    replaced: dict[fx.Node, fx.Node]  # old nodes, and what stands for each
    created: list[fx.Node]
    inside: set[fx.Node]  # the old code
    dtypes: list[torch.dtype]  # those that the old code computes in


class Surgery:
    """Replaces the matches of one search. Each is built against the graph as it was searched."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._replacements: dict[fx.Node, fx.Node] = {}
        self._writes: set[fx.Node] = set()

    def add(self, match: Match) -> Patch:
        """Builds the match's new code, or raises and leaves the graph as it was."""
        builder = Builder(match.at)
        try:
            builder.set_grad_enabled(match.at.position <= self._trace.last_with_gradients)
            results = match.build(builder)
            if any(value.node in self._replacements for value in results):
                raise Unfusable("it overlaps another fused region.")
            replacements = {
                value.node: _conformed(builder, value, new).node for value, new in results.items()
            }
            builder.set_grad_enabled(self._trace.modes[match.at.node].grad)
            writes = {value.node for value in match.writes}
            written = [arg for node in writes for arg in node.all_input_nodes]
            region = _region([*replacements, *written], builder.used, self._trace)
            inside = {node for node in region - builder.used if self._trace.is_pure(node)}
            self._check_place(match.at.node, inside | writes)
        except Exception:
            builder.undo()
            raise
        _guard_assumptions(builder, region)
        self._replacements |= replacements
        self._writes |= writes
        dtypes = [tensor.dtype for node in region - builder.used for tensor in tensors_of(node)]
        return Patch(replacements, builder.created, inside, dtypes)

    @functools.cached_property
    def _places(self) -> dict[fx.Node, context.Place]:
        return context.places(self._trace.nodes)

    def _check_place(self, at: fx.Node, inside: Iterable[fx.Node]) -> None:
        """The new code runs where `at` does, so all the work that it takes over must have run there too."""
        places = {self._places[node] for node in inside if not self._trace.is_view(node)} | {self._places[at]}
        if len({place.stream for place in places}) > 1:
            raise Unfusable("it spans two streams. Run all of it on one to fuse.")
        if len({place.memory_pool for place in places}) > 1:
            raise Unfusable("it spans two memory pools. Allocate all of it from one to fuse.")
        if len(places) > 1:
            raise Unfusable(
                "streams are synchronised in the middle of it. Do that before or after it to fuse."
            )

    def finish(self) -> bool:
        """Switches every use over and drops the nodes that this leaves unused. Says if anything changed."""
        for old, new in self._replacements.items():
            old.replace_all_uses_with(new)
        # A Dynamo graph has side effects that FX cannot see, so general dead-code elimination is unsafe.
        orphans = {*self._replacements, *self._writes}
        for write in self._writes:
            write.replace_all_uses_with(write.all_input_nodes[0])
        for node in reversed(self._trace.nodes):
            if node in orphans and not node.users and (node in self._writes or self._trace.is_pure(node)):
                orphans.update(node.all_input_nodes)
                node.graph.erase_node(node)
        if self._replacements:
            self._renew_aliases()
        return bool(self._replacements or self._writes)

    def _renew_aliases(self) -> None:
        """Gives the views of each new value examples in its memory, so that later searches see a write through one."""
        stale = {fake_tensors.storage(example(old)) for old in self._replacements}
        moved = set(self._replacements.values())
        graph = next(iter(moved)).graph
        for node, modes in modes_by_node(graph, self._trace.modes[self._trace.nodes[0]]).items():
            fakes = [] if moved.isdisjoint(node.all_input_nodes) else tensors_of(node)
            if not stale.isdisjoint(map(fake_tensors.storage, fakes)):
                with fake_tensors.faking(fakes, modes):
                    node.meta["example_value"] = run(node, example_or_body)
                moved.add(node)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost. Those of size 1 keep their place."""
    dims = [dim for dim, size in enumerate(tensor.shape) if eager.hint(size) != 1]
    by_stride = iter(sorted(dims, key=lambda dim: -eager.typical(tensor.stride(dim))))
    return [next(by_stride) if dim in dims else dim for dim in range(tensor.dim())]


def _conformed(builder: Builder, value: Value, new: Any) -> Any:
    """`new` with the strides, ownership and `requires_grad` of the value that it replaces."""
    if (value.is_view and not value.is_slice) or value.position < builder.at.position:
        raise ValueError(f"a match cannot replace {value}: it is a view, or it comes before the match")
    if value.is_view and not is_only_read(value):
        raise Unfusable(
            f"`{value.name}` ({value.source}) is a slice of a larger result, and it is returned, or goes to a call "
            "that may modify it in place or see its strides. Pass on a copy of it to fuse."
        )
    ours, theirs = example(new.node), value.fake
    if not isinstance(ours, torch.Tensor) or _describe(ours) != _describe(theirs):
        found = _describe(ours) if isinstance(ours, torch.Tensor) else type(ours).__name__
        raise Unfusable(
            f"the replacement returns {found} where the code it replaces gives {_describe(theirs)}."
        )
    if ours.requires_grad and not theirs.requires_grad:
        new = new.detach()
    order = memory_order(theirs)
    borrowed = fake_tensors.storage(ours) in {
        fake_tensors.storage(t) for node in builder.used for t in tensors_of(node)
    }
    if value.is_view:
        # Whatever `view` of the slice was possible is also possible of a dense tensor in its order.
        new = new.permute(order).contiguous().permute([order.index(dim) for dim in sorted(order)])
    is_shared = borrowed and fake_tensors.storage(ours) not in builder.given_up
    must_last = ours.requires_grad and value.is_overwritten  # The backward pass may need it as it is now.
    if is_shared or must_last or (not value.is_view and _steps(ours) != _steps(theirs)):
        new = new.permute(order).clone(memory_format=torch.contiguous_format)
        new = new.permute([order.index(dim) for dim in sorted(order)])
    return new


def is_only_read(view: Value) -> bool:
    """Whether nothing could tell a slice from a dense copy of it.

    A `reshape` or a `contiguous` that copies the slice might return that copy itself, so their results count too.
    """
    trace, pending = view.graph.trace, [view.node]
    for node in pending:
        if trace.is_written(node) or any(user.op == "output" for user in node.users):
            return False
        for user in node.users:
            operations = trace.operations(user)
            if reads_storage(user) or (
                trace.is_view(user) and not (operations and operations <= prefilter.MOVES)
            ):
                return False
            if trace.is_view(user) or (operations & _MAY_ALIAS and example(user).dtype == view.dtype):
                pending.append(user)
    return True


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {[eager.hint(size) for size in tensor.shape]} on {tensor.device}"


def _steps(tensor: torch.Tensor) -> list[int]:
    return [
        eager.hint(step)
        for step, size in zip(tensor.stride(), tensor.shape, strict=True)
        if eager.hint(size) != 1
    ]


def _guard_assumptions(builder: Builder, region: Iterable[fx.Node]) -> None:
    """The new code has Python floats built in, and the sizes that the search took as static."""
    graph, trace = builder.at.graph, builder.at.graph.trace
    for size, n, _ in trace.folded_batches.values():
        symints.guard_value(size % n == 0)
    for node in region:
        numbers = [size for tensor in tensors_of(node) for size in tensor.shape]
        if node not in builder.used and (recording := trace.recording(node)):
            numbers += pytree.tree_leaves([call.arguments for call in recording.calls])
        for number in numbers:
            if isinstance(number, torch.SymFloat) and eager.hint(number) is not None:
                symints.guard_value(number)
            for size, _ in graph.assumptions(number).values():
                symints.guard_value(size)


def _region(results: Iterable[fx.Node], inputs: set[fx.Node], trace: Trace) -> set[fx.Node]:
    def earlier(node: fx.Node) -> list[fx.Node]:
        return node.all_input_nodes if node not in inputs and trace.is_pure(node) else []

    return set(prefilter.nearby(results, earlier, math.inf))
