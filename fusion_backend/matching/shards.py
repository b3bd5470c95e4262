"""Lets blocks on DTensors be fused, by running them on each rank's own shards.

The patterns first search a twin of the graph in which every DTensor is a plain tensor of the whole size,
so all ranks find the same regions. A region that DTensor computes with no communication is then
rewritten on the local tensors, where the ordinary search finds it again at its local size.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import dtensor, eager, fake_tensors, fx_nodes, pytree
from fusion_backend._torch.fx_nodes import example
from fusion_backend._torch.modes import Modes, modes_by_node
from fusion_backend._torch.pytree import tree_map
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Expr
from fusion_backend.matching.inserting import Inserter
from fusion_backend.matching.trace import Trace, run, source_of
from fusion_backend.matching.unfusable import Unfusable

Spread = frozenset[int]  # the dimensions of the mesh along which ranks hold different data


def is_twin(graph: fx.Graph) -> bool:
    """Whether `graph` is a `Shards.whole`. A region in it is lost if it takes in a line that needs other ranks."""
    return graph.owning_module is None


class Shards:
    """One graph with DTensors in it. `whole` is its twin, and the methods take that one's nodes."""

    def __init__(self, graph: fx.Graph, modes: Modes) -> None:
        self._graph, self._modes = graph, modes_by_node(graph, modes)
        self._nodes: list[fx.Node] = list(graph.nodes)
        self._position = {node: at for at, node in enumerate(self._nodes)}
        self._fakes = [dtensor.local(next(t for node in graph.nodes for t in dtensor.within(node)))]
        self._symbols = {
            eager.as_expr(example(node)): node
            for node in graph.find_nodes(op="placeholder")
            if isinstance(example(node), torch.SymInt)
        }
        self._originals: dict[fx.Node, fx.Node] = {}
        self.whole = self._twin()
        self._last_writes = self._find_writes(Trace(self.whole, modes))
        # The calls that stand for each node of a region; None where the node's own call will do.
        self._recipes: dict[fx.Node, dtensor.Dispatch | None] = {}
        self._results: set[fx.Node] = set()
        self._locals: dict[tuple[fx.Node, Spread], Any] = {}

    def take(self, nodes: Collection[fx.Node], results: Collection[fx.Node]) -> bool:
        """Notes a region for `rewrite`, or raises `Unfusable`. False for one that has no DTensors."""
        inside, ends = ({*filter(dtensor.within, self._in_graph(own))} for own in (nodes, results))
        ordered = sorted(inside, key=self._position.__getitem__)
        self._recipes |= {node: self._recipe(node) for node in ordered if not Trace.is_element(node)}
        self._results |= ends
        return bool(ends)

    def rewrite(self) -> None:
        """Raises only with the graph as it was."""
        try:
            wholes = {node: self._as_dtensor(node) for node in self._nodes if node in self._results}
        except Exception:
            for node in [node for node in reversed(self._graph.nodes) if node not in self._position]:
                self._graph.erase_node(node)
            raise
        for old, new in wholes.items():
            old.replace_all_uses_with(new)
        for node in reversed(self._nodes):
            if self._is_inside(node) and not node.users:
                self._graph.erase_node(node)

    def _in_graph(self, twins: Iterable[fx.Node]) -> list[fx.Node]:
        return [self._originals[twin] for twin in twins if twin in self._originals]

    def _is_inside(self, node: fx.Node) -> bool:
        return node in self._recipes or (Trace.is_element(node) and self._is_inside(node.all_input_nodes[0]))

    def _twin(self) -> fx.Graph:
        def plain(tensor: Any) -> torch.Tensor:
            made = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
            return made.requires_grad_(tensor.requires_grad)

        whole, twins = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self._graph.nodes:
            twin = twins[node] = whole.node_copy(node, twins.__getitem__)
            if dtensor.is_conversion(node):
                fx_nodes.mark_as_reader(twin)
            if not dtensor.within(node):
                continue
            with fake_tensors.faking(self._fakes, self._modes[node]):
                try:
                    found = run(twin) if fx_nodes.is_pytorch_call(node) else None
                except Exception:  # A conversion, say. No pattern looks into such a node.
                    found = None
                twin.meta["example_value"] = dtensor.mapped(plain, example(node)) if found is None else found
        self._originals = {twin: node for node, twin in twins.items()}
        return whole

    def _find_writes(self, trace: Trace) -> dict[int, int]:
        """The position of the last node that may write to each local storage."""
        writes: dict[int, int] = {}
        for at, (twin, node) in enumerate(zip(trace.nodes[:-1], self._nodes, strict=False)):
            for theirs, ours in zip(
                *(pytree.tree_leaves((n.args, n.kwargs)) for n in (twin, node)), strict=True
            ):
                changes = isinstance(ours, fx.Node) and trace.version(theirs, twin) != trace.version(
                    theirs, twin.next
                )
                if changes and not fx_nodes.bodies(node):
                    writes |= dict.fromkeys(dtensor.storages(example(ours)), at)
        return writes

    def _last_write(self, node: fx.Node) -> int:
        return max(
            (self._last_writes.get(storage, -1) for storage in dtensor.storages(example(node))), default=-1
        )

    def _recipe(self, node: fx.Node) -> dtensor.Dispatch | None:
        where = f"`{node.name}` ({source_of(node)})"
        for own in (node, *node.all_input_nodes):
            if self._last_write(own) >= self._position[node]:
                raise Unfusable(f"{where} uses a DTensor that is modified in place. Write to a copy to fuse.")
            if other := [p for t in dtensor.within(own) for p in t.placements if not _is_simple(p)]:
                raise Unfusable(f"{where} meets the placement {other[0]!r}. Redistribute it first to fuse.")
            if not dtensor.within(own) and getattr(example(own), "requires_grad", False):
                raise Unfusable(f"{where} mixes DTensors with a plain tensor. Distribute that too to fuse.")
        found = dtensor.dispatch(lambda: run(node), self._fakes, self._modes[node])
        if _placements(found.result) != _placements(example(node)):
            raise Unfusable(f"{where} cannot be computed shard by shard. Redistribute its operands to fuse.")
        if any(call.op.namespace != "aten" for call in found.calls):
            placed = " and ".join(
                str(list(t.placements)) for n in node.all_input_nodes for t in dtensor.within(n)
            )
            raise Unfusable(
                f"{where} needs other ranks' data, with operands placed as {placed}. "
                "Shard the block's inputs by token, batch or head, or replicate them, to fuse."
            )
        if found.is_direct and self._runs_as_written(node):
            return None
        self._check_replay(node, found, where)
        return found

    def _runs_as_written(self, node: fx.Node) -> bool:
        """Not if it names a size of the whole tensor."""
        try:
            with (
                fake_tensors.faking(self._fakes, self._modes[node]),
                fake_tensors.without_guards(self._fakes[0]),
            ):
                found = run(node, lambda arg: dtensor.mapped(dtensor.local, example(arg)))
        except Exception:
            return False
        return _geometry(found) == _geometry(dtensor.mapped(dtensor.local, example(node)))

    def _check_replay(self, node: fx.Node, found: dtensor.Dispatch, where: str) -> None:
        known = {
            id(dtensor.local(t)) for arg in node.all_input_nodes for t in pytree.tree_leaves(example(arg))
        }
        for call in found.calls:
            given = pytree.tree_leaves((call.args, call.kwargs))
            numbers = [
                n for n in given if isinstance(n, torch.SymInt | torch.SymFloat) and id(n) not in known
            ]
            fits = all(id(t) in known for t in given if isinstance(t, torch.Tensor))
            fits &= all(n.node.expr.free_symbols <= self._symbols.keys() for n in numbers)
            # Autocast would see the call a second time.
            with fake_tensors.faking(self._fakes, self._modes[node]):
                fits &= _geometry(call.op(*call.args, **call.kwargs)) == _geometry(call.result)
            if not fits:
                raise Unfusable(f"{where} cannot be written for one shard. Use `local_map` to fuse.")
            known.update(map(id, pytree.tree_leaves(call.result)))

    def _as_dtensor(self, node: fx.Node) -> fx.Node:
        value = example(node)
        placements = tuple(value.placements)
        spread = frozenset(at for at, placement in enumerate(placements) if not placement.is_replicate())
        source = node  # A DTensor from outside, which knows the mesh.
        while self._is_inside(source):
            source = next(arg for arg in source.all_input_nodes if dtensor.within(arg))

        def from_local(local: torch.Tensor, beside: Any, shape: Any, stride: Any) -> Any:
            beside = pytree.tree_leaves(beside)[0]
            return type(beside).from_local(
                local, beside.device_mesh, placements, shape=torch.Size(shape), stride=tuple(stride)
            )

        local, inserter = self._local(node, spread), self._inserter(node, node)
        sizes = [[self._size(size, inserter) for size in own] for own in (value.shape, value.stride())]
        new = inserter.create_node("call_function", from_local, (local, source, *sizes), {})
        fx_nodes.mark_as_reader(new)
        return new

    def _local(self, node: fx.Node, spread: Spread) -> Any:
        """`node` on this rank, for use in a result that differs between ranks along `spread`."""
        if not dtensor.within(node):
            return node
        if (node, spread) not in self._locals:
            make = self._computed if self._is_inside(node) else self._taken
            self._locals[node, spread] = make(node, spread)
        return self._locals[node, spread]

    def _taken(self, node: fx.Node, spread: Spread) -> fx.Node:
        """Each rank contributes its part to the gradient of what they all share."""
        from torch.distributed.tensor import Partial, Replicate

        def to_local(value: Any) -> Any:
            def own(tensor: Any) -> torch.Tensor:
                gradient = tuple(
                    Replicate() if p.is_partial() else Partial() if p.is_replicate() and at in spread else p
                    for at, p in enumerate(tensor.placements)
                )
                return tensor.to_local(grad_placements=gradient)

            with torch.enable_grad():  # Its users may run in another mode than its maker.
                return dtensor.mapped(own, value)

        later = self._nodes[max(self._position[node], self._last_write(node)) + 1 :]
        before = next(other for other in later if other.op != "placeholder")
        return self._inserter(before, node).create_node("call_function", to_local, (node,), {})

    def _computed(self, node: fx.Node, spread: Spread) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: self._local(arg, spread))
        inserter = self._inserter(node, node)
        if Trace.is_element(node) and not isinstance(args[0], fx.Node):  # type: ignore[index]
            return node.target(*args)  # type: ignore[operator, misc]
        if (found := self._recipes.get(node)) is None:
            return inserter.create_node(node.op, node.target, args, kwargs)
        known: dict[int, Any] = {}

        def learn(value: Any, made: Any) -> None:
            if isinstance(value, list | tuple):
                for at, item in enumerate(value):
                    if isinstance(made, fx.Node):
                        learn(item, inserter.create_node("call_function", operator.getitem, (made, at), {}))
                    else:
                        learn(item, made[at])
            elif isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat):
                known[id(dtensor.local(value))] = made

        def convert(value: Any) -> Any:
            return known[id(value)] if id(value) in known else self._size(value, inserter)

        for arg in node.all_input_nodes:
            learn(example(arg), self._local(arg, spread))
        for call in found.calls:
            learn(
                call.result,
                inserter.create_node("call_function", call.op, *tree_map(convert, (call.args, call.kwargs))),
            )
        return dtensor.mapped(lambda tensor: known[id(dtensor.local(tensor))], found.result)

    def _size(self, size: Any, inserter: Inserter) -> Any:
        def symbol(expr: Expr) -> fx.Proxy:
            return fx.Proxy(self._symbols[expr], inserter)

        if not isinstance(size, torch.SymInt | torch.SymFloat):
            return size
        return inserter.create_arg(compute(size.node.expr, symbol))

    def _inserter(self, before: fx.Node, like: fx.Node) -> Inserter:
        return Inserter(before, like, self._fakes, self._modes[before])


def _is_simple(placement: Any) -> bool:
    return not placement.is_partial() or (type(placement).__name__, placement.reduce_op) == ("Partial", "sum")


def _placements(tree: Any) -> list[Any]:
    return [getattr(tensor, "placements", None) for tensor in pytree.tree_leaves(tree)]


def _geometry(tree: Any) -> list[Any]:
    tensors = [t for t in pytree.tree_leaves(tree) if isinstance(t, torch.Tensor)]
    return [(t.dtype, [*map(eager.hint, t.shape)]) for t in tensors]
