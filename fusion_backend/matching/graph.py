"""The user's graph in index notation: what a pattern searches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import sympy
import torch
from torch import fx

from fusion_backend._torch import eager, fake_tensors, pytree, symints
from fusion_backend._torch.fx_nodes import example
from fusion_backend.codegen.op import CUSTOM_OPS, TemplateOp, lookup
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.algebra import Computed
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.lifting import scalars
from fusion_backend.matching.lifting.array import Array
from fusion_backend.matching.lifting.lift import lift
from fusion_backend.matching.trace import Trace, source_of
from fusion_backend.options import Options

Op = TypeVar("Op", bound=TemplateOp)


class Value(Computed):
    """A tensor of the user's graph, with the data it has at one version.

    `value[i, j]` is the term that reads an element. `value.at((i, j))` is how that element is
    computed, in terms of reads of the values just before it.
    """

    def __init__(self, graph: Graph, node: fx.Node, version: int) -> None:
        self.graph, self.node, self.version = graph, node, version
        self.fake: torch.Tensor = example(node)
        self.name: str = node.name
        self.dtype: torch.dtype = self.fake.dtype
        self.position = graph.trace.position[node]
        self.terms = graph.trace.terms
        self._elements: dict[tuple[Expr, ...], Term] = {}

    def __repr__(self) -> str:
        return f"{self.name}@{self.version}"

    def __getitem__(self, indices: Any) -> Term:
        return tm.read(self, indices if isinstance(indices, tuple) else (indices,))

    @functools.cached_property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(map(self.graph.size, self.fake.shape))

    @functools.cached_property
    def traced_shape(self) -> tuple[int, ...]:
        """The sizes in the call that was traced; a guess for one that is data. Reading them adds no guard."""
        return tuple(eager.typical(size) for size in self.fake.shape)

    @functools.cached_property
    def count(self) -> int:
        """How many elements it had in that call."""
        return math.prod(self.traced_shape)

    @property
    def has_size_from_data(self) -> bool:
        """Whether a size comes from a tensor's data, as after `x[: int(n)]` or `x[mask]`."""
        return any(eager.hint(size) is None for size in self.fake.shape)

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        """The ATen ops that compute it, with or without a body. This is far cheaper to know than the body."""
        return self.graph.trace.operations(self.node)

    @functools.cached_property
    def stacking(self) -> tuple[int, int] | None:
        if not self.operations <= {"stack", "cat"} or self.body is None:
            return None
        recording = self.graph.trace.recording(self.node)
        if recording is None or len(recording.calls) != 1:
            return None
        arguments = recording.calls[0].arguments
        return len(arguments["tensors"]), arguments["dim"] % len(self.shape)

    @functools.cached_property
    def axes(self) -> tuple[Expr, ...]:
        return ix.axes_for(self.shape)

    @property
    def source(self) -> str:
        return source_of(self.node)

    @functools.cached_property
    def body(self) -> Term | None:
        """The element at `axes`; None for an input, and for what has no form in index notation."""
        return self.at(self.axes)

    @functools.cached_property
    def sources(self) -> list[Value]:
        """The values that its body reads."""
        return list(dict.fromkeys(read.tensor for read in tm.reads(self.body))) if self.body else []

    def at(self, indices: Sequence[Expr]) -> Term | None:
        if self._array is None:
            return None
        if (key := tuple(indices)) not in self._elements:
            self._elements[key] = self._array(key)
        return self._elements[key]

    @functools.cached_property
    def _array(self) -> Array | None:
        if self.version != self.graph.trace.version(self.node):
            return None
        array = self.graph.array(self.node)
        if array is None or array.shape != self.shape:
            return None
        if array.dtype == self.dtype:
            return array
        # CPU autocast acts inside `einsum`, where the replay does not look.
        is_autocast = self.dtype in dict(self.graph.trace.modes[self.node].autocast).values()
        return (
            Array(self.shape, self.dtype, lambda at: tm.cast(array(at), self.dtype)) if is_autocast else None
        )

    @property
    def is_view(self) -> bool:
        """Of views, only a slice can be replaced. Any other follows the value that owns its memory."""
        return self.graph.trace.is_view(self.node)

    @property
    def is_slice(self) -> bool:
        """Whether it is a view of just a part of its operand."""
        return self.is_view and self.count < self.operands[0].count

    @property
    def is_input(self) -> bool:
        """Whether it is an argument or a parameter of the graph."""
        return self.node.op in ("placeholder", "get_attr")

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.fake, torch.nn.Parameter)

    @property
    def is_overwritten(self) -> bool:
        """Whether later code of the graph writes to its memory."""
        trace = self.graph.trace
        return trace.version(self.node, trace.nodes[-1]) != self.version

    @property
    def is_constant(self) -> bool:
        """Whether it is computed from no input's data, as `torch.ones_like(x) * 2` is."""
        return self.node in self.graph.trace.constants

    @property
    def maker(self) -> fx.Node:
        """The call that computes it, alone or as an item of a tuple."""
        return self.node.all_input_nodes[0] if self.graph.trace.is_element(self.node) else self.node

    @functools.cached_property
    def operands(self) -> list[Value]:
        """The values that this one is computed from."""
        tensors = [arg for arg in self.maker.all_input_nodes if fake_tensors.is_fake(example(arg))]
        return [self.graph.value(arg, self.maker) for arg in tensors]

    @property
    def users(self) -> list[Value]:
        """The values that are computed from this one."""
        nodes = [
            n
            for user in self.node.users
            for n in (user.users if isinstance(example(user), tuple | list) else [user])
        ]
        return self.graph.values(nodes)

    def outside_uses(self, region: Iterable[Value], replaced: Iterable[Value] = ()) -> list[fx.Node]:
        """The nodes, other than those of `region`, that need this value's data once the slices `replaced` are."""
        inside = {value.node for value in region}

        def is_inside(node: fx.Node) -> bool:
            if isinstance(example(node), tuple | list) and self.graph.trace.is_pure(node):
                return all(map(is_inside, self.graph.trace.consumers(node)))
            return node in inside

        consumers = self.graph.trace.consumers(self.node, [value.node for value in replaced])
        return [node for node in consumers if not is_inside(node)]

    def is_available(self, at: Value) -> bool:
        """Whether code placed just before `at` can have this value, if need be by computing it early."""
        return self.graph.is_available(self.node, self.version, at.node)


class Scalar(Value):
    """A tensor of no dimensions that a call takes as a number, from another device or in less precision.

    New code gets it in `dtype` and on the GPU.
    """

    def __init__(self, value: Value, dtype: torch.dtype) -> None:
        super().__init__(value.graph, value.node, value.version)
        self.dtype = dtype

    def at(self, indices: Sequence[Expr]) -> Term | None:
        return None


class Graph:
    """One FX graph's values. Bodies are lifted when they are first asked for."""

    def __init__(
        self, trace: Trace, options: Options, dynamic: frozenset[Expr] | None = None, opaque: bool = False
    ) -> None:
        self.trace, self.options = trace, options
        self._dynamic, self._opaque = dynamic, opaque
        self._values: dict[tuple[fx.Node, int], Value] = {}
        self._scalars: dict[tuple[Value, torch.dtype], Scalar] = {}
        self._arrays: dict[fx.Node, list[Array | None]] = {}
        self._variants: dict[Any, Graph] = {}

    def __iter__(self) -> Iterator[Value]:
        return iter(self._computed)

    @functools.cached_property
    def _computed(self) -> list[Value]:
        return self.values(self.trace.nodes)

    def value(self, node: fx.Node, at: fx.Node | None = None) -> Value:
        """`node` as `at` sees it; by default, as it is when computed."""
        return self.at_version(node, self.trace.version(node, at))

    def values(self, nodes: Iterable[fx.Node]) -> list[Value]:
        """The tensors among `nodes`."""
        return [self.value(node) for node in nodes if fake_tensors.is_fake(example(node))]

    def at_version(self, node: fx.Node, version: int) -> Value:
        key = node, version
        if key not in self._values:
            self._values[key] = Value(self, *key)
        return self._values[key]

    def calls(self, kind: type[Op]) -> Iterator[tuple[Op, list[Value], dict[int, Value]]]:
        """Each call of a template op of this class, with its inputs and, by position, the results in use."""
        for node in self.trace.nodes:
            if node.target is CUSTOM_OPS[kind.name]:
                tensors, _, key = cast(Any, node.args)
                taken = [user for user in node.users if self.trace.is_element(user)]
                results = {cast(int, user.args[1]): self.value(user) for user in taken}
                if isinstance(op := lookup(key), kind) and len(results) == len(node.users):
                    yield op, [self.value(tensor, node) for tensor in tensors], results

    def assuming_static(self, *, but: Iterable[Expr]) -> Graph:
        """This graph with each symbolic size fixed at its traced value, but for the symbols in `but`.

        Searching it commits to nothing. A match that is taken guards the sizes that it relies on.
        """
        dynamic = frozenset(symbol for size in but for symbol in sympy.sympify(size).free_symbols)
        return self if dynamic >= set(self.trace.size_sources) else self._variant(dynamic, self._opaque)

    def with_opaque_calls(self) -> Graph:
        """This graph with a `call` term as the body of each op that has no rule."""
        return self._variant(self._dynamic, True)

    def _variant(self, dynamic: frozenset[Expr] | None, opaque: bool) -> Graph:
        return self._variants.setdefault((dynamic, opaque), Graph(self.trace, self.options, dynamic, opaque))

    def assumptions(self, size: Any) -> dict[Expr, tuple[Any, int]]:
        """The symbols of a size that this graph takes as fixed, each as a SymInt and with its value."""
        if self._dynamic is None or not isinstance(size, torch.SymInt):
            return {}
        found = {s: symints.symbol_as_size(s, size) for s in eager.as_expr(size).free_symbols - self._dynamic}
        return {symbol: (number, value) for symbol, (number, value) in found.items() if value is not None}

    def size(self, size: Any) -> Expr:
        fixed = {symbol: sympy.Integer(value) for symbol, (_, value) in self.assumptions(size).items()}
        expr = eager.as_expr(size)
        # Only with `4 * (s // 4)` for `s` is a reshape seen to keep the number of elements. A match guards that.
        for symbol, (_, n, quotient) in self.trace.folded_batches.items():
            expr = expr.xreplace({quotient: quotient, symbol: n * quotient})
        return sympy.sympify(expr.xreplace(fixed))

    def operand(self, node: fx.Node, at: fx.Node) -> Array:
        """`node` as an argument of `at`. Under `no_grad`, gradients stop here."""
        value = self.value(node, at)
        if dtype := scalars.taken_as(node, at):
            if (number := scalars.constant(node, self.trace)) is not None:
                return Array((), dtype, lambda indices: tm.const(number, dtype))
            if not self._opaque:  # A user's replacement gets its arguments as they are.
                value = self._scalars.setdefault((value, dtype), Scalar(value, dtype))
        if value.fake.requires_grad and not self.trace.modes[at].grad:
            return Array(
                value.shape, value.dtype, lambda indices: tm.apply("detach", tm.read(value, indices))
            )
        return Array(value.shape, value.dtype, lambda indices: tm.read(value, indices))

    def array(self, node: fx.Node) -> Array | None:
        trace = self.trace
        maker = node.all_input_nodes[0] if trace.is_element(node) else node
        replay = trace.recording if self._opaque else trace.with_rules
        if not trace.is_pure(maker) or (recording := replay(maker)) is None:
            return None
        if not all(map(trace.trusts, [maker, *maker.all_input_nodes])) or trace.version(
            maker
        ) != trace.version(maker, node.next):
            return None
        if maker not in self._arrays:
            tensors = [arg for arg in maker.all_input_nodes if fake_tensors.is_fake(example(arg))]
            known = {id(example(arg)): self.operand(arg, maker) for arg in tensors}
            self._arrays[maker] = lift(recording, known, self.size, self._opaque)
        results = pytree.tree_leaves(example(maker))
        pairs = zip(results, self._arrays[maker], strict=False)
        return next((array for result, array in pairs if result is example(node)), None)

    def is_available(self, node: fx.Node, version: int, at: fx.Node) -> bool:
        trace = self.trace
        if not trace.trusts(node):
            return False
        if trace.position[node] < trace.position[at]:
            return trace.version(node, at) == version
        return version == trace.version(node) and self._is_movable(node, at)

    def _is_movable(self, node: fx.Node, at: fx.Node) -> bool:
        """Whether a copy of `node`, and of what it needs, may run just before `at`."""
        trace = self.trace
        pending, seen = [node], {node}
        while pending:
            step = pending.pop()
            is_number = isinstance(example(step), int | float | torch.SymInt | torch.SymFloat | torch.Size)
            computes_number = is_number and step.op != "placeholder"
            harmless = trace.is_pure(step) and not trace.writes(step)
            if step is at or trace.modes[step] != trace.modes[at] or len(seen) > 64:
                return False
            if not (
                harmless
                or (computes_number and "unbacked_bindings" not in step.meta)
                or step.op == "get_attr"
            ):
                return False
            for arg in step.all_input_nodes:
                early = trace.position[arg] < trace.position[at]
                if not trace.trusts(arg) or trace.version(arg, step) != trace.version(
                    arg, at if early else None
                ):
                    return False
                if not early and arg not in seen:
                    seen.add(arg)
                    pending.append(arg)
        return True
