"""What is used of a convolution's result: a run of its tokens, after an activation."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch.nn.functional as F

from fusion_backend._torch import fake_tensors, fx_nodes
from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.short_convolution.op import TOTAL
from fusion_backend.matching import prefilter, regions
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.surgery import is_only_read
from fusion_backend.matching.trace import reads_storage

# Whether one of these keeps the dimensions apart depends on which have size 1, and so on the batch.
_RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "_unsafe_view"})


@dataclass(frozen=True)
class Result:
    """`value` is `activation` of the convolution's tokens from `start` on. No other token is used."""

    value: Value
    indices: tuple[Expr, ...]  # the sample, token and channel: each an axis of `value`, or 0
    start: Expr
    activation: Term
    whole: Result | None  # If `value` is a slice: the result that it is cut from.

    @property
    def owner(self) -> Value:
        return self.whole.value if self.whole else self.value

    @property
    def length(self) -> Expr:
        return _extent(self.indices[1])

    def replacement(self, builder: Builder, y: Any) -> dict[Value, Any]:
        """What to replace, given the elements of `value` as `y[batch, tokens, channels]`."""
        if self.whole and not is_only_read(self.value):
            # Something sees the slice's strides. It stays a slice, of a tensor with zeros for the unused tokens.
            before = self.start - self.whole.start
            after = sympy.expand(self.whole.length - self.length - before)
            return self.whole.replacement(
                builder, F.pad(y, (0, 0, builder.size(before), builder.size(after)))
            )
        places = [self.value.axes.index(i) if isinstance(i, Axis) else -1 for i in self.indices]
        y = y.permute(sorted(range(3), key=places.__getitem__))
        return {self.value: builder.shaped_like(self.value, y)}


def results(convolution: Value) -> list[Result]:
    """The values that can stand for all that is used of `convolution`, from the last in the graph."""
    found: list[Result] = []
    for epilogue in regions.epilogues(convolution, _may_be_activation):
        element = _element(epilogue.end, epilogue.values)
        if not _reads_only(element, convolution):
            break
        if whole := _result(epilogue.end, element, None):
            elements = {part: _element(part, epilogue.values) for part in _slices(epilogue.end)}
            parts = [
                _result(part, own, whole) for part, own in elements.items() if _reads_only(own, convolution)
            ]
            found += [whole, *filter(None, parts)]
    return found[::-1]


def _reads_only(element: Term, value: Value) -> bool:
    return all(read.tensor is value for read in tm.reads(element))


def _may_be_activation(value: Value) -> bool:
    if any(
        origin.operations & _RESHAPES for own in (value, *value.operands) for origin in prefilter.origins(own)
    ):
        return False
    return value.dtype in FLOATS and not algebra.reductions(value.body)


def _slices(owner: Value) -> Iterator[Value]:
    """Each slice through which all uses of `owner` go."""
    trace, views = owner.graph.trace, [owner]
    if any(reads_storage(user) for alias in trace.aliases(owner.node) for user in alias.users):
        return
    while len(users := [u for u in views[-1].users if not fx_nodes.is_shape_query(u.node)]) == 1:
        [view] = users
        if not view.is_view or view.operations & _RESHAPES or owner.outside_uses([], [view]):
            return
        views.append(view)
        if view.is_slice:
            yield view


def _element(value: Value, inside: tuple[Value, ...]) -> Term:
    """An element of `value` in terms of the first of `inside`, and of whatever else it reads."""
    memory = {fake_tensors.storage(own.fake) for own in inside}

    def opens(term: Term) -> bool:
        return (
            term.op == "read"
            and term.tensor is not inside[0]
            and fake_tensors.storage(term.tensor.fake) in memory
        )

    return regions.backward(value[value.axes], opens)


def _result(value: Value, element: Term, whole: Result | None) -> Result | None:
    """None unless `element` is a function of one read, which takes every sample and channel of a run of tokens."""
    reads = tm.reads(element)
    if len(reads) != 1 or reads[0].args or any(term.op == "index" for term in tm.walk([element])):
        return None
    [read], axes = reads, [axis for axis in value.axes if isinstance(axis, Axis)]
    sample, channel, position = (ix.ZERO, *read.indices)[-3:]
    start = ix.substitute(position, dict.fromkeys(axes, ix.ZERO))
    indices = (sample, ix.simplify(position - start), channel)
    if collections.Counter(index for index in indices if index != 0) != collections.Counter(axes):
        return None
    if (_extent(sample), _extent(channel)) != (1, *read.tensor.shape)[-3:-1]:
        return None
    [activation] = tm.rewrite([element], lambda term: TOTAL if term is read else None)
    is_computable = read.dtype not in FLOATS or not unsupported(activation)  # The first gets its own miss.
    return Result(value, indices, start, activation, whole) if is_computable else None


def _extent(index: Expr) -> Expr:
    return index.size if isinstance(index, Axis) else sympy.S.One
