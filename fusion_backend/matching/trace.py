"""What each node of a Dynamo graph does, and which moves and removals are safe."""

from __future__ import annotations

import bisect
import collections
import functools
import logging
import operator
import re
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import dynamo, eager
from fusion_backend._torch.dynamo import Modes, Recording, example
from fusion_backend.ir.index import Expr
from fusion_backend.matching import rules  # noqa: F401  (fills RULES)
from fusion_backend.matching.array import RULES

log = logging.getLogger(__name__)

# Methods after which a tensor's gradient is observed, or its identity matters.
_OBSERVERS = {"register_hook", "retain_grad", "requires_grad_", "detach_"}


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [t for t in dynamo.leaves(example(node)) if dynamo.is_fake(t)]


def source_of(node: fx.Node) -> str:
    """The `file:line` of the innermost frame outside PyTorch that made `node`."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    theirs = [frame for frame in frames if not frame[0].startswith(f"{torch.__path__[0]}/")] or frames
    return ":".join(theirs[-1]) if theirs else "unknown:0"


class Trace:
    """A snapshot of one graph.

    Mutation is tracked by storage. A storage's version at a node is the number of writes to it
    before that node, and two reads see the same data only if they see the same version.
    """

    def __init__(self, graph: fx.Graph, modes: Modes, earlier: Trace | None = None) -> None:
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.modes = dynamo.modes_by_node(graph, modes)
        self.recordings: dict[fx.Node, Recording] = {}
        self.pure: set[fx.Node] = set()  # nodes that matter only through their result
        self._fakes = next((fakes for node in self.nodes if (fakes := tensors_of(node))), [])
        self._inputs = {node: [id(example(arg)) for arg in node.all_input_nodes] for node in self.nodes}
        self._writes: dict[int, list[int]] = collections.defaultdict(list)
        self._aliases: dict[int, list[fx.Node]] = collections.defaultdict(list)
        self._untrusted: set[int] = set()
        for node in self.nodes:
            unchanged = earlier and node in earlier.recordings and earlier._inputs[node] == self._inputs[node]
            self._study(node, earlier.recordings[node] if earlier and unchanged else None)
            for tensor in tensors_of(node):
                self._aliases[dynamo.storage(tensor)].append(node)
        self.size_sources = self._size_sources()

    def version(self, node: fx.Node, at: fx.Node | None = None) -> int:
        """The version of `node`'s data just before `at`, or else just after `node` itself."""
        position = self.position[node] + 1 if at is None else self.position[at]
        return sum(bisect.bisect_left(self._writes[dynamo.storage(t)], position) for t in tensors_of(node))

    @functools.cached_property
    def trains(self) -> bool:
        """Whether anything that the graph computes needs a gradient."""
        computed = (node for node in self.nodes if node.op != "placeholder" and self.modes[node].grad)
        return any(tensor.requires_grad for node in computed for tensor in tensors_of(node))

    def is_input(self, node: fx.Node) -> bool:
        """Whether `node`'s memory comes from outside the graph."""
        owners = (self._aliases[dynamo.storage(tensor)][0] for tensor in tensors_of(node))
        return any(owner.op in ("placeholder", "get_attr") for owner in owners)

    def is_written(self, node: fx.Node) -> bool:
        """Whether anything in the graph may change `node`'s data or shape."""
        return not self.trusts(node) or self.version(node, self.nodes[-1]) > 0

    def trusts(self, node: fx.Node) -> bool:
        """Whether the example's sizes and strides hold for all of the graph, and no hook watches it."""
        return not any(dynamo.storage(tensor) in self._untrusted for tensor in tensors_of(node))

    def is_view(self, node: fx.Node) -> bool:
        """Whether `node` returns another's memory without writing to it."""
        theirs = {dynamo.storage(t) for arg in node.all_input_nodes for t in tensors_of(arg)}
        if self.is_element(node):
            return self.is_view(node.all_input_nodes[0])
        writes = node in self.recordings and self.recordings[node].written
        return not writes and any(dynamo.storage(tensor) in theirs for tensor in tensors_of(node))

    @staticmethod
    def is_element(node: fx.Node) -> bool:
        """Whether `node` takes one item of another node's tuple."""
        takes = node.target in (operator.getitem, getattr) and isinstance(node.args[0], fx.Node)
        return takes and isinstance(example(node.all_input_nodes[0]), tuple | list)

    def consumers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that use `node`'s data, directly or through views, and whose own result is used."""
        found: list[fx.Node] = []
        pending = [node]
        while pending:
            for user in pending.pop().users:
                if user in self._live and not dynamo.is_shape_query(user):
                    (pending if user in self.pure and self.is_view(user) else found).append(user)
        return found

    @functools.cached_property
    def _live(self) -> set[fx.Node]:
        live: set[fx.Node] = set()
        for node in reversed(self.nodes):
            if node not in self.pure or any(
                user in live and not dynamo.is_shape_query(user) for user in node.users
            ):
                live.add(node)
        return live

    def _study(self, node: fx.Node, recording: Recording | None) -> None:
        if node.op in ("placeholder", "get_attr", "output") or dynamo.is_shape_query(node):
            return
        if self.is_element(node):
            self.pure.add(node)
            return
        inputs = [tensor for arg in node.all_input_nodes for tensor in tensors_of(arg)]
        if dynamo.target_name(node) in _OBSERVERS:
            self._untrusted.update(map(dynamo.storage, inputs))
        elif not inputs and not tensors_of(node):
            return
        if (recording := recording or self._record(node)) is None:
            self._write(node, inputs)
            return
        self.recordings[node] = recording
        if recording.reshaped:
            self._untrusted.update(map(dynamo.storage, recording.written))
        ours = {dynamo.storage(tensor) for tensor in inputs}
        written = [tensor for tensor in recording.written if dynamo.storage(tensor) in ours]
        if recording.repeatable and tensors_of(node) and (not written or self._take_over(node, written)):
            self.pure.add(node)
        self._write(node, written)

    def _write(self, node: fx.Node, tensors: list[torch.Tensor]) -> None:
        for storage in set(map(dynamo.storage, tensors)):
            self._writes[storage].append(self.position[node])

    def _record(self, node: fx.Node) -> Recording | None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
        values = dynamo.leaves([example(arg) for arg in node.all_input_nodes])
        if not dynamo.is_pytorch_call(node) or dynamo.target_name(node) in _OBSERVERS or not self._fakes:
            return None
        if any(v is None or (isinstance(v, torch.Tensor) and not dynamo.is_fake(v)) for v in values):
            return None
        if dynamo.target_name(node) in ("item", "tolist"):
            return Recording()
        try:
            return dynamo.record(
                lambda: dynamo.call_node(node, args, kwargs), self._fakes, self.modes[node], RULES
            )
        except Exception as error:  # Whatever the node is, Inductor will compile it as it stands.
            log.debug("cannot replay %s: %s", node.format_node(), error)
            return None

    def _take_over(self, node: fx.Node, written: list[torch.Tensor]) -> bool:
        """Whether an in-place op is seen only through its result, once later uses of its target use that."""
        target = node.args[0] if node.args else None
        if not isinstance(target, fx.Node) or any(
            t is not example(target) for t in [*written, example(node)]
        ):
            return False
        aliases, here = self._aliases[dynamo.storage(written[0])], self.position[node]
        same = [alias for alias in aliases if example(alias) is example(target)]
        others = [alias for alias in aliases if alias not in same]
        if any(
            alias not in self.pure or self.modes[alias].grad != self.modes[node].grad for alias in aliases
        ):
            return False
        if any(self.position[user] > here for alias in others for user in alias.users):
            return False
        for alias in same:
            for user in [user for user in alias.users if self.position[user] > here]:
                user.replace_input_with(alias, node)
        return True

    def _size_sources(self) -> dict[Expr, tuple[fx.Node, int | None]]:
        """For each symbol, the first node that is it, or that has it as the size of a dimension."""
        sources: dict[Expr, tuple[fx.Node, int | None]] = {}
        for node in self.nodes:
            value: Any = example(node)
            sizes = enumerate(value.shape) if dynamo.is_fake(value) and self.trusts(node) else [(None, value)]
            for dim, size in sizes:
                if isinstance(size, torch.SymInt) and eager.as_expr(size).is_Symbol:
                    sources.setdefault(eager.as_expr(size), (node, dim))
        return sources
