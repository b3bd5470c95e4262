"""Quantised caches that are decoded into memory before the attention, so that no kernel can read their codes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import fx

from fusion_backend._torch import dynamo
from fusion_backend.ir.codes import CODES, WORDS
from fusion_backend.matching import prefilter, quantisation
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Miss
from fusion_backend.patterns.attention import unquantised

_PROJECTED = (
    "the decoded cache is multiplied by a matrix before the attention, so all of it is written out. Apply "
    "the keys' matrix to the query, and the values' to the result, to fuse."
)
_FLEX = (
    "the decoded cache is passed to `flex_attention`, so all of it is written out. Use "
    "`scaled_dot_product_attention` with a mask, or write the attention out, to fuse."
)


def misses(graph: Graph) -> Iterator[Miss]:
    if not (decoded := quantisation.decoded_values(graph)):
        return
    for node in graph.trace.position:
        if node.op == "call_function" and node.target is torch.ops.higher_order.flex_attention:
            caches = [graph.value(own) for own in node.args[1:3] if isinstance(own, fx.Node)]
            results = [user for user in node.users if dynamo.is_fake(dynamo.example(user))]
            if results and any(_is_cache(value, decoded) for value in caches):
                yield Miss(graph.value(results[0]), _FLEX)
    for mix, products in unquantised.mixes(graph):
        before = (value for value in unquantised.before(mix, products)[1:] if value.node not in products)
        # Quantised activations are projected too, but are about as large as the result.
        if any(
            _is_cache(own, decoded) and own.count > 2 * mix.count for v in before for own in _projected(v)
        ):
            yield Miss(mix, _PROJECTED)


def _projected(value: Value) -> list[Value]:
    """The operands of `value`, if it is a product with a matrix."""
    has_matrix = any(len(operand.traced_shape) == 2 for operand in value.operands)
    return value.operands if has_matrix and value.operations & prefilter.PRODUCTS else []


def _is_cache(value: Value, decoded: Collection[fx.Node]) -> bool:
    """Whether `value` decodes an input with a batch and tokens. A weight is a matrix."""
    sources = prefilter.nearby([value], lambda own: own.operands if own.node in decoded else ())
    stored = (own for own in sources if own.is_input and own.dtype in CODES + WORDS)
    return value.node in decoded and len(value.traced_shape) > 2 and any(own.fake.dim() > 2 for own in stored)
