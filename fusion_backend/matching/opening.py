"""Writes out the functions that Dynamo keeps whole, such as einops's, so that patterns see their PyTorch calls.

AOTAutograd would trace through them in any case, so Inductor gets the same graph. The ops of an exported program are
written out too, as the template ops that a direct call of `ops` gives. So is a call on a weight that is a tensor
subclass, as the calls on the plain tensors inside.
"""

from __future__ import annotations

import itertools
import operator
import re
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import calls, eager, fake_tensors, fx_nodes, pytree, subclasses
from fusion_backend._torch.fx_nodes import example
from fusion_backend._torch.modes import Modes
from fusion_backend.codegen.op import wrapped_function
from fusion_backend.ir.codes import CODES
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Expr
from fusion_backend.matching.inserting import Inserter
from fusion_backend.matching.trace import source_of
from fusion_backend.report import Break

_LITERALS = (
    int,
    float,
    str,
    torch.dtype,
    torch.device,
    torch.memory_format,
    torch.layout,
    type(None),
    type(...),
)
_QUANTISED_PRODUCT = re.compile(r"_weight_int\dpack_mm|_scaled_(grouped_)?mm|_int_mm")
_SEEN_THROUGH = re.compile(r"(|prims?|fusion\d*|_?c10d\w*)$")  # namespaces; a call that is no op has none


def open_calls(modes: dict[fx.Node, Modes]) -> tuple[bool, list[Break]]:
    """`modes` has a graph's nodes in order. Says whether any was opened, and which could not be."""
    changed, closed, sizes = False, list[Break](), dict[Expr, fx.Node]()
    for node in modes:
        if isinstance(size := example(node), torch.SymInt):
            sizes.setdefault(eager.as_expr(size), node)
        elif _is_own_kernel(node.target) and any(map(_is_quantised_input, node.all_input_nodes)):
            closed.append(Break(source_of(node), f"No block is sought in it: {_own_kernel(node.target)}."))
        elif _is_kept_whole(node) or _wrappers(node) or wrapped_function(node.target, node.args):
            opening = _Opening(node, modes[node], sizes)
            try:
                replacements = opening.written_out()
            except Exception as error:  # It stays as it is, which is always right.
                cause = (
                    error if isinstance(error, calls.Impure) else f"tracing it raises {type(error).__name__}"
                )
                kinds = "".join(f" of a {type(example(arg)).__name__}" for arg in _wrappers(node)[:1])
                kept = f"Dynamo keeps `{fx_nodes.target_name(node)}`{kinds} whole"
                closed.append(Break(source_of(node), f"{kept}, and no block is sought in it: {cause}."))
                opening.undo()
                continue
            for old, new in replacements.items():
                old.replace_all_uses_with(new)
                node.graph.erase_node(old)
            if node not in replacements:
                node.graph.erase_node(node)
            changed = True
    if changed:
        _unwrap_first(next(iter(modes)).graph, modes)
    return changed, closed


def _unwrap_first(graph: fx.Graph, original: Collection[fx.Node]) -> None:
    """Moves the new calls that take a subclass's inner tensors to the top, so that any op may read those as inputs."""
    early = [*itertools.takewhile(lambda node: node.op == "placeholder", graph.nodes)]
    for node in graph.find_nodes(op="call_function", target=getattr):
        if node not in original and subclasses.takes_inner_tensor(node) and node.args[0] in early:
            early[-1].append(node)
            early.append(node)


def _is_kept_whole(node: fx.Node) -> bool:
    is_python = node.op == "call_function" and isinstance(node.target, types.FunctionType)
    package = (node.target.__module__ or "").partition(".")[0] if is_python else "torch"
    return package not in ("torch", "fusion_backend") and example(node) is not None


def _wrappers(node: fx.Node) -> list[fx.Node]:
    """The tensor subclasses from which a PyTorch call computes a plain tensor."""
    computes = node.target is not getattr and fake_tensors.is_fake(example(node))
    found = [arg for arg in node.all_input_nodes if subclasses.is_wrapper(example(arg))] if computes else []
    return found if found and fx_nodes.is_pytorch_call(node) else []


def _is_only_read(wrapper: fx.Node) -> bool:
    """`Trace` would not see a write to a subclass as a write to the tensors inside."""
    return wrapper.op == "placeholder" and all(
        fx_nodes.is_shape_query(user)
        or (fake_tensors.is_fake(example(user)) and fx_nodes.is_pytorch_call(user))
        for user in wrapper.users
    )


def _is_quantised_input(node: fx.Node) -> bool:
    value = example(node)
    return node.op == "placeholder" and isinstance(value, torch.Tensor) and value.dtype in CODES


def _is_own_kernel(target: Any) -> bool:
    """Whether it is a library's op, or one of PyTorch's products of quantised operands."""
    namespace, _, name = fx_nodes.op_name(target).partition("::")
    return bool(_QUANTISED_PRODUCT.match(name)) if namespace == "aten" else not _SEEN_THROUGH.match(namespace)


def _own_kernel(target: Any) -> str:
    return f"it calls `{fx_nodes.op_name(target)}`, a kernel of its own for quantised data"


class _Opening(Inserter):
    def __init__(self, node: fx.Node, modes: Modes, sizes: dict[Expr, fx.Node]) -> None:
        super().__init__(
            node, node, pytree.tree_leaves([*map(example, [node, *node.all_input_nodes])]), modes
        )
        self._node, self._sizes = node, sizes
        self._nodes = {id(example(arg)): arg for arg in node.all_input_nodes}  # by tensor
        self._examples: dict[int, Any] = {}
        self._memories: dict[int, torch.Tensor] = {}

    def written_out(self) -> dict[fx.Node, fx.Node]:
        """Adds the new nodes. Returns those that stand for the call, or for the items that are taken of its result."""
        node = self._node
        listed, result = self._calls()
        results = self._results(node, result)
        for old, tensor in results.items():
            if _layout(tensor) != _layout(example(old)):
                raise calls.Impure("it does not return what it returned to Dynamo")
            if fake_tensors.storage(tensor) != fake_tensors.storage(example(old)):
                self._memories[fake_tensors.storage(tensor)] = example(old)
            self._examples[id(tensor)] = example(old)
        for call in listed:
            args, kwargs = fx.node.map_aggregate((call.args, call.kwargs), self._argument)
            new = self._add(call.op, call.target, args, kwargs, call.result)
            for at, item in enumerate(call.result) if isinstance(call.result, tuple | list) else ():
                self._add("call_function", operator.getitem, (new, at), {}, item)
        return {old: self._nodes[id(tensor)] for old, tensor in results.items()}

    def _calls(self) -> tuple[list[calls.ListedCall], Any]:
        node = self._node
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
        if not (wrappers := _wrappers(node)):
            ours = wrapped_function(node.target, node.args)
            return calls.of(ours or node.target, args, kwargs, self.modes, bool(ours))  # type: ignore[arg-type]
        if example(node).requires_grad:
            raise calls.Impure("the subclass may have a gradient of its own")
        if not all(map(_is_only_read, wrappers)):
            raise calls.Impure("the graph makes, views or changes the subclass")
        listed, result = subclasses.calls_of(
            lambda *args, **kwargs: fx_nodes.call_node(node, args, kwargs), args, kwargs, self.modes
        )
        if kernel := next(filter(_is_own_kernel, (call.target for call in listed)), None):
            raise calls.Impure(_own_kernel(kernel))
        return listed, result

    def _results(self, node: fx.Node, result: Any) -> dict[fx.Node, torch.Tensor]:
        if isinstance(result, torch.Tensor):
            return {node: result}
        items = {user: result[user.args[1]] for user in node.users if user.target is operator.getitem}
        if len(items) < len(node.users) or not all(map(fake_tensors.is_fake, items.values())):
            raise calls.Impure("more than the tensors of its result is used")
        return items

    def _argument(self, value: Any) -> Any:
        """A tensor from anywhere but the arguments, or a size that the graph does not have, raises."""
        if isinstance(value, torch.SymInt):
            size = compute(eager.as_expr(value), lambda symbol: fx.Proxy(self._sizes[symbol], self))
            return size.node if isinstance(size, fx.Proxy) else size
        if isinstance(value, torch.Tensor | torch.SymFloat):
            if id(value) not in self._nodes:
                raise calls.Impure("it reads a tensor that is not among its arguments")
            return self._nodes[id(value)]
        if not isinstance(value, _LITERALS):
            raise calls.Impure(f"it passes a {type(value).__name__}")
        return value

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        new = self.insert(op, target, args, kwargs)
        is_sequence = isinstance(result, tuple | list)
        new.meta["example_value"] = (
            tuple(map(self._example, result)) if is_sequence else self._example(result)
        )
        self._nodes[id(result)] = new
        return new

    def _example(self, tensor: Any) -> Any:
        """Later nodes' examples are views of Dynamo's example of the result, so ours must share its memory too."""
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if (
            id(tensor) not in self._examples
            and (memory := self._memories.get(fake_tensors.storage(tensor))) is not None
        ):
            if memory.dtype != tensor.dtype:
                raise calls.Impure("it reinterprets its result's bytes")
            with fake_tensors.faking([memory], Modes(False, ())):
                view = memory.detach().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                self._examples[id(tensor)] = view.requires_grad_(tensor.requires_grad)
        return self._examples.get(id(tensor), tensor)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
