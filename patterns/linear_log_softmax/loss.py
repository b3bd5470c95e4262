"""Finds the one scalar through which a head trains, and differentiates it by each token's statistics."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from fusion_backend._torch import fake_tensors, fx_nodes
from fusion_backend.codegen.naming import POINTER
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra, evaluate, gradient
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax.head import Head, element
from fusion_backend.lowerings.linear_log_softmax.loss import UPSTREAM
from fusion_backend.matching import limits, prefilter, regions
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value

_ZERO, _TRUE = tm.const(0, torch.float32), tm.const(True, torch.bool)
_COSTLY = prefilter.PRODUCTS | prefilter.SOFTMAXES | {"log"}  # calls that may belong to another head


class ScalarLoss:
    """`value` is the scalar. `results` has its term over the statistics, beside the head's other results."""

    def __init__(self, value: Value, results: dict[Value, Term]) -> None:
        self.value, self.results = value, results
        # The seeds' inputs by name: each a term, and the token that it is for, unless it is the same for all.
        self._inputs: dict[str, tuple[Term, Term | None]] = {}

    @staticmethod
    def of(results: Mapping[Value, Term], at: Value) -> ScalarLoss | None:
        """None unless every gradient of a head's `results` comes from one scalar that can be computed before `at`."""
        if not (scalar := _common_scalar([value for value in results if value.fake.requires_grad])):
            return None
        between = regions.descendants(results, scalar)

        def expand(read: Term) -> Term | None:
            if (value := read.tensor) in results:
                place = {
                    axis: index for axis, index in zip(value.axes, read.indices, strict=True) if axis != 0
                }
                term = tm.substitute(results[value], place)
                return term if value.fake.requires_grad else tm.apply("detach", term)
            return algebra.opened(read) if isinstance(value, Value) and value.node in between else None

        [term] = algebra.inline([scalar[scalar.axes]], expand)
        inputs = [read.tensor for read in tm.reads(term) if isinstance(read.tensor, Value)]
        if not all(value.node not in between and _is_at_hand(value, at) for value in inputs):
            return None
        return ScalarLoss(scalar, {**results, scalar: term})

    def seeds(self, head: Head, rows: Mapping[Buffer, int]) -> tuple[Term, ...] | None:
        """Each statistic's gradient. None if that needs other tokens' statistics, as the loss of a whole sequence does.

        `rows` has the first row in `head.table` of each placeholder.
        """
        trained = {buffer for buffer in rows if buffer.name != "max"}
        grads = gradient.of_reads(
            [(self.results[self.value], UPSTREAM, ())], lambda read: read.tensor in trained, Axis("none", 2)
        )
        parts: list[list[Term]] = [[] for _ in head.statistics]
        for read, grad in itertools.chain(*itertools.starmap(_by_label, grads.items())):
            own = [other for other in tm.reads(grad) if other.tensor in rows]
            is_local = all(_is_beside(other, read) for other in [read, *own]) and not any(
                other in tm.reads(total) for total in algebra.reductions(grad) for other in (*own, UPSTREAM)
            )
            is_once = not read.args and evaluate.is_injective(read.indices[-1], read.tensor.shape[-1])
            if not (is_local and is_once) or unsupported(grad):
                return None
            table = {other: head.table[_row(other, rows), head.token] for other in (read, *own)}
            parts[_row(read, rows)].append(self._carried(grad, read, table, head.token))
        seeds = tuple(functools.reduce(operator.add, own) if own else _ZERO for own in parts)
        return seeds if any(parts) else None

    def tensors(self, builder: Builder, tokens: Expr) -> dict[str, Any]:
        """The inputs that `seeds` read. A token that the loss leaves out has zeros."""

        def tensor(term: Term, read: Term | None) -> Any:
            if read is None:
                return builder.tensor(term, []).detach()
            axes = [*ix.by_name(read.free), ix.ZERO]
            values, places = (
                builder.tensor(term, axes).detach(),
                builder.tensor(tm.index(read.indices[-1]), axes),
            )
            return values.new_zeros([builder.size(tokens)]).index_put((places,), values)

        return {name: tensor(*source) for name, source in self._inputs.items()}

    def _carried(self, grad: Term, read: Term, table: Mapping[Term, Term], token: Axis) -> Term:
        """`grad` over the op's buffers. Each largest subterm that is known before the op runs becomes an input."""

        def as_input(term: Term, role: str) -> Term:
            is_shared = not term.free and term is not _TRUE
            name = f"{role}{len(self._inputs)}{POINTER}"
            self._inputs[name] = term, None if is_shared else read
            return element(name, term.dtype) if is_shared else element(name, term.dtype, token)

        def expand(term: Term) -> Term | None:
            if term.op == "const" or any(isinstance(own.tensor, Buffer) for own in tm.reads(term)):
                return table.get(term)
            return as_input(term, "condition" if term.dtype == torch.bool else "factor")

        [seed] = algebra.inline([grad], expand)
        return tm.where(as_input(_TRUE, "counted"), tm.cast(seed, torch.float32), 0.0)


def _common_scalar(starts: list[Value]) -> Value | None:
    """The first scalar through which all the gradients of `starts` come."""
    graph, pending = starts[0].graph, {value.node for value in starts}
    for _ in range(limits.MOST_VALUES):
        node = min(pending, key=graph.trace.position.__getitem__, default=None)
        if node is None or not graph.values([node]) or (value := graph.value(node)).body is None:
            break
        if pending == {node} and value.shape == () and not value.is_view:
            return value
        pending = pending - {node} | {*_differentiated_users(value)}
    return None


def _differentiated_users(value: Value) -> list[fx.Node]:
    """The nodes that may send a gradient to `value`, the graph's output among them."""

    def has_none(node: fx.Node) -> bool:
        result = fx_nodes.example(node)
        is_plain = fake_tensors.is_fake(result) and value.graph.trace.is_pure(node)
        return fx_nodes.is_shape_query(node) or (is_plain and not result.requires_grad)

    return [node for node in value.node.users if not has_none(node)]


def _is_at_hand(value: Value, at: Value) -> bool:
    """Whether `value` exists before `at`, or is cheap to compute there."""
    late = prefilter.nearby([value], lambda own: own.operands if own.position >= at.position else ())
    is_costly = any(own.position >= at.position and own.operations & _COSTLY for own in late)
    return value.is_available(at) and not is_costly


def _by_label(read: Term, grad: Term) -> Iterator[tuple[Term, Term]]:
    """A read of several of each token's chosen logits, as one read for each, with its gradient."""
    axes = ix.by_name(ix.axes_of(*read.indices[:-1]) - ix.axes_of(read.indices[-1]))
    for point in itertools.product(*(range(int(axis.size)) for axis in axes)):
        place = dict(zip(axes, point, strict=True))
        yield tm.substitute(read, place), tm.substitute(grad, place)


def _is_beside(other: Term, read: Term) -> bool:
    """Whether `other` is one fixed statistic of the token that `read` is of."""
    return other.indices[-1] == read.indices[-1] and all(index.is_Integer for index in other.indices[:-1])


def _row(read: Term, rows: Mapping[Buffer, int]) -> int:
    return rows[read.tensor] + int(sum(read.indices[:-1]))
