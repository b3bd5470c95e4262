"""The indexer of sparse attention: a score for each query and key, summed over a few small heads.

Its kernel, backward pass and cost rule are the generator's, as for any skeleton that is registered.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fusion_backend._torch import subclasses
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.skeleton.generated import Generator
from fusion_backend.registry import register_search
from fusion_backend.skeleton import Bound, Group, Hole, Index, Match, Miss, Sum, skeleton

NAME = "indexer"
MOST_HEADS = 256
_FARTHEST = 16  # values between the product and the sum over heads
# With one of these, a sum after a product is attention's or a language model head's.
_SOFTMAXES = prefilter.SOFTMAXES | {"exp", "exp2"}
_LINEAR = frozenset({"add", "sub", "mul", "div", "neg"})

b, s, t = Group("batch"), Group("queries"), Group("keys")
h, d = Index("head", max=MOST_HEADS), Index("channel")


@skeleton
def indexer(query: Hole, key: Hole, activation: Hole, masked: Hole) -> Term:
    """`activation` has the heads' weights, if there are any."""
    scores = activation(Sum(d, query[b, s, h, d] * key[b, t, d]))[b, s, h, t]
    return masked(Sum(h, scores))[b, s, t]


# After users' patterns. The search for contractions comes earlier, and leaves `products_of_indexers` alone.
@register_search(NAME, priority=-3, replaceable=True)
def find_indexers(graph: Graph) -> Iterator[Match | Miss]:
    return indexer.search(graph, Generator(graph).lower, may_start=_may_score_heads)


def products_of_indexers(graph: Graph) -> set[fx.Node]:
    """The calls that `find_indexers` will fuse."""
    found: set[fx.Node] = set()

    def note(m: Bound) -> list[Miss]:
        found.update(m.scope.nodes if Generator(graph).op_for(m) else ())
        return []

    if NAME not in graph.options.disable:
        list(indexer.search(graph, note, may_start=_may_score_heads))
    return found


def _may_score_heads(product: Value) -> bool:
    """A prefilter: whether `product` has no parameter, and a nonlinear function and a short sum follow it."""

    def is_pointwise(value: Value) -> bool:
        return value.count == product.count and not value.operations & (prefilter.SUMS | _SOFTMAXES)

    def sums_heads(value: Value) -> bool:
        is_sum = value.operations & (prefilter.TOTALS | prefilter.PRODUCTS - {"linear", prefilter.SDPA})
        if not is_sum or not 0 < 2 * value.count <= product.count <= MOST_HEADS * value.count:
            return False
        # A layer's next product narrows too, but has no dimension for the heads.
        has_heads = any(product.count // value.count in own.traced_shape for own in value.operands)
        return has_heads or bool(value.operations & prefilter.TOTALS)

    if not product.operations & prefilter.PRODUCTS or prefilter.SDPA in product.operations:
        return False
    between = prefilter.nearby([product], lambda value: filter(is_pointwise, value.users), _FARTHEST)
    if not any(sums_heads(user) for value in between for user in value.users):
        return False
    is_layer = any(map(_is_weight, product.operands))
    return not is_layer and not all(prefilter.only(value, _LINEAR) for value in between[1:])


def _is_weight(operand: Value) -> bool:
    """Whether `operand` is a parameter, or is decoded from parameters alone, as a quantised weight is."""

    def earlier(value: Value) -> list[Value]:
        return [] if value.operations & prefilter.SUMS else value.operands

    if any(source.is_parameter for source in prefilter.origins(operand)):
        return True
    ends = [own for own in prefilter.nearby([operand], earlier) if not (earlier(own) or own.is_constant)]
    return bool(ends) and all(own.is_parameter or subclasses.takes_inner_tensor(own.node) for own in ends)
