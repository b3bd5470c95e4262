"""The values of a graph that follow from one product: rows of logits, and the few numbers taken from each row."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_backend._torch import fx_nodes
from fusion_backend.ir import algebra, softmax
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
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


class LogitUses:
    """The values after `product`, whose words lie along `dim`, up to the first that mixes tokens."""

    def __init__(self, product: Value, dim: int) -> None:
        self.product, self.dim = product, dim
        # The values that hold whole rows, each with the indices of the logit that its element comes from.
        self.large: dict[Value, Sequence[Expr]] = {product: product.axes}
        self.elementwise = {product}  # the large values with no reduction since the product
        self._small: set[Value] = set()  # a few numbers from each row, and elementwise code over those
        self.values = [product, *regions.forward(product, lambda value: value.users, self._joins)]

    @property
    def logits(self) -> list[tuple[Value, int]]:
        """Each value whose rows a softmax takes, last first, with its dimension of words."""
        maxima = (t for t in tm.walk(v.body for v in self.values[1:] if v.body) if t.op in softmax.MAXIMA)
        found = {
            self._behind_views(read, term.detail[0])
            for term in maxima
            if (read := tm.undetached(softmax.bare(term.args[0]))).tensor in self.elementwise
            and (*self._word_axes(read),) == term.detail[:1] == term.detail
        }
        return sorted(found, key=lambda own: -own[0].position)

    def _joins(self, value: Value) -> bool:
        if value.body is None or len(self.large) + len(self._small) > limits.MOST_VALUES:
            return False
        reads = [read for read in tm.reads(value.body) if read.tensor in self.large]
        rows = [read for read in reads if self._keeps_words(value, read)]
        reduces = algebra.reductions(value.body)
        if not rows:
            if reads or (value.sources and not reduces and self._small.issuperset(value.sources)):
                self._small.add(value)
            return value in self._small
        repeats = value.count > max(read.tensor.count for read in reads) or any(read.args for read in reads)
        if repeats or len({*map(self._word_axes, rows)}) > 1 or value.operations & prefilter.PRODUCTS:
            return False
        self.large[value] = self._in_product(rows[0])
        inside = {source for source in value.sources if source in self.large or source in self._small}
        if not reduces and inside <= self.elementwise:
            self.elementwise.add(value)
        return True

    def _in_product(self, read: Term) -> list[Expr]:
        """The indices of the logit that `read` comes from."""
        pairs = zip(read.tensor.axes, read.indices, strict=True)
        place = {axis: index for axis, index in pairs if axis != 0}
        return [ix.substitute(index, place) for index in self.large[read.tensor]]

    def _word_axes(self, read: Term) -> frozenset[Axis]:
        """The axes along which `read` changes its word and not its token."""
        token = self._in_product(read)
        return ix.axes_of(token.pop(self.dim)) - ix.axes_of(*token)

    def _keeps_words(self, value: Value, read: Term) -> bool:
        """Whether `value` still has an axis of words. After `flatten()`, that axis runs through the tokens too."""
        is_whole = value.count == read.tensor.count
        axes = ix.axes_of(self._in_product(read)[self.dim]) if is_whole else self._word_axes(read)
        return not axes.isdisjoint(value.axes)

    def _behind_views(self, read: Term, word: Axis) -> tuple[Value, int]:
        """The first value that has the rows of `read`, through views and upcasts, with its dimension of words.

        A slice that every use passes through is taken in its place, so that the rest is never computed.
        """
        views = [read]
        while (body := algebra.opened(views[-1])) and views[-1].tensor is not self.product:
            source = tm.undetached(algebra.peel(body, keep=lambda term: term.op == "read"))
            if source.tensor not in self.elementwise:
                break
            views.append(source)
        found, is_sole_use = None, False
        for view in reversed(views):
            has_rows = (word, word.size) in zip(view.indices, view.tensor.shape, strict=True)
            if has_rows and (not found or (is_sole_use and view.tensor.count < found.tensor.count)):
                found, is_sole_use = view, True
            users = [node for node in view.tensor.node.users if not fx_nodes.is_shape_query(node)]
            is_sole_use &= len(users) == len(view.tensor.users) == 1
        return (found or read).tensor, (found or read).indices.index(word)
