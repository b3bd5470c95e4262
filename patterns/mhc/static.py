"""The pre step of hyper-connections whose gates are parameters: it is only the mix.

Inductor's own kernel for a multiply and sum is as fast as memory. But where one product gives the mix and the carried
streams together, it would go on computing those after the post step has taken them over.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any

from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.matching import prefilter
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match


def mixes(graph: Graph, taken: Collection[Any]) -> Iterator[Match]:
    """`taken` has the nodes of the residuals that have a pre step already."""

    def moved(value: Value) -> list[Value]:
        return prefilter.nearby([value], lambda v: (u for u in v.users if prefilter.only(u)))

    for _, (streams, layer, *_), _ in graph.calls(MhcPost):
        [*_, read] = tm.reads(algebra.peel(streams[streams.axes]))
        users = (user for own in moved(read.tensor) for user in own.users if read.tensor.node not in taken)
        for product in dict.fromkeys(filter(prefilter.contracts, users)):
            mix = next((v for v in moved(product) if v.is_slice and v.count == layer.count and v.body), None)
            if mix and product.body and not product.outside_uses([], [mix]):
                yield Match(mix, functools.partial(_build, mix))


def _build(mix: Value, builder: Builder) -> dict[Value, Any]:
    element = algebra.peel(mix[mix.axes], lambda cast: False)
    return {mix: builder.tensor(tm.cast(algebra.opened(element) or element, mix.dtype), mix.axes)}
