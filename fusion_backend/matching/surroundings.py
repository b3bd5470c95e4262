"""What surrounds a costly value: the pointwise code after it, and the copies that PyTorch makes before it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx

from fusion_backend._torch import dynamo, eager
from fusion_backend._torch.dynamo import example
from fusion_backend.ir import index as ix
from fusion_backend.ir import pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inlining import is_pointwise
from fusion_backend.matching.surgery import memory_order

_LONGEST_CHAIN = 32
_LONGEST_TAIL = 8


def sole_use(value: Value) -> bool:
    return len(set(value.outside_uses([]))) == 1


def traced(graph: Graph, size: Expr) -> Expr:
    """`size`, or an index, with each symbolic size at the value that it had when the graph was traced."""
    sources = graph.trace.size_sources
    found = {s: sources[s] for s in getattr(size, "free_symbols", ()) if s in sources}
    numbers = {
        s: example(node) if dim is None else example(node).shape[dim] for s, (node, dim) in found.items()
    }
    return ix.substitute(size, {s: eager.typical(n) for s, n in numbers.items()}) if numbers else size


def points(graph: Graph, axes: Iterable[Axis]) -> int:
    """How many points `axes` spanned when the graph was traced."""
    return int(traced(graph, ix.numel(axis.size for axis in axes)))


def strides(read: Term) -> dict[Axis, int] | None:
    """How far each axis moved `read` in memory when it was traced. None unless a view could do the same."""
    value = read.tensor
    steps = [eager.typical(step) for step in value.fake.stride()]
    offset = ix.simplify(sum(traced(value.graph, i) * s for i, s in zip(read.indices, steps, strict=True)))
    found = {part: step for part, step in ix.addends(offset).items() if part != 1}
    if read.args or not all(isinstance(a, Axis) and s.is_Integer and s > 0 for a, s in found.items()):
        return None
    return {axis: int(found.get(axis, 0)) for axis in read.free}


def untangled(terms: Sequence[Term], *groups: Sequence[Axis]) -> tuple[list[Term], list[list[Axis]]]:
    """Splits each axis of `groups` that an index of `terms` divides, as reading through a reshape does."""
    digits = pieces.digits(terms, [axis for group in groups for axis in group])
    split = {axis: ix.flatten(own, [digit.size for digit in own]) for axis, own in digits.items()}
    return [tm.substitute(term, split) for term in terms], [
        [d for axis in group for d in digits[axis]] for group in groups
    ]


@dataclass(frozen=True)
class Chain:
    """A value and code after it. Nothing outside uses any of `values` but the last."""

    values: tuple[Value, ...]

    @property
    def end(self) -> Value:
        return self.values[-1]

    @property
    def order(self) -> list[int]:
        return memory_order(self.end.fake)

    @property
    def axes(self) -> list[Axis]:
        """The end's axes, outermost in memory first."""
        return [axis for dim in self.order if isinstance(axis := self.end.axes[dim], Axis)]

    @property
    def sums(self) -> bool:
        """Whether the code after the first value reduces."""
        return any(algebra.reductions(value.body) for value in self.values[1:])

    def element(self) -> Term | None:
        """An element of the end in terms of values outside the chain; None past a view with no rule."""
        inside = {dynamo.storage(value.fake) for value in self.values}

        def is_ours(term: Term) -> bool:
            """What lay in this memory before, and an in-place op overwrote, is outside."""
            value = term.tensor
            later = isinstance(value, Value) and value.position >= self.values[0].position
            return later and dynamo.storage(value.fake) in inside

        def expand(term: Term) -> Term | None:
            return algebra.opened(term) if is_ours(term) else None

        [element] = algebra.inline([self.end.body], expand) if self.end.body else [None]
        return None if element is None or any(map(is_ours, tm.reads(element))) else element

    def users(self) -> list[Value | None]:
        """What uses the end; None for a use that is no tensor, such as the graph's output."""
        return [_as_value(self.end.graph, node) for node in self.end.outside_uses([])]


def _as_value(graph: Graph, node: fx.Node) -> Value | None:
    return graph.value(node) if dynamo.is_fake(example(node)) else None


def chains(start: Value, joins: Callable[[Value], bool]) -> Iterator[Chain]:
    """The chains from `start`, shortest first, through values for which `joins` holds."""
    values, trace = [start], start.graph.trace
    yield Chain((start,))
    while len(values) < _LONGEST_CHAIN and (uses := [n for v in values for n in v.outside_uses(values)]):
        user = _as_value(start.graph, min(uses, key=trace.position.__getitem__))
        if user is None or user.body is None or trace.modes[user.node] != trace.modes[start.node]:
            return
        if user.is_view or not joins(user):
            return
        values.append(user)
        if not any(value.outside_uses(values) for value in values[:-1]):
            yield Chain(tuple(values))


def tail(value: Value, joins: Callable[[Value, Value], bool]) -> list[Value]:
    """`value`, then each pointwise value of its size that alone uses the one before, while `joins` both."""
    values = [value]
    while len(values) < _LONGEST_TAIL and len(users := set(values[-1].outside_uses([]))) == 1:
        after = _as_value(value.graph, users.pop())
        if after is None or not is_pointwise(after) or ix.numel(after.shape) != ix.numel(value.shape):
            break
        if not joins(values[-1], after):
            break
        values.append(after)
    return values


def narrowed(value: Value) -> Value:
    """The cast of `value`, or of its reshape, to a narrower float, if nothing else uses `value`; else `value`."""

    def narrows(before: Value, after: Value) -> bool:
        if before is not value or (body := after.body) is None or body.op != "cast":
            return False
        element = algebra.peel(body.args[0], lambda cast: False)
        in_order = element.tensor is value and algebra.is_reshape(element, after)
        return in_order and algebra.is_skippable(body) and not algebra.is_exact(body)

    return tail(value, narrows)[-1]


def _hidden_copies(value: Value) -> set[int]:
    """The storages that PyTorch copies from inside the op that computes `value`."""
    node, trace = value.node, value.graph.trace
    if trace.is_element(node) or trace.writes(node):
        return set()
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
    with dynamo.without_guards(value.fake):
        recording = dynamo.record(
            lambda: dynamo.call_node(node, args, kwargs), [value.fake], trace.modes[node], whole=()
        )
    copies = [call for call in recording.calls if call.name in ("clone", "_to_copy")]
    return {dynamo.storage(call.arguments["self"]) for call in copies}


def staged(value: Value, sources: Collection[Value]) -> set[Value]:
    """The `sources` that reach the op of `value` through a copy: the user's, or one inside the op."""
    nodes, hidden = {source.node: source for source in sources}, _hidden_copies(value)
    found = set()
    for argument in value.node.all_input_nodes:
        pending = [argument]
        seen: set[fx.Node] = set()
        while pending and dynamo.is_fake(example(argument)):
            if (node := pending.pop()) in nodes:
                written = dynamo.storage(example(argument)) != dynamo.storage(example(node))
                if written or dynamo.storage(example(argument)) in hidden:
                    found.add(nodes[node])
            elif node not in seen and len(seen) < _LONGEST_CHAIN:
                seen.add(node)
                pending += node.all_input_nodes
    return found


def guard_multiple(graph: Graph, symbol: Expr, factor: int) -> None:
    """Makes Dynamo recompile when a symbolic size stops being a multiple of `factor`."""
    node, dim = graph.trace.size_sources[symbol]
    dynamo.guard_value((example(node) if dim is None else example(node).shape[dim]) % factor == 0)
