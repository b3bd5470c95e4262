"""Adds a match's new code to the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import eager
from fusion_backend._torch.fx_nodes import example
from fusion_backend._torch.modes import Modes, set_grad_enabled
from fusion_backend.ir import algebra
from fusion_backend.ir.evaluate import Evaluator, compute
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.copying import COPY
from fusion_backend.matching.graph import Scalar, Value
from fusion_backend.matching.inserting import Inserter
from fusion_backend.matching.unfusable import Unfusable

_SIZE_FROM_DATA = (
    "one of its sizes is read from a tensor's data, as after `x[mask]` or `x[: int(n)]`. Pass the length as an "
    "int, or keep every row and mask them, to fuse."
)


class Builder(Inserter):
    """Hands out FX proxies. PyTorch calls and template ops applied to them become nodes before `at`."""

    def __init__(self, at: Value) -> None:
        self.at, self._trace = at, at.graph.trace
        super().__init__(at.node, at.node, [at.fake], self._trace.modes[at.node])
        self.used: set[fx.Node] = set()  # the nodes of the old graph that the new code reads
        self.given_up: set[int] = set()  # storages of the old graph that now belong to the new code
        self._copies: dict[fx.Node, fx.Node] = {}

    def value(self, value: Value) -> Any:
        """A value of the graph as it stands."""
        tensor = self._as_it_stands(value)
        if isinstance(value, Scalar):  # Unlike a copy to the GPU, a product does not make the host wait.
            return tensor.to(value.dtype) * self._make(torch.ones, (), dtype=value.dtype)
        return tensor

    def saveable(self, value: Value) -> Any:
        """`value` for an op that saves it for the backward pass, though eager code may not.

        The caller is free to refill such an input, or to make it in inference mode, so the op gets a copy.
        """
        tensor, fake = self.value(value), value.fake
        is_weight = fake.requires_grad or isinstance(fake, torch.nn.Parameter)
        return COPY(tensor) if self._trace.is_input(value.node) and not is_weight else tensor

    def tensor(self, term: Term, axes: Sequence[Expr], placeholders: Mapping[Any, Any] | None = None) -> Any:
        """The tensor whose element at `axes` is `term`: a view of one of the graph's wherever possible.

        `placeholders` has a tensor for whatever else than the graph's values it reads.
        """
        given = placeholders or {}

        def expand(part: Term) -> Term | None:
            stale = isinstance(part.tensor, Value) and not part.tensor.is_available(self.at)
            return algebra.opened(part) if stale else None

        [term] = algebra.inline([term], expand)
        return self.evaluator(lambda t: given[t] if t in given else self.value(t), self._symbol)(term, axes)

    def evaluator(self, tensor: Callable[[Any], Any], symbol: Callable[[Expr], Any]) -> Evaluator:
        return Evaluator(tensor, symbol, self._make)

    def adopt(self, proxy: fx.Proxy) -> Any:
        """What an earlier match has added to the graph."""
        return fx.Proxy(proxy.node, self)

    def size(self, size: Expr) -> Any:
        return compute(size, self._symbol)

    def shaped_like(self, value: Value, tensor: Any, order: Sequence[int] | None = None) -> Any:
        """`tensor`, which holds `value`'s elements with its dimensions in `order`, in `value`'s shape."""
        order = list(range(len(value.shape)) if order is None else order)
        tensor = tensor.reshape([self.size(value.shape[dim]) for dim in order])
        return tensor if order == sorted(order) else tensor.permute([order.index(d) for d in sorted(order)])

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Any traceable function, as one node."""
        return self.create_proxy("call_function", function, args, {})

    def set_grad_enabled(self, enabled: bool) -> None:
        if enabled != self.modes.grad:
            self.call(set_grad_enabled, enabled)
            self.modes = Modes(enabled, self.modes.autocast)

    def _as_it_stands(self, value: Value) -> Any:
        if value.has_size_from_data:
            raise Unfusable(_SIZE_FROM_DATA)
        if not value.is_available(self.at):
            changed = value.position < self.at.position
            raise Unfusable(
                f"`{value.name}` ({value.source}) is "
                + (
                    "modified in place inside the block. Write to a copy"
                    if changed
                    else "computed inside the block. Compute it first"
                )
                + " to fuse."
            )
        trace = self._trace
        if self.modes.grad and trace.trains and value.is_overwritten:
            # The backward pass may need it as it is now, and Inductor drops a copy of a graph's input.
            if trace.is_input(value.node):
                raise Unfusable(
                    f"`{value.name}` is modified in place after the block, and the backward pass needs it. "
                    "Update it before the block, or after the backward pass, to fuse."
                )
            return self._proxy(value.node).clone()
        return self._proxy(value.node)

    def _proxy(self, node: fx.Node) -> Any:
        return fx.Proxy(self._early(node), self)

    def _early(self, node: fx.Node) -> fx.Node:
        """`node`, or a copy of it that comes before `at`."""
        if self._trace.position[node] < self.at.position:
            self.used.add(node)
            return node
        if node not in self._copies:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._early)
            if node.op == "get_attr":
                with self.graph.inserting_before(self.at.node):
                    self._copies[node] = self.graph.node_copy(node)
                self.created.append(self._copies[node])
            else:
                modes = self.modes
                self.set_grad_enabled(self._trace.modes[node].grad)
                self._copies[node] = self.create_node(node.op, node.target, args, kwargs)
                self.set_grad_enabled(modes.grad)
        return self._copies[node]

    def _symbol(self, symbol: Expr) -> Any:
        node, dim = self._trace.size_sources.get(symbol, (self.at.node, None))
        if self._trace.position[node] >= self.at.position:
            raise Unfusable(f"the size {symbol} is known only inside the block. Compute it first to fuse.")
        if eager.hint(example(node) if dim is None else example(node).shape[dim]) is None:
            raise Unfusable(_SIZE_FROM_DATA)
        proxy = fx.Proxy(node, self)
        return proxy if dim is None else proxy.size(dim)

    def _make(self, factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", factory, args, kwargs | {"device": self.at.fake.device})
