"""Carries terms over from the user's graph to a template op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from fusion_backend._torch import eager, fx_nodes, symints
from fusion_backend.codegen.naming import POINTER, roles
from fusion_backend.codegen.op import UPDATING, TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import Evaluator
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.intervals import LONGEST_AXIS
from fusion_backend.ir.term import Term
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.unfusable import Unfusable


class Inputs:
    """Gives the graph's values and symbolic sizes names that identical layers share, so that those make one op.

    No name of the user's becomes code. Inputs are numbered in the order of their use or, `by_role`, called after
    what is first done with them: `scale_ptr`, `bias_ptr`, `mask_ptr` and so on.
    """

    def __init__(self, by_role: bool = False) -> None:
        self._by_role = by_role
        self._tensors: dict[Buffer, Callable[[Builder], Any]] = {}
        self._parameters: dict[Value, Buffer] = {}
        self._symbols: dict[Expr, Expr] = {}
        self._in_positions: set[Expr] = set()  # the op's symbols that bound a position in its arithmetic

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(self._tensors)

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """The symbols that no buffer has as the size of a dimension: a `TemplateOp`'s `sizes`."""
        given = {size for buffer in self._tensors for size in buffer.shape}
        return tuple(symbol for symbol in self._symbols.values() if symbol not in given)

    def size(self, size: Expr, name: str | None = None) -> Expr:
        """The op's form of one of the graph's sizes. With `name`, a symbolic one becomes a single symbol."""
        size = sympy.sympify(size)
        if name is not None and not size.is_Integer:
            self._symbols.setdefault(size, ix.size_symbol(name))
        if size in self._symbols or size in self._symbols.values() or size.is_Integer:
            return self._symbols.get(size, size)
        if size.is_Add or size.is_Mul or size.is_Pow:
            return size.func(*map(self.size, size.args))
        return self.size(size, f"size{len(self._symbols)}")

    def axis(self, axis: Expr) -> Expr:
        return Axis(axis.name, self.size(axis.size)) if isinstance(axis, Axis) else axis

    def view(self, name: str, term: Term, axes: Sequence[Expr]) -> Buffer:
        """An input whose element at `axes` is `term`. PyTorch calls make it: views, wherever possible."""
        buffer = Buffer(
            name, tuple(self.size(a.size) if isinstance(a, Axis) else 1 for a in axes), term.dtype
        )
        return self.add(buffer, lambda builder: builder.tensor(term, axes))

    def view_around(self, name: str, term: Term, axes: Sequence[Expr], inner: Expr) -> Buffer:
        """As `view`, with `axes[0]` cut in two around `axes[1]`. The second part has the size `inner`."""
        first, middle, *rest = axes
        sizes = {"outer": ix.exact_quotient(first.size, inner), "inner": inner}
        outer, within = (
            ix.ZERO if self.size(n, label) == 1 else Axis(label, n) for label, n in sizes.items()
        )
        return self.view(
            name, tm.substitute(term, {first: outer * inner + within}), [outer, middle, within, *rest]
        )

    def add(self, buffer: Buffer, make: Callable[[Builder], Any]) -> Buffer:
        self._tensors[buffer] = make
        return buffer

    def renamed(self, buffer: Buffer, name: str) -> Buffer:
        """The same input, under another name."""
        return self.add(dataclasses.replace(buffer, name=name), self._tensors.pop(buffer))

    def detach(self, buffer: Buffer) -> None:
        """The op gets this input without its gradient."""
        make = self._tensors[buffer]
        self._tensors[buffer] = lambda builder: make(builder).detach()

    def parameter(self, value: Value, name: str | None = None, suffix: str = "") -> Buffer:
        """The input that is `value`, in the layout that it has. It keeps the first name that it gets."""
        if value not in self._parameters:
            if name is None or any(buffer.name == name + suffix for buffer in self._tensors):
                name = f"{name or 'input'}{len(self._parameters)}"
            buffer = Buffer(name + suffix, tuple(map(self.size, value.shape)), value.dtype)
            self._parameters[value] = self.add(buffer, lambda builder: builder.value(value))
        return self._parameters[value]

    def take(self, *terms: Term) -> list[Term]:
        """`terms` for the op: each value that they read becomes an input, in the layout that it has."""
        for read, role in roles(terms).items() if self._by_role else ():
            if isinstance(read.tensor, Value):
                self.parameter(read.tensor, role, POINTER)
        return tm.fold(terms, self._carried)

    def call(self, op: TemplateOp, builder: Builder) -> Any:
        """Calls `op` on the tensors and sizes that it names."""
        tensors, sizes = self._given(op, builder)
        return op(*tensors, sizes=sizes)

    def update(self, op: TemplateOp, builder: Builder) -> list[Any]:
        """Calls an op that has `updated` inputs, and returns its outputs."""
        (tensors, sizes), count = self._given(op, builder), len(op.updated)
        theirs = {ours: size for size, ours in self._symbols.items()}
        outputs = [
            tensors[0].new_empty([builder.size(size.xreplace(theirs)) for size in out.shape], dtype=out.dtype)
            for out in op.outputs
        ]
        UPDATING(tensors[:-count], sizes, op.key, [*tensors[-count:], *outputs])
        return outputs

    def evaluator(self, builder: Builder) -> Evaluator:
        """Turns the op's terms into PyTorch calls in the graph."""
        theirs = {ours: size for size, ours in self._symbols.items()}
        return builder.evaluator(
            lambda buffer: self._tensors[buffer](builder), lambda ours: builder.size(theirs[ours])
        )

    def value(self, buffer: Buffer) -> Value:
        """The value that `parameter` gave this name."""
        return next(value for value, ours in self._parameters.items() if ours == buffer)

    def arguments(self, op: TemplateOp) -> tuple[Any, ...]:
        """The graph's values and sizes that `call` gives `op`: what tells two of its calls apart."""
        theirs = {ours: own for own, ours in (*self._parameters.items(), *self._symbols.items())}
        return tuple(theirs.get(ours, object()) for ours in (*op.inputs, *op.sizes))

    def _given(self, op: TemplateOp, builder: Builder) -> tuple[list[Any], list[Any]]:
        theirs = {ours: size for size, ours in self._symbols.items()}
        for symbol in sorted(self._in_positions.difference(op.sizes), key=str):
            _guard_length(builder, theirs[symbol])
        tensors = [self._tensors[buffer](builder) for buffer in op.inputs]
        return tensors, [builder.size(theirs[symbol]) for symbol in op.sizes]

    def _carried(self, term: Term, args: list[Term]) -> Term:
        if term.op in tm.REDUCTIONS:
            return tm.reduce(term.op, map(self.axis, term.detail), args[0])
        if term.op not in ("read", "index"):
            return tm.rebuild(term, args)
        pairs = zip(tm.lookups(term.indices), args, strict=True)
        lookups = {old: type(old)(new, self.size(old.size)) for old, new in pairs}
        indices = [self._index(index, lookups) for index in term.indices]
        if term.op == "index":
            sizes = (own.size if isinstance(own, Axis) else own for own in indices[0].free_symbols)
            self._in_positions.update(*(size.free_symbols for size in sizes))
        tensor = self.parameter(term.tensor) if isinstance(term.tensor, Value) else term.tensor
        return tm.index(indices[0]) if tensor is None else tm.read(tensor, indices)

    def _index(self, index: Expr, lookups: dict[Any, Any]) -> Expr:
        if isinstance(index, Axis):
            return lookups.get(index) or self.axis(index)
        if index.is_Symbol and not index.is_nonnegative:  # An int that the user passed may be negative.
            self._symbols.setdefault(index, sympy.Symbol(f"size{len(self._symbols)}", integer=True))
        if not ix.axes_of(index) and (index in self._symbols or not (index.is_Add or index.is_Mul)):
            return self.size(index)
        return index.func(*(self._index(arg, lookups) for arg in index.args))


def _guard_length(builder: Builder, size: Expr) -> None:
    """Kernels keep the positions in a dimension in 32 bits, with room for arithmetic."""
    length = fx_nodes.example(builder.size(size).node)
    # No guard is allowed on a size with a declared range.
    if not symints.is_at_most(
        eager.hint(length) if symints.is_declared(length, ranged=True) else length, LONGEST_AXIS
    ):
        raise Unfusable(
            "it computes with the positions in a symbolic size above 2²⁸. Make that static to fuse."
        )
