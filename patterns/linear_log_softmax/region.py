"""The values of a graph that follow from one product: rows of logits, and the few numbers taken from each row."""

from __future__ import annotations

from fusion_backend._torch import dynamo
from fusion_backend.ir import algebra, softmax
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits, prefilter, regions
from fusion_backend.matching.graph import Graph, Value

_LOGARITHMS = frozenset({"log_softmax", "_log_softmax", "logsumexp", "log"})
_REACH = 64  # values between a logarithm and the product before it


def candidates(graph: Graph) -> list[Value]:
    """By names and sizes alone: each product with a matrix that has an exponential and a logarithm after it."""

    def earlier(value: Value) -> list[Value]:
        operands = [] if value.operations & prefilter.PRODUCTS else value.operands
        return [operand for operand in operands if operand.dtype.is_floating_point]

    def is_matrix(value: Value) -> bool:
        return any(len(source.traced_shape) == 2 for source in prefilter.origins(value))

    found: set[Value] = set()
    for value in graph:
        before = prefilter.nearby([value], earlier, _REACH) if value.operations & _LOGARITHMS else []
        if any(other.operations & prefilter.EXPONENTIALS for other in before):
            products = (other for other in before if other.operations & prefilter.PRODUCTS - {prefilter.SDPA})
            found |= {graph.value(other.node) for other in products if any(map(is_matrix, other.operands))}
    return sorted(found, key=lambda value: value.position)


def _moved(body: Term | None) -> Term | None:
    """The read in `body`, if that is a view or a copy."""
    read = body.args[0] if body and body.op == "detach" else body
    return read if read and read.op == "read" and not read.args else None


class Region:
    """What follows from `product`, whose words lie along `dim`, for as long as each token keeps to itself."""

    def __init__(self, product: Value, dim: int) -> None:
        self.product = product
        self.wide = {product: dim}  # the values that have an axis of words, and which that is
        self.mixed: set[Value] = set()  # views and copies of those with no such axis, as after `flatten()`
        self.small: set[Value] = set()  # those that read wide ones, and pointwise code over nothing else
        # For each wide value that is pointwise code over the product: the one of which it is only a view or an upcast.
        self.origin = {product: product}
        self._sole_views = {product}  # those through which every use of their origin passes
        self.values = [product, *regions.forward(product, lambda value: value.users, self._joins)]

    @property
    def large(self) -> set[Value]:
        """The values that hold whole rows."""
        return self.wide.keys() | self.mixed

    @property
    def logits(self) -> list[Value]:
        """The origins of the rows that a softmax takes, last first."""
        maxima = (t for t in tm.walk(v.body for v in self.values[1:] if v.body) if t.op in softmax.MAXIMA)
        found = {
            self.origin[read.tensor]
            for term in maxima
            if (read := _moved(softmax.bare(term.args[0])) or term).tensor in self.origin
            and term.detail == (read.indices[self.wide[read.tensor]],)
        }
        return sorted(found, key=lambda value: -value.position)

    def _joins(self, value: Value) -> bool:
        if value.body is None or len(self.wide) + len(self.mixed) + len(self.small) > limits.MOST_VALUES:
            return False
        if moved := self._rearranged(value):
            return self._joins_rearranged(value, moved)
        if not self.mixed.isdisjoint(value.sources):
            return False
        reads = [read for read in tm.reads(value.body) if read.tensor in self.wide]
        dims = {dim for read in reads for dim in self._words_in(value, read)}
        if not dims:
            is_pointwise = value.sources and not algebra.reductions(value.body)
            self.small |= {value} if reads or (is_pointwise and self.small >= {*value.sources}) else set()
            return value in self.small
        repeats = value.count > max(read.tensor.count for read in reads) or any(read.args for read in reads)
        if len(dims) > 1 or repeats or value.operations & prefilter.PRODUCTS:
            return False
        [self.wide[value]] = dims
        inside = [source for source in value.sources if source in self.wide or source in self.small]
        if not algebra.reductions(value.body) and all(source in self.origin for source in inside):
            self._note_origin(value, reads[0])
        return True

    def _rearranged(self, value: Value) -> Term | None:
        """The read of a wide value, if `value` has just its elements and it, or what it is made from, is mixed."""
        direct = read = _moved(value.body)
        while read and read.tensor in self.mixed:
            read = _moved(algebra.opened(read))
        if not read or read.tensor not in self.wide or value.count != read.tensor.count:
            return None
        return read if read is not direct or not self._words_in(value, read) else None

    def _joins_rearranged(self, value: Value, read: Term) -> bool:
        [source] = value.sources
        if dims := self._words_in(value, read):
            [self.wide[value]] = dims
        else:
            self.mixed.add(value)
        if source in self.origin:
            is_whole = not dims or read.indices[self.wide[read.tensor]] == value.axes[dims[0]]
            self.origin[value] = self.origin[source] if is_whole else value
            self._sole_views |= {value} if self._is_sole_use_of(source) or not is_whole else set()
        return True

    def _is_sole_use_of(self, source: Value) -> bool:
        """Whether every use of the origin of `source` passes through one user of `source`."""
        users = [node for node in source.node.users if not dynamo.is_shape_query(node)]
        return source in self._sole_views and len(users) == len(source.users) == 1

    def _words_in(self, value: Value, read: Term) -> list[int]:
        """The dimension of `value` that runs through the words of `read`, and through nothing else of it."""
        rows = [*read.indices]
        axes = ix.axes_of(rows.pop(self.wide[read.tensor]))
        return [
            dim for dim, axis in enumerate(value.axes) if axes == {axis} and axis not in ix.axes_of(*rows)
        ]

    def _note_origin(self, value: Value, read: Term) -> None:
        """A slice that every use passes through is an origin too, so that the rest is never computed."""
        source, axis = read.tensor, value.axes[self.wide[value]]
        is_sole = self._is_sole_use_of(source)
        is_view = algebra.peel(value.body or read, keep=lambda term: term is read) in (
            read,
            tm.apply("detach", read),
        )
        keeps_words = read.indices[self.wide[source]] == axis and axis.size == source.shape[self.wide[source]]
        is_origin = not (is_view and keeps_words) or (is_sole and value.count < source.count)
        self.origin[value] = value if is_origin else self.origin[source]
        self._sole_views |= {value} if is_origin or is_sole else set()
