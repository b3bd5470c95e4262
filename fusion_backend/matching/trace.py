"""What each node of a Dynamo graph does, and which moves and removals are safe."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import logging
import operator
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import aten_calls, eager, fake_tensors, fx_nodes, pytree, subclasses, symints
from fusion_backend._torch.aten_calls import AtenCall, Recording
from fusion_backend._torch.fx_nodes import example
from fusion_backend._torch.modes import Modes, modes_by_node
from fusion_backend._torch.pytree import tree_map
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.assignments import assign
from fusion_backend.matching.lifting.array import MOVES, RULES
from fusion_backend.report import users_line

log = logging.getLogger(__name__)

# Methods after which a tensor's gradient is observed, or its identity matters.
_OBSERVERS = {"register_hook", "retain_grad", "requires_grad_", "detach_"}

# A call named after an op with a rule runs that op. These run one of another name.
_SPELLINGS = {
    "truediv": "div", "getitem": "slice", "invert": "bitwise_not", "and_": "bitwise_and", "or_": "bitwise_or",
    **dict.fromkeys(("float", "half", "bfloat16"), "to"),
}  # fmt: skip

# A decomposition may not gather: an embedding's result should not pass for a view of its table.
_GATHERS = {"index", "index_select", "gather"}
# In training it may have only these. At a kink or a pole, its gradient need not be the op's own.
_SMOOTH = {
    "add", "sub", "rsub", "neg", "mul", "square", "sum", "mean", "var", "mm", "bmm", "sigmoid", "tanh", "softplus",
    "erf", "sin", "cos", "scalar_tensor", "full", "zeros", "ones",
}  # fmt: skip


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = example(node)
    return [
        t
        for t in ([value] if isinstance(value, torch.Tensor) else pytree.tree_leaves(value))
        if fake_tensors.is_fake(t)
    ]


def run(node: fx.Node, value: Callable[[fx.Node], Any] = example) -> Any:
    """Makes the call of `node`, on the `value` of each node that it takes."""
    return fx_nodes.call_node(node, *fx.node.map_arg((node.args, node.kwargs), value))


def reads_storage(node: fx.Node) -> bool:
    """Whether `node` may read the memory that lies between its operand's elements."""
    return fx_nodes.target_name(node).startswith("as_strided")


def source_of(node: fx.Node) -> str:
    """The user's `file:line` that made `node`."""
    return users_line(re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or ""))


class Trace:
    """A snapshot of one graph.

    Mutation is tracked by storage. A storage's version at a node is the number of writes to it
    before that node, and two reads see the same data only if they see the same version.

    Replaying a node is slow. One that might write is replayed at once, and any other when it is asked about.
    Layers and rounds repeat their calls, so one replay serves all the calls that differ only in their data.
    """

    def __init__(self, graph: fx.Graph, modes: Modes, earlier: Trace | None = None) -> None:
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.modes = modes_by_node(graph, modes)
        self.terms: dict[Any, Term] = {}  # interns the terms that read this graph
        self._fakes = next((fakes for node in self.nodes if (fakes := tensors_of(node))), [])
        self._storages = {node: [*map(fake_tensors.storage, tensors_of(node))] for node in self.nodes}
        # By node, with the `id`s of the tensors that it was replayed on.
        self._replays: dict[fx.Node, tuple[list[int], Recording | None]] = {}
        for node, replay in earlier._replays.items() if earlier else ():
            if node in self.position and replay[0] == _input_ids(node):
                self._replays[node] = replay
        # By the replay that each stands for, so that it is made again whenever that is.
        self._decomposed: dict[Recording, Recording | None] = earlier._decomposed if earlier else {}
        self._shared: dict[Any, tuple[list[int], Recording | None]] = earlier._shared if earlier else {}
        self._named: dict[fx.Node, str] = {}  # calls whose name tells the op, and that it writes nothing
        self._pure: set[fx.Node] = set()
        self._writers: set[fx.Node] = set()
        self._writes: dict[int, list[int]] = collections.defaultdict(list)
        self._aliases: dict[int, list[fx.Node]] = collections.defaultdict(list)
        self._untrusted: set[int] = set()
        for node in self.nodes:
            self._study(node)
            for storage in self._storages[node]:
                self._aliases[storage].append(node)

    def recording(self, node: fx.Node) -> Recording | None:
        """The ATen calls under `node`; None if they do not tell all that it does."""
        if node not in self._replays:
            record = self._record_shared if node in self._named else self._record
            self._replays[node] = _input_ids(node), record(node)
        return self._replays[node][1]

    def with_rules(self, node: fx.Node) -> Recording | None:
        """The same, with PyTorch's decomposition for an op that has no rule, where that has rules throughout."""
        recording = self.recording(node)
        if (
            recording is None
            or not recording.is_decomposable
            or recording.written
            or not recording.repeatable
        ):
            return recording
        if recording not in self._decomposed:
            # Only a decomposition that is taken may add guards. That of `bucketize` would fix a symbolic size.
            with fake_tensors.without_guards(self._fakes[0]):
                found = self._record(node, decomposes=True)
            trains = any(tensor.requires_grad for tensor in tensors_of(node))
            allowed = ({*MOVES, *_SMOOTH} if trains else RULES.keys()) - _GATHERS
            names = {call.name for call in found.calls} if found else set()
            found = found if names and names <= allowed else None
            self._decomposed[recording] = self._record(node, True) if found and self.size_sources else found
        return self._decomposed[recording] or recording

    def operations(self, node: fx.Node) -> frozenset[str]:
        """The ATen ops that `node` calls, with no `_` for in place. Of views and casts it may give a kin."""
        if node in self._named:
            return frozenset([self._named[node]])
        if self.is_element(node):
            return self.operations(node.all_input_nodes[0])
        recording = self.with_rules(node)
        return frozenset(call.name.removesuffix("_") for call in (recording.calls if recording else ()))

    def is_pure(self, node: fx.Node) -> bool:
        """Whether `node` matters only through its result."""
        if node in self._named:
            return (recording := self.recording(node)) is not None and recording.repeatable
        return node in self._pure

    def writes(self, node: fx.Node) -> bool:
        """Whether `node` is known to write to a tensor."""
        return node in self._writers

    def version(self, node: fx.Node, at: fx.Node | None = None) -> int:
        """The version of `node`'s data just before `at`, or else just after `node` itself."""
        if not self._writes:
            return 0
        position = self.position[node] + 1 if at is None else self.position[at]
        return sum(bisect.bisect_left(self._writes.get(own, ()), position) for own in self._storages[node])

    @functools.cached_property
    def last_with_gradients(self) -> int:
        """The position of the last node that runs in grad mode, or -1."""
        return max((at for at, node in enumerate(self.nodes) if self.modes[node].grad), default=-1)

    @functools.cached_property
    def trains(self) -> bool:
        """Whether anything that the graph computes needs a gradient."""
        computed = (node for node in self.nodes if node.op != "placeholder" and self.modes[node].grad)
        return any(tensor.requires_grad for node in computed for tensor in tensors_of(node))

    @functools.cached_property
    def constants(self) -> set[fx.Node]:
        """The nodes that take at most sizes, dtypes and devices from the graph's inputs."""
        found: set[fx.Node] = set()
        for node in self.nodes:
            name = fx_nodes.target_name(node)
            read = node.all_input_nodes[: 1 if name == "to" or name.endswith("_as") else None]
            is_made = name.startswith("new_") or name.endswith("_like")
            if subclasses.takes_inner_tensor(node):
                continue
            if name and (is_made or all(arg in found or not tensors_of(arg) for arg in read)):
                found.add(node)
        return found

    def only_reads_inputs(self) -> bool:
        """Whether the graph leaves its inputs as they are, and reads nothing beside their elements."""
        inputs = [node for node in self.nodes if node.op == "placeholder"]
        return not (any(map(self.is_written, inputs)) or any(map(reads_storage, self.nodes)))

    def is_input(self, node: fx.Node) -> bool:
        """Whether `node`'s memory comes from outside the graph."""
        owners = (self._aliases[storage][0] for storage in self._storages[node])
        return any(
            own.op in ("placeholder", "get_attr") or subclasses.takes_inner_tensor(own) for own in owners
        )

    def aliases(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose results share memory with `node`'s, itself included."""
        return [alias for storage in self._storages[node] for alias in self._aliases[storage]]

    def is_written(self, node: fx.Node) -> bool:
        """Whether anything in the graph may change `node`'s data or shape."""
        return not self.trusts(node) or self.version(node, self.nodes[-1]) > 0

    def trusts(self, node: fx.Node) -> bool:
        """Whether the example's sizes and strides hold for all of the graph, and no hook watches it."""
        return self._untrusted.isdisjoint(self._storages[node])

    def is_view(self, node: fx.Node) -> bool:
        """Whether `node` returns another's memory without writing to it."""
        if self.is_element(node):
            return self.is_view(node.all_input_nodes[0])
        theirs = {storage for arg in node.all_input_nodes for storage in self._storages[arg]}
        return not self.writes(node) and not theirs.isdisjoint(self._storages[node])

    @staticmethod
    def is_element(node: fx.Node) -> bool:
        """Whether `node` takes one item of another node's tuple."""
        takes = node.target in (operator.getitem, getattr) and isinstance(node.args[0], fx.Node)
        return takes and isinstance(example(node.all_input_nodes[0]), tuple | list)

    def consumers(self, node: fx.Node, replaced: Collection[fx.Node] = ()) -> list[fx.Node]:
        """The nodes that use `node`'s data, directly or through views not `replaced`, and whose own result is used."""
        found: list[fx.Node] = []
        pending = [node]
        while pending:
            for user in pending.pop().users:
                if user in self._live and user not in replaced and not fx_nodes.is_shape_query(user):
                    (pending if self.is_view(user) and self.is_pure(user) else found).append(user)
        return found

    @functools.cached_property
    def _live(self) -> set[fx.Node]:
        live: set[fx.Node] = set()
        for node in reversed(self.nodes):
            is_used = any(user in live and not fx_nodes.is_shape_query(user) for user in node.users)
            if is_used or not self.is_pure(node):
                live.add(node)
        return live

    def _study(self, node: fx.Node) -> None:
        if not node.op.startswith("call") or fx_nodes.is_shape_query(node) or fx_nodes.is_reader(node):
            return
        if self.is_element(node):
            self._pure.add(node)
            return
        if operation := self._operation_by_name(node):
            self._named[node] = operation
            return
        inputs = [tensor for arg in node.all_input_nodes for tensor in tensors_of(arg)]
        if fx_nodes.target_name(node) in _OBSERVERS:
            self._untrusted.update(map(fake_tensors.storage, inputs))
        elif node.target is torch.autograd.grad:  # It asks for the gradients of these very tensors.
            asked = pytree.tree_leaves(node.args[1:2] or node.kwargs["inputs"])
            self._untrusted.update(
                own for arg in asked if arg.op != "placeholder" for own in self._storages[arg]
            )
        elif not inputs and not tensors_of(node):
            return
        if (recording := self.recording(node)) is None:
            self._write(node, inputs)
            return
        if recording.written:
            self._writers.add(node)
        if recording.reshaped:
            self._untrusted.update(map(fake_tensors.storage, recording.written))
        ours = {fake_tensors.storage(tensor) for tensor in inputs}
        written = [tensor for tensor in recording.written if fake_tensors.storage(tensor) in ours]
        if recording.repeatable and tensors_of(node) and (not written or self._take_over(node, written)):
            self._pure.add(node)
        self._write(node, written)

    def _operation_by_name(self, node: fx.Node) -> str | None:
        """The op with a rule that `node` calls, if its name tells that, and `inplace` or `out` cannot be in play."""
        name = fx_nodes.target_name(node)
        name = _SPELLINGS.get(name, name)
        if name not in RULES or not self._storages[node] or "out" in node.kwargs:
            return None
        returns_an_input = any(example(arg) is example(node) for arg in node.all_input_nodes)
        is_overload = hasattr(node.target, "overloadpacket") or hasattr(node.target, "overloads")
        return None if returns_an_input or is_overload or not self._can_replay(node) else name

    def _write(self, node: fx.Node, tensors: list[torch.Tensor]) -> None:
        for storage in set(map(fake_tensors.storage, tensors)):
            self._writes[storage].append(self.position[node])

    def _can_replay(self, node: fx.Node) -> bool:
        is_known = fx_nodes.is_pytorch_call(node) or node.target is assign
        if not is_known or fx_nodes.target_name(node) in _OBSERVERS or not self._fakes:
            return False
        examples = [example(arg) for arg in node.all_input_nodes]
        values = examples if all(map(fake_tensors.is_fake, examples)) else pytree.tree_leaves(examples)
        return not any(
            v is None or (isinstance(v, torch.Tensor) and not fake_tensors.is_fake(v)) for v in values
        )

    def _record(self, node: fx.Node, decomposes: bool = False) -> Recording | None:
        if fx_nodes.is_shape_query(node) or self.is_element(node) or not self._can_replay(node):
            return None
        if fx_nodes.target_name(node) in ("item", "tolist"):
            return Recording()
        try:
            return aten_calls.record(lambda: run(node), self._fakes, self.modes[node], RULES, decomposes)
        except Exception as error:  # Whatever the node is, Inductor will compile it as it stands.
            log.debug("cannot replay %s: %s", node.format_node(), error)
            return None

    def _record_shared(self, node: fx.Node) -> Recording | None:
        """For a call that writes nothing: the replay of the first one like it, with the tensors of this one."""
        inputs, ids = node.all_input_nodes, _input_ids(node)
        spelling = repr(
            fx.node.map_arg((node.args, node.kwargs), lambda arg: f"%{ids.index(id(example(arg)))}")
        )
        layouts = map(_layout, [*map(example, inputs), *tensors_of(node)])
        if (key := (node.target, spelling, self.modes[node], len(ids), *layouts)) not in self._shared:
            self._shared[key] = ids, self._record(node)
        theirs, found = self._shared[key]
        if found is None or theirs == ids:
            return found
        ours = dict(zip(theirs, map(example, inputs), strict=True))
        moved = functools.partial(tree_map, lambda leaf: ours.get(id(leaf), leaf))
        calls = [AtenCall(call.name, moved(call.arguments), moved(call.result)) for call in found.calls]
        return dataclasses.replace(found, calls=calls, result=moved(found.result))

    def _take_over(self, node: fx.Node, written: list[torch.Tensor]) -> bool:
        """Whether an in-place op is seen only through its result, once later uses of its target use that."""
        target = node.args[0] if node.args else None
        if not isinstance(target, fx.Node) or any(
            t is not example(target) for t in [*written * (node.target is not assign), example(node)]
        ):
            return False
        if may_overlap_itself(example(target)):  # A write to one element would change others.
            return False
        aliases, here = self._aliases[fake_tensors.storage(written[0])], self.position[node]
        same = [alias for alias in aliases if _is_same_tensor(example(alias), example(target))]
        others = [alias for alias in aliases if alias not in same]
        if any(
            not self.is_pure(alias) or self.modes[alias].grad != self.modes[node].grad for alias in aliases
        ):
            return False
        if any(self.position[user] > here for alias in others for user in alias.users):
            return False
        for alias in same:
            for user in [user for user in alias.users if self.position[user] > here]:
                user.replace_input_with(alias, node)
        return True

    @functools.cached_property
    def folded_batches(self) -> dict[Expr, tuple[Any, int, Expr]]:
        """For each symbolic first dimension `s` that is reshaped into `s // n` by `n`: its SymInt, `n` and `s // n`."""
        firsts = (
            [t.shape[0] for node in self.nodes for t in tensors_of(node) if t.dim()]
            if self.size_sources
            else []
        )
        pairs = ((size, symints.unfolded(size)) for size in firsts if isinstance(size, torch.SymInt))
        return {eager.as_expr(found[0]): (*found, eager.as_expr(size)) for size, found in pairs if found}

    @functools.cached_property
    def size_sources(self) -> dict[Expr, tuple[fx.Node, int | None]]:
        """For each symbol, the first node that is it, or that has it as the size of a dimension."""
        sources: dict[Expr, tuple[fx.Node, int | None]] = {}
        for node in self.nodes:
            value: Any = example(node)
            sizes = (
                enumerate(value.shape)
                if fake_tensors.is_fake(value) and self.trusts(node)
                else [(None, value)]
            )
            for dim, size in sizes:
                if isinstance(size, torch.SymInt) and eager.as_expr(size).is_Symbol:
                    sources.setdefault(eager.as_expr(size), (node, dim))
        return sources


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements may share their memory, as after `expand` or `unfold`."""
    span = 0
    for stride, size in sorted(
        zip(map(eager.typical, tensor.stride()), map(eager.typical, tensor.shape), strict=True)
    ):
        if size > 1 and stride <= span:
            return True
        span += stride * max(size - 1, 0)
    return False


def _is_same_tensor(a: Any, b: torch.Tensor) -> bool:
    """For two that share their memory: whether either can stand for the other, as `x[:]` can for `x`."""
    if a is b or not fake_tensors.is_fake(a) or b.requires_grad:  # Autograd tells a view from its base.
        return a is b
    return _layout(a) == _layout(b) and eager.as_expr(a.storage_offset()) == eager.as_expr(b.storage_offset())


def _layout(value: Any) -> Any:
    """All that a replay depends on. A tensor of one element may be read as a number, so it equals no other."""
    if isinstance(value, torch.SymInt):
        return eager.as_expr(value)
    if not fake_tensors.is_fake(value) or set(shape := tuple(map(eager.as_expr, value.shape))) <= {1}:
        return object()
    return shape, tuple(map(eager.as_expr, value.stride())), value.dtype, value.device, value.requires_grad


def _input_ids(node: fx.Node) -> list[int]:
    return [id(example(arg)) for arg in node.all_input_nodes]
